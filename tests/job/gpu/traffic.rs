//! What a call costs the device, as the mock counts it. `--nocapture` shows the figures.

use super::{Computed, Machine, mock_count, needs_mock};
use crate::{
    harness::{Job, eventually, given},
    table::Memory,
};
use std::ffi::CStr;
use tierce::{DeviceSlice, ReduceOp::*, Result, Stream, Wire};

const BYTES: usize = 32 << 20;
const COUNTED: [&CStr; 7] = [
    c"bytes to_host",
    c"bytes from_host",
    c"NCCL launch",
    c"to_host",
    c"from_host",
    c"moving kernel",
    c"from the network's thread",
];

#[test]
fn a_buffer_crosses_a_nodes_pcie_once_each_way_in_at_most_four_launches() {
    let job = Job::of(|ctx| {
        let stream = Stream::new(&ctx.device()?)?;
        let mut all = DeviceSlice::<f32>::zeros(&stream, BYTES / 4)?;
        let mut share = DeviceSlice::zeros(&stream, all.len() / ctx.world_size())?;
        let gpus = ctx.world_size() / ctx.node_count();
        for (name, most) in [
            ("allreduce", 1.05),
            ("bf16", 0.51),
            ("int8", 0.28),
            ("all-gather", 1.05),
            ("reduce-scatter", 1.05),
        ] {
            let before = COUNTED.map(mock_count);
            match name {
                "allreduce" => ctx.all_reduce(&mut all, Sum),
                "bf16" => ctx.all_reduce(&mut all, Sum.over(Wire::Bf16)),
                "int8" => ctx.all_reduce(&mut all, Sum.over(Wire::Int8)),
                "all-gather" => ctx.all_gather(&share, &mut all),
                _ => ctx.reduce_scatter(&all, &mut share, Sum),
            }?;
            let mut counts: [i64; 7] = std::array::from_fn(|i| mock_count(COUNTED[i]) - before[i]);
            let [.., launches, downloads, uploads, kernels, from_network] = counts;
            ctx.all_reduce(&mut counts, Sum)?;
            let [down, up] = [0, 1].map(|i| counts[i] as f64 / (ctx.node_count() * BYTES) as f64);
            println!(
                "{name} on nodes of {gpus}: {down:.3} and {up:.3} of the buffer over a node's PCIe; for each GPU, \
                 {launches} launches, {downloads} + {uploads} copies and {kernels} kernels"
            );
            assert!(
                down.max(up) <= most && down.min(up) > 0.0 && launches <= 4 && from_network == 0
            );
        }
        Ok(())
    });
    if !needs_mock() {
        // Four nodes of eight take too long for every run.
        let layout = if given("TEST_WIDE").is_empty() { &[2, 2][..] } else { &[8; 4] };
        print!("{}", Machine::new().runs(&job.on(layout)).succeeds()[0]);
    }
}

#[test]
fn any_number_of_messages_in_flight_pin_only_so_much() {
    let job = Job::of(|ctx| {
        let memory = Computed::on(&ctx)?;
        let hold = |tag| memory.hold(vec![tag * (1 - ctx.rank() as i32); 1000]);
        let buffers = (0..40).map(hold).collect::<Result<Vec<_>>>()?;
        let start = |(data, tag)| match ctx.rank() {
            0 => Box::new({
                let pending = ctx.start_send_tagged(data, 1, tag);
                || pending.wait()
            }) as Box<dyn FnOnce() -> _>,
            _ => Box::new({
                let pending = ctx.start_recv_tagged(data, 0, tag);
                || pending.wait().map(|(data, _)| data)
            }),
        };
        // Every receive holds its buffer until the sender's data are ready.
        let release = (ctx.rank() == 0).then(|| memory.stall());
        let waits: Vec<_> = buffers.into_iter().zip(0..).map(start).collect();
        if ctx.rank() == 1 {
            eventually("all receives", || {
                (mock_count(c"cuStreamCreateWithPriority") > 40).then_some(())
            });
        }
        ctx.barrier()?;
        if let Some(release) = release {
            release();
        }
        for (wait, tag) in waits.into_iter().zip(0..) {
            assert!(wait()?.to_vec()? == [tag; 1000]);
        }
        assert!(mock_count(c"bytes pinned") < 17 << 20);
        Ok(())
    });
    if !needs_mock() {
        Machine::new().runs(&job.on(&[1, 1])).succeeds();
    }
}

#[test]
fn working_memory_does_not_grow_with_the_groups() {
    let job = Job::of(|ctx| {
        let mut data = Computed::on(&ctx)?.hold(vec![1i32; 300_000])?;
        let held = || [c"bytes pinned", c"bytes allocated", c"cuModuleLoadData"].map(mock_count);
        ctx.all_reduce(&mut data, Max)?;
        let before = held();
        let groups = (0..10).map(|_| ctx.group(&[0, 1, 2])).collect::<Result<Vec<_>>>()?;
        for group in &groups {
            group.on_stream().all_reduce(&mut data, Max)?;
        }
        assert!(data.to_vec()? == [1; 300_000]);
        assert_eq!(held(), before);
        Ok(())
    });
    if !needs_mock() {
        Machine::new().runs(&job.on(&[2, 1])).succeeds();
    }
}
