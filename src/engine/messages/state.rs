//! The open transfers of a process, and what each event does to them. Nothing here touches a link.

use super::{
    frame::{Label, NcclUse},
    matching::{Address, Arrival, Clearance, Match, Matching},
    transfer::{Counterpart, Failure, Half, Stage, Transfer, TransferId},
};
use crate::{
    net::LinkError,
    topology::{ContextId, ProcessId},
};
use rustc_hash::FxHashMap;
use slotmap::SlotMap;
use smallvec::SmallVec;
use std::collections::VecDeque;

/// How many buffers of eager messages are kept, so that a warm call allocates nothing.
const MAX_SPARE_PAYLOADS: usize = 16;

/// A frame to send. It is put together when its turn comes.
#[derive(Clone, Copy)]
pub(super) enum Outgoing {
    Announcement(TransferId),
    Clear(TransferId),
    Credit(TransferId),
}

/// An eager frame that has been matched, or not, and whose payload is still coming.
pub(super) struct Incoming {
    pub receive: Option<TransferId>,
    /// `None` if the payload goes straight to the receive.
    pub payload: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Peer {
    /// How many halves are listening to it.
    pub listeners: usize,
    pub outbox: VecDeque<Outgoing>,
    /// The sends that have bytes ready, which take turns.
    pub streams: VecDeque<TransferId>,
    pub flushing: Vec<(TransferId, Half)>,
    pub incoming: Option<Incoming>,
    /// The bytes of eager messages to it that have not been cleared, and so may be in its memory.
    pub eager_bytes: usize,
    pub frames_read: u64,
    /// How many sends have lent payloads to its link.
    pub lenders: usize,
    /// Whether frames to it may be waiting in the link.
    pub has_backlog: bool,
    pub has_been_sent_to: bool,
    pub is_active: bool,
}

impl Peer {
    #[inline]
    pub fn has_output(&self) -> bool {
        self.has_backlog
            || self.lenders + self.outbox.len() + self.streams.len() + self.flushing.len() > 0
    }
}

pub(super) struct State {
    pub transfers: SlotMap<TransferId, Transfer>,
    /// An id whose transfer is empty, for the direct path to name.
    spare: Option<TransferId>,
    pub matching: Matching,
    /// By process.
    pub peers: Box<[Peer]>,
    /// The peers that have listeners or output.
    pub active: Vec<ProcessId>,
    /// How many receives and probes are listening to every process.
    pub listeners_to_all: usize,
    /// The transfers that have succeeded, of those that are reported.
    pub ended: SmallVec<[TransferId; 4]>,
    pub has_failure: bool,
    pub spare_payloads: Vec<Vec<u8>>,
    counterparts: Counterparts,
}

/// Counts the messages whose other end was [ahead](Counterpart::Ahead).
#[derive(Default)]
struct Counterparts(FxHashMap<(ContextId, ProcessId, Half), u32>);

impl Counterparts {
    #[inline]
    fn meet(
        &mut self,
        pipe: (ContextId, ProcessId, Half),
        own: Label,
        theirs: Label,
    ) -> Counterpart {
        match (own.nccl, theirs.nccl) {
            (NcclUse::Launched, _) | (_, NcclUse::None) => Counterpart::Plain,
            (_, NcclUse::Offered) => Counterpart::Offering,
            (_, NcclUse::Launched) => {
                let count = self.0.entry(pipe).or_default();
                Counterpart::Ahead(std::mem::replace(count, count.wrapping_add(1)))
            }
        }
    }
}

impl State {
    pub fn new(processes: usize) -> Self {
        Self {
            transfers: SlotMap::default(),
            spare: None,
            matching: Matching::default(),
            peers: (0..processes).map(|_| Peer::default()).collect(),
            active: Vec::new(),
            listeners_to_all: 0,
            ended: SmallVec::new(),
            has_failure: false,
            spare_payloads: Vec::new(),
            counterparts: Counterparts::default(),
        }
    }

    /// The peer, which will be served from now on until it is idle again.
    #[inline]
    pub fn activate(&mut self, peer: ProcessId) -> &mut Peer {
        let state = &mut self.peers[peer.0];
        if !std::mem::replace(&mut state.is_active, true) {
            self.active.push(peer);
        }
        state
    }

