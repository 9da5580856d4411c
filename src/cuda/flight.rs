//! One call on a stream, from when it is issued until the device is done with it.
//!
//! One thread queues its work, with points at which the device signals the host or waits for it. The
//! network's thread counts the same points, and calls nothing here that reaches the driver.

use super::{
    Disposable, Event, Region, SharedGpu, Span, Stream,
    arena::{Arena, Tenant},
    counters::{Counters, RANGE},
    driver::failure,
    gpu::User,
};
use crate::{
    error::{Error, Result},
    sync::{lock, wait_until},
};
use std::{
    ops::Range,
    sync::{
        Arc, Condvar, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

const NAP: Duration = Duration::from_micros(100);

/// Whoever drops it last must have seen the device give its last signal.
pub(crate) struct Flight {
    gpu: SharedGpu,
    pub stream: Stream,
    pair: usize,
    /// The value at which both counters began.
    origin: u64,
    /// How many waits have been queued.
    waits: AtomicU64,
    /// The program's buffers, which stay alive meanwhile.
    buffers: Mutex<Vec<Region>>,
    /// How far the buffers' streams had come when the call was issued.
    readiness: Mutex<Vec<Disposable<Event>>>,
    pinned: OnceLock<Range<usize>>,
    is_claimed: AtomicBool,
    spoiled: OnceLock<&'static str>,
    /// The event after its last work, once all of that is queued.
    end: OnceLock<Result<Disposable<Event>>>,
    end_lock: Mutex<()>,
    has_end: Condvar,
}

impl Flight {
    /// Returns `None` if too many calls are in flight.
    pub fn try_new(gpu: &SharedGpu, stream: &Stream) -> Option<Arc<Self>> {
        let (pair, origin) = gpu.counters.take()?;
        Some(Arc::new(Self {
            gpu: gpu.clone(),
            stream: stream.clone(),
            pair,
            origin,
            waits: AtomicU64::new(0),
            buffers: Mutex::default(),
            readiness: Mutex::default(),
            pinned: OnceLock::new(),
            is_claimed: AtomicBool::new(false),
            spoiled: OnceLock::new(),
            end: OnceLock::new(),
            end_lock: Mutex::new(()),
            has_end: Condvar::new(),
        }))
    }

    /// If too many calls are in flight, this waits for one of them to end.
    pub fn new(gpu: &SharedGpu, stream: &Stream) -> Arc<Self> {
        loop {
            match Self::try_new(gpu, stream) {
                Some(flight) => return flight,
                None => std::thread::sleep(NAP),
            }
        }
    }

    /// Takes the call's buffers, as they will be after what their streams have queued so far.
    pub fn borrow(&self, buffers: Vec<Region>) -> Result<()> {
        let marks = Region::one_per_stream(&buffers).map(|buffer| {
            buffer.take_mark().unwrap_or_else(|| buffer.stream.mark()).map(Disposable::new)
        });
        *lock(&self.readiness) = marks.collect::<Result<_>>()?;
        *lock(&self.buffers) = buffers;
        Ok(())
    }

    fn counters(&self) -> &Counters {
        self.gpu.counters.pair(self.pair)
    }
}

/// For the thread that queues the call.
impl Flight {
    /// Has `work` queue the call on its buffers, unless that has been called off. The stream then
    /// signals, and waits until the call is [let go](Self::let_go).
    pub fn queue(&self, work: impl FnOnce(&[Span]) -> Result<()>) {
        if self.is_claimed.swap(true, SeqCst) {
            return;
        }
        let queue = || {
            let readiness = std::mem::take(&mut *lock(&self.readiness));
            readiness.iter().try_for_each(|event| self.stream.wait(event))?;
            // SAFETY: the buffers are kept until the device is done, or their streams wait for it.
            let span = |buffer: &Region| unsafe { Span::new(buffer.address, buffer.bytes) };
            let spans: Vec<_> = lock(&self.buffers).iter().map(span).collect();
            work(&spans)?;
            self.signal_and_wait()?;
            self.stream.mark().map(Disposable::new)
        };
        self.set_end(queue());
    }

    fn set_end(&self, end: Result<Disposable<Event>>) {
        self.end.get_or_init(|| end);
        drop(lock(&self.end_lock));
        self.has_end.notify_all();
    }

    /// Blocks for at most `limit`, and returns whether the queueing has ended.
    pub fn is_queued_within(&self, limit: Duration) -> bool {
        drop(wait_until(&self.has_end, lock(&self.end_lock), limit, |()| self.end.get().is_some()));
        self.end.get().is_some()
    }

    /// Makes `stream` wait for all that the call has queued, once it has.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        match self.end.wait() {
            Ok(end) => stream.wait(end),
            Err(_) => stream.follow(&self.stream),
        }
    }

    pub fn signal(&self) -> Result<()> {
        self.meet(1, 0)
    }

    pub fn wait(&self) -> Result<()> {
        self.meet(0, self.waits.fetch_add(1, SeqCst) + 1)
    }

    pub fn signal_and_wait(&self) -> Result<()> {
        self.meet(1, self.waits.fetch_add(1, SeqCst) + 1)
    }

    fn meet(&self, signals: u64, releases: u64) -> Result<()> {
        if self.gpu.can_wait {
            return self.meet_on(&self.stream, signals, releases);
        }
        let Counters { reached, released } = self.counters();
        self.stream.synchronize()?;
        reached.set(reached.get() + signals);
        while released.get() < self.origin + releases {
            std::thread::sleep(NAP);
        }
        Ok(())
    }

    /// Has `stream` give so many signals, and then wait until the host has given so many releases.
    pub fn meet_on(&self, stream: &Stream, signals: u64, releases: u64) -> Result<()> {
        // SAFETY: a context waits for its streams before it lets go of the GPU.
        unsafe { self.gpu.kernels.meet(stream, self.counters(), signals, self.origin + releases) }
    }

    fn as_user(self: &Arc<Self>) -> Arc<User> {
        self.clone()
    }

    fn tenant(&self, context: &Stream) -> Tenant {
        Tenant { context: context.as_raw().addr(), stream: self.stream.as_raw().addr() }
    }

    /// Working memory on the device. Its context is known by that one's first stream.
    pub fn take_scratch(self: &Arc<Self>, context: &Stream, bytes: usize) -> Result<Span<'_>> {
        Ok(self.gpu.scratch.span().slice(self.take(&self.gpu.for_scratch, context, bytes)?))
    }

    /// Working memory on the host. The host may use it only after a signal that follows this.
    pub fn take_pinned(self: &Arc<Self>, context: &Stream, bytes: usize) -> Result<Span<'_>> {
        let range = self.take(&self.gpu.for_collectives, context, bytes)?;
        self.pinned.get_or_init(|| range);
        Ok(self.pinned_span())
    }

    /// The same for a message. Returns false if there is none free.
    pub fn try_take_pinned(self: &Arc<Self>, bytes: usize) -> bool {
        let range = lock(&self.gpu.for_messages).try_take(
            bytes,
            self.tenant(&self.stream),
            &self.as_user(),
        );
        range.is_some_and(|range| self.pinned.set(range).is_ok())
    }

    pub fn pinned_span(&self) -> Span<'_> {
        self.gpu.pinned.span().slice(self.pinned.get().cloned().unwrap_or_default())
    }

    fn take(
        self: &Arc<Self>,
        arena: &Mutex<Arena<User>>,
        context: &Stream,
        bytes: usize,
    ) -> Result<Range<usize>> {
        if bytes == 0 {
            return Ok(0..0);
        }
        let (range, earlier) = lock(arena).take(bytes, self.tenant(context), &self.as_user());
        earlier
            .iter()
            .filter_map(|user| user.downcast_ref::<Self>())
            .try_for_each(|flight| flight.precede(&self.stream))?;
        Ok(range)
    }
}

