//! Calls on raw memory, for bindings to other languages. It is not part of the stable interface.
//!
//! A binding knows a buffer's type only at run time, and cannot promise that a `bool` is 0 or 1. So
//! its memory is only ever seen as bytes here, and only an output is ever borrowed mutably.
#![allow(unsafe_code)]

pub use super::{
    exclusion::shrink_without,
    stats::{LinkStats, Stats, stats},
    store::from_store_at,
};
pub use crate::{
    control::applies_step,
    element::DType,
    engine::{CompletionQueue, Request},
    op::{Class, Collective, Kind},
};

use super::context::HeterParallelContext;
use crate::{
    bootstrap::{Environment, Options},
    cuda::{DeviceSlice, Stream},
    element::{Bytes, Wire},
    engine::{OwnedOp, Started},
    error::Result,
    op::{Buffers, Op, Operand},
};
use std::{net::IpAddr, ptr::NonNull, slice, time::Duration};

/// Elements of one type, on the host or on a GPU.
pub struct RawBuffer {
    dtype: DType,
    host: NonNull<[u8]>,
    device: Option<DeviceSlice<u8>>,
}

// SAFETY: it stands for a slice.
unsafe impl Send for RawBuffer {}

impl RawBuffer {
    /// `len` elements at `address`, which is on the GPU of `stream` if there is one.
    ///
    /// # Safety
    /// Until the call that is given the buffer has ended, they must be valid and aligned, and nothing
    /// else may write them. Those of an output must be writable, and nothing else may read them.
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
        Self { dtype, host, device }
    }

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

/// One call. One that works in place has only an output, and one that only reads has only an input.
#[allow(missing_docs)]
pub struct RawOp {
    pub kind: Kind<'static>,
    pub input: Option<RawBuffer>,
    pub output: Option<RawBuffer>,
    /// How long it waits for live ranks, if not for as long as its context does.
    pub timeout: Option<Duration>,
}

impl OwnedOp for RawOp {
    fn op(&mut self) -> Op<'_, '_> {
        // SAFETY: the promise made to `RawBuffer::new`.
        let input = self.input.as_ref().map(|input| input.operand(unsafe { input.host.as_ref() }));
        let output = self.output.as_ref().map(|output| {
            // SAFETY: as above, and `self` is borrowed for as long as the bytes are.
            let bytes = unsafe {
                slice::from_raw_parts_mut(output.host.as_ptr().cast(), output.host.len())
            };
            output.operand(Bytes::of(output.dtype, bytes))
        });
        Op {
            kind: &self.kind,
            buffers: Buffers { input, output, list: None },
            timeout: self.timeout,
        }
    }
}

impl RawOp {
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
    pub fn run(mut self, context: &HeterParallelContext) -> Result<Option<usize>> {
        context.inner.run(self.op())
    }

    /// Starts the call. Its error counts as given to the program only once
    /// [`check`](HeterParallelContext::check) has given it.
    pub fn start(self, context: &HeterParallelContext) -> Request {
        context.inner.start(Started { op: Box::new(self), guard: None, is_queued: true })
    }

    /// Puts a collective into the CUDA graph that its buffers' stream is capturing.
    pub fn capture(mut self, context: &HeterParallelContext) -> Result<()> {
        context.inner.capture(self.op())
    }
}

/// As [`group`](HeterParallelContext::group), with a timeout of its own from its join on.
/// Without one, it has that of `TIERCE_TIMEOUT`.
pub fn group(
    parent: &HeterParallelContext,
    ranks: &[usize],
    timeout: Option<Duration>,
) -> Result<HeterParallelContext> {
    parent.group_with(ranks, Environment::of_process().call_timeout(timeout)?)
}

/// How many newcomers are waiting at this process, for a caller that sums that in a collective of its own
/// before it calls [`grow`](HeterParallelContext::grow).
pub fn count_newcomers(context: &HeterParallelContext) -> Result<usize> {
    context.count_newcomers()
}

/// Whether any member has left the job, or has been given up.
pub fn has_lost_member(context: &HeterParallelContext) -> bool {
    let membership = context.inner.membership();
    membership.members().iter().any(|&process| membership.job.is_gone(process))
}

/// The address at which others reach this process, if `TIERCE_ADDRESS` or `TIERCE_IFACE` gives one.
pub fn chosen_address() -> Result<Option<IpAddr>> {
    let settings = Environment::of_process().settings(Options::default())?;
    Ok(settings.address.or(settings.cards.first().copied()))
}

/// Whether a started call of one of these classes has yet to end.
pub fn has_open_calls(context: &HeterParallelContext, classes: &[Class]) -> bool {
    context.inner.has_open(classes)
}

/// Whether a stream waits for a call that has yet to end.
pub fn has_followed_calls(context: &HeterParallelContext) -> bool {
    context.inner.is_followed()
}

/// For a program that is about to end without dropping its context. As a drop would, it ends the
/// process if a stream waits behind a failure that the program has not been given. Messages that are
/// still waiting on a device give it up.
pub fn exit_if_unacknowledged(context: &HeterParallelContext) {
    context.inner.leave_device();
}
