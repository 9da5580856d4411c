//! One rank's ends of its node's lanes.
#![allow(unsafe_code)]

use super::{
    doorbell::Doorbell,
    protocol::{self, AWAKE, Place, Position},
    segment::{CELLS, Segment, Shape, Slot},
};
use crate::{
    collectives::{Board, Lane, Step},
    topology::{LocalRank, Rank},
    transport::traffic::{Peers, Stall, Traffic},
};
use std::{
    cell::{Cell, OnceCell},
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::Ordering::Relaxed,
    task::{Poll, ready},
};

/// This rank's dealings with one rank of the node. Its entry for itself writes to all.
#[derive(Default)]
struct Neighbour {
    outgoing: Position<CELLS>,
    /// In its lane to this rank, and in its lane to all.
    incoming: [Position<CELLS>; 2],
    /// Whether a frame has moved that it may be waiting for.
    may_wait: Cell<bool>,
}

pub(crate) struct SharedBoard {
    pub(super) me: LocalRank,
    pub(in crate::transport) ranks: Vec<Rank>,
    pub(super) shape: Shape,
    /// Empty on a node of one rank, which never uses its board.
    pub(super) attached: OnceCell<(Segment, Doorbell)>,
    neighbours: Vec<Neighbour>,
}

impl SharedBoard {
    pub(crate) fn new(ranks: &[Rank], me: LocalRank, lane_bytes: usize) -> Self {
        Self {
            me,
            ranks: ranks.to_vec(),
            shape: Shape { ranks: ranks.len(), lane_bytes },
            attached: OnceCell::new(),
            neighbours: ranks.iter().map(|_| Neighbour::default()).collect(),
        }
    }

    pub(crate) fn with<'a, P: Peers>(&'a self, traffic: &'a Traffic<P>) -> ActiveBoard<'a, P> {
        ActiveBoard { board: self, traffic }
    }

    #[inline]
    pub(super) fn others(&self) -> impl Iterator<Item = LocalRank> {
        (0..self.ranks.len()).map(LocalRank).filter(|&rank| rank != self.me)
    }

    #[inline]
    pub(in crate::transport) fn wake_sleepers(&self) {
        let Some((segment, doorbell)) = self.attached.get() else { return };
        let waiting = self.others().filter(|rank| self.neighbours[rank.0].may_wait.take());
        protocol::claim_sleepers(waiting.map(|rank| segment.sleeper(rank)))
            .for_each(|name| doorbell.ring(name));
    }

    /// Has every sleeper woken after the current poll.
    pub(super) fn wake_all(&self) {
        self.neighbours.iter().for_each(|neighbour| neighbour.may_wait.set(true));
    }

    pub(in crate::transport) fn announce_sleep(&self) {
        if let Some((segment, doorbell)) = self.attached.get() {
            protocol::announce_sleep(segment.sleeper(self.me), doorbell.name);
        }
    }

    pub(in crate::transport) fn withdraw_sleep(&self) {
        if let Some((segment, _)) = self.attached.get() {
            segment.sleeper(self.me).store(AWAKE, Relaxed);
        }
    }

    pub(in crate::transport) fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.attached.get().map(|(_, doorbell)| doorbell.socket.as_fd())
    }

    pub(in crate::transport) fn quiet_doorbell(&self) {
        if let Some((_, doorbell)) = self.attached.get() {
            doorbell.quiet();
        }
    }
}

/// A board during a call.
pub(crate) struct ActiveBoard<'a, P> {
    pub(super) board: &'a SharedBoard,
    pub(super) traffic: &'a Traffic<P>,
}

