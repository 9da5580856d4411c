//! [`Link`] and [`Board`] over plain memory, for running a whole job in one thread.
//!
//! Each link and lane holds a single frame, the least that the algorithms may count on.

use crate::{
    collectives::{Board, Lane, Link, Step},
    topology::{Layout, LocalRank, Rank},
};
use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    task::Poll,
};

/// The sender, the receiver, and whether the frame is a copy of one to all.
type Channel = (Rank, Rank, bool);

pub(crate) struct Network<'a> {
    layout: &'a Layout,
    frames: RefCell<HashMap<Channel, Vec<u8>>>,
    /// The bytes that each node has sent to the others.
    pub sent: RefCell<Vec<usize>>,
    pub moved: Cell<bool>,
}

impl<'a> Network<'a> {
    pub(crate) fn new(layout: &'a Layout) -> Self {
        let sent = RefCell::new(vec![0; layout.node_count()]);
        Self { layout, frames: RefCell::default(), sent, moved: Cell::new(false) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.frames.borrow().is_empty()
    }

    fn put(&self, channels: &[Channel], frame: &[u8]) -> Step {
        let mut frames = self.frames.borrow_mut();
        if channels.iter().any(|channel| frames.contains_key(channel)) {
            return Poll::Pending;
        }
        frames.extend(channels.iter().map(|&channel| (channel, frame.to_vec())));
        self.moved.set(true);
        Poll::Ready(Ok(()))
    }

    fn get(&self, channel: Channel, frame: &mut [u8]) -> Step {
        let Some(bytes) = self.frames.borrow_mut().remove(&channel) else { return Poll::Pending };
        frame.copy_from_slice(&bytes);
        self.moved.set(true);
        Poll::Ready(Ok(()))
    }
}

/// One rank's access to the network.
pub(crate) struct Port<'a> {
    pub network: &'a Network<'a>,
    pub me: Rank,
}

impl Port<'_> {
    fn neighbours(&self) -> &[Rank] {
        self.network.layout.ranks_on(self.network.layout.node_of(self.me))
    }

    fn others(&self) -> impl Iterator<Item = Rank> {
        self.neighbours().iter().copied().filter(|&rank| rank != self.me)
    }
}

impl Link for Port<'_> {
    fn send(&self, to: Rank, frame: &[u8]) -> Step {
        let node = self.network.layout.node_of(self.me);
        assert_ne!(node, self.network.layout.node_of(to));
        let step = self.network.put(&[(self.me, to, false)], frame);
        step.map_ok(|()| self.network.sent.borrow_mut()[node.0] += frame.len())
    }

    fn recv(&self, from: Rank, frame: &mut [u8]) -> Step {
        self.network.get((from, self.me, false), frame)
    }
}

impl Board for Port<'_> {
    fn post(&self, lane: Lane, frame: &[u8]) -> Step {
        let channels: Vec<_> = match lane {
            Lane::To(reader) => vec![(self.me, self.neighbours()[reader.0], false)],
            Lane::All => self.others().map(|reader| (self.me, reader, true)).collect(),
        };
        self.network.put(&channels, frame)
    }

    fn take(&self, from: LocalRank, lane: Lane, frame: &mut [u8]) -> Step {
        self.network.get((self.neighbours()[from.0], self.me, lane == Lane::All), frame)
    }

    fn note_progress(&self) {
        self.network.moved.set(true);
    }

    fn take_each(
        &self,
        lane: Lane,
        len: usize,
        read: impl for<'a> FnOnce(&'a dyn Fn(LocalRank) -> &'a [u8]),
    ) -> Step {
        let channel = |from| (from, self.me, lane == Lane::All);
        let mut frames = self.network.frames.borrow_mut();
        if !self.others().all(|from| frames.contains_key(&channel(from))) {
            return Poll::Pending;
        }
        read(&|from| &frames[&channel(self.neighbours()[from.0])]);
        assert!(self.others().all(|from| frames.remove(&channel(from)).unwrap().len() == len));
        self.network.moved.set(true);
        Poll::Ready(Ok(()))
    }
}
