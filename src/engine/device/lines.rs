//! The streams on which a context's messages wait: its pipes, and its pairs under NCCL.

use super::info::SharedNccl;
use crate::{
    cuda::{Flight, Stream},
    engine::messages::Half,
    topology::Rank,
};
use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

/// A launch blocks once its stream holds about twice as many, and a message may wait for hours.
const MAX_OPERATIONS: usize = 512;
/// What a message queues besides its data: a wait for its buffer, two gates and an event.
pub(super) const FIXED_OPERATIONS: usize = 4;

/// The messages in flight on a stream, each with the operations that it has there.
#[derive(Default)]
pub(super) struct Load(Vec<(Weak<Flight>, usize)>);

impl Load {
    pub fn operations(&self) -> usize {
        self.0.iter().filter(|(flight, _)| flight.strong_count() > 0).map(|(_, count)| count).sum()
    }

    pub fn has_room_for(&self, operations: usize) -> bool {
        self.operations() + operations <= MAX_OPERATIONS
    }

    pub fn add(&mut self, flight: &Arc<Flight>, operations: usize) {
        self.0.retain(|(flight, _)| flight.strong_count() > 0);
        self.0.push((Arc::downgrade(flight), operations));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Address {
    pub peer: Rank,
    pub tag: u64,
    pub half: Half,
}

pub(super) struct Pipe {
    pub address: Address,
    pub stream: Stream,
    pub load: Load,
}

pub(super) struct Pair {
    pub nccl: SharedNccl,
    pub stream: Stream,
    pub load: Load,
    /// How many messages this end has launched only after they had matched.
    pub followed: u32,
}

pub(super) enum Standing {
    Joining,
    /// NCCL is missing, or the two share a GPU.
    Refused,
    Joined(Pair),
}

#[derive(Default)]
pub(super) struct Pairs {
    pub standings: HashMap<(Rank, Half), Standing>,
    /// The open messages that have not launched, and may have to. No later one can launch before them.
    pub undecided: Vec<(Option<Rank>, Half)>,
}

impl Pairs {
    pub fn joined(&self) -> impl Iterator<Item = &Pair> {
        self.standings.values().filter_map(Standing::pair)
    }

    pub fn pair(&mut self, peer: Rank, half: Half) -> Option<&mut Pair> {
        match self.standings.get_mut(&(peer, half))? {
            Standing::Joined(pair) => Some(pair),
            Standing::Joining | Standing::Refused => None,
        }
    }

    /// The pair, if a message that is issued now may launch at once.
    pub fn ready(&mut self, peer: Rank, half: Half) -> Option<&mut Pair> {
        let is_ahead = |&(other, its): &(Option<Rank>, Half)| {
            its == half && other.is_none_or(|other| other == peer)
        };
        let is_next = !self.undecided.iter().any(is_ahead);
        self.pair(peer, half).filter(|pair| is_next && pair.load.has_room_for(FIXED_OPERATIONS))
    }
}

impl Standing {
    fn pair(&self) -> Option<&Pair> {
        if let Self::Joined(pair) = self { Some(pair) } else { None }
    }
}
