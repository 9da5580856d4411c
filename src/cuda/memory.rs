//! Memory on a device, and pinned memory on the host.

use super::{Device, Stream, driver::cuda};
use crate::error::Result;
use std::{ops::Range, ptr::null_mut};

/// Device memory. Whoever queues work on it keeps it alive until that work has ended.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub(super) address: u64,
    pub bytes: usize,
}

impl Span {
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.bytes);
        Self { address: self.address + range.start as u64, bytes: range.len() }
    }
}

pub(super) struct Allocation {
    device: Device,
    pub span: Span,
}

impl Allocation {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the call fills one address. It refuses a size of 0.
        unsafe { cuda!(device, cuMemAlloc_v2(&mut address, bytes.max(1))) }?;
        Ok(Self { device: device.clone(), span: Span { address, bytes } })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the driver first waits for the work on it.
        let _ = unsafe { cuda!(self.device, cuMemFree_v2(self.span.address)) };
    }
}

/// Page-locked, and cached as usual: the host would read write-combined memory very slowly.
pub(super) struct Pinned {
    device: Device,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it owns plain memory.
unsafe impl Send for Pinned {}

/// A range of a device buffer, and where it starts in pinned memory.
pub(super) type Stretch = (Range<usize>, usize);

impl Pinned {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: the call fills one address.
        unsafe { cuda!(device, cuMemHostAlloc(&mut start, bytes, 0)) }?;
        Ok(Self { device: device.clone(), start: start.cast(), bytes })
    }

    pub fn at(&self, start: usize, len: usize) -> *mut u8 {
        assert!(start + len <= self.bytes);
        self.start.wrapping_add(start)
    }

    /// # Safety
    /// Nothing else may borrow the range, no copy may be writing it, and it may be changed only if
    /// no copy is reading it.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn lend(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is inside the memory, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.at(range.start, range.len()), range.len()) }
    }

    pub fn download(
        &self,
        stream: &Stream,
        from: Span,
        stretches: impl Iterator<Item = Stretch>,
    ) -> Result<()> {
        // SAFETY: the range is inside the memory, and `lend` makes its caller wait for the copy.
        joined(stretches).try_for_each(|(range, start)| unsafe {
            stream.download(self.at(start, range.len()), from.slice(range))
        })
    }

    pub fn upload(
        &self,
        stream: &Stream,
        to: Span,
        stretches: impl Iterator<Item = Stretch>,
    ) -> Result<()> {
        // SAFETY: as above.
        joined(stretches).try_for_each(|(range, start)| unsafe {
            stream.upload(to.slice(range.clone()), self.at(start, range.len()))
        })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and its owner has waited for its streams.
        let _ = unsafe { cuda!(self.device, cuMemFreeHost(self.start.cast())) };
    }
}

/// Stretches that follow each other on both sides become one copy, and empty ones none.
fn joined(stretches: impl Iterator<Item = Stretch>) -> impl Iterator<Item = Stretch> {
    let mut stretches = stretches.filter(|(range, _)| !range.is_empty()).peekable();
    std::iter::from_fn(move || {
        let (mut range, start) = stretches.next()?;
        while let Some((next, _)) =
            stretches.next_if(|(next, at)| (next.start, *at) == (range.end, start + range.len()))
        {
            range.end = next.end;
        }
        Some((range, start))
    })
}
