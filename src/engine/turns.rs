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
    /// Up to the latest call that was started, and that no stream can follow.
    unfollowable: AtomicU64,
    /// Up to the latest call that was started on the host and may have to launch NCCL, unless a call on
    /// the device has been issued since.
    may_launch: AtomicU64,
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

    /// The number that the next one will get.
    pub fn next(&self) -> u64 {
        self.issued.load(SeqCst)
    }

    pub fn note_unfollowable(&self, number: u64) {
        self.unfollowable.fetch_max(number + 1, SeqCst);
    }

    pub fn note_may_launch(&self, number: u64) {
        self.may_launch.fetch_max(number + 1, SeqCst);
    }

    /// Whether the call on the device that is being issued must be queued after one on the host.
    pub fn take_open_host_call(&self) -> bool {
        self.may_launch.swap(0, SeqCst) > self.ended.load(SeqCst)
    }

    /// Whether all the calls before this one have ended.
    #[inline]
    pub fn has_come(&self, number: u64) -> bool {
        self.ended.load(SeqCst) == number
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

    /// Waits for the end of every call started so far that no stream can follow.
    pub fn wait_for_unfollowable(&self, meanwhile: impl Fn()) {
        let unfollowable = self.unfollowable.load(SeqCst);
        self.wait(|| self.ended.load(SeqCst) >= unfollowable, meanwhile);
    }

    /// Waits for the end of every call issued so far.
    pub fn wait_for_all(&self, meanwhile: impl Fn()) {
        let issued = self.issued.load(SeqCst);
        self.wait(|| self.ended.load(SeqCst) >= issued, meanwhile);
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
