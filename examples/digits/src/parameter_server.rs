//! Parameter servers: the last ranks hold the weights and run the optimizer.

use crate::{
    REPORT_EVERY, Run,
    data::{BATCH, Rows},
    model::{MOMENTUM, Model, RATE, parameters},
};
use anyhow::Result;
use clap::{Args, ValueEnum};
use tierce::{
    BoxError, Fill, Gradient, HeterParallelContext, Optimizer, Parameter, Replicas, ServerSetup,
    Synchrony, Trainer,
};

#[derive(Args)]
pub struct Flags {
    /// How many of the last ranks are servers [default: as the launcher says, or 1]
    #[arg(long)]
    servers: Option<usize>,
    /// When trainers wait
    #[arg(long, value_enum, ignore_case = true, default_value = "sync")]
    sync: Mode,
    /// How many replicas each trainer runs; sync mode refuses more than one
    #[arg(long, default_value_t = 1)]
    replicas: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mode {
    Sync,
    Async,
    HalfAsync,
}

/// The learning rate of each step.
type Rate = fn(u64) -> f32;

const USUAL: (Optimizer, Rate) =
    (Optimizer::Momentum { momentum: MOMENTUM, nesterov: false }, |_| RATE);
/// Much momentum would amplify the error of stale gradients.
const GENTLE: (Optimizer, Rate) =
    (Optimizer::Adam { betas: (0.5, 0.999), epsilon: 1e-8 }, |step| {
        0.004 / (1.0 + step as f32 / 50.0)
    });

pub fn train(run: &Run, flags: &Flags) -> Result<()> {
    let ctx = HeterParallelContext::from_env()?;
    let (synchrony, (optimizer, rate)) = match flags.sync {
        Mode::Sync => (Synchrony::Sync, USUAL),
        Mode::Async => (Synchrony::Async, GENTLE),
        Mode::HalfAsync => (Synchrony::HalfAsync, GENTLE),
    };
    let first = parameters().zip(run.first_model(ctx.rank())?.weights);
    let held =
        first.map(|((name, shape), v)| Parameter::dense(name, &shape).filled(Fill::Values(v)));
    let servers = flags.servers.or(ctx.server_count()).unwrap_or(1);
    let mut setup = ServerSetup::new(servers, held, optimizer);
    setup.synchrony = synchrony;
    let Some(trainer) = setup.train_or_serve(&ctx)? else { return Ok(()) };
    let trainers = ctx.group(&(0..trainer.count()).collect::<Vec<_>>())?;

    let replicas = flags.replicas;
    let is_first = trainer.index() == 0;
    let report = |step: u64, loss: f32| {
        if is_first && (step.is_multiple_of(REPORT_EVERY) || step == run.steps) {
            println!("step {step}/{}: loss {loss:.4} on this trainer's rows", run.steps);
        }
    };
    if replicas == 1 {
        let mut step = replica(0, 1, rate)?;
        for done in 1..=run.steps {
            report(done, step(&trainer).map_err(anyhow::Error::from_boxed)?);
        }
    } else {
        let mut all =
            Replicas::start(&trainer, replicas, move |i| Ok(replica(i, replicas, rate)?))?;
        for done in 1..=run.steps {
            report(done, all.step()?);
        }
        all.stop()?;
    }

    trainer.flush()?;
    trainers.barrier()?;
    let model = pull(&trainer)?;
    trainer.close()?;
    if is_first { run.conclude(&model) } else { Ok(()) }
}

fn pull(trainer: &Trainer) -> Result<Model> {
    let pulled = trainer.pull_dense()?;
    let weights = parameters().map(|(name, _)| Ok(pulled.get(&name)?.to_vec()));
    weights.collect::<Result<_>>().map(Model::new)
}

/// The training step of one of a trainer's replicas, which gives its loss.
fn replica(
    index: usize,
    replicas: usize,
    rate: Rate,
) -> Result<impl FnMut(&Trainer) -> Result<f32, BoxError> + use<>> {
    let rows = Rows::all()?;
    let mut step = 0;
    let names: Vec<_> = parameters().map(|(name, _)| name).collect();
    Ok(move |trainer: &Trainer| {
        // With this weight, the mean over all replicas is the mean over rows.
        let parts = trainer.count() * replicas;
        let share = rows.share(step, trainer.index() * replicas + index, parts)?;
        let (loss, gradients) = pull(trainer)?.backward(&share, parts as f64 / BATCH as f64)?;
        let named =
            names.iter().zip(&gradients).map(|(name, values)| Gradient::dense(name, values));
        trainer.push(rate(step), &named.collect::<Vec<_>>())?;
        step += 1;
        Ok(loss)
    })
}
