//! One rank of `tierce bench`.

use crate::bytes;
use clap::Args;
use serde::Serialize;
use std::{
    error::Error,
    ffi::OsString,
    io::{self, Write},
    time::Instant,
};
use tierce::{HeterParallelContext, ReduceOp};

const WARM_UP_TURNS: usize = 2;
/// Calls on small buffers are timed in batches, since reading the clock would be much of one.
const SMALL_BYTES: usize = 64 << 10;
const SMALL_BATCH: usize = 20;
/// The inputs repeat after this many elements. It is prime, so a misplaced piece shows.
const PERIOD: usize = 251;

#[derive(Args)]
pub struct Sweep {
    /// The first size
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "8", value_parser = bytes::parse)]
    min_bytes: usize,
    /// The last size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "64M", value_parser = bytes::parse)]
    max_bytes: usize,
    /// The ratio of each size to the one before
    #[arg(short, long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(2..))]
    factor: u32,
    /// Timed turns at each size; the median counts
    #[arg(short, long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    iters: u32,
    /// Print one JSON object for each size, a line each
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    count: usize,
    time_us: f64,
    /// Gigabytes of the buffer a second.
    algbw_gbps: f64,
    /// The same, times `2(n − 1)/n`: what each rank of a flat ring would have to send.
    busbw_gbps: f64,
    wrong: u64,
}

fn input(rank: usize, position: usize) -> f32 {
    ((position + rank * rank) % PERIOD) as f32 - 125.0
}

impl Sweep {
    pub fn check(&self) -> Result<(), String> {
        let Self { min_bytes, max_bytes, .. } = self;
        if min_bytes > max_bytes {
            return Err(format!(
                "--min-bytes is {min_bytes}: expected at most --max-bytes, which is {max_bytes}"
            ));
        }
        Ok(())
    }

    /// The command line that makes a rank run this sweep.
    pub fn arguments(&self) -> Vec<OsString> {
        let Self { min_bytes, max_bytes, factor, iters, json } = self;
        let line = format!("bench -b {min_bytes} -e {max_bytes} -f {factor} -i {iters}");
        line.split(' ').chain(json.then_some("--json")).map(OsString::from).collect()
    }

    pub fn run(&self) -> Result<(), Box<dyn Error>> {
        let ctx = HeterParallelContext::from_env()?;
        let mut out: Box<dyn Write> =
            if ctx.rank() == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) };
        if !self.json {
            writeln!(
                out,
                "# all_reduce, f32 Sum, in place; ranks: {}, nodes: {}",
                ctx.world_size(),
                ctx.node_count()
            )?;
            writeln!(
                out,
                "#{:>11}{:>12}{:>12}{:>9}{:>9}{:>8}",
                "size", "count", "time", "algbw", "busbw", "wrong"
            )?;
            writeln!(
                out,
                "#{:>11}{:>12}{:>12}{:>9}{:>9}",
                "(B)", "(elements)", "(us)", "(GB/s)", "(GB/s)"
            )?;
        }
        let next = |&bytes: &usize| {
            (bytes < self.max_bytes)
                .then(|| bytes.saturating_mul(self.factor as usize).min(self.max_bytes))
        };
        let mut all_wrong = 0;
        for bytes in std::iter::successors(Some(self.min_bytes), next) {
            let row = self.measure(&ctx, bytes / size_of::<f32>())?;
            let Row { bytes, count, time_us, algbw_gbps, busbw_gbps, wrong } = row;
            match self.json {
                true => writeln!(out, "{}", serde_json::to_string(&row)?)?,
                false => writeln!(
                    out,
                    "{bytes:>12}{count:>12}{time_us:>12.2}{algbw_gbps:>9.2}{busbw_gbps:>9.2}{wrong:>8}"
                )?,
            }
            all_wrong += wrong;
        }
        if all_wrong == 0 { Ok(()) } else { Err(format!("{all_wrong} elements were wrong").into()) }
    }

    /// A turn's time is its slowest rank's. Every turn's result is checked.
    fn measure(&self, ctx: &HeterParallelContext, count: usize) -> Result<Row, Box<dyn Error>> {
        let (bytes, ranks) = (count * size_of::<f32>(), ctx.world_size());
        let batch = if bytes <= SMALL_BYTES { SMALL_BATCH } else { 1 };
        let own: Vec<f32> = (0..PERIOD).map(|i| input(ctx.rank(), i)).collect();
        let sums: Vec<f32> =
            (0..PERIOD).map(|i| (0..ranks).map(|rank| input(rank, i)).sum()).collect();
        let mut data = Vec::new();
        data.try_reserve_exact(count * batch)
            .map_err(|_| format!("there is no memory for {bytes} bytes"))?;
        data.resize(count * batch, 0.0);

        let (mut seconds, mut wrong) = (Vec::new(), [0u64]);
        for _ in 0..WARM_UP_TURNS + self.iters as usize {
            data.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&own[..chunk.len()]));
            ctx.barrier()?;
            let start = Instant::now();
            data.chunks_mut(count).try_for_each(|buffer| ctx.all_reduce(buffer, ReduceOp::Sum))?;
            seconds.push(start.elapsed().as_secs_f64() / batch as f64);
            ctx.barrier()?;
            let errors =
                |chunk: &[f32]| chunk.iter().zip(&sums).filter(|(x, sum)| x != sum).count() as u64;
            wrong[0] += data.chunks(PERIOD).map(errors).sum::<u64>();
        }
        let timed = &mut seconds[WARM_UP_TURNS..];
        ctx.all_reduce(timed, ReduceOp::Max)?;
        ctx.all_reduce(&mut wrong, ReduceOp::Sum)?;
        timed.sort_by(f64::total_cmp);
        let time = timed[timed.len() / 2];
        let algbw_gbps = bytes as f64 / time / 1e9;
        let busbw_gbps = algbw_gbps * 2.0 * (ranks - 1) as f64 / ranks as f64;
        Ok(Row { bytes, count, time_us: time * 1e6, algbw_gbps, busbw_gbps, wrong: wrong[0] })
    }
}
