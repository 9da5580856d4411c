//! The trainer's side of a GPU: a compute stream, and the work on it.

use crate::{reference::Sample, table::Memory};
use cudarc::driver::sys;
use std::{
    ptr::null_mut,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};
use tierce::{DeviceSlice, HeterParallelContext, Result, Stream};

/// Device memory whose contents are still on their way, as after a kernel of the trainer's.
pub struct Computed(pub Stream);

impl Computed {
    pub fn on(ctx: &HeterParallelContext) -> Result<Self> {
        Stream::new(&ctx.device()?).map(Self)
    }

    /// Makes a call to the driver, with the stream's context current.
    fn call(&self, call: impl FnOnce(sys::CUstream) -> sys::CUresult) {
        let mut device = 0;
        let mut context = null_mut();
        // SAFETY: each call fills at most one handle. A stream's device has its context.
        unsafe {
            sys::cuDeviceGet(&mut device, self.0.device().ordinal() as i32).result().unwrap();
            sys::cuDevicePrimaryCtxRetain(&mut context, device).result().unwrap();
            sys::cuCtxPushCurrent_v2(context).result().unwrap();
            assert_eq!(call(self.0.as_raw().cast()), sys::CUresult::CUDA_SUCCESS);
            sys::cuCtxPopCurrent_v2(&mut context).result().unwrap();
            sys::cuDevicePrimaryCtxRelease_v2(device).result().unwrap();
        }
    }

    /// Queues a copy, and does not wait for it.
    pub fn copy<T: Sample>(&self, to: u64, from: u64, len: usize) {
        let bytes = len * size_of::<T>();
        // SAFETY: callers give live memory of that length.
        self.call(|stream| unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, stream) });
    }

    /// Keeps the stream busy, as a long kernel would, until the result is called.
    pub fn stall(&self) -> impl FnOnce() + use<> {
        let mut memory = null_mut();
        // SAFETY: the call fills one address.
        self.call(|_| unsafe { sys::cuMemHostAlloc(&mut memory, size_of::<u32>(), 0) });
        // SAFETY: the memory has room for the counter, and is never freed.
        let counter = unsafe { AtomicU32::from_ptr(memory.cast()) };
        counter.store(0, SeqCst);
        // SAFETY: as above.
        self.call(|stream| unsafe { sys::cuStreamWaitValue32_v2(stream, memory as u64, 1, 0) });
        || counter.store(1, SeqCst)
    }

    /// The same for so long.
    pub fn busy_for(&self, time: Duration) {
        let release = self.stall();
        std::thread::spawn(move || {
            std::thread::sleep(time);
            release();
        });
    }

    /// The same memory on this stream, which is not made to wait for the slice's own.
    pub fn alias<T: Sample>(&self, slice: &DeviceSlice<T>) -> DeviceSlice<T> {
        // SAFETY: callers keep the slice for as long as the device uses the alias.
        unsafe { DeviceSlice::from_raw_parts(&self.0, slice.address(), slice.len(), ()) }
    }

    /// Captures what `work` queues, and gives what replays it.
    pub fn graph(&self, work: impl FnOnce() -> Result<()>) -> Result<Box<dyn Fn() + '_>> {
        let (outcome, graph) = self.record(work);
        let mut executable = null_mut();
        // SAFETY: the graph is whole, and the call fills one handle.
        self.call(|_| unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0) });
        // SAFETY: the graph is never destroyed, and callers keep its memory.
        let replay = move || self.call(|stream| unsafe { sys::cuGraphLaunch(executable, stream) });
        outcome.map(|()| Box::new(replay) as _)
    }

    /// Runs `work` while the stream captures a graph, in the strictest mode. It must stay whole.
    pub fn capture<R>(&self, work: impl FnOnce() -> R) -> R {
        self.record(work).0
    }

    fn record<R>(&self, work: impl FnOnce() -> R) -> (R, sys::CUgraph) {
        let mut graph = null_mut();
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is alive.
        self.call(|stream| unsafe { sys::cuStreamBeginCapture_v2(stream, mode) });
        let result = work();
        // SAFETY: as above, and the call fills one handle.
        self.call(|stream| unsafe { sys::cuStreamEndCapture(stream, &mut graph) });
        (result, graph)
    }
}

impl Memory for Computed {
    type Of<T: Sample> = DeviceSlice<T>;

    fn hold<T: Sample>(&self, values: Vec<T>) -> Result<DeviceSlice<T>> {
        let source = DeviceSlice::from_host(&self.0, &values)?;
        let target = DeviceSlice::<T>::zeros(&self.0, values.len())?;
        self.copy::<T>(target.address(), source.address(), values.len());
        // SAFETY: the owner holds the target, and nothing else uses that.
        Ok(unsafe {
            DeviceSlice::from_raw_parts(&self.0, target.address(), values.len(), (source, target))
        })
    }

    fn read<T: Sample>(&self, buffer: &DeviceSlice<T>) -> Result<Vec<T>> {
        buffer.to_vec()
    }
}
