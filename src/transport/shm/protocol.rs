//! The lock-free rules of a FIFO and of sleeping, apart from any memory, so that loom can check them.
//!
//! A FIFO is two rings: one of slots, which hold headers, and one of bytes, which holds payloads.
//! Positions in a ring count up for ever. A slot's stamp tells the reader that its frame is there,
//! and the reader's receipts tell the writer up to which positions it is done.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{self, Acquire, Relaxed, Release, SeqCst},
};

/// An atomic `u64`: the real one, or loom's.
pub(super) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

macro_rules! impl_word {
    ($atomic:ty, $fence:path) => {
        impl Word for $atomic {
            #[inline]
            fn load(&self, order: Ordering) -> u64 {
                <$atomic>::load(self, order)
            }

            #[inline]
            fn store(&self, value: u64, order: Ordering) {
                <$atomic>::store(self, value, order);
            }

            #[inline]
            fn swap(&self, value: u64, order: Ordering) -> u64 {
                <$atomic>::swap(self, value, order)
            }

            #[inline]
            fn fence(order: Ordering) {
                $fence(order);
            }
        }
    };
}

impl_word!(AtomicU64, std::sync::atomic::fence);
#[cfg(test)]
impl_word!(loom::sync::atomic::AtomicU64, loom::sync::atomic::fence);

/// The writer's position in a ring.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    /// Where the last stretch ended.
    pub end: u64,
    /// The receipt that was read last, which spares the writer most looks at the reader's line.
    freed: u64,
}

impl Cursor {
    /// Finds the start of the next `len` units in a row, if those are free. `capacity` is a power
    /// of two, and at least twice `len`. `receipt` gives the position up to which all is freed.
    #[inline]
    pub fn reserve(
        &mut self,
        len: u64,
        capacity: u64,
        receipt: impl FnOnce() -> u64,
    ) -> Option<u64> {
        let offset = self.end & (capacity - 1);
        let start = if offset + len <= capacity { self.end } else { self.end - offset + capacity };
        let needed = (start + len).saturating_sub(capacity);
        if self.freed < needed {
            self.freed = receipt();
        }
        (self.freed >= needed).then_some(start)
    }
}

/// Shows the reader the slot at this position, and all that was written for it.
#[inline]
pub(super) fn publish(stamp: &impl Word, position: u64) {
    stamp.store(position + 1, Release);
}

#[inline]
pub(super) fn is_published(stamp: &impl Word, position: u64) -> bool {
    stamp.load(Acquire) == position + 1
}

/// Tells the writer that it may reuse a ring up to `end`.
#[inline]
pub(super) fn release(receipt: &impl Word, end: u64) {
    receipt.store(end, Release);
}

#[inline]
pub(super) fn released(receipt: &impl Word) -> u64 {
    receipt.load(Acquire)
}

/// The word of a process that is awake. A sleeper's holds the name of its doorbell.
pub(super) const AWAKE: u64 = 0;

/// After this, a process looks at its FIFOs once more, and may then sleep.
pub(super) fn announce_sleep<W: Word>(word: &W, doorbell: u64) {
    word.swap(doorbell, Relaxed);
    W::fence(SeqCst);
}

/// The doorbell to ring, if any, after publishing or releasing frames and then a `SeqCst` fence. Of
/// the two fences one comes first, so either the sleeper's last look sees those frames, or this
/// sees the sleeper.
#[inline]
pub(super) fn claim_sleeper(word: &impl Word) -> Option<u64> {
    (word.load(Relaxed) != AWAKE).then(|| word.swap(AWAKE, Relaxed)).filter(|&name| name != AWAKE)
}
