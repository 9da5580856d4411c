//! Device memory on which work may be queued.

use std::{marker::PhantomData, ops::Range};

/// It borrows from something that keeps the memory safe until the work on it has ended: an
/// allocation, whose release waits for the device, or a [`Loan`](super::Loan).
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span<'a> {
    pub(super) address: u64,
    pub bytes: usize,
    guard: PhantomData<&'a ()>,
}

impl Span<'_> {
    /// # Safety
    /// The memory must not be freed or reused before the work that is queued on the span has ended.
    pub(super) unsafe fn new(address: u64, bytes: usize) -> Self {
        Self { address, bytes, guard: PhantomData }
    }

    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.bytes);
        Self { address: self.address + range.start as u64, bytes: range.len(), ..self }
    }
}
