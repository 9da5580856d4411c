//! What planners produce, and the one order in which every rank carries it out.
//!
//! Each transfer has a job-wide [`Key`], which its sender and its receiver work out alike. A rank
//! sends in key order and receives in key order, and a step waits only for earlier steps of its own
//! chunk. So the transfer with the smallest key can always go: links that hold a single frame never
//! deadlock, however uneven the nodes are.

use crate::{
    op::Rounds,
    topology::{CHUNK_BYTES, Rank},
};
use std::ops::Range;

/// Plans some rounds of one collective, for one rank.
pub(crate) trait Planner {
    fn pipeline(&self) -> Pipeline;

    /// Gives `step` this rank's steps for one chunk, in order, each with its time. The two ends of a
    /// transfer must give it the same time, and times never go down.
    fn plan(&self, chunk: usize, step: impl FnMut(When, Action));

    /// No frame has more bytes.
    fn longest_frame(&self) -> usize {
        CHUNK_BYTES
    }

    /// The size of [`Area::Scratch`].
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// The size of [`Area::Stack`].
    fn stack_bytes(&self) -> usize {
        0
    }
}

/// A step's place among those of its chunk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct When {
    pub number: usize,
    /// Where a step has several peers, they take turns, so that no node hears from all at once.
    pub turn: usize,
}

impl When {
    pub(crate) const FIRST: Self = Self::step(0);

    pub(crate) const fn step(number: usize) -> Self {
        Self { number, turn: 0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pipeline {
    pub chunks: usize,
    pub round_chunks: usize,
    /// So many chunks in a row move in step. Usually each has another home.
    pub group: usize,
    /// By how many groups each step trails the one before.
    pub depth: usize,
    /// The most chunks from the first unfinished one to the last one begun. It must exceed `depth`
    /// groups times the highest step number, unless it covers a round.
    pub window: usize,
}

impl Pipeline {
    /// The steps then simply go one after another.
    pub(crate) const ONE_CHUNK: Self = Self::in_order(1, 1);

    /// For chunks that have one step each.
    pub(crate) const fn in_order(chunks: usize, window: usize) -> Self {
        Self { chunks, round_chunks: chunks, group: 1, depth: 0, window }
    }

    /// The keys of later chunks are all above this chunk's key at [`When::FIRST`].
    pub(crate) fn key(&self, chunk: usize, When { number, turn }: When) -> Key {
        let group = chunk % self.round_chunks / self.group;
        Key {
            round: chunk / self.round_chunks,
            tick: group + number * self.depth,
            group,
            turn,
            chunk,
        }
    }
}

/// Rounds come first, so a rank that takes them one by one keeps the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    round: usize,
    tick: usize,
    group: usize,
    turn: usize,
    pub chunk: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Send {
        to: Rank,
        from: Place,
    },
    /// Sends to every other rank of the node.
    Multicast {
        from: Place,
    },
    Receive {
        from: Rank,
        into: Place,
    },
    /// Reduces `own` with a frame from every other rank of the node, in the order of the ranks.
    Fold {
        own: Place,
        into: Place,
    },
    /// Reduces `own` with a frame from another node. Each is a partial result over some ranks.
    Merge {
        from: Rank,
        own: Place,
        into: Place,
        own_ranks: usize,
        their_ranks: usize,
    },
    /// The same with a partial result in [`Area::Stack`]. It keeps its order among the receives from
    /// other nodes, since the next of those may take its place.
    Combine {
        from: Place,
        own: Place,
        into: Place,
        own_ranks: usize,
        their_ranks: usize,
    },
    Copy {
        from: Place,
        into: Place,
    },
    Clear(Place),
    /// Gives a result the value that other nodes will decode from the wire format. Encoding that
    /// value loses nothing more, so it reaches every node unchanged.
    Quantize {
        place: Place,
        for_other_sites: bool,
    },
}

impl Action {
    /// The place that it writes to.
    #[inline]
    pub(crate) fn target(self) -> Option<Place> {
        match self {
            Self::Send { .. } | Self::Multicast { .. } => None,
            Self::Receive { into, .. }
            | Self::Fold { into, .. }
            | Self::Merge { into, .. }
            | Self::Combine { into, .. }
            | Self::Copy { into, .. } => Some(into),
            Self::Clear(place) | Self::Quantize { place, .. } => Some(place),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    /// It is only ever read.
    Input,
    Output,
    /// For partial results that are bound for another rank's output.
    Scratch,
    /// For partial results that have come before the one to which they are added.
    Stack,
}

/// Some bytes of a rank's memory. The two places of an action are equal, or do not overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub area: Area,
    pub start: usize,
    pub len: usize,
}

impl Place {
    pub(crate) const EMPTY: Self = Self { area: Area::Output, start: 0, len: 0 };

    #[inline]
    pub(crate) fn new(area: Area, range: Range<usize>) -> Self {
        Self { area, start: range.start, len: range.len() }
    }

    /// What this rank brings to the share of `rank`.
    #[inline]
    pub(super) fn contribution(round: &Rounds, rank: Rank) -> Self {
        if round.input.shares.total() > 0 {
            Self::input(round, rank)
        } else {
            Self::output(round, rank)
        }
    }

    #[inline]
    pub(super) fn input(round: &Rounds, rank: Rank) -> Self {
        Self::new(Area::Input, round.input.range(rank))
    }

    #[inline]
    pub(super) fn output(round: &Rounds, rank: Rank) -> Self {
        Self::new(Area::Output, round.output.range(rank))
    }

    #[inline]
    pub(crate) fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// As much of `range` as lies within this place.
    pub(super) fn part(self, range: Range<usize>) -> Self {
        let start = self.start + range.start.min(self.len);
        let end = self.start + range.end.min(self.len);
        Self::new(self.area, start..end)
    }
}
