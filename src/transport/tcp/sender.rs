//! One direction of a link: sends frames, keeps them until they are acknowledged, and sends them again
//! on a new connection.

use super::{
    journal::Journal,
    segment::{HEADER_BYTES, Kind, Segment},
    tuner::Path,
    writer::Writer,
};
use crate::{
    net::{ByteStream, Closed},
    transport::Header,
};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Sending,
    /// The connection is new, and the peer's first segment will say where to go on.
    Resuming,
    /// A write has failed, so nothing goes until there is a new connection.
    Broken,
    /// One end has left the job, so nothing will be sent again.
    Abandoned,
}

/// How far this connection has come with telling the peer that this process is leaving.
#[derive(Clone, Copy, PartialEq)]
enum Farewell {
    Unwanted,
    Due,
    Queued,
    Sent,
}

pub(in crate::transport) struct Sender<S> {
    pub writer: Writer<S>,
    pub(super) journal: Journal,
    state: State,
    /// The first frame that the flows have not taken whole, and how much of its payload they have.
    next_frame: u64,
    dealt: usize,
    /// Whether the flows may hold back bytes of some frame.
    has_backlog: bool,
    /// The payload of the frame that the journal has last had no room for, until it has.
    refused: Option<usize>,
    /// The position of the latest query, so that none is repeated.
    queried: u64,
    /// The notice that has yet to be queued, and whether one has yet to leave the queue.
    owed: Option<Kind>,
    has_queued_notice: bool,
    farewell: Farewell,
}

impl<S: ByteStream> Sender<S> {
    pub(super) fn new(writer: Writer<S>, journal: Journal) -> Self {
        Self {
            writer,
            journal,
            state: State::Sending,
            next_frame: 0,
            dealt: 0,
            has_backlog: false,
            refused: None,
            queried: 0,
            owed: None,
            has_queued_notice: false,
            farewell: Farewell::Unwanted,
        }
    }

    pub(super) fn reconnect(&mut self, first: Arc<S>, path: Path) {
        self.writer.reconnect(first, path);
        self.state = if self.is_acknowledged() { State::Sending } else { State::Resuming };
        self.has_backlog &= self.state == State::Resuming;
        self.queried = 0;
        self.owed = None;
        if self.farewell != Farewell::Unwanted {
            self.farewell = Farewell::Due;
        }
    }

    /// Opens a connection by saying how far this end has read.
    pub(super) fn greet(&mut self, received: u32) {
        self.queue(Kind::Beat, received);
        self.send_notices(received);
    }

    pub(super) fn abandon(&mut self) {
        self.state = State::Abandoned;
        self.refused = None;
        self.journal.discard();
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.state == State::Abandoned
    }

    pub(super) fn is_broken(&self) -> bool {
        matches!(self.state, State::Broken | State::Abandoned)
    }

    #[inline]
    pub(super) fn is_resuming(&self) -> bool {
        self.state == State::Resuming
    }

    /// Whether the peer has read every frame.
    pub(super) fn is_acknowledged(&self) -> bool {
        self.journal.unacknowledged() == 0
    }

    /// Whether a frame that has to be sent again is a loan.
    #[inline]
    pub(super) fn is_recalling(&self) -> bool {
        self.journal.has_loan_from(self.next_frame)
    }

    /// Whether a frame was refused, and only an acknowledgement can make room for it.
    pub(super) fn is_starved(&mut self) -> bool {
        self.refused.take_if(|len| self.journal.make_room(*len));
        self.refused.is_some() && self.state == State::Sending
    }

    /// Takes the position that the peer has given on this connection. Returns false for nonsense.
    #[inline]
    pub(super) fn acknowledge(&mut self, position: u32) -> bool {
        let known = self.journal.acknowledged();
        let position = known + u64::from(position.wrapping_sub(known as u32));
        if position == known && !self.is_resuming() {
            return true;
        }
        if position > self.next_frame + self.dealt as u64 && self.state == State::Sending
            || position > self.journal.end()
        {
            return false;
        }
        self.journal.release(position);
        if matches!(self.state, State::Resuming | State::Broken) {
            let Some(start) = self.journal.first_missing() else { return false };
            // What a broken connection has taken counts as sent until the peer says otherwise.
            if self.is_resuming() || position > self.next_frame + self.dealt as u64 {
                self.next_frame = start;
                self.dealt = (position - start) as usize;
            }
        }
        if self.is_resuming() {
            self.state = State::Sending;
        }
        true
    }

