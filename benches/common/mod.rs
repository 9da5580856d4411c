//! How the benchmarks of the training layers measure.

use std::time::Instant;
use tierce::{HeterParallelContext, ReduceOp, Result};

pub fn peak_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next());
    kib.and_then(|kib| kib.parse().ok()).unwrap_or_default()
}

/// The median of the slowest rank's times, in seconds, after one turn to warm up.
pub fn median(
    ranks: &HeterParallelContext,
    turns: usize,
    mut work: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let mut times = vec![0.0; turns + 1];
    for time in &mut times {
        ranks.barrier()?;
        let start = Instant::now();
        work()?;
        *time = start.elapsed().as_secs_f64();
    }
    ranks.all_reduce(&mut times, ReduceOp::Max)?;
    times[1..].sort_by(f64::total_cmp);
    Ok(times[1 + turns / 2])
}
