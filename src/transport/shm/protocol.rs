//! The lock-free rules of a lane and of sleeping, apart from any memory, so that loom can check them.
//!
//! A lane is a ring of `CELLS` cells with as many headers. A frame takes one header, and one or more
//! cells in a row. The writer and each reader count the cells that have passed, and work out the
//! same places from the frames' lengths. A header's stamp tells readers that its frame is there,
//! and each reader's receipt tells the writer how many cells it is done with.

use std::{
    cell::Cell,
    sync::atomic::{
        AtomicU64,
        Ordering::{self, Acquire, Relaxed, Release, SeqCst},
    },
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

/// Where a frame lies in its lane.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub header: usize,
    pub first_cell: usize,
    stamp: u64,
    end: u64,
}

/// The writer's or one reader's position in a lane.
#[derive(Default)]
pub(super) struct Position<const CELLS: u64> {
    passed: Cell<u64>,
    /// The writer's memory of the lowest receipt, which spares it most looks at the readers' lines.
    freed: Cell<u64>,
}

impl<const CELLS: u64> Position<CELLS> {
    /// The place of the next frame, which may fill up to half of the cells. Its header does not
    /// depend on its length, so a reader that expects another length still finds the signature.
    #[inline]
    pub fn next(&self, cells: u64) -> Place {
        assert!(cells <= CELLS / 2, "a frame outgrew its lane");
        let (passed, cells) = (self.passed.get(), cells.max(1));
        let fits = passed % CELLS + cells <= CELLS;
        let start = if fits { passed } else { passed.next_multiple_of(CELLS) };
        let (header, first_cell) = ((passed % CELLS) as usize, (start % CELLS) as usize);
        Place { header, first_cell, stamp: passed + 1, end: start + cells }
    }

    /// Whether the writer may fill `place`. If not, gives a reader that is in the way.
    #[inline]
    pub fn reserve<'a, R, W: Word + 'a>(
        &self,
        place: Place,
        receipts: impl Iterator<Item = (R, &'a W)>,
    ) -> Result<(), R> {
        let needed = place.end.saturating_sub(CELLS);
        if self.freed.get() < needed {
            let mut freed = self.passed.get();
            for (reader, receipt) in receipts {
                freed = freed.min(receipt.load(Acquire));
                if freed < needed {
                    return Err(reader);
                }
            }
            self.freed.set(freed);
        }
        Ok(())
    }

    #[inline]
    pub fn publish(&self, place: Place, stamp: &impl Word) {
        stamp.store(place.stamp, Release);
        self.passed.set(place.end);
    }

    #[inline]
    pub fn release(&self, place: Place, receipt: &impl Word) {
        receipt.store(place.end, Release);
        self.passed.set(place.end);
    }
}

impl Place {
    #[inline]
    pub fn is_published(self, stamp: &impl Word) -> bool {
        stamp.load(Acquire) == self.stamp
    }
}

/// The word of a rank that is awake. A sleeper's holds the name of its doorbell.
pub(super) const AWAKE: u64 = 0;

/// After this, a rank looks at its lanes once more, and may then sleep.
pub(super) fn announce_sleep<W: Word>(word: &W, doorbell: u64) {
    word.store(doorbell, Relaxed);
    W::fence(SeqCst);
}

/// The doorbells to ring after publishing or releasing frames. Of the two fences one comes first,
/// so either the sleeper's last look sees those frames, or this sees the sleeper.
#[inline]
pub(super) fn claim_sleepers<'a, W: Word + 'a>(
    words: impl Iterator<Item = &'a W>,
) -> impl Iterator<Item = u64> {
    W::fence(SeqCst);
    let sleepers = words.filter(|word| word.load(Relaxed) != AWAKE);
    sleepers.map(|word| word.swap(AWAKE, Relaxed)).filter(|&doorbell| doorbell != AWAKE)
}
