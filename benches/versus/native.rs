//! Times tierce's calls by the method that `versus.py` describes.
//!
//! Start it on every rank with arguments of the form `CALL:BYTES:TURNS`. It prints one line of JSON
//! for each. `versus.py --before` builds this file against earlier commits, so it must stand alone
//! and use only calls that they have.

use std::{env, error::Error, time::Instant};
use tierce::{HeterParallelContext, ReduceOp, Result};

const WARM_UP: usize = 2;
const SMALL_BYTES: usize = 64 << 10;
const SMALL_BATCH: usize = 20;
const BUCKETS: usize = 16;
/// Inputs repeat after this many elements.
const PERIOD: usize = 7;
/// An output starts with this value, so that a call which fails to write it is noticed.
const UNWRITTEN: f32 = 99.0;

#[derive(Clone, Copy)]
enum Call {
    AllReduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    SendRecv,
    /// Each rank sends three quarters of its buffer to the opposite rank, and spreads the rest.
    Skewed,
    /// The buffer is reduced in parts, all of which start before any is waited for.
    Buckets,
}

impl Call {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "all_reduce" => Self::AllReduce,
            "broadcast" => Self::Broadcast,
            "all_gather" => Self::AllGather,
            "reduce_scatter" => Self::ReduceScatter,
            "all_to_all" => Self::AllToAll,
            "send_recv" => Self::SendRecv,
            "skewed" => Self::Skewed,
            "buckets" => Self::Buckets,
            _ => return None,
        })
    }
}

/// Gives an element of a rank's input. The rank is squared because, with a linear shift, seven
/// ranks would sum to zero everywhere.
fn value(rank: usize, i: usize) -> f32 {
    ((i + rank * rank) % PERIOD) as f32 - 3.0
}

/// Gives the position at which the part for rank `to` starts, in the skewed input of rank `from`.
fn skewed_start(from: usize, to: usize, world: usize, share: usize) -> usize {
    let is_past_opposite = to + from >= world;
    share / 4 * (to + if is_past_opposite { 3 * world } else { 0 })
}

/// One rank's part in a call of one size.
struct Work {
    call: Call,
    rank: usize,
    world: usize,
    next: usize,
    previous: usize,
    /// The number of elements for each rank, where the buffer is divided evenly.
    share: usize,
    /// This is empty for a call that works in place.
    input: Vec<f32>,
    /// What the output holds before each call.
    initial: Vec<f32>,
    skewed_starts: Vec<usize>,
    skewed_counts: Vec<usize>,
    /// The sum of all ranks' inputs, over one period.
    sums: [f32; PERIOD],
}

impl Work {
    fn new(ctx: &HeterParallelContext, call: Call, bytes: usize) -> Self {
        let rank = ctx.rank();
        let world = ctx.world_size();
        let count = bytes / size_of::<f32>();
        let share = (count / world).max(1);
        let input_len = match call {
            Call::AllReduce | Call::Broadcast | Call::Buckets => 0,
            Call::AllGather => share,
            Call::ReduceScatter | Call::AllToAll | Call::Skewed => share * world,
            Call::SendRecv => count,
        };
        let output_len = match call {
            Call::AllReduce | Call::Broadcast | Call::Buckets | Call::SendRecv => count,
            Call::ReduceScatter => share,
            Call::AllGather | Call::AllToAll | Call::Skewed => share * world,
        };
        let values = |len| (0..len).map(|i| value(rank, i)).collect();
        let skewed_starts: Vec<_> =
            (0..=world).map(|to| skewed_start(rank, to, world, share)).collect();
        Self {
            call,
            rank,
            world,
            next: (rank + 1) % world,
            previous: (rank + world - 1) % world,
            share,
            input: values(input_len),
            initial: if input_len == 0 { values(output_len) } else { vec![UNWRITTEN; output_len] },
            skewed_counts: skewed_starts.windows(2).map(|pair| pair[1] - pair[0]).collect(),
            skewed_starts,
            sums: std::array::from_fn(|i| (0..world).map(|rank| value(rank, i)).sum()),
        }
    }

