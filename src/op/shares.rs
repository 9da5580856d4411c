//! Which bytes of a buffer are whose, and which of them a round covers.

use crate::topology::Rank;
use std::ops::Range;

/// How a buffer divides among the ranks, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shares<'a> {
    /// All of it concerns every rank.
    Whole(usize),
    /// All of it concerns this rank, and none the others.
    Only(Rank, usize),
    Equal {
        each: usize,
        ranks: usize,
    },
    /// Where each rank's share starts, and then where the last one ends.
    Bounded(&'a [usize]),
}

impl<'a> Shares<'a> {
    pub(crate) const NONE: Self = Self::Whole(0);

    #[inline]
    pub(crate) fn of(self, rank: Rank) -> Range<usize> {
        match self {
            Self::Only(holder, _) if holder != rank => 0..0,
            Self::Whole(bytes) | Self::Only(_, bytes) => 0..bytes,
            Self::Equal { each, .. } => rank.0 * each..(rank.0 + 1) * each,
            Self::Bounded(bounds) => bounds[rank.0]..bounds[rank.0 + 1],
        }
    }

    /// The same shares if they borrow nothing, and otherwise a copy of their bounds.
    pub(super) fn detach(self) -> (Shares<'static>, Option<Vec<usize>>) {
        match self {
            Self::Whole(bytes) => (Shares::Whole(bytes), None),
            Self::Only(holder, bytes) => (Shares::Only(holder, bytes), None),
            Self::Equal { each, ranks } => (Shares::Equal { each, ranks }, None),
            Self::Bounded(bounds) => (Shares::NONE, Some(bounds.to_vec())),
        }
    }

    /// A rank for each distinct share.
    pub(crate) fn holders(self) -> impl Iterator<Item = Rank> + Clone + use<> {
        let ranks = match self {
            Self::Whole(_) => 0..1,
            Self::Only(holder, _) => holder.0..holder.0 + 1,
            Self::Equal { ranks, .. } => 0..ranks,
            Self::Bounded(bounds) => 0..bounds.len() - 1,
        };
        ranks.map(Rank)
    }

    #[inline]
    pub(crate) fn total(self) -> usize {
        match self {
            Self::Whole(bytes) | Self::Only(_, bytes) => bytes,
            Self::Equal { each, ranks } => each * ranks,
            Self::Bounded(bounds) => bounds[bounds.len() - 1],
        }
    }

    #[inline]
    pub(crate) fn longest(self) -> usize {
        match self {
            Self::Equal { each, .. } => each,
            _ => self.holders().map(|rank| self.of(rank).len()).max().unwrap_or(0),
        }
    }

    #[inline]
    pub(crate) fn view(self, start: usize, width: usize) -> View<'a> {
        View { shares: self, start, width, packed: false }
    }
}

/// The same stretch of every share.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub shares: Shares<'a>,
    start: usize,
    width: usize,
    packed: bool,
}

impl View<'_> {
    #[inline]
    pub(crate) fn range(&self, rank: Rank) -> Range<usize> {
        let share = self.shares.of(rank);
        let start = (share.start + self.start).min(share.end);
        let place = match self.shares {
            _ if !self.packed => start,
            Shares::Whole(_) | Shares::Only(..) => 0,
            Shares::Equal { .. } | Shares::Bounded(_) => rank.0 * self.width,
        };
        place..place + self.width.min(share.end - start)
    }

    /// The same stretches, as they lie in a copy that has `room` bytes.
    pub(crate) fn within(self, room: usize) -> Self {
        Self { packed: self.shares.total() > room, ..self }
    }
}
