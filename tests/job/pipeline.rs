//! The grid and the pipeline.

use crate::{
    gpu::Machine,
    harness::{Job, all_fail_with, given},
};
use rustix::process::Signal;
use std::{error::Error, rc::Rc};
use tierce::{
    Activation, Axis, BoxError, BufferMut, DeviceSlice, Grid, GridShape, HeterParallelContext,
    Pipeline, ReduceOp, Result, Stream,
};

/// As `GRID` says, such as `2,2,1`.
fn grid(ctx: &HeterParallelContext) -> Result<Grid> {
    let degrees: Vec<_> = given("GRID").split(',').map(|degree| degree.parse().unwrap()).collect();
    Grid::new(ctx, GridShape::new(degrees[0], degrees[1], degrees[2]))
}

/// Large and small, alike and different, and once empty.
fn shape_of(micro_batch: usize) -> Vec<usize> {
    [&[2, 3][..], &[3, 2], &[3, 2], &[500, 300], &[500, 300], &[0, 4], &[]][micro_batch % 7].into()
}

/// What a rank gives for a micro-batch.
fn values(rank: usize, micro_batch: usize, sign: f32) -> Vec<f32> {
    let places = 0..shape_of(micro_batch).iter().product();
    places.map(|place: usize| sign * (place + 7 * rank + 100 * micro_batch) as f32).collect()
}

fn check_steps<B: BufferMut<f32> + Send + 'static>(
    (ctx, grid): (&HeterParallelContext, &Grid),
    mut pipeline: Pipeline<f32, B>,
    hold: impl Fn(Vec<f32>) -> Result<B>,
    read: impl Fn(B) -> Result<Vec<f32>>,
) -> Result<()> {
    let (previous, next) = grid.neighbours(Axis::Pipeline);
    let rank = ctx.rank();
    let most = grid.shape().degree(Axis::Pipeline) - grid.coordinate(Axis::Pipeline);
    let pass = |number, input: Option<Activation<B>>, from: Option<usize>, sign| {
        let input = input.map(|input| (input.shape, read(input.data).unwrap()));
        assert!(input == from.map(|from| (shape_of(number), values(from, number, sign))));
        // It fails unless the shards are in the same task.
        let mut task = [sign * (number + 1) as f32];
        grid.along(Axis::Model).all_reduce(&mut task, ReduceOp::Avg)?;
        assert_eq!(task[0], sign * (number + 1) as f32);
        Ok::<_, BoxError>(Some(Activation::new(
            &shape_of(number),
            hold(values(rank, number, sign))?,
        )))
    };
    let mut gradients = [[9.0f32]];
    let live = Rc::new(());
    for count in [1, 2, 16] {
        let mut peak = 0;
        let mut backwards = 0;
        let mut optimized = false;
        pipeline.train(
            count,
            &mut gradients,
            |_| Ok(count),
            |_, number, input| {
                peak = peak.max(Rc::strong_count(&live));
                Ok((pass(number, input, previous, 1.0)?, (number, live.clone())))
            },
            |gradients, number, kept, above| {
                assert_eq!((number, kept.0), (backwards, backwards));
                backwards += 1;
                gradients[0][0] += grid.coordinate(Axis::Data) as f32;
                pass(number, above, next, -1.0)
            },
            |gradients, rate| {
                let mean = (grid.shape().degree(Axis::Data) - 1) as f32 / 2.0;
                assert_eq!((gradients[0][0], rate), (mean * count as f32, count));
                optimized = true;
                Ok(())
            },
        )?;
        assert_eq!((peak, backwards, optimized), (count.min(most), count, true));
        let mut order = Vec::new();
        pipeline.evaluate(count, |number, input| {
            order.push(number);
            pass(number, input, previous, 1.0)
        })?;
        assert!(order.into_iter().eq(0..count));
    }
    Ok(())
}

#[test]
fn activations_of_any_shape_pass_in_order_and_gradients_are_averaged() {
    let job = Job::of(|ctx| {
        let grid = grid(&ctx)?;
        check_steps((&ctx, &grid), Pipeline::new(&grid)?, Ok, Ok)
    });
    job.on(&[4, 4]).with("GRID", "2,2,2").succeeds();
    job.on(&[3, 3]).with("GRID", "1,6,1").succeeds();
    job.on(&[1]).with("GRID", "1,1,1").succeeds();

    let folder = tempfile::tempdir().unwrap();
    job.with("GRID", "2,2,1").with("TIERCE_TRACE", folder.path().display()).succeeds();
    let file = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    for (name, expected) in
        [("learning rate", 3), ("forward", 38), ("backward", 19), ("optimize", 3)]
    {
        assert_eq!(events.iter().filter(|e| e["name"] == name && e["pid"] == 3).count(), expected);
    }
    assert!(events.iter().any(|event| event["args"]["detail"] == "micro-batch 15"));
}

