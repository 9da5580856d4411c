//! The two directions of a TCP link, as one [`Link`] that outlives its connections.
//!
//! It is a state machine: it opens no connection and reads no clock. The control thread gives it beats,
//! asks for its [`Health`], and brings a new connection if that is bad. Each such connection begins a
//! generation, and replaces all the flows of the one before. Each end opens it by saying how far it
//! has read, and the other goes on from there.

use super::{
    crew::Crew,
    journal::{Journal, Pool},
    reader::Reader,
    sender::Sender,
    tuner::Path,
    writer::Writer,
};
use crate::{
    net::{ByteStream, DataStream, LinkError},
    topology::CHUNK_BYTES,
    transport::{ChannelId, Header, frame::BULK_BYTES, link::Link},
};
use std::sync::Arc;

/// A flow is silent after so many beats without a byte. A healthy one can miss a single beat.
pub(crate) const SILENT_BEATS: u32 = 4;
/// Copying so many bytes takes longer than sending an acknowledgement, or looking for one.
const WORTH_A_PACKET: usize = 192 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Health {
    Well,
    /// A flow has been reset or closed, or has brought nonsense.
    Broken,
    /// A flow between these cards has brought nothing for too long.
    Silent {
        card: usize,
    },
    /// The peer has left or is gone, so no new connection is needed.
    Ended,
}

pub(crate) struct TcpLink<S = DataStream> {
    pub(in crate::transport) reader: Reader<S>,
    pub(in crate::transport) sender: Sender<S>,
    generation: u64,
    /// Why no new connection will come. What the flows still hold can be read.
    end: Option<LinkError>,
    /// The position at which the peer's frames end, once it has said so.
    farewell: Option<u32>,
    /// Whether this end has answered the peer's opening segment, behind all that it had to send again.
    has_answered: bool,
    /// Whether such an answer, or anything else, has followed the peer's own.
    is_proven: bool,
    /// Whether that has happened since the last beat, and how far the reader had then come.
    has_recovered: bool,
    received_at_beat: u32,
    /// The channel of the latest large frame, until that is known to have left this machine.
    bulk_channel: Option<ChannelId>,
}

impl<S: ByteStream> TcpLink<S> {
    pub(in crate::transport) fn new(
        first: Arc<S>,
        path: Path,
        crew: Arc<Crew>,
        pool: Arc<Pool>,
    ) -> Self {
        let mut link = Self {
            generation: path.generation,
            reader: Reader::new(first.clone(), path.first_card, crew.clone()),
            sender: Sender::new(Writer::new(first, path, crew), Journal::new(pool)),
            end: None,
            farewell: None,
            has_answered: false,
            is_proven: false,
            has_recovered: false,
            received_at_beat: 0,
            bulk_channel: None,
        };
        link.sender.greet(0);
        link
    }

    /// Both ends keep the connection with the highest generation, whichever of them has made it.
    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    /// Begins a later generation.
    pub(in crate::transport) fn reconnect(&mut self, first: Arc<S>, path: Path) {
        if self.sender.is_abandoned() {
            return;
        }
        self.hear();
        self.generation = path.generation;
        self.has_answered = false;
        self.is_proven = false;
        self.reader.reconnect(first.clone(), path.first_card);
        self.sender.reconnect(first, path);
        self.sender.greet(self.reader.received());
    }

    /// Takes a further flow of this generation, on which the peer will send.
    pub(in crate::transport) fn add_incoming(&mut self, stream: Arc<S>, card: usize) {
        self.reader.add(stream, card);
    }

    /// Answers a request for a further flow, with `None` if that could not be opened.
    pub(in crate::transport) fn add_outgoing(&mut self, stream: Option<Arc<S>>, card: usize) {
        self.sender.writer.add(card, stream);
    }

    pub(crate) fn health(&self) -> Health {
        let (silent_beats, card) = self.reader.longest_silence();
        if self.end.is_some() || self.has_read_all() {
            Health::Ended
        } else if self.sender.is_broken()
            || self.farewell.is_none() && self.reader.has_closed_flow()
        {
            Health::Broken
        } else if silent_beats >= SILENT_BEATS {
            Health::Silent { card }
        } else {
            Health::Well
        }
    }

