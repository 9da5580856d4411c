//! Times one workload, on host or device memory.

use super::Workload;
use serde::Serialize;
use std::{error::Error, time::Instant};
use tierce::{BufferMut, DeviceSlice, HeterParallelContext, ReduceOp, Stream};

const WARM_UP_TURNS: usize = 2;
/// Calls on small buffers are timed in batches, since reading the clock would be much of one.
const SMALL_BYTES: usize = 64 << 10;
const SMALL_BATCH: usize = 20;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Serialize)]
pub struct Row {
    pub bytes: usize,
    pub count: usize,
    pub time_us: f64,
    /// Gigabytes of the buffer a second.
    pub algbw_gbps: f64,
    pub busbw_gbps: f64,
    pub wrong: u64,
}

pub trait Memory {
    type Buffer: BufferMut<f32>;

    fn allocate(&self, len: usize) -> Result<Self::Buffer>;
    fn visit<R>(buffer: &mut Self::Buffer, visit: impl FnOnce(&mut [f32]) -> R) -> Result<R>;
}

pub struct Host;

impl Memory for Host {
    type Buffer = Vec<f32>;

    fn allocate(&self, len: usize) -> Result<Vec<f32>> {
        let mut buffer = Vec::new();
        buffer
            .try_reserve_exact(len)
            .map_err(|_| format!("there is no memory for {len} elements"))?;
        buffer.resize(len, 0.0);
        Ok(buffer)
    }

    fn visit<R>(buffer: &mut Vec<f32>, visit: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
        Ok(visit(buffer))
    }
}

impl Memory for Stream {
    type Buffer = DeviceSlice<f32>;

    fn allocate(&self, len: usize) -> Result<DeviceSlice<f32>> {
        Ok(DeviceSlice::zeros(self, len)?)
    }

    fn visit<R>(buffer: &mut DeviceSlice<f32>, visit: impl FnOnce(&mut [f32]) -> R) -> Result<R> {
        let mut values = buffer.to_vec()?;
        let result = visit(&mut values);
        buffer.copy_from_host(&values)?;
        Ok(result)
    }
}

/// A turn's time is its slowest rank's. Every turn's result is checked.
pub fn measure<M: Memory>(
    ctx: &HeterParallelContext,
    memory: &M,
    workload: &Workload,
    turns: usize,
) -> Result<Row> {
    let count = workload.count;
    let (input_len, output_len) = workload.lens();
    let bytes = count * size_of::<f32>();
    let batch = if bytes <= SMALL_BYTES { SMALL_BATCH } else { 1 };
    let allocate = |_| Ok([memory.allocate(input_len)?, memory.allocate(output_len)?]);
    let mut buffers = (0..batch).map(allocate).collect::<Result<Vec<_>>>()?;

    let mut seconds = Vec::new();
    let mut wrong = [0u64];
    for _ in 0..WARM_UP_TURNS + turns {
        for buffer in buffers.as_flattened_mut() {
            M::visit(buffer, |values| workload.fill(values))?;
        }
        ctx.barrier()?;
        let start = Instant::now();
        buffers.iter_mut().try_for_each(|[input, output]| workload.call(ctx, input, output))?;
        seconds.push(start.elapsed().as_secs_f64() / batch as f64);
        ctx.barrier()?;
        for [_, output] in &mut buffers {
            wrong[0] += M::visit(output, |values| workload.count_wrong(values))?;
        }
    }
    let timed = &mut seconds[WARM_UP_TURNS..];
    ctx.all_reduce(timed, ReduceOp::Max)?;
    ctx.all_reduce(&mut wrong, ReduceOp::Sum)?;
    timed.sort_by(f64::total_cmp);
    let time = timed[timed.len() / 2];
    let algbw_gbps = bytes as f64 / time / 1e9;
    let busbw_gbps = algbw_gbps * workload.bus_factor();
    Ok(Row { bytes, count, time_us: time * 1e6, algbw_gbps, busbw_gbps, wrong: wrong[0] })
}
