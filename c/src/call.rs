//! What all collectives and messages share: finding their memory, and running, queueing or starting them.

use crate::{
    arguments::{borrowed, check_array},
    batch,
    context::tierce_context,
    status::{Failure, Outcome, guarded, refused, tierce_status},
    types::{element_type, tierce_type},
};
use std::{ffi::c_void, ops::Range};
use tierce::{
    Stream,
    binding::{self, Collective, DType, Kind, RawBuffer, RawOp, overlap},
};

/// `cudaStreamPerThread`, which would mean another stream on each of the library's threads.
const PER_THREAD_STREAM: usize = 2;

/// An array whose address and length have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Array {
    name: &'static str,
    pub address: usize,
    bytes: usize,
}

impl Array {
    #[inline]
    pub fn addresses(self) -> Range<usize> {
        self.address..self.address + self.bytes
    }

    /// Whether it is share `rank` of `whole`, where all shares are of its size.
    #[inline]
    pub fn is_share(self, whole: Self, rank: usize) -> bool {
        self.address == whole.address + rank * self.bytes
    }
}

/// A call whose arguments have been accepted.
pub(crate) enum Made {
    Ended(tierce::Result<Option<usize>>),
    Described(Box<RawOp>),
}

impl From<RawOp> for Made {
    fn from(op: RawOp) -> Self {
        Self::Described(Box::new(op))
    }
}

/// A call whose arguments are being checked.
pub(crate) struct Call<'a> {
    ctx: &'a tierce_context,
    dtype: DType,
    handle: *mut c_void,
    /// It is opened with the first buffer that lies on a GPU.
    stream: Option<Stream>,
}

impl Call<'_> {
    #[inline]
    pub fn rank(&self) -> usize {
        self.ctx.inner.rank()
    }

    pub fn world_size(&self) -> usize {
        self.ctx.inner.world_size()
    }

    #[inline]
    pub fn array(
        &self,
        name: &'static str,
        pointer: *const c_void,
        count: usize,
    ) -> Outcome<Array> {
        let address = pointer as usize;
        Ok(Array { name, address, bytes: check_array(name, address, count, self.dtype.size())? })
    }

    /// An array of `count` elements for each rank.
    #[inline]
    pub fn shares(
        &self,
        name: &'static str,
        pointer: *const c_void,
        count: usize,
    ) -> Outcome<Array> {
        self.array(name, pointer, count.saturating_mul(self.world_size()))
    }

    pub fn buffer(&mut self, array: Array) -> Outcome<RawBuffer> {
        let may_be_on_gpu = self.ctx.has_driver || !self.handle.is_null();
        let len = array.bytes / self.dtype.size();
        let dtype = self.dtype;
        let stream = if may_be_on_gpu { self.stream_of(array)? } else { None };
        // SAFETY: the array has been checked, and the header's rules say how long it must last.
        Ok(unsafe { RawBuffer::new(dtype, array.address, len, stream) })
    }

    /// Returns `None` for an array on the host.
    fn stream_of(&mut self, Array { name, address, bytes }: Array) -> Outcome<Option<&Stream>> {
        let has_stream = !self.handle.is_null();
        if self.handle as usize == PER_THREAD_STREAM {
            return refused(
                "cudaStreamPerThread: pass cudaStreamLegacy, or a stream that you have created",
            );
        }
        let Some(gpu) = binding::gpu_of(address) else {
            return if bytes == 0 {
                // An empty array need not point anywhere.
                Ok(self.stream.as_ref())
            } else if has_stream {
                refused(format_args!(
                    "a stream, but its {name} is not on a GPU: pass NULL for host memory"
                ))
            } else {
                Ok(None)
            };
        };
        match self.stream.as_ref().map(|stream| stream.device().ordinal()) {
            Some(other) if other != gpu => {
                return refused(format_args!("buffers on GPUs {other} and {gpu}"));
            }
            Some(_) => {}
            None => {
                // SAFETY: the header's rules say that it is a stream of the buffers' GPU.
                self.stream = Some(unsafe {
                    Stream::from_raw(&binding::shared_device(gpu)?, self.handle, ())
                })
            }
        }
        Ok(self.stream.as_ref())
    }

    /// Makes a blocking call on host memory at once, and describes any other.
    #[inline(always)]
    pub fn make(
        &mut self,
        kind: Kind<'static>,
        input: Option<Array>,
        output: Option<Array>,
    ) -> Outcome<Made> {
        let is_on_gpu =
            |array: Option<Array>| array.and_then(|array| binding::gpu_of(array.address)).is_some();
        let is_blocking = self.handle.is_null() && !batch::is_open();
        if !is_blocking || self.ctx.has_driver && (is_on_gpu(input) || is_on_gpu(output)) {
            return self.describe(kind, input, output);
        }
        let input = input.map(Array::addresses);
        let output = output.map(Array::addresses);
        // SAFETY: the arrays have been checked, and the header's rules say how long they must last.
        Ok(Made::Ended(unsafe {
            binding::run_on_host(&self.ctx.inner, &kind, self.dtype, input, output)
        }))
    }

    #[inline(never)]
    fn describe(
        &mut self,
        kind: Kind<'static>,
        input: Option<Array>,
        output: Option<Array>,
    ) -> Outcome<Made> {
        let input = input.map(|input| self.buffer(input)).transpose()?;
        let output = output.map(|output| self.buffer(output)).transpose()?;
        Ok(RawOp::new(kind, input, output).into())
    }

    #[inline(always)]
    pub fn reading(&mut self, kind: Kind<'static>, input: Array) -> Outcome<Made> {
        self.make(kind, Some(input), None)
    }

    #[inline(always)]
    pub fn writing(&mut self, kind: Kind<'static>, output: Array) -> Outcome<Made> {
        self.make(kind, None, Some(output))
    }

    #[inline(always)]
    pub fn between(&mut self, kind: Kind<'static>, input: Array, output: Array) -> Outcome<Made> {
        check_apart(input, output)?;
        self.make(kind, Some(input), Some(output))
    }

    /// For a call that the library makes only in place. Unless the two are one, the output gets a copy of the input.
    #[inline]
    pub fn copy(&mut self, input: Array, output: Array) -> Outcome {
        if input.address == output.address {
            return Ok(());
        }
        check_apart(input, output)?;
        batch::finish_calls_on(&[input.addresses(), output.addresses()])?;
        let input = self.buffer(input)?;
        Ok(self.buffer(output)?.copy_from(&input)?)
    }

    /// A call that reads a copy of its input, since that shares memory with the output.
    pub fn on_duplicate(
        &mut self,
        kind: Kind<'static>,
        input: Array,
        output: Array,
    ) -> Outcome<Made> {
        batch::finish_calls_on(&[input.addresses()])?;
        Ok(RawOp::new(kind, Some(self.buffer(input)?.duplicate()?), Some(self.buffer(output)?))
            .into())
    }
}

