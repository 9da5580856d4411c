//! The order between streams: every wait is there, every wait is needed, and the stages overlap.

use super::{Computed, Machine, mock, needs_mock, on_real_gpu, succeeds_each_way};
use crate::{
    harness::{Job, Process, given},
    reference::{input, reduced},
    table::Memory,
};
use tierce::{DeviceSlice, HeterParallelContext, ReduceOp::Sum, Result};

/// How many of `what` the mock recorded.
fn count(record: &str, what: &str) -> usize {
    record.matches(&format!("record {what}:")).count()
}

/// The job must pass, and must get a wrong result without any one of its waits of these kinds.
fn assert_every_wait_is_needed(job: &Job, waits: &[(&str, usize)]) {
    succeeds_each_way(job);
    if needs_mock() {
        return;
    }
    let record = Machine::new().runs(&job.with("MOCK_GPU_RECORD", 1)).succeeds().remove(0);
    for &(kind, expected) in waits {
        assert_eq!(count(&record, kind), expected, "waits of a {kind}");
        for wait in (1..=expected).map(|number| format!("{kind}:{number}")) {
            let machine = Machine::new();
            let ranks = machine.runs(&job.with("MOCK_GPU_IGNORE", &wait)).start();
            let printed: String = ranks.into_iter().map(Process::end).map(|end| end.1).collect();
            assert!(printed.contains("wrong sums"), "nothing missed {wait}: {printed}");
        }
    }
}

fn check(ctx: &HeterParallelContext, sums: &DeviceSlice<i32>) -> Result<()> {
    assert!(Some(sums.to_vec()?) == reduced(Sum, ctx.world_size(), sums.len()), "wrong sums");
    Ok(())
}

fn sum_job() -> Job {
    Job::of(|ctx| {
        let mut data =
            Computed::on(&ctx)?.hold(input(ctx.rank(), given("LEN").parse().unwrap()))?;
        ctx.all_reduce(&mut data, Sum)?;
        check(&ctx, &data)
    })
}

#[test]
fn a_blocking_call_needs_each_of_its_waits() {
    let job = sum_job();
    let large = job.with("LEN", 100_000);
    let small = job.with("LEN", 10);
    assert_every_wait_is_needed(&large.on(&[2, 2]), &[("stream", 3), ("host", 2)]);
    assert_every_wait_is_needed(&small.on(&[2, 2]), &[("stream", 1), ("host", 2)]);
    assert_every_wait_is_needed(&large.on(&[2]), &[("stream", 1), ("host", 1)]);
}

#[test]
#[allow(unsafe_code)]
fn a_started_call_is_ordered_by_set_stream_wait_compute_and_wait_comm() {
    let job = Job::of(|ctx| {
        let [first, second, third] = [(); 3].map(|()| Computed::on(&ctx).unwrap());
        let len = 100_000;
        let hold = |hold: bool| mock::<_, ()>("mock_hold", hold);
        let result = DeviceSlice::<i32>::zeros(&third.0, len)?;
        let mut computed = first.hold(input::<i32>(ctx.rank(), len))?;
        computed.set_stream(&second.0)?;
        ctx.wait_compute(&second.0)?;
        // SAFETY: `computed` outlives the call, and is left alone. Its stream is waited for above.
        let data =
            unsafe { DeviceSlice::<i32>::from_raw_parts(&third.0, computed.address(), len, ()) };

        hold(true);
        let pending = ctx.start_all_reduce(data, Sum);
        ctx.wait_comm(&third.0)?;
        third.copy::<i32>(result.address(), computed.address(), len);
        ctx.synchronize_compute(&third.0)?;
        hold(false);
        check(&ctx, &result)?;
        check(&ctx, &pending.wait()?)
    });
    let job = job.on(&[2]);
    succeeds_each_way(&job);
    // The third is the call's own wait for its buffer's stream, which has nothing queued for it.
    for wait in ["stream:1", "stream:2", "stream:4"].into_iter().filter(|_| !on_real_gpu()) {
        let machine = Machine::new();
        let ranks = machine.runs(&job.with("MOCK_GPU_IGNORE", wait)).start();
        ranks[0].await_text("wrong sums");
    }
}

#[test]
fn a_chunk_goes_round_the_ring_and_back_while_later_ones_are_still_on_the_device() {
    let job = sum_job().with("LEN", 4 << 20).with("MOCK_GPU_RECORD", 1);
    if needs_mock() {
        return;
    }
    let copies = count(&Machine::new().runs(&job).succeeds()[0], "to_host");
    // That copy, the call's last, does not end until a chunk has come back. Without overlap, this hangs.
    let late = Machine::new().runs(&job.with("MOCK_GPU_LATE_COPY", copies - 1)).succeeds();
    let at = |line: String| late[0].find(&format!("record {line}\n")).unwrap();
    assert!(at("ncclAllGather:1".into()) < at(format!("to_host:{}", copies - 1)));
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
        assert_every_wait_is_needed(&job.on(&[2]).with("CALL", call), &[("host", 2)]);
    }
}
