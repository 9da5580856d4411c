use super::{LEN, ROWS, pulled, ramp, setup, train};
use crate::harness::{Job, Port, given};
use serde_json::Value;
use tierce::{Fill, Gradient, Optimizer, Parameter, Placement, ServerSetup, Trainer};

fn numbers(value: &Value) -> Vec<f32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn optimizer(case: &Value) -> Optimizer {
    let setting = |name: &str| case["settings"][name].as_f64().unwrap_or_default() as f32;
    let betas = (setting("beta1"), setting("beta2"));
    let epsilon = setting("epsilon");
    match case["optimizer"].as_str().unwrap() {
        "sgd" => Optimizer::Sgd,
        "momentum" => Optimizer::Momentum {
            momentum: setting("momentum"),
            nesterov: case["settings"]["use_nesterov"] == true,
        },
        "adagrad" => Optimizer::Adagrad { epsilon },
        "adam" => Optimizer::Adam { betas, epsilon },
        "adamax" => Optimizer::Adamax { betas, epsilon },
        other => panic!("{other}"),
    }
}

#[test]
fn each_optimizer_gives_paddles_results_on_dense_parameters_and_on_rows() {
    Job::of(|ctx| {
        let data: Value = serde_json::from_str(include_str!("../../data/optimizers.json")).unwrap();
        let copies = 501;
        let rows = (0..501).rev().collect::<Vec<_>>();
        for case in data["cases"].as_array().unwrap() {
            let start = Fill::Values(numbers(&data["start"]).repeat(copies));
            let both = [Parameter::dense("w", &[copies, 6]), Parameter::table("t", copies, 6)];
            let setup = ServerSetup::new(2, both.map(|p| p.filled(start.clone())), optimizer(case));
            train(&ctx, setup, |trainer, _| {
                for (step, rate) in numbers(&data["rates"]).into_iter().enumerate() {
                    let values = numbers(&data["gradients"][step]).repeat(copies);
                    let gradients =
                        [Gradient::dense("w", &values), Gradient::rows("t", &rows, &values)];
                    trainer.push(rate, &gradients)?;
                    let expected = numbers(&case["after_each_step"][step]);
                    let mut found = values;
                    for name in ["w", "t"] {
                        trainer.pull(name, &mut found)?;
                        let mut pairs = found.iter().zip(expected.iter().cycle());
                        assert!(pairs.all(|(a, b)| (a - b).abs() <= 1e-6), "{name} {step} {case}");
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    })
    .succeeds();
}

#[test]
fn a_sync_step_is_the_mean_in_rank_order_of_the_trainers_that_are_open() {
    Job::of(|ctx| {
        // Larger than what a server receives ahead, and with a name that starts another.
        let large = 7 << 20;
        let mut setup = setup(Optimizer::Sgd);
        setup.parameters.push(Parameter::dense("w1", &[large]));
        setup.placement = Placement::ByHash;
        train(&ctx, setup, |trainer, trainers| {
            let rank = trainer.index();
            let before = pulled(trainer, "t")?;
            let own = [1e8, -1e8, 3.0][rank];
            let rows = [ROWS - 1, rank, ROWS - 1];
            let mut values: Vec<_> = (0..large).map(|place| own * (place % 3) as f32).collect();
            trainer.push(
                1.0,
                &[Gradient::dense("w1", &values), Gradient::rows("t", &rows, &[3.0; 6])],
            )?;
            trainer.pull("w1", &mut values)?;
            assert!(
                values.iter().enumerate().all(|(place, &value)| value == -((place % 3) as f32))
            );
            let mut found = [0.0; 8];
            trainer.pull_rows("t", &[ROWS - 1, 2, 3, 2], &mut found)?;
            let expected = [(ROWS - 1, 6.0), (2, 1.0), (3, 0.0), (2, 1.0)]
                .map(|(row, fall)| [before[2 * row] - fall, before[2 * row + 1] - fall]);
            assert_eq!((&found[..], pulled(trainer, "w")?), (expected.as_flattened(), ramp(0.0)));
            trainers.barrier()?;
            if rank > 0 {
                trainer.push(1.0, &[Gradient::dense("w", &ramp(2.0 * rank as f32))])?;
                assert_eq!(pulled(trainer, "w")?, ramp(-3.0));
            }
            Ok(())
        })
    })
    .on(&[3, 2])
    .succeeds();
}

#[test]
fn a_pull_that_threads_share_has_the_step_that_its_caller_waited_for() {
    Job::of(|ctx| {
        train(&ctx, setup(Optimizer::Sgd), |trainer, _| {
            std::thread::scope(|scope| {
                let steps = scope.spawn(|| {
                    (1..=500).try_for_each(|step| {
                        trainer.push(1.0, &[Gradient::dense("w", &ramp(-1.0))])?;
                        assert_eq!(trainer.pull_dense()?.get("w")?[0], step as f32);
                        Ok(())
                    })
                });
                while !steps.is_finished() {
                    trainer.pull_dense()?;
                }
                steps.join().unwrap()
            })
        })
    })
    .succeeds();
}

#[test]
fn under_load_every_gradient_is_applied_once_and_no_pull_sees_a_part_of_one() {
    let job = Job::of(|ctx| {
        let mut setup = setup(Optimizer::Sgd);
        setup.parameters.push(Parameter::dense("twin", &[LEN]));
        setup.parameters[1] = Parameter::table("t", ROWS, 2);
        let pushes = if given("MODE") == "async" { 1500 } else { 200 };
        train(&ctx, setup, |trainer, trainers| {
            let values = ramp(-1.0 - trainer.index() as f32);
            let rows = [0, ROWS - 1, 0];
            let gradients = [
                Gradient::dense("w", &values),
                Gradient::rows("t", &rows, &[-1.0; 6]),
                Gradient::dense("twin", &values),
            ];
            std::thread::scope(|scope| {
                let pusher =
                    scope.spawn(|| (0..pushes).try_for_each(|_| trainer.push(1.0, &gradients)));
                while !pusher.is_finished() {
                    let dense = trainer.pull_dense()?;
                    let mut ends = [0.0; 4];
                    let whole = ramp(dense.get("w")?[0]);
                    assert!(dense.get("w")? == whole && dense.get("twin")? == whole);
                    trainer.pull_rows("t", &rows[..2], &mut ends)?;
                    assert_eq!(ends[0], 2.0 * ends[3]);
                }
                pusher.join().unwrap()
            })?;
            trainer.flush().and(trainers.barrier())?;
            assert_eq!(pulled(trainer, "w")?, ramp(6.0 * pushes as f32));
            assert_eq!(pulled(trainer, "t")?[0], 6.0 * pushes as f32);
            Ok(())
        })
    })
    .on(&[2, 3]);
    for mode in ["async", "half-async"] {
        job.with("MODE", mode).succeeds();
    }
}

#[test]
fn closing_flushes_and_an_idle_trainer_holds_up_no_async_one() {
    Job::of(|ctx| {
        let Some(trainer) = setup(Optimizer::Sgd).train_or_serve(&ctx)? else { return Ok(()) };
        if trainer.index() == 0 {
            let other = trainer.clone();
            let values = ramp(1.0);
            let push = |trainer: &Trainer| trainer.push(1.0, &[Gradient::dense("w", &values)]);
            let accepted = std::thread::scope(|scope| {
                let racer =
                    scope.spawn(|| (0..).take_while(|_: &u32| push(&other).is_ok()).count());
                (0..100).try_for_each(|_| push(&trainer)).and(trainer.close())?;
                Ok::<_, tierce::Error>(100 + racer.join().unwrap())
            })?;
            return ctx.send(&[accepted as f32], 1);
        }
        let mut accepted = [0.0];
        ctx.recv(&mut accepted, 0)?;
        assert_eq!(pulled(&trainer, "w")?, ramp(-accepted[0]));
        trainer.close()
    })
    .with("MODE", "async")
    .succeeds();
}

#[test]
fn paddles_variables_give_the_roles() {
    let mut job = Job::of(|ctx| {
        assert_eq!((ctx.server_count(), ctx.rank().to_string()), (Some(2), given("EXPECTED")));
        train(&ctx, setup(Optimizer::Sgd), |trainer, _| pulled(trainer, "w").map(drop))
    });
    let ports = [(); 4].map(|()| Port::reserve());
    let list = |first: usize| {
        [first, first + 1]
            .map(|rank| format!("127.0.0.{}:{}", rank % 2 + 1, ports[rank].0))
            .join(",")
    };
    job =
        job.with("PADDLE_TRAINER_ENDPOINTS", list(0)).with("PADDLE_PSERVERS_IP_PORT_LIST", list(2));
    for (rank, port) in ports.iter().enumerate() {
        job = (job.with_on(rank, "EXPECTED", rank).with_on(rank, "PADDLE_PORT", port.0)).with_on(
            rank,
            "POD_IP",
            format!("127.0.0.{}", rank % 2 + 1),
        );
    }
    job = job.with("RANK", "").with("WORLD_SIZE", "").with("TIERCE_IFACE", "");
    job.succeeds();
    job.with("SERVERS", 1).fails_with(&["1 servers, but the launcher has started 2"]);
}
