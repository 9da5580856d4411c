//! Drivers that are missing, old or failing, and calls that are wrong.

use super::{Computed, Machine, mock, needs_mock};
use crate::{
    harness::{Job, all_fail_with, given},
    table::Memory,
};
use std::collections::BTreeMap;
use tierce::{
    Device, DeviceSlice, HeterParallelContext, Options, ReduceOp::*, Result, Stream, f16,
};

/// Takes every route, and so makes every kind of call.
fn every_route(ctx: HeterParallelContext) -> Result<()> {
    let stream = Stream::new(&ctx.device()?)?;
    let ranks = ctx.world_size();
    let mut tensors = vec![DeviceSlice::<f16>::zeros(&stream, 40_001)?];
    ctx.all_reduce(&mut tensors[0], Avg)?;
    ctx.broadcast(&mut tensors[0], 0)?;
    let started = ctx.start_average(tensors);
    ctx.wait_comm(&stream)?;
    started.wait()?;
    let share = DeviceSlice::from_host(&stream, &[1f32])?;
    let mut all = DeviceSlice::zeros(&stream, ranks)?;
    ctx.all_gather(&share, &mut all)?;
    ctx.all_to_all(&DeviceSlice::zeros(&stream, ranks)?, &mut all)?;
    ctx.reduce_scatter(&all, &mut DeviceSlice::zeros(&stream, 1)?, Sum)?;
    ctx.barrier()
}

#[test]
fn a_failure_at_any_call_is_an_error_on_every_rank_and_leaks_nothing() {
    let job = Job::of(|ctx| {
        let outcome = every_route(ctx);
        assert_eq!(mock::<u8, i64>("mock_live", 0), Some(0));
        outcome
    });
    if needs_mock() {
        return;
    }
    for job in [job.on(&[2]), job.on(&[2, 1])] {
        let record = Machine::new().runs(&job.with("MOCK_GPU_RECORD", 1)).succeeds().remove(0);
        let lines = record.lines().filter_map(|line| line.strip_prefix("record ")?.split_once(':'));
        let counts: BTreeMap<_, usize> =
            lines.map(|(name, n)| (name, n.parse().unwrap())).collect();
        let mut calls = Vec::new();
        for (name, count) in counts {
            let tried = match name {
                // Polling repeats these, so only their first calls are sure to happen.
                "cuCtxPushCurrent_v2" | "ncclCommGetAsyncError" | "operation" => 3,
                // Every second one only puts the caller's mode back.
                "cuThreadExchangeStreamCaptureMode" => 1,
                // This comes only in a long wait.
                "cuStreamQuery" => 0,
                // Later ones belong to the same steps of other calls.
                "cuModuleGetFunction" => 3,
                "cuEventCreate" | "cuEventRecord" | "cuStreamWaitEvent" => 4,
                // The others come while the context is dropped, when nobody could be told.
                "cuStreamSynchronize" => 1,
                _ if name.starts_with("cu") || name.starts_with("nccl") => count,
                _ => 0,
            };
            calls.extend((1..=tried).map(|number| (name, number)));
        }
        assert!(calls.len() > 100);
        for batch in calls.chunks(6) {
            let start = |(name, number): &(&str, usize)| {
                let failing = job.again().with_on(0, "MOCK_GPU_FAIL", format!("{name}:{number}"));
                let machine = Machine::new();
                (machine.runs(&failing).start(), machine, name.to_string(), failing)
            };
            for (mut ranks, _machine, name, _job) in batch.iter().map(start).collect::<Vec<_>>() {
                all_fail_with([ranks.remove(0)], &[&format!("{name} failed")]);
                all_fail_with(ranks, &["[0]: rank 0 (127.0.0.1:"]);
            }
        }
    }
}

#[test]
fn asking_for_a_gpu_that_cannot_be_had_says_why() {
    let job = Job::of_process(|| {
        let mut options = Options::default();
        options.device = given("DEVICE").parse().ok();
        let ctx = HeterParallelContext::from_env_with(options)?;
        let len = given("LEN").parse().unwrap_or(1);
        ctx.all_reduce(&mut DeviceSlice::<f32>::zeros(&Stream::new(&ctx.device()?)?, len)?, Sum)
    });
    let job = job.on(&[2]);
    Machine::lacking(&["libcuda"]).runs(&job).fails_with(&["there is no CUDA driver"]);
    let fails = |name, value: usize, words| {
        Machine::new().runs(&job.with(name, value)).fails_with(&[words])
    };
    fails("DEVICE", 99, "there is no GPU 99: expected a number from 0 to");
    fails("LEN", 1 << 50, "there is no free memory");
    if !needs_mock() {
        fails("MOCK_GPU_COUNT", 0, "no GPU is visible");
        fails("MOCK_GPU_DRIVER", 11_080, "the driver supports CUDA 11.8: upgrade");
        fails("MOCK_GPU_NCCL", 21_405, "NCCL is version 2.14: put 2.18 or later");
    }
}