    /// As [`Link::send`](crate::transport::link::Link::send). `received` is acknowledged with it.
    #[inline]
    pub(super) fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        is_lent: bool,
        received: u32,
    ) -> bool {
        if self.farewell != Farewell::Unwanted || !self.catch_up(received) {
            return false;
        }
        if !self.journal.make_room(payload.len()) {
            self.refused = Some(payload.len());
            self.query(received);
            return false;
        }
        let segment = Segment::data(self.next_frame as u32, received, payload.len(), *header);
        let written = self.writer.write(&segment, payload);
        // A write that fails may have sent some of the frame, so the journal must have it.
        let Some(dealt) = self.check(written).unwrap_or(Some(0)) else { return false };
        // The copy comes second, so that the peer can begin, and while the payload is in the cache.
        self.journal.push(header, payload, is_lent && dealt == payload.len() && dealt > 0);
        self.refused = None;
        self.has_backlog = true;
        if self.state == State::Sending {
            self.advance(dealt, payload.len());
        }
        true
    }

    /// Returns true once the sockets have taken every frame.
    #[inline(always)]
    pub(super) fn flush(&mut self, received: u32) -> bool {
        if self.next_frame < self.journal.end() {
            self.catch_up(received);
        }
        if self.has_backlog && self.state == State::Sending {
            let flushed = self.writer.flush();
            self.has_backlog = self.check(flushed) != Some(true);
        }
        !self.has_backlog && self.next_frame == self.journal.end() || self.is_acknowledged()
    }

    /// Has the peer told how far this end has read, if that is so many bytes further than it knows.
    #[inline]
    pub(super) fn acknowledge_after(&mut self, bytes: usize, received: u32) {
        if received.wrapping_sub(self.writer.acknowledged()) as usize >= bytes {
            self.owe_beat();
        }
    }

    pub(super) fn owe_beat(&mut self) {
        self.owed.get_or_insert(Kind::Beat);
    }

    /// Asks the peer to acknowledge all that has been sent, as soon as it has read that.
    pub(super) fn query(&mut self, received: u32) {
        if self.queried < self.journal.end() && !self.is_acknowledged() {
            self.queried = self.journal.end();
            self.owed = Some(Kind::Query);
        }
        self.send_notices(received);
    }

    /// Returns true once no notice is waiting. A full socket takes only the latest.
    #[inline]
    pub(super) fn send_notices(&mut self, received: u32) -> bool {
        while self.has_queued_notice || self.owed.is_some() {
            if self.is_broken() || self.farewell == Farewell::Sent {
                return true;
            }
            let flushed = self.writer.flush_first();
            if self.check(flushed) != Some(true) {
                return false;
            }
            self.has_queued_notice = false;
            if let Some(kind) = self.owed.take() {
                self.queue(kind, received);
            }
        }
        true
    }

    /// Shows on every idle flow that it is alive.
    pub(super) fn beat(&mut self, received: u32) {
        if received != self.writer.acknowledged() {
            self.owe_beat();
        }
        if !self.is_broken() {
            let written = self.writer.beat(usize::from(self.farewell == Farewell::Sent), received);
            self.check(written);
        }
    }

    /// Takes no more frames. [`finish`](Self::finish) then tells the peer so.
    pub(super) fn leave(&mut self) {
        if self.farewell == Farewell::Unwanted {
            self.farewell = Farewell::Due;
        }
    }

    /// Comes after a flush has succeeded. Closing this direction wakes the peer's control thread, which
    /// acknowledges even if no call is reading.
    pub(super) fn finish(&mut self, received: u32) {
        if self.farewell == Farewell::Due && self.state == State::Sending {
            self.queue(Kind::Farewell, received);
            self.farewell = Farewell::Queued;
        }
        if self.farewell == Farewell::Queued && self.send_notices(received) {
            self.writer.first().finish();
            self.farewell = Farewell::Sent;
        }
    }

    fn queue(&mut self, kind: Kind, received: u32) {
        self.writer.notify(&Segment::notice(kind, self.journal.end() as u32, received));
        self.has_queued_notice = true;
    }

    /// Deals what only the journal holds. Returns true once that is nothing.
    #[inline]
    fn catch_up(&mut self, received: u32) -> bool {
        while self.state == State::Sending && self.next_frame < self.journal.end() {
            if self.is_recalling() {
                return false;
            }
            let (header, payload) = self.journal.frame(self.next_frame);
            let len = payload.len();
            let rest = &payload[self.dealt..];
            let position = self.next_frame + self.dealt as u64;
            let segment = Segment::data(position as u32, received, rest.len(), header);
            let written = self.writer.write(&segment, rest);
            let Some(Some(dealt)) = self.check(written) else { return false };
            self.has_backlog = true;
            self.advance(dealt, len);
        }
        self.state == State::Sending
    }

    /// Counts some payload of the next frame, which has `len` in all, as taken by the flows.
    #[inline]
    fn advance(&mut self, dealt: usize, len: usize) {
        self.dealt += dealt;
        if self.dealt == len {
            self.next_frame += (len + HEADER_BYTES) as u64;
            self.dealt = 0;
        }
    }

    #[inline]
    fn check<T>(&mut self, written: Result<T, Closed>) -> Option<T> {
        if written.is_err() {
            self.state = State::Broken;
        }
        written.ok()
    }
}
