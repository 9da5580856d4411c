//! The direct path for a small blocking message inside a node.
//!
//! It sends the same frames as any transfer, and takes the answers if they come at once. Anything
//! else is left to the table, which carries on from the point reached.

use super::{
    frame::{Frame, Label},
    matching::Address,
    outgoing::EAGER_BYTES,
    state::State,
    table::Table,
    transfer::{Transfer, TransferId},
};
use crate::{
    topology::{ContextId, ProcessId},
    transport::{ChannelId, Header, Pace, SharedLink},
};

/// How often it looks for the answers. Other threads of the process wait for it meanwhile.
const SPINS: u32 = 2000;

/// One call's send and receive, and how far the direct path has come with them.
pub(crate) struct Exchange<'a> {
    pub context: ContextId,
    pub send: Option<(ProcessId, Label, &'a [u8])>,
    pub receive: Option<(ProcessId, Label, &'a mut [u8])>,
    pub reached: Reached,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Reached {
    /// The id that the frames have named.
    id: Option<TransferId>,
    has_cleared: bool,
    has_sent: bool,
    is_cleared: bool,
    has_received: bool,
}

impl Exchange<'_> {
    /// Whether no other transfer has frames that must go, or come, before this one's.
    #[inline]
    fn is_first_in_line(&self, state: &State) -> bool {
        let address = |peer, label: Label| Address {
            context: self.context,
            tag: label.tag,
            peer: Some(peer),
        };
        let is_quiet = |peer: ProcessId| !state.peers[peer.0].has_output();
        let may_send = |&(peer, label, _): &(ProcessId, Label, _)| {
            is_quiet(peer) && state.matching.is_next_to_send(address(peer, label))
        };
        self.send.as_ref().is_none_or(may_send)
            && self.receive.as_ref().is_none_or(|&(peer, label, _)| {
                is_quiet(peer) && state.matching.is_next_to_receive(address(peer, label))
            })
    }

    #[inline]
    fn is_listening_to(&self, peer: ProcessId) -> bool {
        self.send.as_ref().is_some_and(|send| send.0 == peer && !self.reached.is_cleared)
            || self
                .receive
                .as_ref()
                .is_some_and(|receive| receive.0 == peer && !self.reached.has_received)
    }

    #[inline]
    fn is_done(&self) -> bool {
        (self.send.is_none() || self.reached.is_cleared)
            && (self.receive.is_none() || self.reached.has_received)
    }

    /// Takes the frame if it is one of the two that are expected, and returns whether it was.
    #[inline(always)]
    fn take(
        &mut self,
        peer: ProcessId,
        header: &Header,
        link: &mut SharedLink,
        pace: &Pace,
    ) -> bool {
        let reached = &mut self.reached;
        let (is_taken, room) = match (Frame::of(header), &self.send, &mut self.receive) {
            _ if header.context != self.context.0 => return false,
            (Some(Frame::Clear { label, .. }), Some(send), _)
                if (peer, label) == (send.0, send.1) =>
            {
                (&mut reached.is_cleared, &mut [][..])
            }
            (Some(Frame::Eager { label, .. }), _, Some(receive))
                if (peer, label) == (receive.0, receive.1) =>
            {
                (&mut reached.has_received, &mut *receive.2)
            }
            _ => return false,
        };
        let is_new = !*is_taken && link.read(ChannelId::MESSAGES, room, pace).unwrap_or(false);
        *is_taken |= is_new;
        is_new
    }
}

impl Table {
    /// Returns whether the whole exchange is done.
    #[inline(always)]
    pub fn exchange_directly(&mut self, exchange: &mut Exchange, pace: &Pace) -> bool {
        let Self { links, state } = self;
        let peers = [
            exchange.receive.as_ref().map(|receive| receive.0),
            exchange.send.as_ref().map(|send| send.0),
        ];
        let bytes = exchange.send.as_ref().map_or(0, |send| send.1.bytes);
        if !exchange.is_first_in_line(state) || bytes > EAGER_BYTES.min(links.fifo_bytes() / 4) {
            return false;
        }
        let Some(mut node) = links.shared_with(peers.into_iter().flatten()) else { return false };
        let id = state.spare_id();
        let context = exchange.context;
        let mut send = |peer, frame: Frame, payload: &[u8]| {
            let header = frame.header(context, payload.len());
            node.link(peer, pace).send(&header, payload, false, pace).unwrap_or(false)
        };
        exchange.reached.id = Some(id);
        if let Some((peer, label, _)) = exchange.receive {
            exchange.reached.has_cleared =
                send(peer, Frame::Clear { label, receive: id.to_wire(), has_room: true }, &[]);
            if !exchange.reached.has_cleared {
                return false;
            }
        }
        if let Some((peer, label, payload)) = exchange.send {
            exchange.reached.has_sent =
                send(peer, Frame::Eager { label, send: id.to_wire() }, payload);
            if !exchange.reached.has_sent {
                return false;
            }
        }
        // It does not yield, since a receiver that sleeps is woken only after this.
        for _ in 0..if links.may_spin() { SPINS } else { 1 } {
            for peer in peers.into_iter().flatten() {
                let link = node.link(peer, pace);
                if exchange.is_listening_to(peer)
                    && let Ok(Some(header)) = link.peek(ChannelId::MESSAGES, pace)
                    && !exchange.take(peer, &header, link, pace)
                {
                    return false;
                }
            }
            if exchange.is_done() {
                return true;
            }
        }
        false
    }

    /// Inserts a transfer that the direct path has begun. The table must have stayed locked since.
    pub fn resume(&mut self, mut transfer: Transfer, reached: Reached) -> TransferId {
        let Some(id) = reached.id else { return self.insert(transfer) };
        transfer.send.take_if(|_| reached.is_cleared);
        transfer.receive.take_if(|_| reached.has_received);
        if let Some(send) = transfer.send.as_mut().filter(|_| reached.has_sent) {
            send.is_announced = true;
            send.sent = send.label.bytes;
        }
        if let Some(receive) = &mut transfer.receive {
            receive.is_clear_queued = reached.has_cleared;
            receive.is_clear_sent = reached.has_cleared;
        }
        self.state.insert_as_spare(transfer);
        id
    }
}
