//! Data parallelism: each rank takes a share of the batch, and the gradients are averaged.

use crate::{
    REPORT_EVERY, Run,
    data::{BATCH, Rows},
    model::{Model, RATE, parameters},
};
use anyhow::{Result, ensure};
use tierce::{ErrorKind, GradientBuckets, HeterParallelContext, ReduceOp};

/// What every rank must hold alike.
struct State {
    /// It is `None` on a newcomer, until that has been sent the state.
    step: Option<u64>,
    model: Model,
}

pub fn train(run: &Run, survive: bool) -> Result<()> {
    let mut ctx = HeterParallelContext::from_env()?;
    let rows = Rows::all()?;
    let is_newcomer = std::env::var_os("TIERCE_JOIN").is_some_and(|nodes| !nodes.is_empty());
    let mut state =
        State { step: (!is_newcomer).then_some(0), model: run.first_model(ctx.rank())? };
    loop {
        let news = match train_with(&ctx, &rows, &mut state, run.steps, survive) {
            Ok(None) => break,
            Ok(Some(larger)) => {
                ctx = larger;
                format!("newcomers have joined; going on with {} ranks", ctx.world_size())
            }
            Err(error)
                if survive
                    && error.downcast_ref().map(tierce::Error::kind)
                        == Some(ErrorKind::RankLost) =>
            {
                ctx = ctx.shrink()?;
                format!("{error}; going on with ranks {:?}", ctx.parent_ranks())
            }
            Err(error) => return Err(error),
        };
        if ctx.rank() == 0 {
            println!("{news}");
        }
    }
    if ctx.rank() == 0 { run.conclude(&state.model) } else { Ok(()) }
}

/// Trains to the end, or returns a larger context once newcomers have joined.
fn train_with(
    ctx: &HeterParallelContext,
    rows: &Rows,
    State { step, model }: &mut State,
    steps: u64,
    admits_newcomers: bool,
) -> Result<Option<HeterParallelContext>> {
    let gradients = parameters().map(|(name, shape)| (name, vec![0f32; shape.iter().product()]));
    let mut buckets = GradientBuckets::new(ctx, gradients)?;

    // Rank 0's state counts: at the start, for newcomers, and after a loss, when the ranks may be a step
    // apart. A broadcast that fails leaves its buffer unspecified, so it goes into a copy.
    let mut state = ([step.unwrap_or(u64::MAX)], model.weights.clone(), model.velocities.clone());
    ctx.broadcast(&mut state.0, 0)?;
    buckets.broadcast(&mut state.1)?;
    buckets.broadcast(&mut state.2)?;
    ensure!(state.0 != [u64::MAX], "every rank that had the model has been lost");
    let step = step.insert(state.0[0]);
    model.weights = state.1;
    model.velocities = state.2;

    while *step < steps {
        if admits_newcomers && let Some(larger) = ctx.grow()? {
            return Ok(Some(larger));
        }
        // With this weight, the mean over ranks is the mean over rows, however they are shared.
        let share = rows.share(*step, ctx.rank(), ctx.world_size())?;
        let (loss, gradients) = model.backward(&share, ctx.world_size() as f64 / BATCH as f64)?;
        for (parameter, gradient) in gradients.iter().enumerate().rev() {
            buckets.gradient_mut(parameter)?.copy_from_slice(gradient);
            buckets.mark_ready(parameter)?;
        }
        for (parameter, mean) in buckets.finish()?.into_iter().enumerate() {
            mean.into_iter().for_each(|mean| model.descend(parameter, mean, RATE));
        }
        *step += 1;

        if step.is_multiple_of(REPORT_EVERY) || *step == steps {
            let mut loss = [loss];
            ctx.all_reduce(&mut loss, ReduceOp::Avg)?;
            if ctx.rank() == 0 {
                let accuracy = model.accuracy(&rows.test()?)?;
                println!("step {step}/{steps}: loss {:.4}, accuracy {accuracy:.1}%", loss[0]);
            }
        }
    }
    Ok(None)
}
