//! A rank that dies inside NCCL, after the others have let their streams follow the call.

use super::{Computed, Machine, each_way, mock, needs_mock, succeeds_each_way};
use crate::{
    harness::{Job, Process, all_fail_with, all_succeed, eventually, given},
    table::Memory,
};
use rustix::process::{Signal, getpid, kill_process};
use std::time::Duration;
use tierce::{DeviceSlice, HeterParallelContext, Pending, ReduceOp::Sum, Result};

const LEN: usize = 100_000;

/// A sum that the last rank's device does not reach, and which the compute stream follows.
struct StalledSum {
    compute: Computed,
    data: DeviceSlice<i32>,
    pending: Pending<DeviceSlice<i32>>,
    release: Option<Box<dyn FnOnce()>>,
}

impl StalledSum {
    fn start(ctx: &HeterParallelContext) -> Result<Self> {
        let compute = Computed::on(ctx)?;
        let data = compute.hold(vec![1; LEN])?;
        // The first such call allocates and connects, which may wait for the device.
        ctx.all_reduce(&mut compute.hold(vec![1; LEN])?, Sum)?;
        let is_last = ctx.rank() + 1 == ctx.world_size();
        let release = is_last.then(|| Box::new(compute.stall()) as Box<dyn FnOnce()>);
        let pending = ctx.start_all_reduce(compute.alias(&data), Sum);
        ctx.wait_comm(&compute.0)?;
        Ok(Self { compute, data, pending, release })
    }
}

/// Kills the last of three ranks once all have launched, and checks the two others.
fn lose_a_rank(job: &Job, check: impl Fn(Vec<Process>)) {
    lose_the_last_rank(&job.on(&[3]), check);
}

fn assert_was_ended(rank: Process) {
    let (status, text) = rank.end();
    assert!(status.code() == Some(1) && !text.contains("the sum is"), "{status}: {text}");
    assert!(text.contains("rank 2") && text.contains("ending this process"), "{text}");
}

fn lose_the_last_rank(job: &Job, check: impl Fn(Vec<Process>)) {
    for lazy in each_way() {
        let machine = Machine::new();
        let mut ranks = machine.runs(&job.again()).with("MOCK_GPU_LAZY", lazy).start();
        ranks.iter().for_each(|rank| rank.await_text("launched"));
        ranks.remove(2).signal(Signal::KILL);
        check(ranks);
    }
}

#[test]
fn a_program_that_asks_for_the_outcome_gets_the_error_and_goes_on() {
    let job = Job::of(|ctx| {
        let mut sum = StalledSum::start(&ctx)?;
        println!("launched");
        let error = match ctx.rank() {
            0 => sum.pending.wait().unwrap_err().error,
            _ => ctx.barrier().unwrap_err(),
        };
        assert!(error.kind() == tierce::ErrorKind::RankLost && error.ranks() == [2], "{error}");
        sum.data.copy_from_host(&[3; LEN])?;
        ctx.shrink()?.all_reduce(&mut sum.data, Sum)?;
        assert!(sum.data.to_vec()? == [6; LEN]);
        Ok(())
    });
    lose_a_rank(&job, |ranks| drop(all_succeed(ranks)));
}

#[test]
fn one_error_lets_go_of_the_streams_behind_every_context() {
    let job = Job::of(|ctx| {
        let group = ctx.group(&[0, 1, 2])?;
        let mut data = Computed::on(&ctx)?.hold(vec![0; LEN])?;
        group.all_reduce(&mut data, Sum)?;
        let first = StalledSum::start(&ctx)?;
        data.set_stream(&first.compute.0)?;
        let second = group.start_all_reduce(data, Sum);
        group.wait_comm(&first.compute.0)?;
        println!("launched");
        assert_eq!(first.pending.wait().unwrap_err().error.ranks(), [2]);
        ctx.synchronize_compute(&first.compute.0)?;
        assert_eq!(second.wait().unwrap_err().error.ranks(), [2]);
        Ok(())
    });
    lose_a_rank(&job, |ranks| drop(all_succeed(ranks)));
}

#[test]
fn a_rank_whose_death_nccl_notices_first_is_still_the_one_named() {
    let job = Job::of(|ctx| {
        let sum = StalledSum::start(&ctx)?;
        if ctx.rank() == 1 {
            ctx.recv(&mut [0u8], 0)?;
            mock::<u8, ()>("mock_close_sockets", 0);
            std::thread::sleep(Duration::from_millis(100));
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        ctx.send(&[0u8], 1)?;
        Ok(sum.pending.wait().map(drop)?)
    });
    if !needs_mock() {
        let machine = Machine::new();
        let mut ranks = machine.runs(&job.on(&[2])).start();
        all_fail_with([ranks.remove(0)], &["RankLost [1]"]);
    }
}

#[test]
fn a_program_that_does_not_ask_is_ended_before_it_sees_a_wrong_sum() {
    let job = Job::of(|ctx| {
        let sum = StalledSum::start(&ctx)?;
        println!("launched");
        if ctx.rank() > 0 {
            // Rank 1 aborts its kernel on this error, and that can let rank 0's end.
            return Ok(sum.pending.wait().map(drop)?);
        }
        if given("DROPS_THE_CONTEXT") == "true" {
            drop(ctx);
        }
        println!("the sum is {}", sum.data.to_vec()?[0]);
        Ok(())
    });
    for drops in [false, true] {
        lose_a_rank(&job.with("DROPS_THE_CONTEXT", drops), |mut ranks| {
            all_fail_with(ranks.pop(), &["RankLost [2]"]);
            assert_was_ended(ranks.remove(0));
        });
    }
}

#[test]
fn without_its_last_gate_a_call_would_show_a_wrong_sum() {
    let job = Job::of(|ctx| {
        let sum = StalledSum::start(&ctx)?;
        println!("launched");
        if ctx.rank() > 0 {
            return Ok(sum.pending.wait().map(drop)?);
        }
        println!("the sum is {}", sum.data.to_vec()?[0]);
        Ok(())
    });
    if !needs_mock() {
        lose_a_rank(&job.with_on(0, "MOCK_GPU_IGNORE", "gate:4"), |ranks| {
            ranks[0].await_text("the sum is 1")
        });
    }
}

#[test]
fn with_the_drivers_lock_held_a_lost_rank_still_ends_the_call() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let mut data = compute.hold(vec![1; LEN])?;
        let spare = compute.hold(vec![0u8; 1])?;
        ctx.all_reduce(&mut data, Sum)?;
        let _release = (ctx.rank() == 2).then(|| compute.stall());
        let pending = ctx.start_all_reduce(data, Sum);
        println!("launched");
        // This waits for the call's kernels with the lock held, so only the abort can end it.
        drop(spare);
        assert_eq!(pending.wait().unwrap_err().error.ranks(), [2]);
        ctx.shrink()?.all_reduce(&mut compute.hold(vec![1; LEN])?, Sum)
    });
    for nodes in [&[3][..], &[2, 1], &[1, 1, 1]] {
        lose_the_last_rank(&job.on(nodes), |ranks| drop(all_succeed(ranks)));
    }
}