    fn run(&self, ctx: &HeterParallelContext, output: &mut [f32]) -> Result<()> {
        let input = &self.input;
        match self.call {
            Call::AllReduce => ctx.all_reduce(output, ReduceOp::Sum),
            Call::Broadcast => ctx.broadcast(output, 0),
            Call::AllGather => ctx.all_gather(input, output),
            Call::ReduceScatter => ctx.reduce_scatter(input, output, ReduceOp::Sum),
            Call::AllToAll => ctx.all_to_all(input, output),
            Call::SendRecv => ctx.send_recv(input, self.next, output, self.previous),
            Call::Skewed => {
                ctx.all_to_all_varying(input, output, &self.skewed_counts, &self.skewed_counts)
            }
            Call::Buckets => ctx.scope(|scope| {
                let parts = output.chunks_mut(self.initial.len() / BUCKETS);
                let started: Vec<_> =
                    parts.map(|part| scope.start_all_reduce(part, ReduceOp::Sum)).collect();
                for call in started {
                    call.wait()?;
                }
                Ok(())
            }),
        }
    }

    fn expected(&self, i: usize) -> f32 {
        let Self { rank, world, share, .. } = *self;
        match self.call {
            Call::AllReduce | Call::Buckets => self.sums[i % PERIOD],
            Call::Broadcast => value(0, i),
            Call::AllGather => value(i / share, i % share),
            Call::ReduceScatter => self.sums[(rank * share + i) % PERIOD],
            Call::AllToAll => value(i / share, rank * share + i % share),
            Call::SendRecv => value(self.previous, i),
            Call::Skewed => {
                let from = self.skewed_starts.partition_point(|&start| start <= i) - 1;
                value(from, skewed_start(from, rank, world, share) + i - self.skewed_starts[from])
            }
        }
    }

    /// Counts the wrong elements in a batch of outputs. A NaN counts as wrong.
    fn count_wrong(&self, outputs: &[f32]) -> usize {
        // The sums are whole numbers, which `int8` can only come near.
        let is_int8 = env::var("TIERCE_WIRE").is_ok_and(|wire| wire.starts_with("int8"));
        let tolerance = if is_int8 { 0.4 } else { 0.0 };
        let is_right =
            |i: usize| (outputs[i] - self.expected(i % self.initial.len())).abs() <= tolerance;
        (0..outputs.len()).filter(|&i| !is_right(i)).count()
    }
}

struct Measurement {
    time_us: f64,
    wrong: i64,
}

fn measure(
    ctx: &HeterParallelContext,
    call: Call,
    bytes: usize,
    turns: usize,
) -> Result<Measurement> {
    let work = Work::new(ctx, call, bytes);
    let len = work.initial.len();
    let batch = if bytes <= SMALL_BYTES { SMALL_BATCH } else { 1 };
    let mut outputs = vec![0.0; len * batch];
    let mut seconds = Vec::new();
    for _ in 0..WARM_UP + turns {
        for output in outputs.chunks_mut(len) {
            output.copy_from_slice(&work.initial);
        }
        ctx.barrier()?;
        let began = Instant::now();
        for output in outputs.chunks_mut(len) {
            work.run(ctx, output)?;
        }
        seconds.push(began.elapsed().as_secs_f64() / batch as f64);
        ctx.barrier()?;
    }

    let mut wrong = [work.count_wrong(&outputs) as i64];
    let slowest = &mut seconds[WARM_UP..];
    ctx.all_reduce(slowest, ReduceOp::Max)?;
    ctx.all_reduce(&mut wrong[..], ReduceOp::Sum)?;
    slowest.sort_by(f64::total_cmp);
    Ok(Measurement { time_us: slowest[turns / 2] * 1e6, wrong: wrong[0] })
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let ctx = HeterParallelContext::from_env()?;
    // `cargo bench` adds an option of its own.
    for case in env::args().skip(1).filter(|argument| argument != "--bench") {
        let [name, bytes, turns] = case.split(':').collect::<Vec<_>>()[..] else {
            return Err(format!("expected CALL:BYTES:TURNS, not {case}").into());
        };
        let call = Call::named(name).ok_or_else(|| format!("there is no call named {name}"))?;
        let Measurement { time_us, wrong } = measure(&ctx, call, bytes.parse()?, turns.parse()?)?;
        if ctx.rank() == 0 {
            println!(
                r#"{{"call": "{name}", "bytes": {bytes}, "time_us": {time_us:.3}, "wrong": {wrong}}}"#
            );
        }
    }
    Ok(())
}
