//! Bounce buffers, each of which carries one message at a time between a device and the host.

use super::{Device, StagingBuffer, Stream};
use crate::{error::Result, sync::lock};
use std::sync::Mutex;

pub(crate) struct BounceBuffer {
    pub stream: Stream,
    pub memory: StagingBuffer,
}

impl BounceBuffer {
    pub(crate) const BYTES: usize = 1 << 20;
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        // At most one copy is left, and it waits for nothing.
        let _ = self.stream.synchronize();
    }
}

/// Those that no message is using.
#[derive(Default)]
pub(crate) struct BounceBuffers(Mutex<Vec<BounceBuffer>>);

impl BounceBuffers {
    pub(crate) fn take(&self, device: &Device) -> Result<BounceBuffer> {
        let mut idle = lock(&self.0);
        let found =
            idle.iter().position(|buffer| buffer.stream.device().ordinal() == device.ordinal());
        if let Some(place) = found {
            return Ok(idle.swap_remove(place));
        }
        drop(idle);
        let memory = StagingBuffer::new(device, BounceBuffer::BYTES)?;
        Ok(BounceBuffer { stream: Stream::new(device)?, memory })
    }

    pub(crate) fn put_back(&self, buffer: BounceBuffer) {
        lock(&self.0).push(buffer);
    }
}
