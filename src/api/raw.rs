//! Calls on raw memory, for bindings to other languages.
//!
//! A binding knows a buffer's type only at run time, and cannot promise that a `bool` is 0 or 1. So
//! its memory is only ever seen as bytes here, and only an output is ever borrowed mutably.
#![allow(unsafe_code)]

use super::context::HeterParallelContext;
use crate::{
    cuda::{DeviceSlice, Stream},
    element::{Bytes, DType, Wire},
    engine::{OwnedOp, Request, Started},
    error::{Error, Result},
    op::{BufferList, Buffers, Input, Kind, Op, Operand, Output},
};
use std::{ops::Range, ptr::NonNull, slice, time::Duration};

/// Elements of one type, on the host or on a GPU.
pub struct RawBuffer {
    dtype: DType,
    host: NonNull<[u8]>,
    device: Option<DeviceSlice<u8>>,
    /// The memory of a duplicate on the host.
    _owned: Option<Vec<u8>>,
}

// SAFETY: it stands for a slice.
unsafe impl Send for RawBuffer {}

impl RawBuffer {
    /// `len` elements at `address`, which is on the GPU of `stream` if there is one.
    ///
    /// # Safety
    /// Until the call that is given the buffer has ended, they must be valid and aligned, and nothing
    /// else may write them. Those of an output must be writable, and nothing else may read them.
    #[inline]
    pub unsafe fn new(dtype: DType, address: usize, len: usize, stream: Option<&Stream>) -> Self {
        let bytes = len * dtype.size();
        // SAFETY: the caller's promise.
        let device = stream.map(|stream| unsafe {
            DeviceSlice::from_raw_parts(stream, address as u64, bytes, ())
        });
        let start = NonNull::new(address as *mut u8).filter(|_| bytes > 0 && device.is_none());
        let host = match start {
            Some(start) => NonNull::slice_from_raw_parts(start, bytes),
            None => NonNull::from(&mut [][..]),
        };
        Self { dtype, host, device, _owned: None }
    }

    /// Where its bytes lie, on the host or on its GPU.
    pub fn addresses(&self) -> Range<usize> {
        let (start, bytes) = match &self.device {
            Some(slice) => (slice.address() as usize, slice.len()),
            None => (self.host.addr().get(), self.host.len()),
        };
        start..start + bytes
    }

    /// A copy that owns its memory. On a GPU, the copying is queued on the buffer's stream.
    pub fn duplicate(&self) -> Result<Self> {
        let dtype = self.dtype;
        let mut copy = if let Some(slice) = &self.device {
            let device = Some(DeviceSlice::zeros(slice.stream(), slice.len())?);
            Self { dtype, host: self.host, device, _owned: None }
        } else {
            let mut owned = Vec::new();
            let reserved = owned.try_reserve_exact(self.host.len());
            reserved.map_err(|cause| Error::system("copy the input", cause))?;
            owned.resize(self.host.len(), 0);
            Self { dtype, host: NonNull::from(&mut owned[..]), device: None, _owned: Some(owned) }
        };
        copy.copy_from(self).map(|()| copy)
    }

    /// Fills this output from an input of the same length. On a GPU, that is queued on its stream.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        match (&self.device, &source.device) {
            (Some(to), Some(from)) => to.stream().copy(to.region.span(), from.region.span()),
            (None, None) => {
                self.output().host.0.copy_from_slice(source.input().host);
                Ok(())
            }
            _ => Err(Error::invalid("one buffer is on the host, and the other is on a GPU")),
        }
    }

    #[inline]
    fn input(&self) -> Input<'_> {
        // SAFETY: the promise made to `new`.
        self.operand(unsafe { self.host.as_ref() })
    }

    #[inline]
    fn output(&mut self) -> Output<'_> {
        // SAFETY: the promise made to `new`, and `self` is borrowed for as long as the bytes are.
        let bytes =
            unsafe { slice::from_raw_parts_mut(self.host.as_ptr().cast(), self.host.len()) };
        self.operand(Bytes::of(self.dtype, bytes))
    }

    #[inline]
    fn operand<H>(&self, host: H) -> Operand<'_, H> {
        let device = self.device.as_ref().map(|slice| &slice.region);
        Operand {
            dtype: self.dtype,
            bytes: device.map_or(self.host.len(), |region| region.bytes),
            host,
            device,
        }
    }
}

impl BufferList for Vec<RawBuffer> {
    fn dtype(&self) -> DType {
        self.first().map_or(DType::F32, |first| first.dtype)
    }

    fn count(&self) -> usize {
        self.len()
    }

    fn input(&self, index: usize) -> Input<'_> {
        self[index].input()
    }

    fn output(&mut self, index: usize) -> Output<'_> {
        self[index].output()
    }
}

