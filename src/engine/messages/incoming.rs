//! Takes the frames that have come from a peer, for as long as anything is listening to it.

use super::{
    frame::{Frame, Label},
    matching::{Address, Arrival, Clearance},
    state::{Incoming, State},
    transfer::{Half, TransferId},
};
use crate::{
    net::LinkError,
    topology::{ContextId, ProcessId},
    transport::{ChannelId, Header, Multiplexer, Pace},
};

/// After this much, the other direction and the other peers get their turn.
const BYTES_PER_POLL: usize = 512 << 10;

pub(super) struct Reader<'a> {
    pub state: &'a mut State,
    pub peer: ProcessId,
    pub link: &'a mut Multiplexer,
    pub pace: &'a Pace,
}

impl Reader<'_> {
    /// Returns whether it has taken any frame. If so, an error is left for the next pass to meet, so
    /// that what those frames have completed still succeeds.
    #[inline]
    pub fn read(&mut self) -> Result<bool, LinkError> {
        let mut bytes = 0;
        while bytes < BYTES_PER_POLL
            && self.state.peers[self.peer.0].listeners + self.state.listeners_to_all > 0
        {
            match self.take_next() {
                Ok(Some(header)) => bytes += size_of::<Header>() + header.payload_len(),
                Err(error) if bytes == 0 => return Err(error),
                Ok(None) | Err(_) => break,
            }
            self.state.peers[self.peer.0].frames_read += 1;
            if self.link.is_drained() {
                break;
            }
        }
        Ok(bytes > 0)
    }

    #[inline]
    fn take_next(&mut self) -> Result<Option<Header>, LinkError> {
        let Some(header) = self.link.peek(ChannelId::MESSAGES, self.pace)? else { return Ok(None) };
        Ok(self.take(&header)?.then_some(header))
    }

    /// Returns false if some of the frame has yet to come.
    #[inline]
    fn take(&mut self, header: &Header) -> Result<bool, LinkError> {
        let context = ContextId(header.context);
        let peer = self.peer;
        let address = |label: Label| Address { context, tag: label.tag, peer: Some(peer) };
        match Frame::of(header).ok_or(LinkError::Closed)? {
            Frame::Eager { label, send } => {
                return self.take_eager(
                    header,
                    address(label),
                    Arrival { from: peer, label, send, payload: None },
                );
            }
            Frame::Data { receive, offset } => {
                return self.take_data(header, TransferId::from_wire(receive), offset);
            }
            Frame::Request { label, send } => {
                self.arrive(address(label), Arrival { from: peer, label, send, payload: None });
            }
            Frame::Clear { label, receive, has_room } => {
                let clearance = Clearance { label, receive, has_room };
                if let Some(id) = self.state.matching.clear(address(label), clearance) {
                    self.state.clear(id, clearance);
                }
            }
            Frame::Credit { send, end } => {
                let id = TransferId::from_wire(send);
                let send = self.state.transfers.get_mut(id).and_then(|t| t.send.as_mut());
                if let Some(send) = send.filter(|send| send.peer == peer && send.receive.is_some())
                {
                    send.credit = send.credit.max(end);
                    self.state.advance(id, Half::Send);
                }
            }
        }
        self.link.read(ChannelId::MESSAGES, &mut [], self.pace)
    }

    fn arrive(&mut self, address: Address, arrival: Arrival) {
        match self.state.matching.take_receive(address) {
            Some(id) => self.state.deliver(id, arrival),
            None => self.state.matching.keep_unexpected(address, arrival),
        }
    }

    #[inline]
    fn take_eager(
        &mut self,
        header: &Header,
        address: Address,
        arrival: Arrival,
    ) -> Result<bool, LinkError> {
        let mut incoming = match self.state.peers[self.peer.0].incoming.take() {
            Some(incoming) => incoming,
            None => self.match_eager(address, &arrival),
        };
        let is_whole = match (&mut incoming.payload, incoming.receive) {
            (Some(payload), _) => self.link.read(ChannelId::MESSAGES, payload, self.pace)?,
            (None, Some(id)) => self.take_data(header, id, 0)?,
            (None, None) => self.link.discard(header, self.pace)?,
        };
        match incoming {
            _ if !is_whole => self.state.peers[self.peer.0].incoming = Some(incoming),
            Incoming { payload: None, .. } => {}
            Incoming { payload, receive: Some(id) } => self.state.park(id, payload),
            Incoming { payload, receive: None } => {
                self.arrive(address, Arrival { payload, ..arrival })
            }
        }
        Ok(is_whole)
    }

    /// Decides where the payload of an eager frame goes.
    #[inline]
    fn match_eager(&mut self, address: Address, arrival: &Arrival) -> Incoming {
        let receive = self.state.matching.take_receive(address);
        if let Some(id) = receive {
            if !self.state.accept(id, arrival) {
                return Incoming { receive: None, payload: None };
            }
            if self.state.transfers[id].receive.as_ref().is_some_and(|receive| receive.is_on_host) {
                return Incoming { receive, payload: None };
            }
        }
        let mut payload = self.state.spare_payloads.pop().unwrap_or_default();
        payload.resize(arrival.label.bytes, 0);
        Incoming { receive, payload: Some(payload) }
    }

    /// The bytes of a receive that has failed and gone are dropped.
    #[inline]
    fn take_data(
        &mut self,
        header: &Header,
        id: TransferId,
        offset: usize,
    ) -> Result<bool, LinkError> {
        let len = header.payload_len();
        let receive = self.state.transfers.get_mut(id).and_then(|t| t.receive.as_mut());
        let receive =
            receive.filter(|receive| receive.peer == Some(self.peer) && receive.send.is_some());
        let Some(room) = receive.and_then(|receive| receive.room(offset, len)) else {
            return self.link.discard(header, self.pace);
        };
        let is_whole = self.link.read(ChannelId::MESSAGES, room, self.pace)?;
        if is_whole && let Some(receive) = &mut self.state.transfers[id].receive {
            receive.received += len;
            self.state.advance(id, Half::Receive);
        }
        Ok(is_whole)
    }
}
