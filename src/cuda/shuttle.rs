//! Carries one message between a device and the host, a stretch at a time.

use super::{Device, Event, Span, Stream, memory::Pinned};
use crate::error::Result;

pub(crate) struct Shuttle {
    stream: Stream,
    pinned: Pinned,
}

impl Shuttle {
    pub(crate) const BYTES: usize = 1 << 20;

    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self { stream: Stream::new(device)?, pinned: Pinned::new(device, Self::BYTES)? })
    }

    pub(crate) fn serves(&self, device: &Device) -> bool {
        self.stream.device().ordinal() == device.ordinal()
    }

    /// Lends the bytes of `stretch`, once `wait` has seen their copy complete.
    pub(crate) async fn download<E: From<crate::Error>>(
        &mut self,
        stretch: Span,
        wait: impl AsyncFnOnce(Event) -> Result<(), E>,
    ) -> Result<&[u8], E> {
        self.pinned.download(&self.stream, stretch, [(0..stretch.bytes, 0)].into_iter())?;
        wait(self.stream.mark()?).await?;
        // SAFETY: the copy is complete, and the next needs this borrow to end.
        Ok(unsafe { self.pinned.lend(0..stretch.bytes) })
    }

    /// Has `fill` write the bytes of `stretch`, and then `wait` see their copy complete.
    pub(crate) async fn upload<E: From<crate::Error>>(
        &mut self,
        stretch: Span,
        fill: impl AsyncFnOnce(&mut [u8]) -> Result<(), E>,
        wait: impl AsyncFnOnce(Event) -> Result<(), E>,
    ) -> Result<(), E> {
        // SAFETY: every earlier copy is complete, since a shuttle is dropped after a failure.
        fill(unsafe { self.pinned.lend(0..stretch.bytes) }).await?;
        self.pinned.upload(&self.stream, stretch, [(0..stretch.bytes, 0)].into_iter())?;
        wait(self.stream.mark()?).await
    }
}

impl Drop for Shuttle {
    fn drop(&mut self) {
        // At most one copy is left, and it waits for nothing.
        let _ = self.stream.synchronize();
    }
}