#[inline]
fn check_apart(input: Array, output: Array) -> Outcome {
    if overlap(&input.addresses(), &output.addresses()) {
        refused("an input that overlaps its output")
    } else {
        Ok(())
    }
}

/// Makes the call that `build` describes, as the function `tierce_{name}`.
///
/// # Safety
/// The header's rules.
#[inline(always)]
pub(crate) unsafe fn make_call(
    name: &str,
    ctx: *const tierce_context,
    dtype: tierce_type,
    stream: *mut c_void,
    build: impl FnOnce(&mut Call) -> Outcome<Made>,
) -> tierce_status {
    // SAFETY: the caller's promise.
    guarded(name, || unsafe { try_call(name, ctx, dtype, stream, build) }.map(drop))
}

/// As `make_call`. A receive that has ended returns its sender.
///
/// # Safety
/// The header's rules.
#[inline(always)]
pub(crate) unsafe fn try_call(
    name: &str,
    ctx: *const tierce_context,
    dtype: tierce_type,
    handle: *mut c_void,
    build: impl FnOnce(&mut Call) -> Outcome<Made>,
) -> Outcome<Option<usize>> {
    // SAFETY: the caller's promise.
    let ctx = unsafe { borrowed("context", ctx) }?;
    let dtype = element_type(dtype).inspect_err(|failure| give_up(ctx, name, failure))?;
    let mut call = Call { ctx, dtype, handle, stream: None };
    match build(&mut call).inspect_err(|failure| give_up(ctx, name, failure))? {
        Made::Ended(outcome) => Ok(outcome?),
        Made::Described(mut op) if handle.is_null() && !batch::is_open() => Ok(op.run(&ctx.inner)?),
        Made::Described(op) => {
            batch::add(&ctx.inner, *op, call.stream.filter(|_| !handle.is_null())).map(|()| None)
        }
    }
}

#[cold]
fn give_up(ctx: &tierce_context, name: &str, failure: &Failure) {
    if let Failure::Refused(problem) = failure {
        batch::note_failure(|| {
            Failure::Refused(format!("a call that was refused: tierce_{name} has {problem}"))
        });
    }
    if let Some(collective) = Collective::named(name) {
        binding::refuse(&ctx.inner, collective);
    }
}