#[test]
fn buffers_in_the_wrong_place_are_refused() {
    let job = Job::of(|ctx| {
        let mut own = Computed::on(&ctx)?.hold(vec![1u8])?;
        let mixed = ctx.all_reduce_into(&[1], &mut own, Sum).unwrap_err().to_string();
        assert!(mixed.contains("one buffer on the host and one on a device"), "{mixed}");
        let mut stray = DeviceSlice::<u8>::zeros(&Stream::new(&Device::open(7)?)?, 1)?;
        let stray = ctx.all_reduce(&mut stray, Sum).unwrap_err().to_string();
        assert!(stray.contains("a buffer on GPU 7: expected the context's GPU"), "{stray}");
        ctx.all_reduce(&mut own, Sum)
    });
    if !needs_mock() {
        Machine::new().runs(&job).succeeds();
    }
}

#[test]
fn ranks_that_differ_are_told_before_nccl_launches() {
    let job = Job::of(|ctx| {
        let memory = Computed::on(&ctx)?;
        ctx.all_reduce(&mut memory.hold(vec![0f32; 100_000])?, Sum)?;
        let pending = ctx.start_all_reduce(memory.hold(vec![0f32; 100_000 + ctx.rank() / 3])?, Sum);
        // A stream that follows the call keeps NCCL from being aborted until the error is taken.
        if !given("MOCK_GPU_IGNORE").is_empty() && ctx.wait_comm(&memory.0).is_ok() {
            ctx.synchronize_compute(&memory.0)?;
        }
        Ok(pending.wait().map(drop)?)
    });
    for job in [job.on(&[4]), job.on(&[2, 2])] {
        Machine::new().runs(&job).fails_with(&["Mismatch", "100001 × f32", "100000 × f32"]);
    }
    if !needs_mock() {
        // Without the gate before it, NCCL runs with the arguments that differ.
        let machine = Machine::new();
        let ranks = machine.runs(&job.on(&[4]).with("MOCK_GPU_IGNORE", "gate:3")).start();
        let printed: String = ranks.into_iter().map(|rank| rank.end().1).collect();
        assert!(printed.contains("every rank launches the same"), "{printed}");
    }
}

#[test]
fn the_driver_is_looked_for_once_and_never_under_the_name_of_the_toolkits_stub() {
    let job = Job::of_process(|| (0..3).try_for_each(|_| Device::open(0).map(drop)));
    let machine = Machine::new();
    let log = machine.runs(&job.on(&[1])).with("LD_DEBUG", "libs").succeeds().remove(0);
    let sought =
        log.lines().filter_map(|line| line.split_once("find library=")?.1.split(' ').next());
    let drivers: Vec<_> = sought.filter(|name| name.contains("cuda.")).collect();
    assert_eq!(drivers, ["libcuda.so.1"]);
}

#[test]
fn a_failed_send_recv_leaves_no_event_on_its_buffers() {
    let job = Job::of(|ctx| {
        let stream = Stream::new(&ctx.device()?)?;
        let [input, output] = [(); 2].map(|()| DeviceSlice::<u8>::zeros(&stream, 1).unwrap());
        let before = mock::<u8, i64>("mock_live", 0);
        let other = 1 - ctx.rank();
        let failed = ctx.start_send_recv(input, other, output, other).wait().unwrap_err();
        assert_eq!(mock::<u8, i64>("mock_live", 0), before);
        Err(failed.error)
    });
    if !needs_mock() {
        // The send fails at once, so the receive never comes to look at its buffer.
        let job = job.on(&[2]).with_on(0, "MOCK_GPU_FAIL", "cuEventCreate:1");
        Machine::new().runs(&job).fails_with(&["cuEventCreate failed"]);
    }
}

#[test]
fn a_device_that_fails_under_a_kernel_of_nccls_is_reported() {
    let job = Job::of(|ctx| {
        let mut data = Computed::on(&ctx)?.hold(vec![0f32; 100_000])?;
        ctx.all_reduce(&mut data, Sum)?;
        mock::<_, ()>("mock_hold", ctx.rank() == 0);
        ctx.all_reduce(&mut data, Sum)
    });
    if !needs_mock() {
        let job = job.on(&[2]).with_on(0, "MOCK_GPU_FAIL", "cuStreamQuery:1");
        Machine::new().runs(&job).fails_with(&["cuStreamQuery failed"]);
    }
}