impl<'a, P: Peers> ActiveBoard<'a, P> {
    #[inline]
    fn segment(&self) -> &'a Segment {
        &self.board.attached.get().expect("a board is attached before its first frame").0
    }

    /// Where the next frame of `from` lies, or will.
    #[inline]
    fn incoming(&self, from: LocalRank, lane: Lane, len: usize) -> (Place, Slot<'a>) {
        let (segment, to_all) = (self.segment(), lane == Lane::All);
        let position = &self.board.neighbours[from.0].incoming[usize::from(to_all)];
        let place = position.next(segment.cells_for(len));
        (place, segment.slot(from, if to_all { from } else { self.board.me }, place, len))
    }

    /// Whether that frame is there, and belongs to this call: it then has the expected length.
    #[inline]
    fn arrived(&self, from: LocalRank, lane: Lane, len: usize) -> Step {
        let (place, slot) = self.incoming(from, lane, len);
        if !place.is_published(slot.stamp) {
            return self.traffic.stall(Stall::On(self.board.ranks[from.0]));
        }
        // SAFETY: the place is published, and only `release` moves past it.
        Poll::Ready(self.traffic.check(self.board.ranks[from.0], unsafe { slot.signature() }))
    }

    #[inline]
    fn release(&self, from: LocalRank, lane: Lane, len: usize) {
        let (segment, neighbour) = (self.segment(), &self.board.neighbours[from.0]);
        let position = &neighbour.incoming[usize::from(lane == Lane::All)];
        let receipt = segment.receipt(self.board.me, from, lane == Lane::All);
        position.release(position.next(segment.cells_for(len)), receipt);
        neighbour.may_wait.set(true);
        self.traffic.peers.meters(self.board.ranks[from.0]).received.add(len);
        self.traffic.moved.set(true);
    }
}

impl<P: Peers> Board for ActiveBoard<'_, P> {
    #[inline]
    fn post(&self, lane: Lane, frame: &[u8]) -> Step {
        let (board, segment) = (self.board, self.segment());
        let (column, readers) = match lane {
            Lane::To(reader) => (reader, reader.0..reader.0 + 1),
            Lane::All => (board.me, 0..board.ranks.len()),
        };
        let readers = readers.map(LocalRank).filter(|&reader| reader != board.me);
        let position = &board.neighbours[column.0].outgoing;
        let place = position.next(segment.cells_for(frame.len()));
        let receipt = |reader| (reader, segment.receipt(reader, board.me, lane == Lane::All));
        if let Err(slow) = position.reserve(place, readers.clone().map(receipt)) {
            return self.traffic.stall(Stall::On(board.ranks[slow.0]));
        }
        let slot = segment.slot(board.me, column, place, frame.len());
        // SAFETY: the place was just reserved.
        unsafe { slot.write(self.traffic.call.get(), frame) };
        position.publish(place, slot.stamp);
        for reader in readers {
            board.neighbours[reader.0].may_wait.set(true);
            self.traffic.peers.meters(board.ranks[reader.0]).sent.add(frame.len());
        }
        self.traffic.moved.set(true);
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn take(&self, from: LocalRank, lane: Lane, frame: &mut [u8]) -> Step {
        ready!(self.arrived(from, lane, frame.len()))?;
        // SAFETY: the frame has arrived, and is released after the copy.
        frame.copy_from_slice(unsafe { self.incoming(from, lane, frame.len()).1.payload() });
        self.release(from, lane, frame.len());
        Poll::Ready(Ok(()))
    }

    fn note_progress(&self) {
        self.traffic.moved.set(true);
    }

    #[inline]
    fn take_each(
        &self,
        lane: Lane,
        len: usize,
        read: impl for<'a> FnOnce(&'a dyn Fn(LocalRank) -> &'a [u8]),
    ) -> Step {
        for from in self.board.others() {
            ready!(self.arrived(from, lane, len))?;
        }
        read(&|from| {
            assert!(from != self.board.me);
            // SAFETY: every other rank's frame has arrived, and `read` cannot keep the bytes.
            unsafe { self.incoming(from, lane, len).1.payload() }
        });
        self.board.others().for_each(|from| self.release(from, lane, len));
        Poll::Ready(Ok(()))
    }
}
