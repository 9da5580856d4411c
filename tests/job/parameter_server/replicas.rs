use super::{pulled, ramp, setup, train};
use crate::harness::{Job, eventually, given};
use std::{
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};
use tierce::{BoxError, Gradient, Optimizer, ReduceOp, Replicas, Trainer};

#[test]
fn async_replicas_loop_until_they_are_dropped_and_each_push_counts_once() {
    Job::of(|ctx| {
        train(&ctx, setup(Optimizer::Sgd), |trainer, trainers| {
            let pushes = Arc::new(AtomicU32::new(0));
            let theirs = pushes.clone();
            let mut replicas = Replicas::start(trainer, 3, move |replica| {
                let pushes = theirs.clone();
                Ok(move |trainer: &Trainer| {
                    trainer.pull_dense()?;
                    trainer.push(1.0, &[Gradient::dense("w", &ramp(-1.0))])?;
                    pushes.fetch_add(1, SeqCst);
                    Ok(replica)
                })
            })?;
            eventually("the background", || (pushes.load(SeqCst) > 50).then_some(()));
            assert_eq!(replicas.step()?, 0);
            drop(replicas);
            let mut total =
                [Arc::into_inner(pushes).expect("every replica has ended").into_inner()];
            trainer.flush().and(trainers.all_reduce(&mut total, ReduceOp::Sum))?;
            assert_eq!(pulled(trainer, "w")?, ramp(total[0] as f32));
            Ok(())
        })
    })
    .with("MODE", "async")
    .succeeds();
}

#[test]
fn a_half_async_round_takes_the_mean_of_one_push_from_each_replica() {
    Job::of(|ctx| {
        train(&ctx, setup(Optimizer::Sgd), |trainer, trainers| {
            let mut replicas = Replicas::start(trainer, 3, |replica| {
                Ok(move |trainer: &Trainer| {
                    let own = (replica + 10 * trainer.index()) as f32;
                    trainer.push(1.0, &[Gradient::dense("w", &ramp(-own))])?;
                    Ok(trainer.pull_dense()?)
                })
            })?;
            for round in 1..=20 {
                assert_eq!(replicas.step()?.get("w")?, ramp(12.0 * round as f32));
            }
            // By now the other replicas wait for a round that needs this thread.
            std::thread::sleep(std::time::Duration::from_millis(100));
            trainer.flush()?;
            trainers.barrier().and(replicas.stop()).and(trainers.barrier())
        })
    })
    .with("MODE", "half-async")
    .with("TIERCE_TIMEOUT", 60)
    .succeeds();
}

#[test]
fn the_first_error_or_panic_comes_back_once_all_replicas_have_stopped() {
    let job = Job::of(|ctx| {
        train(&ctx, setup(Optimizer::Sgd), |trainer, _| {
            for (faulty, panics) in [(0, false), (2, false), (0, true), (1, true)] {
                let alive = Arc::new(());
                let theirs = Arc::downgrade(&alive);
                let mut replicas = Replicas::start(trainer, 3, move |replica| {
                    let mut steps = 0;
                    let alive = theirs.upgrade().filter(|_| replica > 0);
                    Ok(move |trainer: &Trainer| -> Result<(), BoxError> {
                        let _held = &alive;
                        steps += 1;
                        if replica == faulty && steps == 5 {
                            assert!(!panics, "out of luck");
                            return Err(std::fmt::Error.into());
                        }
                        Ok(trainer.push(1.0, &[])?)
                    })
                });
                let error = loop {
                    match replicas.as_mut().map_err(|error| error.clone()).and_then(Replicas::step)
                    {
                        Ok(()) => {}
                        Err(error) => break error,
                    }
                };
                let how =
                    if panics { "panicked: out of luck" } else { "failed: an error occurred" };
                assert!(
                    error.to_string().starts_with(&format!("replica {faulty} {how}")),
                    "{error}"
                );
                assert_eq!(error.source().is_some_and(|e| e.is::<std::fmt::Error>()), !panics);
                assert_eq!(Arc::strong_count(&alive), 1);
                trainer.flush()?;
            }
            Ok(())
        })
    })
    .on(&[1, 2]);
    for mode in ["async", "half-async"] {
        job.with("MODE", mode).succeeds();
    }
}

#[test]
fn sync_mode_and_a_count_of_zero_are_refused() {
    let job = Job::of(|ctx| {
        train(&ctx, setup(Optimizer::Sgd), |trainer, _| {
            let count = given("COUNT").parse().unwrap();
            let refused = Replicas::start(trainer, count, |_| Ok(|_: &Trainer| Ok(())));
            println!("{}", refused.unwrap_err());
            Ok(())
        })
    });
    assert!(job.with("COUNT", 2).succeeds()[0].contains("cannot start in sync mode"));
    assert!(
        job.with("COUNT", 0).with("MODE", "async").succeeds()[0].contains("there are 0 replicas")
    );
}
