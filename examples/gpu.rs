//! Averages gradients on GPUs, behind the compute.

use tierce::{DeviceSlice, HeterParallelContext, ReduceOp, Stream};

fn main() -> tierce::Result<()> {
    let ctx = HeterParallelContext::from_env()?;
    let compute = Stream::new(&ctx.device()?)?;
    let gradients = DeviceSlice::from_host(&compute, &vec![ctx.rank() as f32; 1_000_000])?;

    // The call waits, on the GPU, for what `compute` has queued so far.
    let pending = ctx.start_all_reduce(gradients, ReduceOp::Avg);
    // Kernels queued on `compute` here overlap with it, and those queued after this see its result.
    ctx.wait_comm(&compute)?;

    let mean = pending.wait()?.to_vec()?[0];
    println!("on {:?}, the mean over {} ranks is {mean}", ctx.device()?, ctx.world_size());
    Ok(())
}
