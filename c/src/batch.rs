//! Batches: calls that all start before any is waited for.

use crate::{
    arguments::{borrowed, duration, result_place},
    status::{Failure, Outcome, guarded, refused, tierce_status},
};
use std::{
    cell::{Cell, RefCell},
    ffi::c_int,
    mem::{self, ManuallyDrop},
    ops::Range,
    ptr::null_mut,
    time::Instant,
};
use tierce::{
    HeterParallelContext, Stream,
    binding::{self, RawBuffer, RawOp, Request, overlap},
};

/// Calls that have been started.
pub struct tierce_request {
    calls: Vec<Started>,
    /// What was wrong with the first call that could not start.
    refusal: Option<Failure>,
}

struct Started {
    request: Request,
    /// The stream that is to wait for it, unless the host is.
    stream: Option<Stream>,
    buffers: Vec<Range<usize>>,
}

thread_local! {
    /// How many batches are open, one inside the other.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// With no destructor, it is still there for the program's exit handlers. It is empty between batches.
    static BATCH: RefCell<ManuallyDrop<tierce_request>> = const { RefCell::new(ManuallyDrop::new(tierce_request::EMPTY)) };
}

#[inline]
pub(crate) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Starts a call in the open batch, or else in a batch of its own.
#[inline(never)]
pub(crate) fn add(context: &HeterParallelContext, op: RawOp, stream: Option<Stream>) -> Outcome {
    let buffers: Vec<_> = op.buffers().map(RawBuffer::addresses).collect();
    let mut requests = Vec::new();
    match stream {
        Some(_) => {
            let queued = op.queue(context, &mut requests);
            queued.inspect_err(|error| note_failure(|| error.clone().into()))?;
        }
        None => requests.push(op.start(context)),
    }
    let calls = requests.into_iter().map(|request| Started {
        request,
        stream: stream.clone(),
        buffers: buffers.clone(),
    });
    if is_open() {
        BATCH.with_borrow_mut(|batch| batch.calls.extend(calls));
        return Ok(());
    }
    tierce_request { calls: calls.collect(), refusal: None }.finish()
}

/// Programs for NCCL often check only what the end of a batch returns.
pub(crate) fn note_failure(failure: impl FnOnce() -> Failure) {
    if is_open() {
        BATCH.with_borrow_mut(|batch| _ = batch.refusal.get_or_insert_with(failure));
    }
}

/// For a copy that is about to be made. It must come after the open batch's calls on the same memory.
pub(crate) fn finish_calls_on(buffers: &[Range<usize>]) -> Outcome {
    let is_shared = |used: &Range<usize>| buffers.iter().any(|buffer| overlap(buffer, used));
    BATCH.with_borrow(|batch| {
        let mut earlier = batch.calls.iter().filter(|call| call.buffers.iter().any(is_shared));
        Ok(earlier.try_for_each(Started::finish)?)
    })
}

impl Started {
    fn finish(&self) -> tierce::Result<()> {
        match &self.stream {
            Some(stream) => binding::follow(&self.request, stream),
            None => binding::wait(&self.request).map(drop),
        }
    }
}

impl tierce_request {
    const EMPTY: Self = Self { calls: Vec::new(), refusal: None };

    /// It goes on after an error, so that no call still uses host memory when it returns.
    fn finish(self) -> Outcome {
        let mut outcome = self.refusal.map_or(Ok(()), Err);
        for call in &self.calls {
            outcome = outcome.and(call.finish().map_err(Failure::Library));
        }
        outcome
    }
}

/// Closes the innermost batch, and returns its calls if it was the outermost too.
fn close() -> Outcome<Option<tierce_request>> {
    let Some(depth) = DEPTH.get().checked_sub(1) else {
        return refused("no batch to end: call tierce_batch_begin first, on the same thread");
    };
    DEPTH.set(depth);
    Ok((depth == 0)
        .then(|| BATCH.with_borrow_mut(|batch| mem::replace(&mut **batch, tierce_request::EMPTY))))
}

/// Opens a batch on this thread. Until it ends, calls only start, so sends and receives may come in any order.
/// They may be on several contexts. Batches may be nested, and only the outermost counts.
#[unsafe(no_mangle)]
pub extern "C" fn tierce_batch_begin() -> tierce_status {
    guarded("batch_begin", || {
        DEPTH.set(DEPTH.get() + 1);
        Ok(())
    })
}

/// Ends the batch. It waits for the calls that had no stream, and makes each stream wait for its own. It returns
/// the first error among them.
#[unsafe(no_mangle)]
pub extern "C" fn tierce_batch_end() -> tierce_status {
    guarded("batch_end", || close()?.map_or(Ok(()), tierce_request::finish))
}

/// Ends the batch without waiting, so that its calls go on in the background. No stream waits for them. Pass
/// the request to `tierce_wait` before you touch their buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_batch_detach(request: *mut *mut tierce_request) -> tierce_status {
    guarded("batch_detach", || {
        // SAFETY: the header's rules.
        let request = unsafe { result_place(request, null_mut()) }?;
        if DEPTH.get() > 1 {
            return refused("a batch inside another one: only the outermost can be detached");
        }
        *request = Box::into_raw(Box::new(close()?.unwrap_or(tierce_request::EMPTY)));
        Ok(())
    })
}

/// Waits until the request's calls have ended, on a GPU too, and returns the first error among them. It frees
/// the request in any case.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_wait(request: *mut tierce_request) -> tierce_status {
    guarded("wait", || {
        if request.is_null() {
            return refused("a null request");
        }
        // SAFETY: `tierce_batch_detach` has boxed it, and the header forbids any later use.
        let mut request = unsafe { Box::from_raw(request) };
        for call in &mut request.calls {
            call.stream = None;
        }
        request.finish()
    })
}

/// Waits for at most `seconds`, and sets `*has_ended` to 1 if `tierce_wait` would return at once, or else to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_ends_within(
    request: *const tierce_request,
    seconds: f64,
    has_ended: *mut c_int,
) -> tierce_status {
    guarded("ends_within", || {
        // SAFETY: the header's rules.
        let has_ended = unsafe { result_place(has_ended, 0) }?;
        // SAFETY: as above.
        let request = unsafe { borrowed("request", request) }?;
        let limit = duration(seconds)?;
        let start = Instant::now();
        let mut calls = request.calls.iter();
        *has_ended = calls
            .all(|call| call.request.ends_within(limit.saturating_sub(start.elapsed())))
            .into();
        Ok(())
    })
}
