//! A [`DirectRound`] among the ranks of one node.

use super::{
    ChannelId, DirectRound, Group, Header, Pace, group::Neighbour, shm::NodeLinks, waiter::Patience,
};
use crate::{op::Signature, topology::Rank};
use std::sync::MutexGuard;

const SPINS: u32 = 2000;

pub(crate) struct NodeRound<'a> {
    group: &'a Group,
    /// Giving up the lock would wait for each store, instead of doing that while the others' come.
    node: MutexGuard<'a, NodeLinks>,
    pace: &'a Pace,
    signature: Signature,
    sent: usize,
}

impl<'a> NodeRound<'a> {
    #[inline(always)]
    pub(crate) fn begin(group: &'a Group, signature: Signature, pace: &'a Pace) -> Option<Self> {
        Some(Self { group, node: group.links.memory()?.lock(), pace, signature, sent: 0 })
    }

    #[inline(always)]
    fn id(&self) -> ChannelId {
        ChannelId { context: self.group.id, call: self.signature.number }
    }

    #[inline(always)]
    fn neighbour(&self, rank: Rank) -> &'a Neighbour {
        &self.group.neighbours[rank.0 - usize::from(rank.0 > self.group.local_rank)]
    }

    #[inline(always)]
    fn note_sent(&self, to: &Neighbour, frame: &[u8]) {
        self.pace.touch(to.place);
        self.group.meters[to.rank.0].sent.add(frame.len());
    }
}

impl DirectRound for NodeRound<'_> {
    #[inline(always)]
    fn send(&mut self, to: Rank, frame: &[u8]) -> Option<()> {
        let header = Header::collective(self.group.id, self.signature, frame.len());
        let neighbour = self.neighbour(to);
        self.node.links[neighbour.place]
            .send(&header, frame, false, self.pace)
            .ok()?
            .then_some(())?;
        self.note_sent(neighbour, frame);
        self.sent += 1;
        Some(())
    }

    #[inline(always)]
    fn multicast(&mut self, frame: &[u8]) -> Option<()> {
        let neighbours = &*self.group.neighbours;
        if let [only] = neighbours {
            return self.send(only.rank, frame);
        }
        let header = Header::collective(self.group.id, self.signature, frame.len());
        let places = neighbours.iter().map(|neighbour| neighbour.place);
        self.node.multicast(places, &header, frame, self.pace).ok()?;
        neighbours.iter().for_each(|neighbour| self.note_sent(neighbour, frame));
        self.sent += 1;
        Some(())
    }

    fn sent(&self) -> usize {
        self.sent
    }

    #[inline(always)]
    fn await_frames(&mut self, len: impl Fn(Rank) -> usize) -> Option<()> {
        let id = self.id();
        let mut patience = Patience::new(SPINS);
        for Neighbour { rank, place, .. } in &self.group.neighbours {
            let link = &mut self.node.links[*place];
            let header = loop {
                if let Some(header) = link.peek(id, self.pace).ok()? {
                    break header;
                }
                patience.rest(&self.group.links)?;
            };
            (header.signature() == self.signature && header.payload_len() == len(*rank))
                .then_some(())?;
        }
        Some(())
    }

    #[inline(always)]
    fn frame(&self, from: Rank) -> &[u8] {
        self.node.payload(self.neighbour(from).place, self.id())
    }

    #[inline(always)]
    fn take_frames(&mut self, len: impl Fn(Rank) -> usize) {
        let id = self.id();
        for Neighbour { rank, place, .. } in &self.group.neighbours {
            self.node.links[*place].pop(id, self.pace);
            self.group.meters[rank.0].received.add(len(*rank));
        }
    }
}
