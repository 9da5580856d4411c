//! What has passed between this rank and each other.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// This rank's dealings with one other, since their context was made. NCCL's traffic is not seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes of payload sent to it, over TCP or through shared memory.
    pub sent: u64,
    /// Bytes of payload received from it.
    pub received: u64,
    /// How long calls have waited for it, beyond their first few microseconds.
    pub waited: Duration,
    /// How often the link to it was reset or fell silent, and has healed.
    pub healed: u64,
}

/// One total, with a part for the collectives and a part for the messages.
#[derive(Default)]
pub(crate) struct Meter([AtomicU64; 2]);

impl Meter {
    /// Only one thread at a time runs a context's collectives, so this needs no atomic addition, which would be felt.
    #[inline]
    pub(crate) fn add(&self, amount: usize) {
        self.0[0].store(self.0[0].load(Relaxed).wrapping_add(amount as u64), Relaxed);
    }

    #[inline]
    pub(crate) fn add_from_any_thread(&self, amount: usize) {
        self.0[1].fetch_add(amount as u64, Relaxed);
    }

    fn total(&self) -> u64 {
        self.0[0].load(Relaxed).wrapping_add(self.0[1].load(Relaxed))
    }
}

#[derive(Default)]
pub(crate) struct Meters {
    pub sent: Meter,
    pub received: Meter,
    pub waited_nanos: Meter,
}

impl Meters {
    pub(crate) fn read(&self, healed: u64) -> Counters {
        let waited = Duration::from_nanos(self.waited_nanos.total());
        Counters { sent: self.sent.total(), received: self.received.total(), waited, healed }
    }
}