#[test]
fn between_nodes_and_in_a_message_no_stream_goes_past_a_failure() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let mut data = compute.hold(vec![1; LEN])?;
        ctx.all_reduce(&mut data, Sum)?;
        let _release = (ctx.rank() == 2).then(|| compute.stall());
        let queued = match (&*given("CALL"), ctx.rank()) {
            ("message", 2) => ctx.on_stream().send(&data, 0)?,
            ("message", _) => ctx.on_stream().recv(&mut data, 2)?,
            _ => ctx.on_stream().all_reduce(&mut data, Sum)?,
        };
        println!("launched");
        if ctx.rank() == 0 {
            println!("the sum is {}", data.to_vec()?[0]);
        }
        queued.wait()
    });
    for call in ["collective", "message"] {
        let machine = Machine::new();
        let mut ranks = machine.runs(&job.on(&[2, 1]).with("CALL", call)).start();
        ranks.iter().for_each(|rank| rank.await_text("launched"));
        ranks.remove(2).signal(Signal::KILL);
        all_fail_with(ranks.pop(), &["RankLost [2]"]);
        assert_was_ended(ranks.remove(0));
    }
}

#[test]
fn the_output_of_a_failed_call_reaches_no_rank_through_another_context() {
    let job = Job::of(|ctx| {
        let ranks = |others: [usize; 2]| {
            others.contains(&ctx.rank()).then(|| ctx.group(&others)).transpose()
        };
        let [failing, healthy] = [ranks([0, 2])?, ranks([0, 1])?];
        let compute = Computed::on(&ctx)?;
        let mut data = compute.hold(vec![1; LEN])?;
        for group in failing.iter().chain(&healthy) {
            group.all_reduce(&mut data, Sum)?;
        }
        let _release = (ctx.rank() == 2).then(|| compute.stall());
        let groups = failing.iter().chain(&healthy);
        let queued = groups.map(|group| group.on_stream().all_reduce(&mut data, Sum));
        let queued = queued.collect::<Result<Vec<_>>>()?;
        println!("launched");
        let errors: Vec<_> = queued.into_iter().map(|call| call.wait().unwrap_err()).collect();
        Err(errors.into_iter().next_back().unwrap())
    });
    for nodes in [&[3][..], &[1, 1, 1]] {
        lose_the_last_rank(&job.on(nodes), |ranks| {
            all_fail_with(ranks, &["failed in another context"])
        });
    }
}

#[test]
fn a_rank_that_is_lost_during_a_replay_is_an_error_or_ends_the_process() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let mut data = compute.hold(vec![1; LEN])?;
        ctx.all_reduce(&mut data, Sum)?;
        let replay = compute.graph(|| ctx.on_stream().all_reduce(&mut data, Sum).map(drop))?;
        let _release = (ctx.rank() == 2).then(|| compute.stall());
        replay();
        println!("launched");
        if ctx.rank() == 0 {
            println!("the sum is {}", data.to_vec()?[0]);
        }
        let error = eventually("the loss", || ctx.check("the test").err());
        ctx.synchronize_compute(&compute.0)?;
        Err(error)
    });
    lose_a_rank(&job, |mut ranks| {
        all_fail_with(ranks.pop(), &["RankLost [2]"]);
        assert_was_ended(ranks.remove(0));
    });
}

#[test]
fn freeing_memory_behind_a_stream_that_follows_a_call_is_no_deadlock() {
    let job = Job::of(|ctx| {
        let spare = DeviceSlice::<u8>::zeros(&Computed::on(&ctx)?.0, 1 << 20)?;
        let sum = StalledSum::start(&ctx)?;
        if let Some(release) = sum.release {
            ctx.recv(&mut [0u8], 0)?;
            // Nothing shows when rank 0 is inside the driver. If it is not yet, the test is only weaker.
            std::thread::sleep(Duration::from_millis(200));
            release();
        } else {
            ctx.send(&[0u8], 1)?;
        }
        drop(spare);
        ctx.synchronize_compute(&sum.compute.0)?;
        assert!(sum.data.to_vec()? == [2; LEN]);
        Ok(sum.pending.wait().map(drop)?)
    });
    succeeds_each_way(&job.on(&[2]));
}
