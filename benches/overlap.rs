//! How much of the communication gradient buckets hide behind a backward pass that takes as long.
//! Start it on every rank of a job.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};
use tierce::{GradientBuckets, HeterParallelContext, ReduceOp, Result};

const BUCKETS: usize = 10;
const BUCKET_BYTES: usize = 4 << 20;

fn main() -> Result<()> {
    let ctx = HeterParallelContext::from_env()?;
    let gradients =
        (0..BUCKETS).map(|i| (i.to_string(), vec![0f32; BUCKET_BYTES / size_of::<f32>()]));
    let mut buckets = GradientBuckets::with_bucket_bytes(&ctx, gradients, BUCKET_BYTES)?;
    // The median of the slowest rank's times, in seconds, after two steps to warm up.
    let mut step = |backward: f64| -> Result<f64> {
        let mut times = [0.0; 7];
        for time in &mut times {
            ctx.barrier()?;
            let start = Instant::now();
            for parameter in (0..BUCKETS).rev() {
                sleep(Duration::from_secs_f64(backward / BUCKETS as f64));
                buckets.gradient_mut(parameter)?;
                buckets.mark_ready(parameter)?;
            }
            buckets.finish()?;
            *time = start.elapsed().as_secs_f64();
        }
        ctx.all_reduce(&mut times, ReduceOp::Max)?;
        times[2..].sort_by(f64::total_cmp);
        Ok(times[4])
    };
    let alone = step(0.0)?;
    let together = step(alone)?;
    if ctx.rank() == 0 {
        let hidden = 100.0 * (2.0 - together / alone);
        println!(
            "communication {alone:.3} s, with the backward pass {together:.3} s: {hidden:.0}% hidden"
        );
    }
    Ok(())
}