/// One call. One that works in place has only an output, and one that only reads has only an input.
#[allow(missing_docs)]
pub struct RawOp {
    pub kind: Kind<'static>,
    pub input: Option<RawBuffer>,
    pub output: Option<RawBuffer>,
    /// The tensors of an average, which must all be of one type.
    pub list: Vec<RawBuffer>,
    /// How long it waits for live ranks, if not for as long as its context does.
    pub timeout: Option<Duration>,
}

impl OwnedOp for RawOp {
    #[inline]
    fn op(&mut self) -> Op<'_, '_> {
        let is_listed = matches!(self.kind, Kind::Average);
        let buffers = Buffers {
            input: self.input.as_ref().map(RawBuffer::input),
            output: self.output.as_mut().map(RawBuffer::output),
            list: is_listed.then_some(&mut self.list),
        };
        Op { kind: &self.kind, buffers, timeout: self.timeout }
    }
}

impl RawOp {
    /// A call with no list, and with its context's timeout.
    #[inline]
    pub fn new(kind: Kind<'static>, input: Option<RawBuffer>, output: Option<RawBuffer>) -> Self {
        Self { kind, input, output, list: Vec::new(), timeout: None }
    }

    /// All that it reads or writes.
    pub fn buffers(&self) -> impl Iterator<Item = &RawBuffer> {
        self.input.iter().chain(&self.output).chain(&self.list)
    }

    /// Gives a reduction this wire format in place of its context's. Other calls have none.
    #[inline]
    pub fn set_wire(&mut self, wire: Wire) {
        if let Kind::AllReduce(reduction)
        | Kind::Reduce { reduction, .. }
        | Kind::ReduceScatter(reduction) = &mut self.kind
        {
            reduction.wire = Some(wire);
        }
    }

    /// Makes the call on this thread. A receive returns its sender.
    #[inline]
    pub fn run(&mut self, context: &HeterParallelContext) -> Result<Option<usize>> {
        context.inner.run(self.op())
    }

    /// Starts the call. Its error counts as given to the program only once
    /// [`check`](HeterParallelContext::check) has given it.
    pub fn start(self, context: &HeterParallelContext) -> Request {
        context.inner.start(Started { op: Box::new(self), guard: None, is_queued: true })
    }

    /// Starts a call that a stream is to follow, and adds its parts to `requests`. If that stream is
    /// capturing a CUDA graph, a collective goes into the graph instead.
    pub fn queue(
        mut self,
        context: &HeterParallelContext,
        requests: &mut Vec<Request>,
    ) -> Result<()> {
        match self.kind {
            Kind::SendRecv { to, from } => {
                let Op { kind, buffers, .. } = self.op();
                context.inner.check_message(kind, &buffers)?;
                drop(buffers);
                let receive = Self::new(Kind::Recv { from: Some(from), tag: 0 }, None, self.output);
                let send = Self::new(Kind::Send { to, tag: 0 }, self.input, None);
                requests.extend([receive.start(context), send.start(context)]);
            }
            Kind::Send { .. } | Kind::Recv { .. } => requests.push(self.start(context)),
            _ => requests.extend(context.inner.queue_collective(self.op())?),
        }
        Ok(())
    }

    /// Puts a collective into the CUDA graph that its buffers' stream is capturing.
    pub fn capture(mut self, context: &HeterParallelContext) -> Result<()> {
        context.inner.capture(self.op())
    }
}

/// Makes a blocking call on host memory. A small call takes a third longer if it first becomes a [`RawOp`].
///
/// # Safety
/// As for [`RawBuffer::new`], where each range holds the addresses of a buffer's bytes.
#[inline(always)]
pub unsafe fn run_on_host(
    context: &HeterParallelContext,
    kind: &Kind,
    dtype: DType,
    input: Option<Range<usize>>,
    output: Option<Range<usize>>,
) -> Result<Option<usize>> {
    let start =
        |bytes: &Range<usize>| NonNull::new(bytes.start as *mut u8).unwrap_or(NonNull::dangling());
    let input = input.map(|bytes| {
        // SAFETY: the caller's promise.
        let host = unsafe { slice::from_raw_parts(start(&bytes).as_ptr(), bytes.len()) };
        Operand { dtype, bytes: bytes.len(), host, device: None }
    });
    let output = output.map(|bytes| {
        // SAFETY: the caller's promise.
        let host = unsafe { slice::from_raw_parts_mut(start(&bytes).as_ptr(), bytes.len()) };
        Operand { dtype, bytes: bytes.len(), host: Bytes::of(dtype, host), device: None }
    });
    context.inner.run(Op { kind, buffers: Buffers { input, output, list: None }, timeout: None })
}
