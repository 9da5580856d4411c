//! The one order in which a context's collectives take effect, whichever threads run them.

use crate::{
    control::HOOK_PERIOD,
    op::Class,
    sync::{lock, wait_until},
};
use std::sync::{
    Condvar, Mutex,
    atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
};

/// Each counter is a number of calls, and so also the number of the next.
#[derive(Default)]
pub(super) struct Turns {
    issued: AtomicU64,
    /// Up to the latest call that was started, and not made by a thread that waits for it.
    started: AtomicU64,
    /// Up to the latest call that has nothing more to queue on the device.
    launched: AtomicU64,
    ended: AtomicU64,
    /// By class, the started calls that have not let go of their buffers.
    open: [AtomicUsize; 3],
    waiters: AtomicUsize,
    mutex: Mutex<()>,
    changed: Condvar,
}

impl Turns {
    /// Numbers a collective.
    #[inline]
    pub fn issue(&self) -> u64 {
        self.issued.fetch_add(1, SeqCst)
    }

    pub fn issue_started(&self) -> u64 {
        let number = self.issue();
        self.started.fetch_max(number + 1, SeqCst);
        number
    }

    /// Whether all the calls before this one have ended.
    #[inline]
    pub fn has_come(&self, number: u64) -> bool {
        self.ended.load(SeqCst) == number
    }

    pub fn launch(&self, number: u64) {
        self.launched.store(number + 1, SeqCst);
        self.notify();
    }

    /// Returns whether a later call has been issued, which may be waiting on a worker.
    #[inline]
    pub fn end(&self, number: u64) -> bool {
        self.ended.store(number + 1, SeqCst);
        self.notify();
        self.issued.load(SeqCst) > number + 1
    }

    pub fn open(&self, class: Class) {
        self.open[class as usize].fetch_add(1, SeqCst);
    }

    pub fn close(&self, class: Class) {
        self.open[class as usize].fetch_sub(1, SeqCst);
        self.notify();
    }

    pub fn has_open(&self, classes: &[Class]) -> bool {
        classes.iter().any(|&class| self.open[class as usize].load(SeqCst) > 0)
    }

    /// Waits until every call started so far has queued its last stage, or has ended.
    pub fn wait_until_launched(&self, meanwhile: impl Fn()) {
        let started = self.started.load(SeqCst);
        self.wait(|| self.launched.load(SeqCst).max(self.ended.load(SeqCst)) >= started, meanwhile);
    }

    /// Waits for something that changes with these counters, and calls `meanwhile` now and then.
    #[cold]
    pub fn wait(&self, is_done: impl Fn() -> bool, meanwhile: impl Fn()) {
        self.waiters.fetch_add(1, SeqCst);
        loop {
            drop(wait_until(&self.changed, lock(&self.mutex), HOOK_PERIOD, |()| is_done()));
            if is_done() {
                break;
            }
            meanwhile();
        }
        self.waiters.fetch_sub(1, SeqCst);
    }

    #[inline]
    fn notify(&self) {
        if self.waiters.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.changed.notify_all();
        }
    }
}
