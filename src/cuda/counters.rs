//! Two counters in pinned memory, through which a stream and the host wait for each other. The
//! host's side needs no call to the driver, and so never waits for the driver's lock.

use super::{Stream, memory::Pinned};
use crate::error::Result;
use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    thread::{Builder, JoinHandle},
    time::{Duration, Instant},
};

/// Where the counters lie in their memory, each on a cache line of its own.
const EXECUTED: usize = 0;
const CONFIRMED: usize = 128;
const BYTES: usize = 256;

const HEALTH_PERIOD: Duration = Duration::from_secs(1);

/// They count the calls that a stream has executed, and those that the host has confirmed.
pub(crate) struct Counters {
    stream: Stream,
    memory: Pinned,
    queued: AtomicU32,
}

// SAFETY: the memory is used only through atomics.
unsafe impl Sync for Counters {}

impl Counters {
    pub fn new(stream: &Stream) -> Result<Arc<Self>> {
        let memory = Pinned::new(stream.device(), BYTES)?;
        // SAFETY: nothing else knows of the memory yet.
        unsafe { memory.at(0, BYTES).write_bytes(0, BYTES) };
        Ok(Arc::new(Self { stream: stream.clone(), memory, queued: AtomicU32::new(0) }))
    }

    fn counter(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the place is aligned and initialised, and lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.memory.at(offset, size_of::<u32>()).cast()) }
    }

    /// Ends a call on the stream.
    pub fn queue_completion(self: &Arc<Self>) -> Result<Completion> {
        let number = self.queued.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        // SAFETY: `drop` waits for the stream before the memory is freed.
        unsafe { self.stream.write_value(self.counter(EXECUTED), number) }?;
        Ok(Completion { counters: self.clone(), number })
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}

/// The end of one call on the stream.
#[derive(Clone)]
pub(crate) struct Completion {
    counters: Arc<Counters>,
    number: u32,
}

impl Completion {
    /// Whether the stream has come this far. It may have, with a wrong result, if a rank was lost.
    pub(crate) fn has_executed(&self) -> bool {
        self.counters.counter(EXECUTED).load(Ordering::Acquire) == self.number
    }

    /// Makes what the stream queues from now on wait for [`confirm`](Self::confirm).
    pub(super) fn await_confirmation(&self) -> Result<()> {
        // SAFETY: the counters wait for the stream before their memory is freed.
        unsafe { self.counters.stream.wait_value(self.counters.counter(CONFIRMED), self.number) }
    }

    pub(super) fn confirm(&self) {
        self.counters.counter(CONFIRMED).store(self.number, Ordering::Release);
    }
}

/// A device that has failed never writes its counter. So during a long wait this asks the driver,
/// from a thread that holds nobody up if it blocks there.
pub(crate) struct HealthCheck<'a> {
    stream: &'a Stream,
    asked: Instant,
    thread: Option<JoinHandle<Result<()>>>,
}

impl<'a> HealthCheck<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, asked: Instant::now(), thread: None }
    }

    /// Fails once the driver has reported a failure.
    pub fn poll(&mut self) -> Result<()> {
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            return thread.join().unwrap_or(Ok(()));
        }
        if self.thread.is_none() && self.asked.elapsed() > HEALTH_PERIOD {
            let stream = self.stream.clone();
            let builder = Builder::new().name("tierce-health".into());
            self.thread = builder.spawn(move || stream.check_health()).ok();
            self.asked = Instant::now();
        }
        Ok(())
    }
}
