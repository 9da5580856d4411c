//! Data parallelism: each rank takes a share of the batch, and the gradients are averaged.

use crate::{
    REPORT_EVERY, Run,
    data::{BATCH, Rows},
    model::{Model, RATE, parameters},
};
use anyhow::Result;
use tierce::{ErrorKind, GradientBuckets, HeterParallelContext, ReduceOp};

pub fn train(run: &Run, survive: bool) -> Result<()> {
    let mut ctx = HeterParallelContext::from_env()?;
    let rows = Rows::all()?;
    let mut step = 0;
    let mut model = run.first_model(ctx.rank())?;
    while let Err(error) = train_with(&ctx, &rows, &mut model, &mut step, run.steps) {
        let kind = error.downcast_ref().map(tierce::Error::kind);
        if !survive || kind != Some(ErrorKind::RankLost) {
            return Err(error);
        }
        ctx = ctx.shrink()?;
        if ctx.rank() == 0 {
            println!("{error}; going on with ranks {:?}", ctx.parent_ranks());
        }
    }
    if ctx.rank() == 0 { run.conclude(&model) } else { Ok(()) }
}

fn train_with(
    ctx: &HeterParallelContext,
    rows: &Rows,
    model: &mut Model,
    step: &mut u64,
    steps: u64,
) -> Result<()> {
    let gradients = parameters().map(|(name, shape)| (name, vec![0f32; shape.iter().product()]));
    let mut buckets = GradientBuckets::new(ctx, gradients)?;

    // Rank 0's state counts: at the start, and after a loss, when the ranks may be a step apart.
    // A broadcast that fails leaves its buffer unspecified, so it goes into a copy.
    let mut state = ([*step], model.weights.clone(), model.velocities.clone());
    ctx.broadcast(&mut state.0, 0)?;
    buckets.broadcast(&mut state.1)?;
    buckets.broadcast(&mut state.2)?;
    ([*step], model.weights, model.velocities) = state;

    while *step < steps {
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
    Ok(())
}