#[test]
fn activations_pass_between_device_buffers() {
    let job = Job::of(|ctx| {
        let grid = grid(&ctx)?;
        let stream = Stream::new(&ctx.device()?)?;
        let pipeline = Pipeline::with_buffers(&grid, |len| DeviceSlice::zeros(&stream, len))?;
        let hold = |values: Vec<f32>| DeviceSlice::from_host(&stream, &values);
        check_steps((&ctx, &grid), pipeline, hold, |data| data.to_vec())
    });
    Machine::new().runs(&job).with("GRID", "1,4,1").succeeds();
}

/// Steps of `COUNT` micro-batches for ever, in which the closure that `FAULT` names goes wrong.
fn faulty() -> Job {
    Job::of(|ctx| {
        let grid = grid(&ctx)?;
        let fault = given("FAULT");
        let mut pipeline = Pipeline::new(&grid)?;
        let work = |task: &str, number: usize| -> Result<_, BoxError> {
            let sizes = match fault.strip_prefix(&format!("{task} {number} ")) {
                Some("fails") => return Err(std::fmt::Error.into()),
                Some("panics") => panic!("out of luck"),
                Some("forgets") => return Ok(None),
                Some("miscounts") => [2, 3],
                _ => [5000, 1],
            };
            grid.along(Axis::Model).barrier()?;
            Ok(Some(Activation::new(&sizes, vec![0f32; 5000])))
        };
        loop {
            let outcome = pipeline.train(
                given("COUNT").parse().unwrap_or(4),
                &mut [[0f32]],
                |_| work("rate", 0),
                |_, number, _| Ok((work("forward", number)?, ())),
                |_, number, (), _| work("backward", number),
                |_, _| work("optimize", 0).map(|_| println!("optimized")),
            );
            let error = outcome.as_ref().err();
            let has_source =
                error.and_then(Error::source).is_some_and(|e| e.is::<std::fmt::Error>());
            assert_eq!(has_source, fault.ends_with("fails"));
            outcome?;
            println!("stepped");
        }
    })
}

#[test]
fn a_closure_that_fails_ends_the_step_on_every_rank_and_is_named() {
    let job = faulty().on(&[4, 4]).with("GRID", "2,2,2");
    for (rank, fault, words) in [
        (0, "rate 0 fails", "learning rate (task 0) of micro-batch 0 failed: an error occurred"),
        (6, "forward 2 panics", "forward (task 25) of micro-batch 2 panicked: out of luck"),
        (1, "backward 3 fails", "backward (task 6) of micro-batch 3 failed"),
        (7, "optimize 0 panics", "optimize (task 31) of micro-batch 3 panicked"),
        (4, "forward 1 forgets", "micro-batch 1 failed: it gave nothing for the next stage"),
        (3, "backward 0 miscounts", "it gave 5000 elements for [2, 3]"),
    ] {
        for (status, text) in
            job.again().with_on(rank, "FAULT", fault).start().into_iter().map(|r| r.end())
        {
            let blame = format!("Aborted [{rank}]: the step was aborted by rank {rank} (");
            assert!(
                status.code() == Some(1) && text.contains(&blame) && text.contains(words),
                "{text}"
            );
            assert!(!text.contains("stepped") && (rank == 7 || !text.contains("optimized")));
        }
    }
}

#[test]
fn a_failure_ends_another_copys_step_before_its_last_micro_batch() {
    let endless = faulty().with("GRID", "2,2,1").with("COUNT", u32::MAX);
    endless.with_on(0, "FAULT", "forward 0 fails").fails_with(&["aborted by rank 0"]);
}

#[test]
fn a_killed_stage_is_named_by_its_rank_in_the_grid() {
    let mut ranks = faulty().on(&[4, 4]).with("GRID", "2,2,2").start();
    ranks[0].await_text("stepped");
    ranks.remove(5).signal(Signal::KILL);
    all_fail_with(ranks, &["RankLost [5]: rank 5 (127.0.0.2:"]);
}

#[test]
fn bad_degrees_and_counts_are_refused_with_the_numbers() {
    let job = faulty().with("GRID", "2,2,1");
    job.with("GRID", "1,3,2")
        .fails_with(&["1 × 3 × 2 (data × pipeline × model) has 6 ranks, but the job has 4"]);
    job.with_on(2, "GRID", "1,4,1").fails_with(&["rank 0 has 2 × 2 × 1", "rank 2 has 1 × 4 × 1"]);
    job.with("COUNT", 0).fails_with(&["there are 0 micro-batches"]);
    job.with_on(3, "COUNT", 0).fails_with(&["on 4 micro-batches where rank 3 has training on 0"]);
}
