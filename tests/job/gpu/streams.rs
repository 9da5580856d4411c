//! The order between streams: every wait is there, every wait is needed, and the stages overlap.

use super::{Computed, Machine, mock, mock_count, needs_mock, on_real_gpu, succeeds_each_way};
use crate::{
    harness::{Job, Process, eventually, given},
    reference::{input, reduced},
    table::Memory,
};
use std::time::Duration;
use tierce::{
    DeviceSlice, HeterParallelContext,
    ReduceOp::{Max, Sum},
    Result,
};

/// In a rank, how long the late side of a wait holds back. A missing wait shows only if that side is late.
fn lateness() -> Duration {
    Duration::from_millis(given("LATE_MS").parse().unwrap_or(0))
}

/// How many of `what` the mock recorded.
fn count(record: &str, what: &str) -> usize {
    record.matches(&format!("record {what}:")).count()
}

/// The job must pass, and must get a wrong result without any one of these waits. It has no others,
/// except that it has so many `gates` in all.
fn assert_every_wait_is_needed(job: &Job, waits: &[&str], gates: usize) {
    succeeds_each_way(job);
    if needs_mock() {
        return;
    }
    let record = Machine::new().runs(&job.with("MOCK_GPU_RECORD", 1)).succeeds().remove(0);
    for kind in ["stream", "host", "signal"] {
        let listed = waits.iter().filter(|wait| wait.starts_with(kind)).count();
        assert_eq!(count(&record, kind), listed, "waits for a {kind}");
    }
    assert_eq!(count(&record, "gate"), gates);
    waits.iter().for_each(|wait| assert_is_missed(job, wait));
}

/// One wrong result proves that the wait is needed. A right one may only mean that a busy machine held
/// up the side that should have been early, so the other side is then made later.
fn assert_is_missed(job: &Job, wait: &str) {
    let mut printed = String::new();
    for late_ms in [300, 1500, 7500] {
        let machine = Machine::new();
        let job = job.again().with("MOCK_GPU_IGNORE", wait).with("LATE_MS", late_ms);
        let ranks = machine.runs(&job).start();
        printed = ranks.into_iter().map(Process::end).map(|end| end.1).collect();
        if printed.contains("wrong sums") {
            return;
        }
    }
    panic!("nothing missed {wait}: {printed}");
}

fn check(ctx: &HeterParallelContext, sums: &DeviceSlice<i32>) -> Result<()> {
    assert!(Some(sums.to_vec()?) == reduced(Sum, ctx.world_size(), sums.len()), "wrong sums");
    Ok(())
}

fn sum_job() -> Job {
    Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let mut data = compute.hold(input(ctx.rank(), given("LEN").parse().unwrap()))?;
        let ignored = given("MOCK_GPU_IGNORE");
        if ignored.starts_with("signal") {
            compute.busy_for(lateness());
        } else if ignored.starts_with("gate") && ctx.rank() >= 2 {
            std::thread::sleep(lateness());
        }
        ctx.all_reduce(&mut data, Sum)?;
        check(&ctx, &Computed::on(&ctx)?.alias(&data))
    })
}

#[test]
fn a_blocking_call_needs_each_of_its_waits() {
    let job = sum_job();
    let large = job.with("LEN", 100_000);
    let small = job.with("LEN", 10);
    // The gates before NCCL and after the call matter only in a failure, and have tests of their own.
    assert_every_wait_is_needed(
        &large.on(&[2, 2]),
        &["stream:1", "signal:1", "gate:2", "signal:2"],
        3,
    );
    assert_every_wait_is_needed(
        &small.on(&[2, 2]),
        &["stream:1", "signal:1", "gate:1", "signal:2"],
        2,
    );
    assert_every_wait_is_needed(&large.on(&[2]), &["stream:1", "signal:1"], 2);
}

#[test]
fn a_started_call_is_ordered_by_set_stream_wait_compute_and_wait_comm() {
    let job = Job::of(|ctx| {
        let [first, second, third] = [(); 3].map(|()| Computed::on(&ctx).unwrap());
        let len = 100_000;
        let result = DeviceSlice::<i32>::zeros(&third.0, len)?;
        let mut computed = first.hold(input::<i32>(ctx.rank(), len))?;
        computed.set_stream(&second.0)?;
        second.busy_for(lateness());
        ctx.wait_compute(&second.0)?;

        let pending = ctx.start_all_reduce(third.alias(&computed), Sum);
        ctx.wait_comm(&third.0)?;
        third.copy::<i32>(result.address(), computed.address(), len);
        ctx.synchronize_compute(&third.0)?;
        check(&ctx, &result)?;
        check(&ctx, &pending.wait()?)
    });
    let job = job.on(&[2]);
    succeeds_each_way(&job.with("LATE_MS", 500));
    // The third is the call's own wait for its buffer's stream, which has nothing queued for it.
    for wait in ["stream:1", "stream:2", "stream:4"].into_iter().filter(|_| !on_real_gpu()) {
        assert_is_missed(&job, wait);
    }
}

#[test]
fn chunks_cross_the_network_while_later_ones_are_still_on_the_device() {
    let job = Job::of(|ctx| {
        let data = Computed::on(&ctx)?.hold(input(ctx.rank(), 4 << 20))?;
        let pending = ctx.start_all_reduce(data, Sum);
        let far = (ctx.rank() + 2) % 4;
        // Without overlap, nothing would come until the last copy has been let go.
        eventually("the first chunks", || (ctx.counters()[far].received > 1 << 20).then_some(()));
        mock::<u8, ()>("mock_let_late_copy", 0);
        check(&ctx, &pending.wait()?)
    });
    if !needs_mock() {
        Machine::new().runs(&job.with("MOCK_GPU_LATE", "to_host:8")).succeeds();
    }
}