    /// Keeps the flows alive, and counts their silence. Returns true if the link has been seen to work
    /// since the last beat. A new connection alone does not show that.
    pub(crate) fn beat(&mut self) -> bool {
        self.reader.listen();
        self.reader.count_silence();
        let silent_beats = self.reader.longest_silence().0;
        if self.end.is_some() {
            if silent_beats >= SILENT_BEATS {
                self.reader.reject_silent();
            }
            return false;
        }
        let received = self.reader.received();
        self.pump();
        self.sender.beat(received);
        self.sender.send_notices(received);
        let has_moved = std::mem::replace(&mut self.received_at_beat, received) != received;
        let is_well = self.is_proven && silent_beats == 0 && self.health() == Health::Well;
        std::mem::take(&mut self.has_recovered) || has_moved || is_well
    }

    /// Sends what is waiting, for when no call does. Returns false if it should be called again soon.
    pub(crate) fn pump(&mut self) -> bool {
        self.reader.listen();
        self.hear();
        let received = self.reader.received();
        let is_flushed = self.sender.flush(received);
        let is_greeted = self.reader.notices().segments > 0;
        if is_flushed && is_greeted && !std::mem::replace(&mut self.has_answered, true) {
            self.sender.owe_beat();
        }
        let has_notified = self.notify();
        if is_flushed {
            self.sender.finish(received);
        }
        is_flushed && is_greeted && has_notified || self.health() != Health::Well
    }

    /// Takes no more frames, and has [`pump`](Self::pump) tell the peer so.
    pub(crate) fn leave(&mut self) {
        self.sender.leave();
    }

    /// Whether the peer has every frame, or wants no more.
    pub(crate) fn is_delivered(&self) -> bool {
        self.sender.is_acknowledged() || self.has_peer_left() || self.end.is_some()
    }

    pub(crate) fn has_peer_left(&self) -> bool {
        self.farewell.is_some()
    }

    /// No new connection will come. If that is because one end is gone, no frame is kept for it either.
    pub(in crate::transport) fn end(&mut self, error: LinkError) {
        if matches!(error, LinkError::Closed) {
            self.sender.abandon();
        }
        self.end.get_or_insert(error);
        if self.reader.longest_silence().0 >= SILENT_BEATS {
            self.reader.reject_silent();
        }
    }

    /// Gives the journal's blocks back to the pool, as far as the peer allows. Returns false if it had
    /// none, and so has read nothing.
    pub(in crate::transport) fn reclaim(&mut self) -> bool {
        let holds_blocks = self.sender.journal.holds_pooled_blocks();
        if holds_blocks {
            self.reader.listen();
            self.hear();
            self.sender.query(self.reader.received());
        }
        holds_blocks
    }

    fn has_read_all(&self) -> bool {
        self.farewell == Some(self.reader.received())
    }

    /// Acts on what the peer's segments have said.
    #[inline]
    fn hear(&mut self) {
        let notices = *self.reader.notices();
        if notices.segments > 0 && !self.sender.acknowledge(notices.acknowledged) {
            self.reader.reject();
        }
        if notices.segments > 1 && !std::mem::replace(&mut self.is_proven, true) {
            self.has_recovered = true;
        }
        self.farewell = self.farewell.or(notices.farewell);
    }

    /// Sends an acknowledgement if one is due. Returns false if a notice is waiting for room.
    #[inline]
    fn notify(&mut self) -> bool {
        let received = self.reader.received();
        let is_reached = |position: &mut u32| received.wrapping_sub(*position) as i32 >= 0;
        if self.reader.notices().query.take_if(is_reached).is_some() {
            self.sender.owe_beat();
        }
        self.sender.send_notices(received)
    }

    /// For a read that has found nothing. Fails if nothing will ever come.
    #[inline]
    fn check_readable(&mut self) -> Result<(), LinkError> {
        self.hear();
        self.notify();
        match &self.end {
            _ if self.has_read_all() => Err(LinkError::Closed),
            Some(error) if self.reader.is_exhausted() => Err(error.clone()),
            _ => Ok(()),
        }
    }

