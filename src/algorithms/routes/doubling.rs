//! Recursive doubling, with any radix: an allreduce in half the hops of a tree, each of which carries
//! the whole chunk. After a step, every member has the sum of a larger block.

use super::{
    blocks::Siblings,
    hop::{Hop, Position},
};
use crate::algorithms::step::When;
use std::ops::Range;

pub(super) fn all_reduce(position: Position, steps: usize, hop: &mut dyn FnMut(When, Hop)) {
    let Position { members, here, .. } = position;
    for step in 0..steps {
        let when = When::step(step);
        let siblings = Siblings::new(members, here, step, steps);
        let own = siblings.block(0);
        let offset = here - own.start;
        // A block may have one member more than this one, and the first here then serves that too.
        for turn in siblings.turns() {
            for to in siblings.block(turn).skip(offset).step_by(own.len()) {
                hop(when, Hop::Send { to });
            }
        }
        let sender = |block: Range<usize>| block.start + offset % block.len();
        siblings.sum(&sender, &mut |_, next| hop(when, next));
    }
}
