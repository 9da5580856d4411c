//! Parameter servers and replicas.

mod checkpoints;
mod failures;
mod replicas;
mod results;

use crate::harness::given;
use tierce::{
    Fill, HeterParallelContext, Optimizer, Parameter, Result, ServerSetup, Synchrony, Trainer,
};

/// Enough for a block on each server.
const LEN: usize = 5000;
const ROWS: usize = 3000;

/// A dense `w` of zeros and a drawn table `t`, with two servers unless `SERVERS` says otherwise,
/// in the mode that `MODE` names.
fn setup(optimizer: Optimizer) -> ServerSetup {
    let table =
        Parameter::table("t", ROWS, 2).filled(Fill::Normal { mean: 0.0, deviation: 1.0, seed: 3 });
    let servers = given("SERVERS").parse().unwrap_or(2);
    let mut setup = ServerSetup::new(servers, [Parameter::dense("w", &[LEN]), table], optimizer);
    setup.synchrony = match &*given("MODE") {
        "async" => Synchrony::Async,
        "half-async" => Synchrony::HalfAsync,
        _ => Synchrony::Sync,
    };
    setup
}

/// Runs `body` on the trainers, with a context of those, and closes them.
fn train(
    ctx: &HeterParallelContext,
    setup: ServerSetup,
    body: impl FnOnce(&Trainer, &HeterParallelContext) -> Result<()>,
) -> Result<()> {
    let Some(trainer) = setup.train_or_serve(ctx)? else { return Ok(()) };
    body(&trainer, &ctx.group(&(0..trainer.count()).collect::<Vec<_>>())?)?;
    trainer.close()
}

fn pulled(trainer: &Trainer, name: &str) -> Result<Vec<f32>> {
    let mut values = vec![0.0; if name == "t" { 2 * ROWS } else { LEN }];
    trainer.pull(name, &mut values).map(|()| values)
}

/// Whole numbers that depend on the place.
fn ramp(factor: f32) -> Vec<f32> {
    (0..LEN).map(|place| factor * (place % 7 + 1) as f32).collect()
}
