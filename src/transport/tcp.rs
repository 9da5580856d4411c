//! A link over TCP. Payloads move straight to and from the callers' memory where they can.
//!
//! A frame must not be left half written, since its caller may fail or stall while other channels
//! need the socket. So whatever the socket has no room for is copied to a backlog.

use super::{Header, link::Link};
use crate::{
    net::{DataStream, LinkError},
    topology::CHUNK_BYTES,
};
use bytemuck::{bytes_of, pod_read_unaligned};
use std::{
    io::{IoSlice, IoSliceMut},
    ops::Range,
};

const HEADER: usize = size_of::<Header>();
/// Frames that together take no more than this share a system call.
const COALESCED_BYTES: usize = 4 << 10;
/// One system call reads a header with up to this much behind it. Copying it costs less than another.
const READ_AHEAD_BYTES: usize = 68 << 10;

pub(super) struct TcpLink {
    pub stream: DataStream,
    backlog: Vec<u8>,
    /// How much of the backlog has been written.
    written: usize,
    inbox: Box<[u8]>,
    unread: Range<usize>,
    head: Option<Header>,
    /// Whether the last frame was large. More such are likely, and are read straight to their place.
    is_streaming: bool,
}

impl TcpLink {
    /// Only the pages of the buffers that are used take memory.
    pub fn new(stream: DataStream) -> Self {
        Self {
            stream,
            backlog: Vec::with_capacity(COALESCED_BYTES + HEADER + CHUNK_BYTES),
            written: 0,
            inbox: vec![0; HEADER + CHUNK_BYTES].into(),
            unread: 0..0,
            head: None,
            is_streaming: false,
        }
    }

    /// The payload of the frame that `peek` has shown, if all of it has come, is aligned for any
    /// element, and has not been read from.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        let payload = self.inbox[self.unread.clone()].get(..self.head?.payload_len())?;
        payload.as_ptr().cast::<u64>().is_aligned().then_some(payload)
    }

    /// Counts that payload as read.
    #[inline]
    pub fn skip_payload(&mut self) {
        self.unread.start += self.head.map_or(0, |header| header.payload_len());
    }

    /// Writes the backlog and then `frame`. Returns how much of `frame` went, if all the backlog did.
    fn write(&mut self, frame: [&[u8]; 2]) -> Result<Option<usize>, LinkError> {
        let backlog = &self.backlog[self.written..];
        let waiting = backlog.len();
        let written =
            self.stream.write_vectored(&[backlog, frame[0], frame[1]].map(IoSlice::new))?;
        if written < waiting {
            self.written += written;
            return Ok(None);
        }
        self.backlog.clear();
        self.written = 0;
        Ok(Some(written - waiting))
    }

    #[inline]
    fn begin(&mut self, header: Header) {
        self.is_streaming = header.payload_len() > READ_AHEAD_BYTES;
        self.head = Some(header);
    }

    fn read_ahead(&self) -> usize {
        if self.is_streaming { COALESCED_BYTES } else { READ_AHEAD_BYTES }
    }
}

impl Link for TcpLink {
    fn max_payload(&self) -> usize {
        CHUNK_BYTES
    }

    #[inline]
    fn send(&mut self, header: &Header, payload: &[u8], more: bool) -> Result<bool, LinkError> {
        let header = bytes_of(header);
        if self.backlog.len() + HEADER + payload.len() <= COALESCED_BYTES {
            self.backlog.extend_from_slice(header);
            self.backlog.extend_from_slice(payload);
            return Ok(more || self.flush().map(|_| true)?);
        }
        let Some(written) = self.write([header, payload])? else { return Ok(false) };
        self.backlog.extend_from_slice(&header[written.min(HEADER)..]);
        self.backlog.extend_from_slice(&payload[written.saturating_sub(HEADER)..]);
        Ok(true)
    }

    #[inline]
    fn flush(&mut self) -> Result<bool, LinkError> {
        if !self.backlog.is_empty() {
            self.written += self.stream.write(&self.backlog[self.written..])?;
        }
        if self.written == self.backlog.len() {
            self.backlog.clear();
            self.written = 0;
        }
        Ok(self.backlog.is_empty())
    }

    fn anticipate(&mut self, header: &Header, room: &mut [u8]) -> Result<Option<usize>, LinkError> {
        if self.head.is_some() || !self.unread.is_empty() || room.len() <= COALESCED_BYTES {
            return Ok(Some(0));
        }
        let parts = &mut [IoSliceMut::new(&mut self.inbox[..HEADER]), IoSliceMut::new(room)];
        let read = self.stream.read_vectored(parts)?;
        let placed = read.saturating_sub(HEADER);
        if read >= HEADER && self.inbox[..HEADER] == *bytes_of(header) {
            self.begin(*header);
            return Ok(Some(placed));
        }
        self.inbox[HEADER..][..placed].copy_from_slice(&room[..placed]);
        self.unread = 0..read;
        Ok((read > 0).then_some(0))
    }

    #[inline]
    fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        if self.head.is_some() {
            return Ok(self.head);
        }
        if self.unread.len() < HEADER {
            let kept = self.unread.len();
            let end = self.read_ahead();
            self.inbox.copy_within(self.unread.clone(), 0);
            self.unread = 0..kept;
            self.unread.end += self.stream.read(&mut self.inbox[kept..end])?;
        }
        let Some(bytes) = self.inbox[self.unread.clone()].get(..HEADER) else { return Ok(None) };
        let header: Header = pod_read_unaligned(bytes);
        if header.payload_len() > CHUNK_BYTES {
            return Err(LinkError::Closed);
        }
        self.unread.start += HEADER;
        self.begin(header);
        Ok(self.head)
    }

    #[inline]
    fn read(&mut self, _: usize, rest: &mut [u8]) -> Result<usize, LinkError> {
        let buffered = self.unread.len().min(rest.len());
        let (first, second) = rest.split_at_mut(buffered);
        first.copy_from_slice(&self.inbox[self.unread.start..][..buffered]);
        self.unread.start += buffered;
        if second.is_empty() {
            return Ok(buffered);
        }
        let parts = [second, &mut self.inbox[..COALESCED_BYTES]];
        let read = self.stream.read_vectored(&mut parts.map(IoSliceMut::new))?;
        let missing = rest.len() - buffered;
        self.unread = 0..read.saturating_sub(missing);
        Ok(buffered + read.min(missing))
    }

    fn is_drained(&self) -> bool {
        self.head.is_none() && self.unread.is_empty()
    }

    #[inline]
    fn pop(&mut self) {
        self.head = None;
    }
}
