//! A [`DirectRound`] between two ranks, over TCP.

use super::{
    ChannelId, Dial, DirectRound, Group, Header, Multiplexer, Pace, tcp::TcpLink, waiter::Patience,
};
use crate::{op::Signature, sync::lock, topology::Rank};
use std::sync::MutexGuard;

/// Each is a system call.
const SPINS: u32 = 100;

pub(crate) struct PairRound<'a> {
    group: &'a Group,
    peer: Rank,
    link: MutexGuard<'a, Multiplexer<TcpLink>>,
    pace: &'a Pace,
    signature: Signature,
    sent: usize,
}

impl<'a> PairRound<'a> {
    #[inline(always)]
    pub(crate) fn begin(
        group: &'a Group,
        peer: Rank,
        signature: Signature,
        pace: &'a Pace,
    ) -> Option<Self> {
        let link = lock(group.links.tcp(group.members[peer.0], Dial::IfLater).ok()??);
        Some(Self { group, peer, link, pace, signature, sent: 0 })
    }

    #[inline(always)]
    fn id(&self) -> ChannelId {
        ChannelId { context: self.group.id, call: self.signature.number }
    }
}

impl DirectRound for PairRound<'_> {
    #[inline(always)]
    fn send(&mut self, _: Rank, frame: &[u8]) -> Option<()> {
        let header = Header::collective(self.group.id, self.signature, frame.len());
        self.link.send(&header, frame, true, self.pace).ok()?.then_some(())?;
        self.group.meters[self.peer.0].sent.add(frame.len());
        self.sent += 1;
        self.link.flush().ok()?.then_some(())
    }

    #[inline(always)]
    fn multicast(&mut self, frame: &[u8]) -> Option<()> {
        self.send(self.peer, frame)
    }

    fn sent(&self) -> usize {
        self.sent
    }

    #[inline(always)]
    fn await_frames(&mut self, len: impl Fn(Rank) -> usize) -> Option<()> {
        let id = self.id();
        let mut patience = Patience::new(SPINS);
        let header = loop {
            if let Some(header) = self.link.peek(id, self.pace).ok()? {
                break header;
            }
            patience.rest(&self.group.links)?;
        };
        let is_expected =
            header.signature() == self.signature && header.payload_len() == len(self.peer);
        let is_at_hand =
            self.link.stashed_payload(id).is_none() && self.link.link.reader.payload().is_some();
        (is_expected && is_at_hand).then_some(())
    }

    #[inline(always)]
    fn frame(&self, _: Rank) -> &[u8] {
        self.link.link.reader.payload().expect("a frame is read only once it has come")
    }

    #[inline(always)]
    fn take_frames(&mut self, len: impl Fn(Rank) -> usize) {
        let id = self.id();
        self.link.link.reader.skip_payload();
        self.link.pop(id, self.pace);
        self.group.meters[self.peer.0].received.add(len(self.peer));
    }
}