#[test]
fn between_nodes_a_call_overlaps_the_one_before_it_unless_they_share_memory() {
    let job = Job::of(|ctx| {
        let [slow, quick] = [Computed::on(&ctx)?, Computed::on(&ctx)?];
        let hold = |compute: &Computed| compute.hold(input::<i32>(ctx.rank(), 100_000));
        ctx.all_reduce(&mut hold(&quick)?, Sum)?;
        let [first, second, shared] = [hold(&slow)?, hold(&quick)?, hold(&quick)?];
        ctx.synchronize_compute(&quick.0)?;
        let received = || ctx.counters().iter().map(|peer| peer.received).sum::<u64>();

        let before = received();
        let release = slow.stall();
        let [first, second] = [first, second].map(|data| ctx.start_all_reduce(data, Sum));
        eventually("the second call's chunks", || (received() > before + 100_000).then_some(()));
        release();
        check(&ctx, &first.wait()?)?;
        check(&ctx, &second.wait()?)?;

        slow.busy_for(Duration::from_millis(300));
        let sums = ctx.start_all_reduce(slow.alias(&shared), Sum);
        let copies = ctx.start_broadcast(quick.alias(&shared), 0);
        let mut result = DeviceSlice::zeros(&quick.0, shared.len())?;
        ctx.all_reduce_into(&quick.alias(&shared), &mut result, Max)?;
        drop((sums.wait()?, copies.wait()?));
        check(&ctx, &result)
    });
    for ranks in [&[1, 1][..], &[2, 2]] {
        succeeds_each_way(&job.on(ranks));
    }
}

#[test]
fn a_queued_message_needs_each_of_its_waits() {
    let job = Job::of(|ctx| {
        let sums = reduced::<i32>(Sum, 2, 600_000).unwrap();
        let ignored = given("MOCK_GPU_IGNORE");
        let compute = Computed::on(&ctx)?;
        let mut values = vec![0; sums.len()];
        // Rank 0 queues the call. `hold` waits for the stream, so each delay starts after it.
        match (ctx.rank(), &*given("CALL")) {
            (0, "send") => {
                let data = compute.hold(sums)?;
                if ignored.starts_with("signal") {
                    compute.busy_for(lateness());
                }
                ctx.on_stream().send(&data, 1)?.wait()
            }
            (_, "send") => {
                if ignored.starts_with("gate") {
                    std::thread::sleep(lateness());
                }
                ctx.recv(&mut values, 0).map(|()| assert!(values == sums, "wrong sums"))
            }
            (0, _) => {
                let mut data = compute.hold(values)?;
                ctx.on_stream().recv(&mut data, 1)?;
                check(&ctx, &data)
            }
            _ => {
                let data = compute.hold(sums)?;
                std::thread::spawn(|| {
                    std::thread::sleep(lateness());
                    mock::<u8, ()>("mock_let_late_copy", 0);
                });
                ctx.send(&data, 0)
            }
        }
    });
    let job = job.on(&[1, 1]);
    let waits = [
        ("send", &["stream:1", "signal:1", "gate:1"][..]),
        ("recv", &["stream:2", "gate:1", "gate:2", "gate:3"]),
    ];
    for (call, waits) in waits {
        let job = job.with("CALL", call);
        succeeds_each_way(&job);
        for wait in waits.iter().filter(|_| !on_real_gpu()) {
            // The stretch that the gate waits for is held back, or else the first.
            let late = format!("to_host:{}", wait.strip_prefix("gate:").unwrap_or("1"));
            assert_is_missed(&job.with_on(1, "MOCK_GPU_LATE", late), wait);
        }
    }
}

#[test]
fn a_message_needs_each_of_its_waits() {
    let job = Job::of(|ctx| {
        let sums = reduced::<i32>(Sum, 2, 100_000).unwrap();
        let memory = Computed::on(&ctx)?;
        // Rank 0 has the device, and either sends or receives.
        let mut values = vec![0; sums.len()];
        match (ctx.rank(), &*given("CALL")) {
            (0, "send") => ctx.send(&memory.hold(sums)?, 1),
            (0, _) => {
                let mut data = memory.hold(values)?;
                ctx.recv(&mut data, 1).and_then(|()| check(&ctx, &data))
            }
            (_, "send") => ctx.recv(&mut values, 0).map(|()| assert!(values == sums, "wrong sums")),
            _ => ctx.send(&sums, 0),
        }
    });
    for call in ["send", "recv"] {
        assert_every_wait_is_needed(&job.on(&[2]).with("CALL", call), &["host:1", "host:2"], 0);
    }
}

#[test]
fn a_blocking_message_does_not_wait_for_compute_that_is_queued_before_its_match() {
    let job = Job::of(|ctx| {
        if ctx.rank() == 1 {
            ctx.barrier()?;
            let mut values = [0; 1000];
            return ctx.recv(&mut values, 0).map(|()| assert_eq!(values, [7; 1000]));
        }
        let compute = Computed::on(&ctx)?;
        let data = compute.hold(vec![7; 1000])?;
        let events = mock_count(c"cuEventRecord");
        std::thread::scope(|scope| {
            let send = scope.spawn(|| ctx.send(&data, 1));
            // The capture mode is swapped before a call to the driver, and swapped back after it.
            eventually("the send's event", || {
                let has_begun = mock_count(c"cuEventRecord") > events;
                (has_begun && mock_count(c"cuThreadExchangeStreamCaptureMode") % 2 == 0)
                    .then_some(())
            });
            let release = compute.stall();
            ctx.barrier()?;
            let outcome = send.join().unwrap();
            release();
            outcome
        })
    });
    if !needs_mock() {
        succeeds_each_way(&job.on(&[2]));
    }
}
