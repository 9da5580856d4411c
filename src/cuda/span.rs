//! Memory on which work may be queued.

use std::{marker::PhantomData, ops::Range};

/// It borrows from something that keeps the memory safe until the work on it has ended: an
/// allocation, whose release waits for the device, a [`Flight`](super::Flight) or a
/// [`Loan`](super::Loan).
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span<'a> {
    pub(super) address: u64,
    pub bytes: usize,
    /// The address of the span that it was cut from.
    origin: u64,
    /// Whether it lies on the host.
    pub(super) is_pinned: bool,
    guard: PhantomData<&'a ()>,
}

impl Span<'_> {
    /// # Safety
    /// The memory must not be freed or reused before the work that is queued on the span has ended.
    pub(super) unsafe fn new(address: u64, bytes: usize) -> Self {
        Self { address, bytes, origin: address, is_pinned: false, guard: PhantomData }
    }

    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.bytes);
        Self { address: self.address + range.start as u64, bytes: range.len(), ..self }
    }

    pub(crate) fn addresses(self) -> Range<u64> {
        self.address..self.address + self.bytes as u64
    }

    /// The two as one, if `next` starts where this one ends. No copy may cross two allocations.
    pub(super) fn join(self, next: Self) -> Option<Self> {
        let is_next =
            self.origin == next.origin && self.address + self.bytes as u64 == next.address;
        is_next.then_some(Self { bytes: self.bytes + next.bytes, ..self })
    }
}
