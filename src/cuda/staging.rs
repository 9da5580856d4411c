//! Pinned memory through which bytes pass between a device and the host.
//!
//! The host is lent only bytes that have landed and have not been sent back, so it never touches
//! memory that a copy is using.

use super::{Device, Event, Span, Stream, memory::Pinned};
use crate::error::Result;
use std::{collections::VecDeque, ops::Range};

/// A range of a device buffer, and where it starts in pinned memory.
pub(crate) type Stretch = (Range<usize>, usize);

/// Its owner must wait for the streams that it has used before dropping it.
pub(crate) struct StagingBuffer {
    memory: Pinned,
    /// The end of the last copy to the device, which the next pass must follow.
    last_upload: Option<Event>,
}

/// One pass over a staging buffer, from its start towards its end.
pub(crate) struct Staging<'a> {
    buffer: &'a mut StagingBuffer,
    /// What the host may use.
    lendable: Range<usize>,
    /// The downloads in flight, each with the end of the bytes that it hands over.
    landings: VecDeque<(Event, usize)>,
}

impl StagingBuffer {
    pub(crate) fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(Self { memory: Pinned::new(device, bytes)?, last_upload: None })
    }

    pub(crate) fn begin(&mut self) -> Staging<'_> {
        Staging { buffer: self, lendable: 0..0, landings: VecDeque::new() }
    }
}

impl Staging<'_> {
    /// Queues copies from a device. Once they have landed, the bytes up to `end` may be lent.
    /// The stretches must lie between the last such end and this one.
    pub(crate) fn download(
        &mut self,
        stream: &Stream,
        from: Span,
        stretches: impl Iterator<Item = Stretch>,
        end: usize,
    ) -> Result<()> {
        let first = self.landings.back().map_or(self.lendable.end, |landing| landing.1);
        if let Some(upload) = self.buffer.last_upload.as_ref().filter(|_| first == 0) {
            stream.wait(upload)?;
        }
        for (range, start) in joined(stretches) {
            assert!(first <= start && start + range.len() <= end, "a copy would cross lent memory");
            // SAFETY: the range is inside the memory, and is not lent before the event below.
            unsafe {
                stream.download(self.buffer.memory.at(start, range.len()), from.slice(range))
            }?;
        }
        self.landings.push_back((stream.mark()?, end));
        Ok(())
    }

    /// Begins a pass in which the host writes the bytes up to `end`, and nothing is downloaded. They
    /// land once the last pass's copies have left them.
    pub(crate) fn claim(&mut self, end: usize) {
        assert!(self.lendable.end == 0 && self.landings.is_empty());
        match self.buffer.last_upload.take() {
            Some(upload) => self.landings.push_back((upload, end)),
            None => self.lendable.end = end,
        }
    }

    /// Asks the driver whether the bytes up to `end` have landed.
    pub(crate) fn has_landed(&mut self, end: usize) -> Result<bool> {
        while let Some((event, landed)) = self.landings.front().filter(|landing| landing.1 <= end) {
            if !event.is_complete()? {
                return Ok(false);
            }
            self.lendable.end = *landed;
            self.landings.pop_front();
        }
        Ok(true)
    }

    /// The bytes that the host may use, and where they start.
    pub(crate) fn lend(&mut self) -> (usize, &mut [u8]) {
        let Range { start, end } = self.lendable;
        // SAFETY: no copy uses these bytes, and the next needs this borrow to end.
        (start, unsafe {
            std::slice::from_raw_parts_mut(self.buffer.memory.at(start, end - start), end - start)
        })
    }

    /// Queues copies to a device, and returns the event of their end. The stretches must be lendable
    /// and lie before `end`, and the bytes up to there are lent no more.
    pub(crate) fn upload(
        &mut self,
        stream: &Stream,
        to: Span,
        stretches: impl Iterator<Item = Stretch>,
        end: usize,
    ) -> Result<&Event> {
        assert!((self.lendable.start..=self.lendable.end).contains(&end));
        let first = std::mem::replace(&mut self.lendable.start, end);
        for (range, start) in joined(stretches) {
            assert!(first <= start && start + range.len() <= end, "a copy would cross lent memory");
            // SAFETY: the range is inside the memory, and the next pass waits for the event below.
            unsafe {
                stream.upload(to.slice(range.clone()), self.buffer.memory.at(start, range.len()))
            }?;
        }
        Ok(self.buffer.last_upload.insert(stream.mark()?))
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
