//! Puts frames together from the segments on a link's flows. Payloads move straight to the callers'
//! memory where they can. Segments that come early wait in their sockets.

use super::{
    crew::{Crew, MAX_THREADS},
    inflow::{Inflow, Notices, PEEK_BYTES},
    segment::{HEADER_BYTES, Kind, SEGMENT_BYTES, Segment},
};
use crate::{net::ByteStream, topology::CHUNK_BYTES, transport::Header};
use smallvec::SmallVec;
use std::sync::Arc;

/// One system call reads a segment with up to this much payload. Copying it costs less than another.
const READ_AHEAD_BYTES: usize = 68 << 10;

/// How far the frames have come. It outlives the connections.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// The position that the next segment must have.
    next: u32,
    /// The frame that is being read.
    head: Option<Header>,
    /// How much of its payload is in later segments.
    untaken: usize,
    /// How much of the latest segment's payload is still to be read.
    left: usize,
}

impl Progress {
    /// Moves on to a segment that has the next position. Returns false if it is nonsense.
    #[inline]
    fn take(&mut self, segment: &Segment) -> bool {
        let missing = if self.head.is_some() { self.untaken } else { segment.header.payload_len() };
        let is_valid = self.head.is_none_or(|head| head == segment.header)
            && missing <= CHUNK_BYTES
            && (missing.min(1)..=missing).contains(&segment.len());
        if is_valid {
            self.head = Some(segment.header);
            self.left = segment.len();
            self.untaken = missing - self.left;
            let header_bytes = if self.untaken == 0 { HEADER_BYTES } else { 0 };
            self.next = self.next.wrapping_add((self.left + header_bytes) as u32);
        }
        is_valid
    }

    /// The position before which everything has been read.
    #[inline]
    fn received(&self) -> u32 {
        let header_bytes = if self.untaken == 0 && self.left > 0 { HEADER_BYTES } else { 0 };
        self.next.wrapping_sub((self.left + header_bytes) as u32)
    }

    /// Gives up the rest of the latest segment, which will come again.
    fn rewind(&mut self) {
        self.next = self.received();
        self.untaken += std::mem::take(&mut self.left);
    }
}

pub(in crate::transport) struct Reader<S> {
    flows: Vec<Inflow<S>>,
    crew: Arc<Crew>,
    progress: Progress,
    /// The flow of the latest segment.
    current: usize,
    /// Whether that segment is new, and its writer has used several threads.
    is_shared: bool,
    /// Whether the last frame was large. More such are likely, and are read straight to their place.
    is_streaming: bool,
    /// Whether the last look for a segment found that no flow could ever bring it.
    is_exhausted: bool,
}

impl<S: ByteStream> Reader<S> {
    pub(super) fn new(first: Arc<S>, card: usize, crew: Arc<Crew>) -> Self {
        Self {
            flows: vec![Inflow::new(first, card, SEGMENT_BYTES + CHUNK_BYTES)],
            crew,
            progress: Progress::default(),
            current: 0,
            is_shared: false,
            is_streaming: false,
            is_exhausted: false,
        }
    }

    /// Drops every flow, and goes on with this one from what has been [`received`](Self::received).
    pub(super) fn reconnect(&mut self, first: Arc<S>, card: usize) {
        self.progress.rewind();
        *self = Self { progress: self.progress, ..Self::new(first, card, self.crew.clone()) };
    }

    pub(super) fn add(&mut self, stream: Arc<S>, card: usize) {
        self.flows.push(Inflow::new(stream, card, PEEK_BYTES));
    }

    #[inline]
    pub(super) fn received(&self) -> u32 {
        self.progress.received()
    }

    #[inline]
    pub(super) fn notices(&mut self) -> &mut Notices {
        &mut self.flows[0].notices
    }

