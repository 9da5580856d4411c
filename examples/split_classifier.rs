//! Trains a classifier whose classes are split over the ranks, and saves it as shards. After
//! `tierce reshard`, it resumes on another number of ranks with the same losses.
//!
//! Usage: `split_classifier SAVE_TO [RESUME_FROM]`. Each run makes 100 steps.

use std::path::{Path, PathBuf};
use tierce::{HeterParallelContext, ReduceOp, Result, Shard};

const FEATURES: usize = 32;
const CLASSES: usize = 250;
const BATCH: usize = 64;
const STEPS: u64 = 100;

/// Made-up data: each class is a cloud around a point of its own.
fn sample(seed: u64) -> ([f32; FEATURES], usize) {
    let mut random = fastrand::Rng::with_seed(seed);
    let class = random.usize(..CLASSES);
    let mut centre = fastrand::Rng::with_seed(!(class as u64));
    (std::array::from_fn(|_| centre.f32() + random.f32() - 1.0), class)
}

/// Gives the loss before the first step, and after the last.
pub fn train(ctx: &HeterParallelContext, to: &Path, from: Option<&Path>) -> Result<[f32; 2]> {
    let rank = ctx.rank();
    let ranks = ctx.world_size();
    let own = Shard::share(CLASSES, rank, ranks);
    let shape = [FEATURES, own.len()];
    let mut first = 0;
    let [mut weight, mut velocity] = [(); 2].map(|()| vec![0f32; FEATURES * own.len()]);
    if let Some(from) = from {
        let shard = Shard::load(from, rank, ranks)?;
        (weight, velocity) = (shard.get("weight", &shape)?, shard.get("velocity", &shape)?);
        first = shard.metadata("step").and_then(|step| step.parse().ok()).unwrap_or(0);
    }

    // A softmax over all ranks' classes needs only its greatest score and its sum from the others.
    let backward = |weight: &[f32], step: u64| -> Result<(f32, Vec<f32>)> {
        let mut loss = 0.0;
        let mut gradient = vec![0.0; weight.len()];
        for (x, class) in (0..BATCH as u64).map(|row| sample(step * BATCH as u64 + row)) {
            let score = |c| x.iter().enumerate().map(|(f, x)| x * weight[f * own.len() + c]).sum();
            let scores: Vec<f32> = (0..own.len()).map(score).collect();
            let mut greatest = [scores.iter().copied().fold(f32::MIN, f32::max)];
            ctx.all_reduce(&mut greatest, ReduceOp::Max)?;
            let right = if own.contains(&class) { scores[class - own.start] } else { 0.0 };
            let mut sums = [scores.iter().map(|score| (score - greatest[0]).exp()).sum(), right];
            ctx.all_reduce(&mut sums, ReduceOp::Sum)?;
            let log_total = greatest[0] + sums[0].ln();
            loss += (log_total - sums[1]) / BATCH as f32;
            for (c, score) in scores.iter().enumerate() {
                let error = (score - log_total).exp() - f32::from(own.start + c == class);
                for (f, x) in x.iter().enumerate() {
                    gradient[f * own.len() + c] += error * x / BATCH as f32;
                }
            }
        }
        Ok((loss, gradient))
    };
    let before = backward(&weight, first)?.0;
    for step in first..first + STEPS {
        let gradient = backward(&weight, step)?.1;
        for ((weight, velocity), gradient) in weight.iter_mut().zip(&mut velocity).zip(gradient) {
            *velocity = 0.9 * *velocity + gradient;
            *weight -= *velocity;
        }
    }

    let mut shard = Shard::new(rank, ranks)?;
    shard.insert("weight", &shape, Some(1), &weight)?;
    shard.insert("velocity", &shape, Some(1), &velocity)?;
    shard.set_metadata("step", first + STEPS)?;
    shard.save(to)?;
    Ok([before, backward(&weight, first + STEPS)?.0])
}

fn main() -> Result<()> {
    let folders: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [to, from @ ..] = &folders[..] else {
        eprintln!("usage: split_classifier SAVE_TO [RESUME_FROM]");
        std::process::exit(2);
    };
    let ctx = HeterParallelContext::from_env()?;
    let [before, after] = train(&ctx, to, from.first().map(PathBuf::as_path))?;
    if ctx.rank() == 0 {
        println!("on {} ranks, the loss goes from {before:.4} to {after:.4}", ctx.world_size());
    }
    Ok(())
}
