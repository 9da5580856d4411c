//! tierce on a GPU beside its peers, in one run: the kernels beside a device-to-device copy, and
//! with a GPU for each rank of one node, the allreduce beside plain NCCL. Start it with `tierce run`.
//! An argument gives the largest size, in MiB.
#![allow(unsafe_code)]

#[allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    missing_docs,
    nonstandard_style
)]
#[path = "../src/cuda/nccl/bindings.rs"]
mod nccl;

use cudarc::driver::{result, sys};
use nccl::{ncclDataType_t, ncclRedOp_t, ncclResult_t};
use std::{error::Error, ptr::null_mut, time::Instant};
use tierce::{DeviceSlice, HeterParallelContext, ReduceOp, Stream};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
const TURNS: usize = 23;
const WARM_UP_TURNS: usize = 2;

/// The median of the slowest rank's times, in microseconds.
fn time(ctx: &HeterParallelContext, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = [0.0; TURNS];
    for time in &mut times {
        ctx.barrier()?;
        let start = Instant::now();
        work()?;
        *time = start.elapsed().as_secs_f64() * 1e6;
    }
    let times = &mut times[WARM_UP_TURNS..];
    ctx.all_reduce(times, ReduceOp::Max)?;
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn report(ctx: &HeterParallelContext, what: &str, ours: f64, peer: &str, theirs: f64) {
    if ctx.rank() == 0 {
        println!("{what}: {ours:.0} us, {peer}: {theirs:.0} us, speed ratio {:.2}", theirs / ours);
    }
}

/// On one rank, an average is a concat and a split, so two copies are its peer.
fn kernels(ctx: &HeterParallelContext, stream: &Stream, mib: usize) -> Result<()> {
    let bytes = mib * MIB;
    let [from, to] = [DeviceSlice::<u8>::zeros(stream, bytes)?, DeviceSlice::zeros(stream, bytes)?];
    let copies = time(ctx, || {
        for (to, from) in [(to.address(), from.address()), (from.address(), to.address())] {
            // SAFETY: both have that many bytes.
            unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, stream.as_raw().cast()) }
                .result()?;
        }
        Ok(ctx.synchronize_compute(stream)?)
    })?;
    for count in [1, 128] {
        let tensor = |_| DeviceSlice::<f32>::zeros(stream, bytes / count / size_of::<f32>());
        let mut tensors = (0..count).map(tensor).collect::<tierce::Result<Vec<_>>>()?;
        let ours = time(ctx, || Ok(ctx.average(&mut tensors)?))?;
        report(
            ctx,
            &format!("concat and split of {mib} MiB in {count} tensors"),
            ours,
            "two copies",
            copies,
        );
    }
    Ok(())
}

fn check(result: ncclResult_t) -> Result<()> {
    if result == ncclResult_t::ncclSuccess { Ok(()) } else { Err(format!("{result:?}").into()) }
}

fn one_node(ctx: &HeterParallelContext, stream: &Stream, largest: usize) -> Result<()> {
    let mut id = nccl::ncclUniqueId { internal: [0; _] };
    let mut communicator = null_mut();
    // SAFETY: that library is NCCL, and each call fills one value. Without a configuration it blocks.
    let library = unsafe {
        let library = nccl::Library::new("libnccl.so.2")?;
        if ctx.rank() == 0 {
            check(library.ncclGetUniqueId(&mut id))?;
        }
        ctx.broadcast(&mut id.internal, 0)?;
        let ranks = ctx.world_size() as i32;
        let rank = ctx.rank() as i32;
        check(library.ncclCommInitRankConfig(&mut communicator, ranks, id, rank, null_mut()))?;
        std::mem::ManuallyDrop::new(library)
    };
    for mib in [1, 4, 25, 128].into_iter().filter(|&mib| mib <= largest) {
        let mut data = DeviceSlice::<f32>::zeros(stream, mib * MIB / size_of::<f32>())?;
        let address = data.address();
        let len = data.len();
        let raw = stream.as_raw().cast();
        let dtype = ncclDataType_t::ncclFloat32;
        let op = ncclRedOp_t::ncclSum;
        let plain = time(ctx, || {
            // SAFETY: the buffer has that many elements, and outlives the wait.
            check(unsafe {
                library.ncclAllReduce(address as _, address as _, len, dtype, op, communicator, raw)
            })?;
            Ok(ctx.synchronize_compute(stream)?)
        })?;
        let ours = time(ctx, || Ok(ctx.all_reduce(&mut data, ReduceOp::Sum)?))?;
        report(ctx, &format!("allreduce of {mib} MiB"), ours, "plain NCCL", plain);
    }
    Ok(())
}

fn main() -> Result<()> {
    let ctx = HeterParallelContext::from_env()?;
    let stream = Stream::new(&ctx.device()?)?;
    // SAFETY: the driver is initialised, and the context stays retained.
    unsafe {
        let device = result::device::get(stream.device().ordinal() as i32)?;
        result::ctx::set_current(result::primary_ctx::retain(device)?)?;
    }
    let mib = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(128);
    if ctx.world_size() == 1 { kernels(&ctx, &stream, mib) } else { one_node(&ctx, &stream, mib) }
}
