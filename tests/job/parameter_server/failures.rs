use super::{LEN, ROWS, pulled, ramp, setup, train};
use crate::harness::{Job, all_fail_with, given};
use rustix::process::Signal;
use tierce::{ErrorKind, Fill, Gradient, Optimizer, Parameter};

#[test]
fn a_bad_setup_is_named_on_every_rank() {
    let job = Job::of(|ctx| {
        let mut setup = setup(Optimizer::Sgd);
        match &*given("CHANGE") {
            "name" => setup.parameters[0] = Parameter::dense("v", &[LEN]),
            "shape" => setup.parameters[0] = Parameter::dense("w", &[LEN, 1]),
            "optimizer" => setup.optimizer = Optimizer::Adagrad { epsilon: 0.0 },
            "values" => {
                setup.parameters[0] = Parameter::dense("w", &[3]).filled(Fill::Values(vec![]))
            }
            _ => {}
        }
        train(&ctx, setup, |_, _| Ok(()))
    });
    for (rank, change, words) in [
        (Some(1), "name", "where rank 1 has dense \"v\" of [5000]"),
        (Some(3), "shape", "where rank 3 has dense \"w\" of [5000, 1]"),
        (Some(1), "optimizer", "rank 0 has Sgd where rank 1 has Adagrad"),
        (None, "optimizer", "an epsilon above 0"),
        (None, "values", "rank 0 gives 0 values for \"w\": expected 3"),
    ] {
        job.with_on(rank, "CHANGE", change).fails_with(&[words]);
    }
    job.with("SERVERS", 4).fails_with(&["4 servers in a job of 4 ranks"]);
    job.with("SERVERS", 0).fails_with(&["there are 0 servers"]);
}

#[test]
fn a_bad_push_or_pull_is_named_and_changes_nothing() {
    Job::of(|ctx| {
        train(&ctx, setup(Optimizer::Sgd), |trainer, _| {
            let values = ramp(1.0);
            let push = |bad| trainer.push(1.0, &[Gradient::dense("w", &values), bad]);
            for (outcome, words) in [
                (push(Gradient::dense("w1", &values)), "there is no parameter \"w1\""),
                (push(Gradient::dense("w", &values[1..])), "has 4999 elements: expected 5000"),
                (push(Gradient::rows("t", &[0, ROWS], &[0.0; 4])), "\"t\" has no row 3000"),
                (push(Gradient::rows("w", &[0], &[0.0])), "\"w\" is dense"),
                (push(Gradient::dense("t", &values)), "\"t\" is a table"),
                (trainer.push(f32::NAN, &[]), "the rate is NaN"),
                (trainer.pull("w", &mut [0.0]), "has 1 elements"),
                (trainer.pull_rows("t", &[usize::MAX], &mut [0.0; 2]), "has no row"),
                (trainer.pull_dense()?.get("t").map(drop), "no dense parameter \"t\""),
            ] {
                let error = outcome.unwrap_err();
                assert!(
                    error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words),
                    "{error}"
                );
            }
            trainer.push(1.0, &[Gradient::rows("t", &[], &[])])?;
            assert_eq!(pulled(trainer, "w")?, ramp(0.0));
            Ok(())
        })
    })
    .succeeds();
}

fn endless() -> Job {
    Job::of(|ctx| {
        let Some(trainer) = setup(Optimizer::Sgd).train_or_serve(&ctx)? else { return Ok(()) };
        for step in 0.. {
            let rate = match &*given("FAULT") {
                "drop" => return Ok(()),
                "exit" => std::process::exit(0),
                "idle" => return ctx.recv(&mut [true], 0),
                "rate" => 2.0,
                _ => 1.0,
            };
            trainer.push(rate, &[Gradient::dense("w", &ramp(1.0))])?;
            if step == 30 {
                println!("training");
            }
        }
        Ok(())
    })
}

#[test]
fn a_killed_server_or_trainer_is_named_on_every_rank() {
    let job = endless();
    for (mode, victim) in [("sync", 1), ("sync", 2), ("async", 0), ("async", 3), ("half-async", 3)]
    {
        let mut ranks = job.again().with("MODE", mode).start();
        ranks[0].await_text("training");
        ranks.remove(victim).signal(Signal::KILL);
        all_fail_with(ranks, &[&format!("RankLost [{victim}]: rank {victim} (")]);
    }
}

#[test]
fn a_trainer_that_leaves_idles_or_disagrees_ends_the_job() {
    let job = endless();
    for (mode, fault, words) in [
        ("async", "drop", "it dropped its trainer before `close`"),
        ("async", "exit", "RankLost [1]"),
        ("sync", "rate", "the trainers' rates differ: rank 0 has 1 where rank 1 has 2"),
        ("sync", "idle", "a step timed out (TIERCE_TIMEOUT): rank 1 never pushed"),
    ] {
        let job = job.again().with("MODE", mode).with_on(1, "FAULT", fault);
        let mut ranks =
            job.with_on(2, "TIERCE_TIMEOUT", if fault == "idle" { 5 } else { 600 }).start();
        let _faulty = ranks.remove(1);
        all_fail_with(ranks, &[words]);
    }
}