/// For the network's thread.
impl Flight {
    /// Fails if the call could not be queued, or has been spoiled.
    pub fn check(&self) -> Result<()> {
        if let Some(&reason) = self.spoiled.get() {
            return Err(failure(reason.into()));
        }
        self.end.get().map_or(Ok(()), |end| end.as_ref().map(drop).map_err(Error::clone))
    }

    /// How many signals the device has given.
    pub fn signals(&self) -> u64 {
        self.counters().reached.get() - self.origin
    }

    /// Ends so many of the device's waits, counted from the first.
    pub fn release(&self, waits: u64) {
        self.counters().released.raise(self.origin + waits);
    }

    /// Takes every release back, so that a wait that comes again holds the stream.
    pub fn hold(&self) {
        self.counters().released.set(self.origin);
    }

    /// Ends every wait that the call has, or will have.
    pub fn let_go(&self) {
        self.release(RANGE - 1);
    }

    /// Says that the device will go on with the wrong bytes, so that its signals mean nothing.
    pub fn spoil(&self, reason: &'static str) {
        self.spoiled.get_or_init(|| reason);
    }

    /// The call's pinned memory.
    ///
    /// # Safety
    /// There may be only one such borrow. The caller may touch only bytes that the device has
    /// signalled to be done with, and only until it releases the device to use them again.
    #[expect(clippy::mut_from_ref, reason = "the counters say who may use the bytes")]
    pub unsafe fn pinned_bytes(&self) -> &mut [u8] {
        let range = self.pinned.get().cloned().unwrap_or_default();
        let start = self.gpu.pinned.at(range.start, range.len());
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(start, range.len()) }
    }

    pub fn return_buffers(&self) -> Vec<Region> {
        std::mem::take(&mut lock(&self.buffers))
    }
}

/// For a call that has failed.
impl Flight {
    /// Keeps it from being queued, unless that has begun.
    pub(super) fn call_off(&self, error: &Error) {
        if !self.is_claimed.swap(true, SeqCst) {
            self.set_end(Err(error.clone()));
        }
    }

    /// Keeps the buffers' next users behind whatever it has left on the device, and lets go of them.
    pub(super) fn abandon_buffers(&self) {
        self.end.wait();
        lock(&self.readiness).clear();
        let buffers = self.return_buffers();
        let streams = Region::one_per_stream(&buffers).map(|buffer| &buffer.stream);
        // A wait for work from outside a capture would break it.
        for stream in streams.filter(|s| !s.is_capturing().unwrap_or(false)) {
            let _ = self.precede(stream);
        }
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.gpu.counters.put_back(self.pair);
    }
}
