//! A pipeline of all ranks, whose stages sleep: how close a step comes to the best that its schedule
//! allows. Start it on every rank of a job, with `MICRO_BATCHES BYTES MILLISECONDS`. A forward sleeps
//! that long, and a backward twice as long. With 0, it gives the executor's own cost.

mod common;

use common::{median, peak_kib};
use std::time::{Duration, Instant};
use tierce::{Activation, Grid, GridShape, HeterParallelContext, Pipeline, ReduceOp, Result};

/// The length of a one-forward-one-backward step, in which a result takes `transfer` to arrive.
fn ideal(stages: usize, count: usize, [forward, backward]: [f64; 2], transfer: f64) -> f64 {
    // When each stage ends each of its forwards, and each of its backwards.
    let mut ends: Vec<[Vec<f64>; 2]> = vec![Default::default(); stages];
    while ends[0][1].len() < count {
        for stage in 0..stages {
            let [forwards, backwards] = ends[stage].each_ref().map(Vec::len);
            let (kind, from, cost) = if forwards < count.min(backwards + stages - stage) {
                (0, stage.wrapping_sub(1), forward)
            } else {
                (1, stage + 1, backward)
            };
            let number = ends[stage][kind].len();
            let input =
                ends.get(from).map_or(Some(0.0), |from| Some(from[kind].get(number)? + transfer));
            if let Some(input) = input.filter(|_| number < count) {
                let free =
                    ends[stage].iter().filter_map(|each| each.last()).fold(input, |a, &b| a.max(b));
                ends[stage][kind].push(free + cost);
            }
        }
    }
    ends[0][1][count - 1]
}

fn main() -> Result<()> {
    let given = |place, default| {
        std::env::args().nth(place).and_then(|n| n.parse().ok()).unwrap_or(default)
    };
    let count = given(1, 8);
    let len = given(2, 4096) / size_of::<f32>();
    let pause = given(3, 10) as u64;
    let ctx = HeterParallelContext::from_env()?;
    let stages = ctx.world_size();
    let mut message = vec![0f32; len];
    let grid = Grid::new(&ctx, GridShape::new(1, stages, 1))?;
    let mut pipeline = Pipeline::new(&grid)?;
    let transfer = median(&ctx, 9, || match ctx.rank() {
        0 if stages > 1 => ctx.send(&message, 1),
        1 => ctx.recv(&mut message, 0),
        _ => Ok(()),
    })?;

    // Sleeps overshoot, so the time in the closures is measured too.
    let mut busy = [0.0; 2];
    let turns = 7;
    let work = |busy: &mut f64, pause, input: Option<_>| {
        let start = Instant::now();
        std::thread::sleep(Duration::from_millis(pause));
        let output = input.unwrap_or_else(|| Activation::new(&[len], vec![1f32; len]));
        *busy += start.elapsed().as_secs_f64() / ((turns + 1) * count) as f64;
        Some(output)
    };
    let step = median(&ctx, turns, || {
        let [forward, backward] = &mut busy;
        pipeline.train(
            count,
            &mut [[0f32]],
            |_| Ok(()),
            |_, _, input| Ok((work(forward, pause, input), vec![1f32; len])),
            |_, _, _kept, above| Ok(work(backward, 2 * pause, above)),
            |_, ()| Ok(()),
        )
    })?;
    let mut peak = [peak_kib()];
    ctx.all_reduce(&mut busy, ReduceOp::Avg).and(ctx.all_reduce(&mut peak, ReduceOp::Max))?;
    if ctx.rank() == 0 {
        let idle = 1.0 - (busy[0] + busy[1]) * count as f64 / step;
        let least = (stages - 1) as f64 / (count + stages - 1) as f64;
        let over = step / ideal(stages, count, busy, transfer) - 1.0;
        println!("a step takes {:.2} ms, with a peak of {} KiB a rank", step * 1e3, peak[0]);
        if pause == 0 {
            println!(
                "that is {:.1} µs for each forward and each backward",
                step * 5e5 / count as f64
            );
        } else {
            println!("it is {:.1}% idle, where the least is {:.1}%", 100.0 * idle, 100.0 * least);
            println!(
                "it is {:+.1}% from its schedule with transfers of {:.2} ms",
                100.0 * over,
                transfer * 1e3
            );
        }
    }
    Ok(())
}
