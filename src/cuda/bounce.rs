//! Bounce buffers, each of which carries one message at a time between a device and the host.
//!
//! The host is lent the bytes only while no copy is using them.

use super::{Device, Event, Span, Stream, memory::Pinned};
use crate::{error::Result, sync::lock};
use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

/// Any further message gets ordinary memory, which the driver copies more slowly. Waiting for a buffer
/// could deadlock two ranks.
const MAX_PINNED: usize = 16;

enum Memory {
    Pinned(Pinned),
    Pageable(Vec<u8>),
}

pub(crate) struct BounceBuffer {
    pub stream: Stream,
    memory: Memory,
    /// The end of the copy that may be using the memory.
    copy: Option<Event>,
}

impl BounceBuffer {
    pub(crate) const BYTES: usize = 1 << 20;

    fn start(&mut self, len: usize) -> *mut u8 {
        assert!(len <= Self::BYTES && self.copy.is_none());
        match &mut self.memory {
            Memory::Pinned(memory) => memory.at(0, len),
            Memory::Pageable(memory) => memory.as_mut_ptr(),
        }
    }

    pub(crate) fn download(&mut self, from: Span) -> Result<()> {
        let start = self.start(from.bytes);
        // SAFETY: there is room, which is neither lent nor freed before the copy has ended.
        unsafe { self.stream.download(start, from) }?;
        self.copy = Some(self.stream.mark()?);
        Ok(())
    }

    pub(crate) fn upload(&mut self, to: Span) -> Result<()> {
        let start = self.start(to.bytes);
        // SAFETY: as above.
        unsafe { self.stream.upload(to, start) }?;
        self.copy = Some(self.stream.mark()?);
        Ok(())
    }

    /// Asks the driver whether the last copy has ended. Nothing else may be done until it has.
    pub(crate) fn is_idle(&mut self) -> Result<bool> {
        if self.copy.as_ref().map_or(Ok(true), Event::is_complete)? {
            self.copy = None;
        }
        Ok(self.copy.is_none())
    }

    pub(crate) fn lend(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: no copy uses the bytes, and the next needs this borrow to end.
        unsafe { std::slice::from_raw_parts_mut(self.start(len), len) }
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        // At most one copy is left, and it waits for nothing.
        let _ = self.stream.synchronize();
    }
}

#[derive(Default)]
pub(crate) struct BounceBuffers {
    /// The pinned ones that no message is using.
    idle: Mutex<Vec<BounceBuffer>>,
    made: AtomicUsize,
}

impl BounceBuffers {
    pub(crate) fn take(&self, device: &Device) -> Result<BounceBuffer> {
        let mut idle = lock(&self.idle);
        let found =
            idle.iter().position(|buffer| buffer.stream.device().ordinal() == device.ordinal());
        if let Some(place) = found {
            return Ok(idle.swap_remove(place));
        }
        drop(idle);
        let memory = if self.made.fetch_add(1, SeqCst) < MAX_PINNED {
            Memory::Pinned(Pinned::new(device, BounceBuffer::BYTES)?)
        } else {
            Memory::Pageable(vec![0; BounceBuffer::BYTES])
        };
        Ok(BounceBuffer { stream: Stream::new(device)?, memory, copy: None })
    }

    pub(crate) fn put_back(&self, buffer: BounceBuffer) {
        if matches!(buffer.memory, Memory::Pinned(_)) {
            lock(&self.idle).push(buffer);
        }
    }
}