    #[inline]
    fn check_writable(&self) -> Result<(), LinkError> {
        match &self.end {
            Some(error) => Err(error.clone()),
            None if self.has_peer_left() => Err(LinkError::Closed),
            None => Ok(()),
        }
    }

    #[inline(always)]
    fn take(
        &mut self,
        header: &Header,
        payload: &[u8],
        more: bool,
        is_lent: bool,
    ) -> Result<bool, LinkError> {
        let received = self.prepare_to_write();
        self.check_writable()?;
        if !self.sender.send(header, payload, is_lent, received) {
            return Ok(false);
        }
        if payload.len() >= BULK_BYTES {
            self.bulk_channel = Some(header.channel());
            return Ok(true);
        }
        self.bulk_channel.take_if(|channel| *channel != header.channel());
        if !more {
            self.sender.flush(received);
        }
        Ok(true)
    }

    /// Returns how far this end has read.
    #[inline]
    fn prepare_to_write(&mut self) -> u32 {
        if self.sender.is_resuming() {
            self.reader.listen();
        }
        self.hear();
        self.reader.received()
    }
}

impl<S: ByteStream> Link for TcpLink<S> {
    fn max_payload(&self) -> usize {
        CHUNK_BYTES
    }

    #[inline]
    fn crosses_network(&self) -> bool {
        true
    }

    #[inline]
    fn send(&mut self, header: &Header, payload: &[u8], more: bool) -> Result<bool, LinkError> {
        self.take(header, payload, more, false)
    }

    fn lend(&mut self, header: &Header, payload: &[u8], more: bool) -> Result<bool, LinkError> {
        self.take(header, payload, more, true)
    }

    fn is_lent(&mut self, part: &[u8]) -> bool {
        self.hear();
        self.sender.journal.has_loan_in(part)
    }

    fn is_recalling(&self) -> bool {
        self.sender.is_recalling()
    }

    /// The peer is likely to be about to acknowledge, the oldest frames first, and to want the same.
    fn repay(&mut self, memory: &[u8], part: &[u8]) {
        if self.is_lent(part) {
            self.sender.acknowledge_after(WORTH_A_PACKET, self.reader.received());
            self.notify();
        }
        while self.is_lent(part) {
            if self.sender.journal.unacknowledged() >= WORTH_A_PACKET {
                self.reader.listen();
                self.hear();
            }
            if !self.sender.journal.repay_one(memory, part) {
                break;
            }
        }
    }

    #[inline]
    fn flush(&mut self) -> Result<bool, LinkError> {
        let received = self.prepare_to_write();
        Ok(self.sender.flush(received) || self.check_writable().map(|()| false)?)
    }

    fn has_dispatched(&mut self, channel: ChannelId) -> bool {
        if self.bulk_channel != Some(channel) {
            return true;
        }
        let has_left = self.check_writable().is_err() || self.sender.writer.has_sent_all();
        self.bulk_channel.take_if(|_| has_left).is_some()
    }

    fn awaits_acknowledgement(&mut self) -> bool {
        self.hear();
        self.sender.is_starved()
    }

    fn anticipate(&mut self, header: &Header, room: &mut [u8]) -> Result<Option<usize>, LinkError> {
        let placed = self.reader.anticipate(header, room);
        if placed.is_none() {
            self.check_readable()?;
        }
        Ok(placed)
    }

    #[inline]
    fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        let header = self.reader.peek();
        if header.is_none() {
            self.check_readable()?;
        }
        Ok(header)
    }

    #[inline]
    fn read(&mut self, _: usize, rest: &mut [u8]) -> Result<usize, LinkError> {
        let read = self.reader.read(rest);
        if read == 0 && !rest.is_empty() {
            self.check_readable()?;
        }
        Ok(read)
    }

    fn is_drained(&self) -> bool {
        self.reader.is_drained()
    }

    #[inline]
    fn pop(&mut self) {
        self.reader.pop();
        let period = self.sender.journal.acknowledgement_period();
        self.sender.acknowledge_after(period, self.reader.received());
        self.notify();
    }
}