    #[inline]
    pub fn listeners(&mut self, peer: Option<ProcessId>) -> &mut usize {
        match peer {
            Some(peer) => &mut self.activate(peer).listeners,
            None => &mut self.listeners_to_all,
        }
    }

    #[inline]
    pub fn spare_id(&mut self) -> TransferId {
        let empty = || Transfer::new(ContextId::WORLD, None, None, false);
        *self.spare.get_or_insert_with(|| self.transfers.insert(empty()))
    }

    /// Gives a transfer the spare id.
    pub fn insert_as_spare(&mut self, transfer: Transfer) {
        let id = self.spare_id();
        self.spare = None;
        self.transfers[id] = transfer;
        self.enlist(id);
    }

    #[inline]
    pub fn insert(&mut self, transfer: Transfer) -> TransferId {
        let id = self.transfers.insert(transfer);
        self.enlist(id);
        id
    }

    /// Puts a new transfer into the queues.
    fn enlist(&mut self, id: TransferId) {
        let transfer = &self.transfers[id];
        let context = transfer.context;
        let send =
            transfer.send.as_ref().map(|send| (send.peer, send.label.tag, send.is_announced));
        let receive = transfer.receive.as_ref().map(|receive| (receive.peer, receive.label.tag));
        // The clearance goes first, so that it can share a system call with the message.
        if let Some((peer, tag)) = receive {
            *self.listeners(peer) += 1;
            match self.matching.post_receive(Address { context, tag, peer }, id) {
                Match::Found(arrival) => self.deliver(id, arrival),
                Match::Waiting { may_clear: true } => self.queue_clear(id),
                Match::Waiting { may_clear: false } => {}
            }
        }
        if let Some((peer, tag, is_announced)) = send {
            let state = self.activate(peer);
            state.listeners += 1;
            state.has_been_sent_to = true;
            if !is_announced {
                state.outbox.push_back(Outgoing::Announcement(id));
            }
            if let Some(clearance) =
                self.matching.post_send(Address { context, tag, peer: Some(peer) }, id)
            {
                self.clear(id, clearance);
            }
        }
    }

    /// One that is not done leaves its id in the queues, where it is skipped. Its context has failed.
    #[inline]
    pub fn remove(&mut self, id: TransferId) -> Option<Transfer> {
        let transfer = self.transfers.remove(id)?;
        if let Some(send) = transfer.send.as_ref().filter(|send| send.stage == Stage::Listening) {
            let peer = &mut self.peers[send.peer.0];
            peer.listeners -= 1;
            peer.eager_bytes -= send.allowance;
        }
        if let Some(receive) =
            transfer.receive.as_ref().filter(|receive| receive.stage == Stage::Listening)
        {
            *self.listeners(receive.peer) -= 1;
        }
        Some(transfer)
    }

    #[inline]
    fn queue_clear(&mut self, id: TransferId) {
        if let Some(receive) = &mut self.transfers[id].receive
            && let Some(peer) = receive.peer
            && !std::mem::replace(&mut receive.is_clear_queued, true)
        {
            self.activate(peer).outbox.push_back(Outgoing::Clear(id));
        }
    }

    /// Tells a receive of its message. Returns false if it is gone, or if the two do not agree.
    #[inline]
    pub fn accept(&mut self, id: TransferId, arrival: &Arrival) -> bool {
        let Some(Transfer { context, receive: Some(receive), .. }) = self.transfers.get_mut(id)
        else {
            return false;
        };
        if !receive.label.agrees_with(arrival.label) {
            let expected = receive.label;
            self.fail(id, Failure::Mismatch { from: arrival.from, sent: arrival.label, expected });
            return false;
        }
        receive.send = Some(arrival.send);
        let pipe = (*context, arrival.from, Half::Receive);
        receive.counterpart = self.counterparts.meet(pipe, receive.label, arrival.label);
        if receive.peer.replace(arrival.from).is_none() {
            self.listeners_to_all -= 1;
            self.activate(arrival.from).listeners += 1;
        }
        self.queue_clear(id);
        true
    }

    /// Gives a receive a message that is all there, apart from the bytes that follow a request.
    pub fn deliver(&mut self, id: TransferId, arrival: Arrival) {
        if self.accept(id, &arrival) {
            self.park(id, arrival.payload);
        }
    }

