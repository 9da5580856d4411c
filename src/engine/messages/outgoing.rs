//! Sends a peer the frames that are due to it.

use super::{
    frame::Frame,
    state::{Outgoing, State},
    transfer::{Half, Send, TransferId},
};
use crate::{
    net::LinkError,
    topology::ProcessId,
    transport::{ChannelId, LOAN_BYTES, Links, Multiplexer, Pace},
};

/// The most that travels with its label.
pub(super) const EAGER_BYTES: usize = 64 << 10;
/// The most that a peer may have to keep of messages for which it has no receive yet.
const EAGER_ALLOWANCE: usize = 1 << 20;

pub(super) struct Writer<'a> {
    pub state: &'a mut State,
    pub links: &'a Links,
    pub peer: ProcessId,
    pub link: &'a mut Multiplexer,
    pub pace: &'a Pace,
}

impl Writer<'_> {
    #[inline]
    pub fn write(&mut self) -> Result<(), LinkError> {
        if !self.state.peers[self.peer.0].has_output() {
            return Ok(());
        }
        if self.link.is_recalling() {
            self.repay();
        }
        self.flush()?;
        let mut has_room = true;
        while has_room && let Some(&outgoing) = self.state.peers[self.peer.0].outbox.front() {
            has_room = match outgoing {
                Outgoing::Announcement(id) => self.announce(id)?,
                Outgoing::Clear(id) => self.clear(id)?,
                Outgoing::Credit(id) => self.credit(id)?,
            };
            if has_room {
                self.state.peers[self.peer.0].outbox.pop_front();
            }
        }
        // One frame at a time keeps the bytes in flight few enough to stay in the cache.
        if has_room {
            self.stream()?;
        }
        self.flush()
    }

    #[inline]
    fn flush(&mut self) -> Result<(), LinkError> {
        let peer = &mut self.state.peers[self.peer.0];
        peer.has_backlog = !self.link.flush()?;
        // Of several large messages, the last waits for all to leave the machine. One that has not been
        // matched may never leave it.
        let is_last = peer.streams.is_empty() && peer.eager_bytes == 0;
        if !peer.has_backlog
            && !peer.flushing.is_empty()
            && (!is_last || self.link.has_dispatched(ChannelId::MESSAGES))
        {
            self.state.flushed(self.peer);
            self.pace.note_activity();
        }
        Ok(())
    }

    #[cold]
    fn repay(&mut self) {
        let sends = self.state.transfers.values().filter_map(|transfer| transfer.send.as_ref());
        for memory in sends.filter(|send| send.peer == self.peer).filter_map(Send::lent) {
            self.link.repay(memory, memory);
        }
    }

    /// The link may hold it back, since `write` ends with a flush.
    #[inline]
    fn send(&mut self, id: TransferId, frame: Frame, payload: &[u8]) -> Result<bool, LinkError> {
        let transfer = &mut self.state.transfers[id];
        let header = frame.header(transfer.context, payload.len());
        let is_worth_lending = payload.len() >= LOAN_BYTES && self.link.crosses_network();
        let is_taken =
            match transfer.send.as_mut().filter(|send| is_worth_lending && send.is_on_host) {
                Some(send) => {
                    let is_first = !std::mem::replace(&mut send.has_lent, true);
                    self.state.peers[self.peer.0].lenders += usize::from(is_first);
                    self.link.lend(&header, payload, true, self.pace)?
                }
                None => self.link.send(&header, payload, true, self.pace)?,
            };
        if is_taken {
            self.links.count_message_frame(self.peer);
        }
        Ok(is_taken)
    }

    /// Like the two that follow, it returns true if the frame is out of the way.
    #[inline]
    fn announce(&mut self, id: TransferId) -> Result<bool, LinkError> {
        let Some(send) = self.state.transfers.get(id).and_then(|t| t.send.as_ref()) else {
            return Ok(true);
        };
        let label = send.label;
        let allowance = if send.receive.is_some() { 0 } else { label.bytes };
        let is_small = label.bytes <= EAGER_BYTES.min(self.link.max_payload())
            && self.state.peers[self.peer.0].eager_bytes + allowance <= EAGER_ALLOWANCE;
        let bytes = send.window.as_ref().map_or(&[][..], |window| window.bytes);
        let is_eager = is_small && bytes.len() == label.bytes;
        let is_taken = if is_eager {
            self.send(id, Frame::Eager { label, send: id.to_wire() }, bytes)?
        } else {
            self.send(id, Frame::Request { label, send: id.to_wire() }, &[])?
        };
        if is_taken && let Some(send) = &mut self.state.transfers[id].send {
            send.is_announced = true;
            if is_eager {
                send.sent = label.bytes;
                send.allowance = allowance;
                self.state.peers[self.peer.0].eager_bytes += allowance;
            }
            self.state.advance(id, Half::Send);
        }
        Ok(is_taken)
    }

    #[inline]
    fn clear(&mut self, id: TransferId) -> Result<bool, LinkError> {
        let Some(receive) = self.state.transfers.get(id).and_then(|t| t.receive.as_ref()) else {
            return Ok(true);
        };
        let frame = Frame::Clear {
            label: receive.label,
            receive: id.to_wire(),
            has_room: receive.is_on_host,
        };
        let is_taken = self.send(id, frame, &[])?;
        if is_taken && let Some(receive) = &mut self.state.transfers[id].receive {
            receive.is_clear_sent = true;
            self.state.advance(id, Half::Receive);
        }
        Ok(is_taken)
    }

    fn credit(&mut self, id: TransferId) -> Result<bool, LinkError> {
        let receive = self.state.transfers.get(id).and_then(|t| t.receive.as_ref());
        let Some((send, window)) =
            receive.and_then(|receive| receive.send.zip(receive.window.as_ref()))
        else {
            return Ok(true);
        };
        let end = window.start + window.bytes.0.len();
        self.send(id, Frame::Credit { send, end }, &[])
    }

    /// Sends a frame of the stream whose turn it is.
    #[inline]
    fn stream(&mut self) -> Result<(), LinkError> {
        let Some(&id) = self.state.peers[self.peer.0].streams.front() else { return Ok(()) };
        let mut len = 0;
        if let Some(send) = self.state.transfers.get(id).and_then(|t| t.send.as_ref())
            && let (Some(receive), ready @ [_, ..]) = (send.receive, send.ready())
        {
            len = ready.len().min(self.link.max_payload());
            if !self.send(id, Frame::Data { receive, offset: send.sent }, &ready[..len])? {
                return Ok(());
            }
        }
        self.state.peers[self.peer.0].streams.pop_front();
        // Even dropping a transfer that has failed is progress, for the streams behind it.
        self.pace.note_activity();
        if let Some(send) = self.state.transfers.get_mut(id).and_then(|t| t.send.as_mut()) {
            send.sent += len;
            send.is_streaming = false;
            self.state.advance(id, Half::Send);
        }
        Ok(())
    }
}
