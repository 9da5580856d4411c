//! How a chunk travels among the members of a level, which are the nodes of a site, or the sites. It
//! is reduced on its way to its home, and spread from there.
//!
//! Routes come in two families. Those of one family add in the same order, so a choice among them may
//! follow measurements without changing a bit.
//!
//! | Family | Order of the sum | Routes |
//! | --- | --- | --- |
//! | ring order | member after member, round the ring | `ring`, `star` |
//! | tree order | one balanced binary tree over the members | `tree`, `doubling` |

mod blocks;
mod doubling;
mod hop;
mod ring;
mod star;
mod tree;

pub(super) use blocks::height;
pub(super) use hop::{Hop, Position};

use super::step::When;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Ring,
    Star,
    Tree {
        steps: usize,
    },
    /// Only for an allreduce. Its first half leaves the result with every member.
    Doubling {
        steps: usize,
    },
}

impl Route {
    /// The steps in each half, among this many members.
    pub(super) fn steps(self, members: usize) -> usize {
        match self {
            Self::Ring => members - 1,
            Self::Star => 1,
            Self::Tree { steps } | Self::Doubling { steps } => steps,
        }
    }

    /// The most partial results that a member holds at once, besides its own.
    pub(super) fn stack_depth(self, members: usize) -> usize {
        match self {
            Self::Ring => 0,
            Self::Star => usize::from(members > 2),
            Self::Tree { steps } | Self::Doubling { steps } => {
                height(members).div_ceil(steps).saturating_sub(1)
            }
        }
    }

    /// Gives `hop` one member's part in the first half, in order, with steps counted from 0.
    pub(super) fn reduce(self, position: Position, hop: &mut dyn FnMut(When, Hop)) {
        match self {
            Self::Ring => ring::reduce(position, hop),
            Self::Star => star::reduce(position, hop),
            Self::Tree { steps } => tree::reduce(position, steps, hop),
            Self::Doubling { steps } => doubling::all_reduce(position, steps, hop),
        }
    }

    /// The same for the second half.
    pub(super) fn spread(self, position: Position, hop: &mut dyn FnMut(When, Hop)) {
        match self {
            Self::Ring => ring::spread(position, hop),
            Self::Star => star::spread(position, hop),
            Self::Tree { steps } => tree::spread(position, steps, hop),
            Self::Doubling { .. } => {}
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ring => f.write_str("a ring"),
            Self::Star | Self::Tree { steps: 1 } => f.write_str("a star"),
            Self::Tree { steps } => write!(f, "a tree of {steps} steps"),
            Self::Doubling { steps: 1 } => f.write_str("one exchange"),
            Self::Doubling { steps } => write!(f, "recursive doubling in {steps} steps"),
        }
    }
}