    /// Keeps an eager payload with its receive, until that has a window for it.
    pub fn park(&mut self, id: TransferId, payload: Option<Vec<u8>>) {
        let Some(receive) = self.transfers.get_mut(id).and_then(|t| t.receive.as_mut()) else {
            return;
        };
        if let Some(payload) = payload.or(receive.parked.take()) {
            if let Some(room) = receive.room(0, payload.len()) {
                room.copy_from_slice(&payload);
                receive.received = payload.len();
                if self.spare_payloads.len() < MAX_SPARE_PAYLOADS {
                    self.spare_payloads.push(payload);
                }
            } else {
                receive.parked = Some(payload);
            }
        }
        self.advance(id, Half::Receive);
    }

    /// A send that differs from its receive goes on waiting: the receiver fails the context.
    #[inline]
    pub fn clear(&mut self, id: TransferId, clearance: Clearance) {
        let Some(Transfer { context, send: Some(send), .. }) = self.transfers.get_mut(id) else {
            return;
        };
        if send.label.agrees_with(clearance.label) {
            let pipe = (*context, send.peer, Half::Send);
            send.counterpart = self.counterparts.meet(pipe, send.label, clearance.label);
            send.receive = Some(clearance.receive);
            send.credit = if clearance.has_room { send.label.bytes } else { 0 };
            self.peers[send.peer.0].eager_bytes -= std::mem::take(&mut send.allowance);
            self.advance(id, Half::Send);
        }
    }

    /// Draws the consequences of a change to one half.
    #[inline]
    pub fn advance(&mut self, id: TransferId, half: Half) {
        let transfer = &mut self.transfers[id];
        transfer.has_moved = true;
        let (peer, due, stage) = match (half, &mut transfer.send, &mut transfer.receive) {
            (Half::Send, Some(send), _) => {
                if !send.is_streaming && !send.ready().is_empty() {
                    send.is_streaming = true;
                    self.peers[send.peer.0].streams.push_back(id);
                }
                (Some(send.peer), send.due_stage(), &mut send.stage)
            }
            (Half::Receive, _, Some(receive)) => {
                (receive.peer, receive.due_stage(), &mut receive.stage)
            }
            _ => return,
        };
        let Some(peer) = peer.filter(|_| *stage != Stage::Done) else { return };
        let before = std::mem::replace(stage, due);
        let peer = self.activate(peer);
        if before == Stage::Listening && due != Stage::Listening {
            peer.listeners -= 1;
        }
        if before != Stage::Flushing && due == Stage::Flushing {
            peer.flushing.push((id, half));
        }
    }

    /// The link to `peer` has no backlog, so the halves that were waiting for that are done.
    #[inline]
    pub fn flushed(&mut self, peer: ProcessId) {
        for (id, half) in self.peers[peer.0].flushing.drain(..) {
            let Some(transfer) = self.transfers.get_mut(id) else { continue };
            match (half, &mut transfer.send, &mut transfer.receive) {
                (Half::Send, Some(send), _) => send.stage = Stage::Done,
                (Half::Receive, _, Some(receive)) => receive.stage = Stage::Done,
                _ => {}
            }
            if transfer.is_reported && transfer.is_done() {
                self.ended.push(id);
            }
        }
    }

    #[cold]
    pub fn fail(&mut self, id: TransferId, failure: Failure) {
        let transfer = &mut self.transfers[id];
        transfer.failure.get_or_insert(Box::new(failure));
        self.has_failure |= transfer.is_reported;
    }

    /// Fails every half that needs `peer`. A receive that has all its bytes no longer does.
    #[cold]
    pub fn lose(&mut self, peer: ProcessId, error: &LinkError) {
        let state = &mut self.peers[peer.0];
        state.outbox.clear();
        state.streams.clear();
        state.has_backlog = false;
        state.flushing.retain(|&(_, half)| half == Half::Receive);
        self.flushed(peer);
        let needs_it = |transfer: &Transfer| transfer.awaited().any(|half| half.1 == Some(peer));
        let lost: Vec<_> =
            self.transfers.iter().filter(|(_, t)| needs_it(t)).map(|(id, _)| id).collect();
        for id in lost {
            self.fail(id, Failure::Link(peer, error.clone()));
        }
    }
}
