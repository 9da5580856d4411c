//! Hybrid parallelism: layers are shared among stages, their columns among shards, and the batch
//! among the copies of all that.

use crate::{
    REPORT_EVERY, Run,
    data::{BATCH, Rows},
    model::RATE,
    stage::Stage,
};
use anyhow::Result;
use clap::Args;
use tierce::{Axis, Grid, GridShape, HeterParallelContext, Pipeline, ReduceOp};

#[derive(Args)]
pub struct Flags {
    /// How many stages share the four layers
    #[arg(long)]
    stages: usize,
    /// How many ranks share each layer's columns; the ranks left over copy the model
    #[arg(long, default_value_t = 1)]
    shards: usize,
    /// How many parts each copy cuts its share of a batch into
    #[arg(long)]
    micro_batches: usize,
}

pub fn train(run: &Run, &Flags { stages, shards, micro_batches }: &Flags) -> Result<()> {
    let ctx = HeterParallelContext::from_env()?;
    let rows = Rows::all()?;
    let copies = (ctx.world_size() / stages.saturating_mul(shards).max(1)).max(1);
    let grid = Grid::new(&ctx, GridShape::new(copies, stages, shards))?;
    let mut pipeline = Pipeline::new(&grid)?;
    let mut model = run.first_model(ctx.rank())?;
    model.weights.iter_mut().try_for_each(|weights| ctx.broadcast(weights, 0))?;
    let mut stage = Stage::new(&grid, &model);
    let copy = grid.coordinate(Axis::Data);

    for step in 0..run.steps {
        let share = |part| rows.share(step, copy * micro_batches + part, copies * micro_batches);
        let mut loss = 0.0;
        pipeline.train(
            micro_batches,
            &mut stage,
            |_| Ok(RATE),
            |stage, part, input| Ok(stage.forward(&share(part)?, input)?),
            |stage, part, kept, above| {
                // With this weight, the mean over copies is the mean over rows.
                let weight = copies as f64 / BATCH as f64;
                Ok(stage.backward(kept, above, (&share(part)?, weight, &mut loss))?)
            },
            |stage, rate| {
                stage.descend(rate);
                Ok(())
            },
        )?;

        if (step + 1).is_multiple_of(REPORT_EVERY) || step + 1 == run.steps {
            let test = rows.test()?;
            let mut accuracy = 0.0;
            pipeline.evaluate(1, |_, input| {
                let (output, kept) = stage.forward(&test, input)?;
                accuracy = stage.accuracy(&kept, &test)?;
                Ok(output)
            })?;
            // Only the last stage knows these.
            let mut both = [loss, accuracy];
            grid.along(Axis::Pipeline).broadcast(&mut both, stages - 1)?;
            grid.along(Axis::Data).all_reduce(&mut both, ReduceOp::Avg)?;
            if ctx.rank() == 0 {
                let [loss, accuracy] = both;
                println!(
                    "step {}/{}: loss {loss:.4}, accuracy {accuracy:.1}%",
                    step + 1,
                    run.steps
                );
            }
        }
    }
    let model = stage.gather()?;
    if ctx.rank() == 0 { run.conclude(&model) } else { Ok(()) }
}
