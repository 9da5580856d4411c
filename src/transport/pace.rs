//! What one poll of a thread's calls tells the loop that polls them.

use std::{cell::Cell, time::Duration};

#[derive(Default)]
pub(crate) struct Pace {
    /// Whether anything has moved, for any call.
    pub(super) is_active: Cell<bool>,
    /// A bit for each place on the node, modulo 64, whose process may be waiting for what has moved.
    pub(super) touched: Cell<u64>,
    /// Whether a call waits for something that wakes nobody, such as a device.
    pub(super) is_unheralded: Cell<bool>,
    /// The bytes of large frames that have crossed a network, since they were last taken.
    pub(super) bulk_bytes: Cell<usize>,
    pub(super) limit: Cell<Option<Duration>>,
    pub(super) phase: Cell<Phase>,
}

/// How far a thread's wait has gone since anything last moved.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    /// The thread spins, or has only begun to yield.
    #[default]
    Brief,
    Yielding,
    Sleeping,
}

impl Pace {
    /// Has the next poll come at once.
    #[inline]
    pub(crate) fn note_activity(&self) {
        self.is_active.set(true);
    }

    /// Has the next poll come within a small share of the wait so far.
    pub(crate) fn retry_soon(&self) {
        self.is_unheralded.set(true);
    }

    pub(crate) fn retry_within(&self, limit: Duration) {
        self.limit.set(Some(self.limit.get().map_or(limit, |other| other.min(limit))));
    }

    /// Whether the wait is still so short that a look at the clock would be felt.
    #[inline]
    pub(crate) fn is_brief(&self) -> bool {
        self.phase.get() == Phase::Brief
    }

    /// Whether the thread may sleep after this poll.
    pub(crate) fn is_sleepy(&self) -> bool {
        self.phase.get() == Phase::Sleeping
    }

    #[inline]
    pub(super) fn note_bulk(&self, bytes: usize) {
        self.bulk_bytes.set(self.bulk_bytes.get() + bytes);
    }

    #[inline]
    pub(super) fn touch(&self, place: usize) {
        self.touched.set(self.touched.get() | 1 << (place % 64));
    }
}