    /// The payload of the frame that `peek` has shown, if all of it has come, is aligned for any
    /// element, and has not been read from.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        let payload = self.flows[self.current].buffered().get(..self.progress.left)?;
        let is_whole = self.progress.head?.payload_len() == payload.len();
        (is_whole && payload.as_ptr().cast::<u64>().is_aligned()).then_some(payload)
    }

    /// Counts that payload as read.
    #[inline]
    pub fn skip_payload(&mut self) {
        self.flows[self.current].skip(std::mem::take(&mut self.progress.left));
    }

    pub(super) fn anticipate(&mut self, header: &Header, room: &mut [u8]) -> Option<usize> {
        if self.flows.len() > 1 || !self.is_drained() || room.len() <= PEEK_BYTES {
            return Some(0);
        }
        let expected = (self.progress.next, room.len(), *header);
        let flow = &mut self.flows[0];
        let Some(placed) = flow.anticipate(room, |s| (s.position, s.len(), s.header) == expected)
        else {
            return (flow.is_closed || !flow.is_drained()).then_some(0);
        };
        self.peek()?;
        self.progress.left -= placed;
        Some(placed)
    }

    #[inline(always)]
    pub(super) fn peek(&mut self) -> Option<Header> {
        if self.progress.head.is_none() && self.next_segment() {
            self.is_streaming = self.progress.left + self.progress.untaken > READ_AHEAD_BYTES;
        }
        self.progress.head
    }

    #[inline]
    pub(super) fn read(&mut self, rest: &mut [u8]) -> usize {
        let mut done = 0;
        while done < rest.len() && (self.progress.left > 0 || self.next_segment()) {
            if std::mem::take(&mut self.is_shared) && self.crew.threads() > 1 {
                done += self.read_in_parallel(&mut rest[done..]);
            }
            let flow = &mut self.flows[self.current];
            let read = flow.read(&mut rest[done..][..self.progress.left]);
            done += read;
            self.progress.left -= read;
            if self.progress.left > 0 {
                self.is_exhausted = flow.is_closed;
                break;
            }
        }
        done
    }

    pub(super) fn is_drained(&self) -> bool {
        self.progress.head.is_none() && self.flows.iter().all(Inflow::is_drained)
    }

    #[inline]
    pub(super) fn pop(&mut self) {
        self.progress.head = None;
    }

    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        self.is_exhausted
    }

    pub(super) fn has_closed_flow(&self) -> bool {
        self.flows.iter().any(|flow| flow.is_closed)
    }

    /// Reads the notices that no frame is in front of.
    #[inline(never)]
    pub(super) fn listen(&mut self) {
        for (index, flow) in self.flows.iter_mut().enumerate() {
            if index != self.current || self.progress.left == 0 {
                flow.listen(PEEK_BYTES);
            }
        }
    }

    /// Counts a beat for each flow that has brought nothing. One whose bytes are waiting for a reader
    /// is not to blame.
    pub(super) fn count_silence(&mut self) {
        for (index, flow) in self.flows.iter_mut().enumerate() {
            let is_in_segment = index == self.current && self.progress.left > 0;
            let is_waiting = flow.early.is_some()
                || is_in_segment && (!flow.buffered().is_empty() || flow.stream.has_unread());
            let has_spoken = std::mem::take(&mut flow.has_spoken);
            flow.silent_beats = if has_spoken || is_waiting { 0 } else { flow.silent_beats + 1 };
        }
    }

    /// The most beats for which any flow has been silent, and that flow's pair of cards.
    pub(super) fn longest_silence(&self) -> (u32, usize) {
        let silences = self.flows.iter().rev().map(|flow| (flow.silent_beats, flow.card));
        silences.max_by_key(|&(beats, _)| beats).unwrap_or_default()
    }

    /// Ends every flow, and drops whatever they have brought.
    #[cold]
    pub(super) fn reject(&mut self) {
        self.flows.iter_mut().for_each(Inflow::reject);
        self.is_exhausted = true;
    }

    /// Ends the flows that have nothing waiting.
    pub(super) fn reject_silent(&mut self) {
        self.flows.iter_mut().filter(|flow| flow.silent_beats > 0).for_each(Inflow::reject);
    }

    /// Moves on to the next segment. Returns false if that has not come.
    #[inline(always)]
    fn next_segment(&mut self) -> bool {
        let ahead = if self.is_streaming { PEEK_BYTES } else { READ_AHEAD_BYTES };
        // The writer deals in turn, so the flow after the last one is the likeliest.
        let after = self.current + 1;
        for index in (after..self.flows.len()).chain(0..after) {
            let flow = &mut self.flows[index];
            flow.listen(ahead);
            if let Some(segment) = flow.early.take_if(|early| early.position == self.progress.next)
            {
                if !self.progress.take(&segment) {
                    self.reject();
                    return false;
                }
                self.current = index;
                self.is_shared = segment.kind() == Some(Kind::SharedData);
                return true;
            }
        }
        // A new flow is here before its first segment is sent, so only nonsense blocks every open one.
        self.is_exhausted = self.flows.iter().all(|flow| flow.is_closed || flow.early.is_some());
        if self.is_exhausted && !self.has_closed_flow() {
            self.reject();
        }
        false
    }

    /// Has the crew read the current segment and those after it, as far as they have come whole and
    /// on different flows. Returns how much of `rest` that has filled.
    #[cold]
    fn read_in_parallel(&mut self, mut rest: &mut [u8]) -> usize {
        let start = self.progress;
        let mut rooms = SmallVec::<[_; MAX_THREADS]>::new();
        let mut filled = 0;
        let (before, after) = self.flows.split_at_mut(self.current);
        let indices = (self.current..).take(after.len()).chain(0..);
        for (index, flow) in indices.zip(after.iter_mut().chain(before)).take(self.crew.threads()) {
            if filled > 0 {
                flow.listen(PEEK_BYTES);
                let progress = &mut self.progress;
                if flow.early.take_if(|s| s.position == progress.next && progress.take(s)).is_none()
                {
                    break;
                }
                self.current = index;
            }
            if flow.buffered().len() + flow.stream.available() < self.progress.left {
                break;
            }
            let len = std::mem::take(&mut self.progress.left);
            rooms.push((flow, rest.split_off_mut(..len).unwrap_or_default()));
            filled += len;
            if rest.is_empty() {
                break;
            }
        }
        self.crew.for_each(&mut rooms, |(flow, room)| {
            while !room.is_empty() && !flow.is_closed {
                let read = flow.read(room);
                let _ = room.split_off_mut(..read);
            }
        });
        if rooms.into_iter().all(|(_, room)| room.is_empty()) {
            return filled;
        }
        self.progress = start;
        self.reject();
        0
    }
}
