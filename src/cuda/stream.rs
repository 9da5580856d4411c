//! Streams, the events between them, and copies on them.

use super::{
    Device, Disposable, Span,
    driver::{
        bindings::{
            CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags, CUstreamCaptureStatus,
        },
        check, cuda, cuda_code,
    },
};
use crate::error::{Error, Result};
use std::{any::Any, ffi::c_void, fmt, ptr::null_mut, sync::Arc};

/// Such a call needs the host's threads, which a replay of the graph would lack.
pub(crate) const CAPTURING: &str = "a stream that is capturing a CUDA graph, which can hold only \
                                    a queued collective on one node: make this call before or \
                                    after the capture";

/// A queue of work on a GPU. Its clones are the same stream.
#[derive(Clone)]
pub struct Stream(Arc<Disposable<Queue>>);

struct Queue {
    device: Device,
    handle: CUstream,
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
        let mut handle = null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
        // SAFETY: the call fills one handle.
        unsafe { cuda!(device, cuStreamCreateWithPriority(&mut handle, flags, priority)) }?;
        Ok(Self(Arc::new(Disposable::new(Queue { device: device.clone(), handle, owner: None }))))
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
        let device = device.clone();
        let handle = handle.cast();
        Self(Arc::new(Disposable::new(Queue { device, handle, owner: Some(Box::new(owner)) })))
    }

    /// The `CUstream`, for launching work of your own.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handle.cast()
    }

    /// The GPU that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Blocks until it has done all that it has queued.
    ///
    /// # Errors
    /// If any of that has failed, or the driver fails.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { cuda!(self.device(), cuStreamSynchronize(self.0.handle)) }
    }

    /// Fails if work on its device has failed. It does not wait for the stream.
    pub(super) fn check_health(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        let code =
            self.device().while_current(|| unsafe { cuda_code!(cuStreamQuery(self.0.handle)) })?;
        is_done("cuStreamQuery", code).map(drop)
    }

    /// Whether what is queued on it now would go into a CUDA graph, instead of running.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and the call fills one value.
        let query = || unsafe { cuda_code!(cuStreamIsCapturing(self.0.handle, &mut status)) };
        match self.device().while_current(query)? {
            // This is the default stream, and one that synchronizes with it is capturing.
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => return Ok(true),
            code => check("cuStreamIsCapturing", code)?,
        }
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// As [`mark`](Self::mark), on a caller's stream. A capture is refused as invalid input.
    pub(crate) fn mark_outside_capture(&self) -> Result<Event> {
        if self.is_capturing()? { Err(Error::invalid(CAPTURING)) } else { self.mark() }
    }

    /// An event that completes once all that is queued so far has.
    pub(crate) fn mark(&self) -> Result<Event> {
        let mut handle = null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
        // SAFETY: the call fills one handle.
        unsafe { cuda!(self.device(), cuEventCreate(&mut handle, flags)) }?;
        let event = Event { device: self.device().clone(), handle };
        // SAFETY: both are alive, and of one context.
        unsafe { cuda!(self.device(), cuEventRecord(handle, self.0.handle)) }?;
        Ok(event)
    }

    /// Makes what is queued from now on wait, on the device.
    pub(crate) fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive. The wait outlives the event's handle.
        unsafe { cuda!(self.device(), cuStreamWaitEvent(self.0.handle, event.handle, 0)) }
    }

    pub(crate) fn follow(&self, other: &Self) -> Result<()> {
        self.wait(&other.mark()?)
    }

    pub(crate) fn copy(&self, to: Span, from: Span) -> Result<()> {
        assert_eq!(to.bytes, from.bytes);
        if to.bytes == 0 {
            return Ok(());
        }
        // SAFETY: a span is memory that outlives the work on it.
        unsafe {
            match (to.is_pinned, from.is_pinned) {
                (true, _) => self.download(to.address as *mut u8, from),
                (_, true) => self.upload(to, from.address as *const u8),
                _ => cuda!(
                    self.device(),
                    cuMemcpyDtoDAsync_v2(to.address, from.address, to.bytes, self.0.handle)
                ),
            }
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
    handle: CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        let code =
            self.device.while_current(|| unsafe { cuda_code!(cuEventQuery(self.handle)) })?;
        is_done("cuEventQuery", code)
    }
}

fn is_done(query: &str, code: CUresult) -> Result<bool> {
    match code {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        code => check(query, code).map(|()| true),
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it for whoever still waits.
        let _ = unsafe { cuda!(self.device, cuEventDestroy_v2(self.handle)) };
    }
}
