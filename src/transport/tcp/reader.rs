//! Puts frames together from the segments on a link's flows. Payloads move straight to the callers'
//! memory where they can. Segments that come early wait in their sockets.

use super::{
    crew::{Crew, MAX_THREADS},
    segment::{SEGMENT_BYTES, Segment},
};
use crate::{
    net::{DataStream, LinkError},
    topology::CHUNK_BYTES,
    transport::Header,
};
use bytemuck::{bytes_of, pod_read_unaligned};
use smallvec::SmallVec;
use std::{
    io::IoSliceMut,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

/// One system call reads a segment with up to this much payload. Copying it costs less than another.
const READ_AHEAD_BYTES: usize = 68 << 10;
/// While large frames are coming, it reads no further ahead than this.
const PEEK_BYTES: usize = 4 << 10;
/// The flows of a process that exits close one by one, each after its last bytes. If one has closed
/// and the others bring nothing for this long, the next segment was lost with it.
const CLOSING_TIME: Duration = Duration::from_secs(3);

struct Flow {
    stream: Arc<DataStream>,
    inbox: Box<[u8]>,
    unread: Range<usize>,
    /// The flow's next segment, if that has come before its turn.
    early: Option<Segment>,
    is_closed: bool,
}

impl Flow {
    /// Only the pages of the inbox that are used take memory.
    fn new(stream: Arc<DataStream>, inbox_bytes: usize) -> Self {
        let inbox = vec![0; inbox_bytes].into();
        Self { stream, inbox, unread: 0..0, early: None, is_closed: false }
    }

    /// Takes the next segment, if it has this number. A system call reads up to `ahead` bytes.
    #[inline]
    fn take(&mut self, number: u32, ahead: usize) -> Result<Option<Segment>, LinkError> {
        if self.early.is_none() && !self.is_closed {
            if self.unread.len() < SEGMENT_BYTES {
                self.fill(ahead)?;
            }
            if let Some(bytes) = self.inbox[self.unread.clone()].get(..SEGMENT_BYTES) {
                self.early = Some(pod_read_unaligned(bytes));
                self.unread.start += SEGMENT_BYTES;
            }
        }
        Ok(self.early.take_if(|segment| segment.number == number))
    }

    #[inline]
    fn fill(&mut self, ahead: usize) -> Result<(), LinkError> {
        let kept = self.unread.len();
        let end = ahead.min(self.inbox.len());
        self.inbox.copy_within(self.unread.clone(), 0);
        self.unread = 0..kept;
        match self.stream.read(&mut self.inbox[kept..end]) {
            Ok(read) => self.unread.end += read,
            Err(LinkError::Closed) => self.is_closed = true,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Reads payload, and returns how much of `room` that has filled.
    #[inline]
    fn read(&mut self, room: &mut [u8]) -> Result<usize, LinkError> {
        let buffered = self.unread.len().min(room.len());
        let (first, second) = room.split_at_mut(buffered);
        first.copy_from_slice(&self.inbox[self.unread.start..][..buffered]);
        self.unread.start += buffered;
        if second.is_empty() {
            return Ok(buffered);
        }
        let missing = second.len();
        let parts = [second, &mut self.inbox[..PEEK_BYTES]];
        let read = self.stream.read_vectored(&mut parts.map(IoSliceMut::new))?;
        self.unread = 0..read.saturating_sub(missing);
        Ok(buffered + read.min(missing))
    }
}

pub(in crate::transport) struct Reader {
    flows: Vec<Flow>,
    crew: Arc<Crew>,
    next_number: u32,
    /// The flow of the latest segment, and how much of its payload is still to be read.
    current: usize,
    left: usize,
    /// Whether it is new, and its writer has used several threads.
    is_shared: bool,
    head: Option<Header>,
    /// Whether the last frame was large. More such are likely, and are read straight to their place.
    is_streaming: bool,
    /// Since when no segment has come, while some flow has been closed.
    closing_since: Option<Instant>,
}

impl Reader {
    pub fn new(first: Arc<DataStream>, crew: Arc<Crew>) -> Self {
        Self {
            flows: vec![Flow::new(first, SEGMENT_BYTES + CHUNK_BYTES)],
            crew,
            next_number: 0,
            current: 0,
            left: 0,
            is_shared: false,
            head: None,
            is_streaming: false,
            closing_since: None,
        }
    }

    pub fn add(&mut self, stream: Arc<DataStream>) {
        self.flows.push(Flow::new(stream, PEEK_BYTES));
    }

    /// The payload of the frame that `peek` has shown, if all of it has come, is aligned for any
    /// element, and has not been read from.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        let flow = &self.flows[self.current];
        let payload = flow.inbox[flow.unread.clone()].get(..self.left)?;
        let is_whole = self.head?.payload_len() == self.left;
        (is_whole && payload.as_ptr().cast::<u64>().is_aligned()).then_some(payload)
    }

    /// Counts that payload as read.
    #[inline]
    pub fn skip_payload(&mut self) {
        self.flows[self.current].unread.start += std::mem::take(&mut self.left);
    }

    pub fn anticipate(
        &mut self,
        header: &Header,
        room: &mut [u8],
    ) -> Result<Option<usize>, LinkError> {
        if self.flows.len() > 1 || !self.is_drained() || room.len() <= PEEK_BYTES {
            return Ok(Some(0));
        }
        let expected = Segment::new(self.next_number, room.len(), *header);
        let flow = &mut self.flows[0];
        let parts = &mut [IoSliceMut::new(&mut flow.inbox[..SEGMENT_BYTES]), IoSliceMut::new(room)];
        let read = flow.stream.read_vectored(parts)?;
        let placed = read.saturating_sub(SEGMENT_BYTES);
        if read >= SEGMENT_BYTES && flow.inbox[..SEGMENT_BYTES] == *bytes_of(&expected) {
            self.next_number = self.next_number.wrapping_add(1);
            self.left = room.len() - placed;
            self.begin(*header);
            return Ok(Some(placed));
        }
        flow.inbox[SEGMENT_BYTES..][..placed].copy_from_slice(&room[..placed]);
        flow.unread = 0..read;
        Ok((read > 0).then_some(0))
    }

    #[inline]
    pub fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        if self.head.is_none()
            && let Some(header) = self.next_segment()?
        {
            if header.payload_len() > CHUNK_BYTES || self.left > header.payload_len() {
                return Err(LinkError::Closed);
            }
            self.begin(header);
        }
        Ok(self.head)
    }

    #[inline]
    pub fn read(&mut self, rest: &mut [u8]) -> Result<usize, LinkError> {
        let mut done = 0;
        while done < rest.len() {
            if self.left == 0 && !self.continue_frame(rest.len() - done)? {
                break;
            }
            if std::mem::take(&mut self.is_shared) && self.crew.threads() > 1 {
                done += self.read_in_parallel(&mut rest[done..])?;
            }
            let read = self.flows[self.current].read(&mut rest[done..][..self.left])?;
            done += read;
            self.left -= read;
            if self.left > 0 {
                break;
            }
        }
        Ok(done)
    }

    pub fn is_drained(&self) -> bool {
        let is_empty = |flow: &Flow| flow.unread.is_empty() && flow.early.is_none();
        self.head.is_none() && self.flows.iter().all(is_empty)
    }

    #[inline]
    pub fn pop(&mut self) {
        self.head = None;
    }

    #[inline]
    fn begin(&mut self, header: Header) {
        self.is_streaming = header.payload_len() > READ_AHEAD_BYTES;
        self.head = Some(header);
    }

    /// Moves on to the frame's next segment, if that has come. The frame lacks `missing` bytes.
    fn continue_frame(&mut self, missing: usize) -> Result<bool, LinkError> {
        match self.next_segment()? {
            None => Ok(false),
            header if header == self.head && (1..=missing).contains(&self.left) => Ok(true),
            Some(_) => Err(LinkError::Closed),
        }
    }

    /// Moves on to the next segment, if that has come, and returns the header of its frame.
    #[inline]
    fn next_segment(&mut self) -> Result<Option<Header>, LinkError> {
        let ahead = if self.is_streaming { PEEK_BYTES } else { READ_AHEAD_BYTES };
        // The writer deals in turn, so the flow after the last one is the likeliest.
        let after = self.current + 1;
        for index in (after..self.flows.len()).chain(0..after) {
            if let Some(segment) = self.flows[index].take(self.next_number, ahead)? {
                self.next_number = self.next_number.wrapping_add(1);
                self.current = index;
                self.left = segment.len();
                self.is_shared = segment.is_shared();
                self.closing_since = None;
                return Ok(Some(segment.header));
            }
        }
        // A new flow is here before its first segment is sent.
        let is_hopeless = self.flows.iter().all(|flow| flow.is_closed || flow.early.is_some());
        // A further flow may close while it is idle, so that alone shows no loss.
        let has_gap = self.flows[0].is_closed || self.flows.iter().any(|flow| flow.early.is_some());
        let has_closed = has_gap
            && self.flows.iter().any(|flow| flow.is_closed)
            && self.closing_since.get_or_insert_with(Instant::now).elapsed() > CLOSING_TIME;
        if is_hopeless || has_closed { Err(LinkError::Closed) } else { Ok(None) }
    }

    /// Has the crew read the current segment and those after it, as far as they have come whole and
    /// on different flows. Returns how much of `rest` that has filled.
    #[cold]
    fn read_in_parallel(&mut self, mut rest: &mut [u8]) -> Result<usize, LinkError> {
        let mut rooms = SmallVec::<[_; MAX_THREADS]>::new();
        let mut filled = 0;
        let (before, after) = self.flows.split_at_mut(self.current);
        let mut failure = Ok(());
        let indices = (self.current..).take(after.len()).chain(0..);
        for (index, flow) in indices.zip(after.iter_mut().chain(before)).take(self.crew.threads()) {
            if filled > 0 {
                let segment = match flow.take(self.next_number, PEEK_BYTES) {
                    Ok(Some(segment)) => segment,
                    Ok(None) | Err(_) => break,
                };
                self.next_number = self.next_number.wrapping_add(1);
                self.current = index;
                self.left = segment.len();
                if Some(segment.header) != self.head || !(1..=rest.len()).contains(&self.left) {
                    failure = Err(LinkError::Closed);
                    break;
                }
            }
            if flow.unread.len() + flow.stream.available() < self.left {
                break;
            }
            let room = rest.split_off_mut(..std::mem::take(&mut self.left)).unwrap_or_default();
            filled += room.len();
            rooms.push((flow, room, Ok(())));
            if rest.is_empty() {
                break;
            }
        }
        self.crew.for_each(&mut rooms, |(flow, room, outcome)| {
            while !room.is_empty() && outcome.is_ok() {
                *outcome = flow.read(room).map(|read| _ = room.split_off_mut(..read));
            }
        });
        let outcome = rooms.into_iter().try_for_each(|(_, _, outcome)| outcome);
        failure.and(outcome).map(|()| filled)
    }
}
