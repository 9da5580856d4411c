//! Memory on a device, and pinned memory on the host.

use super::{Device, Span, driver::cuda};
use crate::error::Result;
use std::ptr::null_mut;

pub(crate) struct Allocation {
    device: Device,
    address: u64,
    bytes: usize,
}

impl Allocation {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the call fills one address. It refuses a size of 0.
        unsafe { cuda!(device, cuMemAlloc_v2(&mut address, bytes.max(1))) }?;
        Ok(Self { device: device.clone(), address, bytes })
    }

    pub fn span(&self) -> Span<'_> {
        // SAFETY: the driver waits for the work on memory before it frees it.
        unsafe { Span::new(self.address, self.bytes) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the driver first waits for the work on it.
        let _ = unsafe { cuda!(self.device, cuMemFree_v2(self.address)) };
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
// SAFETY: it gives out only addresses.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: the call fills one address.
        unsafe { cuda!(device, cuMemHostAlloc(&mut start, bytes, 0)) }?;
        Ok(Self { device: device.clone(), start: start.cast(), bytes })
    }

    pub fn span(&self) -> Span<'_> {
        // SAFETY: the memory's owner waits for its streams before it frees it.
        let mut span = unsafe { Span::new(self.start as u64, self.bytes) };
        span.is_pinned = true;
        span
    }

    pub fn at(&self, start: usize, len: usize) -> *mut u8 {
        assert!(start + len <= self.bytes);
        self.start.wrapping_add(start)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and its owner has waited for its streams.
        let _ = unsafe { cuda!(self.device, cuMemFreeHost(self.start.cast())) };
    }
}
