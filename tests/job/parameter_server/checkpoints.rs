use super::{ROWS, pulled, setup, train};
use crate::harness::{Job, eventually, given};
use rustix::process::Signal;
use std::fs;
use tierce::{Gradient, Optimizer, Parameter};

const ADAM: Optimizer = Optimizer::Adam { betas: (0.9, 0.99), epsilon: 1e-8 };

/// Trains up to step `UNTIL`, from the file `RESUME` if there is one, and saves to `SAVE`.
fn job() -> Job {
    Job::of(|ctx| {
        let mut setup = setup(if given("CHANGE") == "optimizer" { Optimizer::Sgd } else { ADAM });
        match &*given("CHANGE") {
            "shape" => setup.parameters[0] = Parameter::dense("w", &[50, 100]),
            "fewer" => drop(setup.parameters.pop()),
            "more" => setup.parameters.push(Parameter::dense("large", &[4 << 20])),
            _ => {}
        }
        setup.resume = Some(given("RESUME").into()).filter(|_| !given("RESUME").is_empty());
        train(&ctx, setup, |trainer, _| {
            for step in trainer.first_step()..given("UNTIL").parse().unwrap() {
                let shift = (step + trainer.index() as u64) as f32;
                let dense: Vec<_> =
                    pulled(trainer, "w")?.iter().map(|w| (w + shift).cos()).collect();
                let rows = [5, (step as usize * 997) % ROWS];
                let mut values = [0.0; 4];
                trainer.pull_rows("t", &rows, &mut values)?;
                let both = [Gradient::dense("w", &dense), Gradient::rows("t", &rows, &values)];
                trainer.push(0.1 / (step + 1) as f32, &both[..1 + usize::from(step != 1)])?;
                if trainer.index() == 1 {
                    trainer.save(given("SAVE"), step + 1)?;
                }
            }
            Ok(())
        })
    })
}

#[test]
fn a_job_resumed_on_other_servers_equals_one_that_never_stopped() {
    let job = job();
    let folder = tempfile::tempdir().unwrap();
    let [whole, parts] = ["whole", "new/parts"].map(|name| folder.path().join(name));
    job.with("UNTIL", 9).with("SAVE", whole.display()).succeeds();
    let mut job = job.with("SAVE", parts.display());
    for (servers, until) in [(3, 3), (1, 6), (2, 9)] {
        job.on(&[2, servers]).with("SERVERS", servers).with("UNTIL", until).succeeds();
        job = job.with("RESUME", parts.display());
    }
    let bytes = fs::read(whole).unwrap();
    assert!(bytes == fs::read(parts).unwrap());
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.tensor("optimizer/moment2/t").unwrap().shape(), [ROWS, 2]);
}

#[test]
fn a_checkpoint_that_does_not_fit_is_named_on_every_rank() {
    let job = job().with("UNTIL", 1);
    let folder = tempfile::tempdir().unwrap();
    let [good, bad] = ["good", "bad"].map(|name| folder.path().join(name));
    job.with("SAVE", good.display()).succeeds();
    for (change, words) in [
        ("optimizer", "its optimizer is \"adam\": expected \"sgd\""),
        ("shape", "its \"w\" is [5000] of F32: expected [50, 100]"),
        ("fewer", "which is not registered"),
        ("more", "it lacks \"large\""),
    ] {
        job.with("RESUME", good.display()).with("CHANGE", change).fails_with(&["good\": ", words]);
    }
    let job = job.with("RESUME", bad.display());
    let bytes = fs::read(good).unwrap();
    job.fails_with(&["cannot resume from", "No such file"]);
    let version = bytes.windows(12).position(|text| text == b"version\":\"1\"").unwrap() + 10;
    let later = [&bytes[..version], b"2", &bytes[version + 1..]].concat();
    for (bytes, words) in [
        (&bytes[..bytes.len() - 1], "it is truncated"),
        (&bytes[..20], "its header claims"),
        (&later, "its tierce.version is \"2\": this release reads 1"),
        (b"\x02\0\0\0\0\0\0\0{}", "its metadata lacks \"tierce.format\""),
    ] {
        fs::write(&bad, bytes).unwrap();
        job.fails_with(&["bad\": ", words]);
    }
}

#[test]
fn a_kill_in_the_middle_of_a_save_leaves_the_last_checkpoint_whole() {
    let job = job().with("CHANGE", "more");
    let folder = tempfile::tempdir().unwrap();
    let [saved, partial] = ["saved", ".saved.partial"].map(|name| folder.path().join(name));
    let job = job.with("SAVE", saved.display());
    let ranks = job.with("UNTIL", 1_000_000).start();
    eventually("a second save", || {
        ranks[2].signal(Signal::STOP);
        let is_saving = saved.exists() && fs::metadata(&partial).is_ok_and(|file| file.len() > 0);
        ranks[2].signal(if is_saving { Signal::KILL } else { Signal::CONT });
        is_saving.then_some(())
    });
    drop(ranks);
    job.again().with("RESUME", saved.display()).with("UNTIL", 0).succeeds();
}

#[test]
fn a_save_that_fails_leaves_the_job_running() {
    let job = Job::of(|ctx| {
        train(&ctx, setup(ADAM), |trainer, _| {
            let message = trainer.save(given("SAVE"), 0).unwrap_err().to_string();
            assert!(
                message.contains("rank 2 cannot save") && message.contains("too large"),
                "{message}"
            );
            pulled(trainer, "w").map(drop)
        })
    });
    let folder = tempfile::tempdir().unwrap();
    let limited = job.dealt(&[0, 1, 2, 3]).after_shell("ulimit -f 64");
    limited.with("SAVE", folder.path().join("saved").display()).succeeds();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
