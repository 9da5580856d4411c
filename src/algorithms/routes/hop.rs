//! What a route is told, and what it answers.

use std::ops::Range;

/// One member's view of one chunk. Members are numbered from 0.
#[derive(Clone, Copy)]
pub(in crate::algorithms) struct Position {
    pub members: usize,
    pub here: usize,
    pub home: usize,
    /// In ring order, the member that is added last. On a ring it is also the home.
    pub last: usize,
}

impl Position {
    /// The member `hops` places further round the ring.
    pub(super) fn after(&self, member: usize, hops: usize) -> usize {
        (member + hops) % self.members
    }

    /// How many hops round the ring lead from one member to another.
    pub(super) fn distance(&self, from: usize, to: usize) -> usize {
        (to + self.members - from) % self.members
    }
}

/// A member keeps a stack of partial results. Entry 0 is its own, and is the one that it sends.
///
/// What comes is the result over the members in `covers`, which may wrap round past the last one.
pub(in crate::algorithms) enum Hop {
    Send {
        to: usize,
    },
    /// Puts what comes into an entry.
    Receive {
        from: usize,
        covers: Range<usize>,
        entry: usize,
    },
    /// Adds what comes to an entry.
    Merge {
        from: usize,
        covers: Range<usize>,
        entry: usize,
    },
    /// Adds this entry to the one below it.
    Collapse {
        entry: usize,
    },
}
