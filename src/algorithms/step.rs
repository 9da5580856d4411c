//! What planners produce, and the one order in which every rank carries it out.
//!
//! Each transfer has a job-wide [`Key`], which its sender and its receiver work out alike. A rank
//! sends in key order and receives in key order, and a step waits only for earlier steps of its own
//! chunk. So the transfer with the smallest key can always go: links that hold a single frame never
//! deadlock, however uneven the nodes are.

use crate::{op::Round, topology::Rank};
use std::ops::Range;

/// Plans one round of one collective, for one rank.
pub(crate) trait Planner {
    fn pipeline(&self) -> Pipeline;

    /// Gives `step` this rank's steps for one chunk, in order, each with its number. The two ends of
    /// a transfer must give it the same number, and numbers never go down.
    fn plan(&self, chunk: usize, step: impl FnMut(usize, Action));

    /// The size of [`Area::Scratch`].
    fn scratch_bytes(&self) -> usize {
        0
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pipeline {
    pub chunks: usize,
    /// By how many chunks each step trails the one before.
    pub depth: usize,
    /// The most chunks from the first unfinished one to the last one begun. It must exceed `depth`
    /// times the highest step number, unless it covers all chunks.
    pub window: usize,
}

impl Pipeline {
    /// The steps then simply go one after another.
    pub(crate) const ONE_CHUNK: Self = Self { chunks: 1, depth: 0, window: 1 };

    pub(crate) fn key(&self, chunk: usize, number: usize) -> Key {
        Key { tick: chunk + number * self.depth, chunk, number }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub tick: usize,
    pub chunk: usize,
    pub number: usize,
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
    Copy {
        from: Place,
        into: Place,
    },
    Clear(Place),
    /// Gives a result the value that other nodes will decode from the wire format. Encoding that
    /// value loses nothing more, so it reaches every node unchanged.
    Quantize(Place),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    /// It is only ever read.
    Input,
    Output,
    Scratch,
}

/// Some bytes of a rank's memory. The two places of an action are equal, or in different areas.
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
    pub(super) fn contribution(round: &Round, rank: Rank) -> Self {
        if round.input.shares.total() > 0 {
            Self::input(round, rank)
        } else {
            Self::output(round, rank)
        }
    }

    #[inline]
    pub(super) fn input(round: &Round, rank: Rank) -> Self {
        Self::new(Area::Input, round.input.range(rank))
    }

    #[inline]
    pub(super) fn output(round: &Round, rank: Rank) -> Self {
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
