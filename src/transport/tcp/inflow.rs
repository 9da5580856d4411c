//! One connection, as a link's reader sees it.

use super::segment::{Kind, SEGMENT_BYTES, Segment};
use crate::net::ByteStream;
use bytemuck::pod_read_unaligned;
use std::{io::IoSliceMut, ops::Range, sync::Arc};

/// While large frames are coming, a system call reads no further ahead than this.
pub(super) const PEEK_BYTES: usize = 4 << 10;

/// What the segments on a flow have said of the link.
#[derive(Clone, Copy, Default)]
pub(super) struct Notices {
    pub segments: u64,
    pub acknowledged: u32,
    /// The position at which the peer wants an acknowledgement.
    pub query: Option<u32>,
    /// The position at which the peer's frames end.
    pub farewell: Option<u32>,
}

pub(super) struct Inflow<S> {
    pub stream: Arc<S>,
    /// The pair of cards that it joins.
    pub card: usize,
    pub notices: Notices,
    /// The next segment with data, if that has come before its turn.
    pub early: Option<Segment>,
    pub is_closed: bool,
    /// Whether any byte has come since the last beat.
    pub has_spoken: bool,
    /// For how many beats none has, while one could have been read.
    pub silent_beats: u32,
    inbox: Box<[u8]>,
    unread: Range<usize>,
}

impl<S: ByteStream> Inflow<S> {
    /// Only the pages of the inbox that are used take memory.
    pub fn new(stream: Arc<S>, card: usize, inbox_bytes: usize) -> Self {
        Self {
            stream,
            card,
            notices: Notices::default(),
            early: None,
            is_closed: false,
            has_spoken: true,
            silent_beats: 0,
            inbox: vec![0; inbox_bytes].into(),
            unread: 0..0,
        }
    }

    /// What has left the connection, and has yet to be read.
    #[inline]
    pub fn buffered(&self) -> &[u8] {
        &self.inbox[self.unread.clone()]
    }

    #[inline]
    pub fn skip(&mut self, bytes: usize) {
        self.unread.start += bytes;
    }

    #[inline]
    pub fn is_drained(&self) -> bool {
        self.unread.is_empty() && self.early.is_none() && !self.stream.has_buffered()
    }

    /// Reads on to the next segment with data, if that has come. A system call reads up to `ahead`
    /// bytes. All the payload of the last one must have been read.
    #[inline(always)]
    pub fn listen(&mut self, ahead: usize) {
        while self.early.is_none() {
            if self.unread.len() < SEGMENT_BYTES {
                self.fill(ahead);
            }
            let Some(bytes) = self.buffered().get(..SEGMENT_BYTES) else { return };
            let segment: Segment = pod_read_unaligned(bytes);
            self.unread.start += SEGMENT_BYTES;
            self.note(segment);
        }
    }

    /// Reads the next segment, and what follows it into `room`, in one system call. If `is_expected`
    /// holds for that segment, it returns how much of `room` is its payload. The flow must be drained.
    pub fn anticipate(
        &mut self,
        room: &mut [u8],
        is_expected: impl FnOnce(&Segment) -> bool,
    ) -> Option<usize> {
        let parts = &mut [IoSliceMut::new(&mut self.inbox[..SEGMENT_BYTES]), IoSliceMut::new(room)];
        let read = receive(&*self.stream, parts, &mut self.is_closed, &mut self.has_spoken);
        let placed = read.saturating_sub(SEGMENT_BYTES);
        let segment: Segment = pod_read_unaligned(&self.inbox[..SEGMENT_BYTES]);
        if read >= SEGMENT_BYTES && segment.kind() == Some(Kind::Data) && is_expected(&segment) {
            self.note(segment);
            return Some(placed);
        }
        self.inbox[SEGMENT_BYTES..][..placed].copy_from_slice(&room[..placed]);
        self.unread = 0..read;
        None
    }

    /// Reads payload, and returns how much of `room` that has filled.
    #[inline]
    pub fn read(&mut self, room: &mut [u8]) -> usize {
        let buffered = self.unread.len().min(room.len());
        let (first, second) = room.split_at_mut(buffered);
        first.copy_from_slice(&self.buffered()[..buffered]);
        self.unread.start += buffered;
        if second.is_empty() {
            return buffered;
        }
        let missing = second.len();
        let parts = &mut [second, &mut self.inbox[..PEEK_BYTES]].map(IoSliceMut::new);
        let read = receive(&*self.stream, parts, &mut self.is_closed, &mut self.has_spoken);
        self.unread = 0..read.saturating_sub(missing);
        buffered + read.min(missing)
    }

    /// Ends the connection, and drops whatever it has brought.
    #[cold]
    pub fn reject(&mut self) {
        self.stream.close();
        self.is_closed = true;
        self.early = None;
        self.unread = 0..0;
    }

    #[inline]
    fn note(&mut self, segment: Segment) {
        match segment.kind() {
            Some(Kind::Data | Kind::SharedData) => self.early = Some(segment),
            Some(Kind::Beat) => {}
            Some(Kind::Query) => self.notices.query = Some(segment.position),
            Some(Kind::Farewell) => {
                self.notices.query = Some(segment.position);
                self.notices.farewell = Some(segment.position);
            }
            None => return self.reject(),
        }
        self.notices.segments += 1;
        self.notices.acknowledged = segment.acknowledged;
    }

    #[inline(always)]
    fn fill(&mut self, ahead: usize) {
        let kept = self.unread.len();
        let end = ahead.min(self.inbox.len());
        self.inbox.copy_within(self.unread.clone(), 0);
        let parts = &mut [IoSliceMut::new(&mut self.inbox[kept..end])];
        let read = receive(&*self.stream, parts, &mut self.is_closed, &mut self.has_spoken);
        self.unread = 0..kept + read;
    }
}

#[inline(always)]
fn receive(
    stream: &impl ByteStream,
    parts: &mut [IoSliceMut],
    is_closed: &mut bool,
    has_spoken: &mut bool,
) -> usize {
    if *is_closed {
        return 0;
    }
    let Ok(read) = stream.read(parts) else {
        *is_closed = true;
        return 0;
    };
    *has_spoken |= read > 0;
    read
}
