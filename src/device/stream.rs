//! Streams, the events between them, and copies on them.

use super::{
    Device, Span,
    driver::{check, cuda},
};
use crate::error::Result;
use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags};
use std::{any::Any, ffi::c_void, fmt, ptr::null_mut, sync::Arc};

/// A queue of work on a GPU. Its clones are the same stream.
#[derive(Clone)]
pub struct Stream(Arc<Queue>);

struct Queue {
    device: Device,
    handle: sys::CUstream,
    /// Whatever keeps a foreign stream alive.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Stream {
    /// A new stream, which does not synchronize with the default one.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_priority(device, 0)
    }

    /// Its kernels go ahead of the compute's. The driver clamps the number to what it has.
    pub(crate) fn urgent(device: &Device) -> Result<Self> {
        Self::with_priority(device, -1)
    }

    fn with_priority(device: &Device, priority: i32) -> Result<Self> {
        let (mut handle, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the call fills one handle.
        unsafe { cuda!(device, cuStreamCreateWithPriority(&mut handle, flags, priority)) }?;
        Ok(Self(Arc::new(Queue { device: device.clone(), handle, owner: None })))
    }

    /// Borrows a `CUstream` or `cudaStream_t`. Null is the default stream.
    ///
    /// # Safety
    /// It must be a stream of the device's primary context for as long as `owner` lives.
    pub unsafe fn from_raw(
        device: &Device,
        handle: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let (device, handle) = (device.clone(), handle.cast());
        Self(Arc::new(Queue { device, handle, owner: Some(Box::new(owner)) }))
    }

    /// The `CUstream`, for launching work of your own.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle.cast()
    }

    /// The GPU that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { cuda!(self.device(), cuStreamSynchronize(self.0.handle)) }
    }

    /// An event that completes once all that is queued so far has.
    pub(crate) fn mark(&self) -> Result<Event> {
        let (mut handle, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the call fills one handle.
        unsafe { cuda!(self.device(), cuEventCreate(&mut handle, flags)) }?;
        let event = Event { device: self.device().clone(), handle };
        // SAFETY: both are alive, and of one context.
        unsafe { cuda!(self.device(), cuEventRecord(handle, self.0.handle)) }?;
        Ok(event)
    }

    /// Makes what is queued from now on wait, on the device.
    pub(super) fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive. The wait outlives the event's handle.
        unsafe { cuda!(self.device(), cuStreamWaitEvent(self.0.handle, event.handle, 0)) }
    }

    pub(crate) fn follow(&self, other: &Self) -> Result<()> {
        self.wait(&other.mark()?)
    }

    pub(super) fn copy(&self, to: Span, from: Span) -> Result<()> {
        assert_eq!(to.bytes, from.bytes);
        if to.bytes == 0 {
            return Ok(());
        }
        // SAFETY: a span is memory that outlives the work on it.
        unsafe {
            cuda!(
                self.device(),
                cuMemcpyDtoDAsync_v2(to.address, from.address, to.bytes, self.0.handle)
            )
        }
    }

    /// # Safety
    /// `to` must have room, and be left alone until the copy is complete.
    pub(super) unsafe fn download(&self, to: *mut u8, from: Span) -> Result<()> {
        // SAFETY: the caller's promise, and the span's.
        unsafe {
            cuda!(
                self.device(),
                cuMemcpyDtoHAsync_v2(to.cast(), from.address, from.bytes, self.0.handle)
            )
        }
    }

    /// # Safety
    /// `from` must be as long as `to`, and stay unchanged until the copy is complete.
    pub(super) unsafe fn upload(&self, to: Span, from: *const u8) -> Result<()> {
        // SAFETY: the caller's promise, and the span's.
        unsafe {
            cuda!(
                self.device(),
                cuMemcpyHtoDAsync_v2(to.address, from.cast(), to.bytes, self.0.handle)
            )
        }
    }

    pub(super) fn zero(&self, span: Span) -> Result<()> {
        // SAFETY: a span is memory that outlives the work on it.
        unsafe { cuda!(self.device(), cuMemsetD8Async(span.address, 0, span.bytes, self.0.handle)) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: the stream is ours, and the driver lets its work finish.
            let _ = unsafe { cuda!(self.device, cuStreamDestroy_v2(self.handle)) };
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {:?} of {:?}", self.0.handle, self.device())
    }
}

/// A point in a stream.
pub(crate) struct Event {
    device: Device,
    handle: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    pub(crate) fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.device.while_current(|| match unsafe { sys::cuEventQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it for whoever still waits.
        let _ = unsafe { cuda!(self.device, cuEventDestroy_v2(self.handle)) };
    }
}
