//! The one binary tree in which small sums are added, for any number of members.
//!
//! At depth `d` the members form `2ᵈ` blocks of nearly equal size, and a block's sum is that of its two
//! halves. At the full height, a block has one member or none. A step of a route climbs several levels.

use super::hop::Hop;
use std::ops::Range;

pub(in crate::algorithms) fn height(members: usize) -> usize {
    members.next_power_of_two().ilog2() as usize
}

/// A member's block where one step begins, and the blocks that it is summed with in that step.
#[derive(Clone, Copy)]
pub(super) struct Siblings {
    members: usize,
    depth: usize,
    own: usize,
    /// How many levels the step climbs.
    levels: usize,
}

impl Siblings {
    /// For `step` of `steps`, counted from the leaves.
    pub fn new(members: usize, member: usize, step: usize, steps: usize) -> Self {
        let depth_before = |step| height(members) * (steps - step) / steps;
        let depth = depth_before(step);
        let levels = depth - depth_before(step + 1);
        Self { members, depth, own: (member << depth) / members, levels }
    }

    /// Siblings are numbered by turn, from this member's own block at 0. Two blocks have the same turn
    /// for each other, and each meets a different one in every turn.
    pub fn turns(&self) -> Range<usize> {
        1..1 << self.levels
    }

    pub fn block(&self, turn: usize) -> Range<usize> {
        let start = |index: usize| (index * self.members).div_ceil(1 << self.depth);
        start(self.own ^ turn)..start((self.own ^ turn) + 1)
    }

    /// The turn of the block that has `member`.
    pub fn turn_of(&self, member: usize) -> usize {
        self.own ^ ((member << self.depth) / self.members)
    }

    /// Adds all the siblings to entry 0, in the tree's order. `sender` picks the member that speaks for
    /// a block, and `hop` gets each hop with its turn.
    pub fn sum(&self, sender: &dyn Fn(Range<usize>) -> usize, hop: &mut dyn FnMut(usize, Hop)) {
        for level in 0..self.levels {
            self.add(1 << level..2 << level, 0, sender, hop);
        }
    }

    /// Adds the sum of a subtree to an entry.
    fn add(
        &self,
        turns: Range<usize>,
        entry: usize,
        sender: &dyn Fn(Range<usize>) -> usize,
        hop: &mut dyn FnMut(usize, Hop),
    ) {
        if turns.len() == 1 {
            let covers = self.block(turns.start);
            if !covers.is_empty() {
                hop(turns.start, Hop::Merge { from: sender(covers.clone()), covers, entry });
            }
            return;
        }
        // Of two blocks that are halves of one, at most one is empty.
        let is_first_empty = self.block(turns.start).is_empty();
        let first = turns.start + usize::from(is_first_empty);
        let covers = self.block(first);
        hop(first, Hop::Receive { from: sender(covers.clone()), covers, entry: entry + 1 });
        for level in usize::from(is_first_empty)..turns.len().ilog2() as usize {
            self.add(
                turns.start + (1 << level)..turns.start + (2 << level),
                entry + 1,
                sender,
                hop,
            );
        }
        hop(turns.end - 1, Hop::Collapse { entry: entry + 1 });
    }
}
