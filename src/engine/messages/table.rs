//! All the messages of one job in this process, and the pass that moves them on.

use super::{
    frame::Label,
    incoming::Reader,
    outgoing::Writer,
    state::State,
    transfer::{Failure, Transfer, TransferId},
};
use crate::{
    net::LinkError,
    topology::{ContextId, ProcessId},
    transport::{Dial, Links, Pace},
};
use smallvec::SmallVec;
use std::sync::Arc;

pub(crate) struct Table {
    pub(super) links: Arc<Links>,
    pub(super) state: State,
}

impl Table {
    pub fn new(links: Arc<Links>) -> Self {
        Self { state: State::new(links.process_count()), links }
    }

    pub fn open(&mut self, context: ContextId) {
        self.state.matching.open(context);
    }

    /// Drops the context's messages that no receive has taken, and any that come later.
    pub fn close(&mut self, context: ContextId) {
        self.state.matching.close(context);
    }

    /// Messages go out, and receives match, in the order of these calls.
    #[inline]
    pub fn insert(&mut self, transfer: Transfer) -> TransferId {
        self.state.insert(transfer)
    }

    /// From here on, nothing touches the transfer's buffers.
    #[inline]
    pub fn remove(&mut self, id: TransferId) -> Transfer {
        let transfer = self.state.remove(id).expect("a transfer is removed once");
        if let Some(send) = &transfer.send
            && let Some(memory) = send.lent()
        {
            self.state.peers[send.peer.0].lenders -= 1;
            self.links.repay(send.peer, memory, memory);
        }
        transfer
    }

    #[inline]
    pub fn transfer(&mut self, id: TransferId) -> &mut Transfer {
        &mut self.state.transfers[id]
    }

    /// The transfers that have succeeded since the last time, of those that are reported.
    pub fn take_ended(&mut self) -> SmallVec<[TransferId; 4]> {
        std::mem::take(&mut self.state.ended)
    }

    /// Whether one that is reported has failed since the last time.
    pub fn take_has_failure(&mut self) -> bool {
        std::mem::take(&mut self.state.has_failure)
    }

    pub fn frames_read(&self, from: ProcessId) -> u64 {
        self.state.peers[from.0].frames_read
    }

    /// Moves what the links allow, up to a bounded amount for each peer.
    #[inline]
    pub fn progress(&mut self, pace: &Pace) {
        if self.state.listeners_to_all > 0 {
            for peer in self.links.linked_peers() {
                self.state.activate(peer);
            }
        }
        let mut index = 0;
        while let Some(&peer) = self.state.active.get(index) {
            if let Err(error) = self.serve(peer, pace)
                && (self.state.peers[peer.0].listeners > 0 || self.state.peers[peer.0].has_output())
            {
                self.state.lose(peer, &error);
            }
            let state = &mut self.state.peers[peer.0];
            state.is_active = state.listeners > 0 || state.has_output();
            if state.is_active {
                index += 1;
            } else {
                self.state.active.swap_remove(index);
            }
        }
    }

    #[inline]
    fn serve(&mut self, peer: ProcessId, pace: &Pace) -> Result<(), LinkError> {
        let Self { links, state } = self;
        let dial = if state.peers[peer.0].has_been_sent_to { Dial::Always } else { Dial::IfLater };
        let served = links.with_link(peer, dial, pace, |link| {
            let written = Writer { state, links, peer, link, pace }.write();
            if !(Reader { state, peer, link, pace }).read()? {
                return written;
            }
            // What a peer sent before it went is read first. The next pass meets the error again.
            let _ = Writer { state, links, peer, link, pace }.write();
            Ok(())
        });
        served?.unwrap_or(Ok(()))
    }

    /// The earliest message that no receive has taken. `None` stands for any peer, or any tag.
    pub fn probe(
        &mut self,
        context: ContextId,
        from: Option<ProcessId>,
        tag: Option<u64>,
        pace: &Pace,
    ) -> Result<Option<(ProcessId, Label)>, Failure> {
        let find =
            |table: &Self| table.state.matching.peek(context, from, tag).map(|a| (a.from, a.label));
        if let found @ Some(_) = find(self) {
            return Ok(found);
        }
        *self.state.listeners(from) += 1;
        self.progress(pace);
        let served =
            from.map_or(Ok(()), |peer| self.serve(peer, pace).map_err(|e| Failure::Link(peer, e)));
        *self.state.listeners(from) -= 1;
        find(self).map_or(served.map(|()| None), |found| Ok(Some(found)))
    }
}
