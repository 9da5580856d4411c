//! A tree of any number of steps. With a step for each level and a chunk for each member, it is
//! recursive halving and then doubling. With one step, every member sends straight to the home.
//!
//! In each block, one member holds the chunk's partial result. The members of a block stand in a line,
//! taken from its two halves by turns, and the holder stands as far along it as the home does in the
//! whole line. So all members share the work, and each has few peers in a step.

use super::{
    blocks::Siblings,
    hop::{Hop, Position},
};
use crate::algorithms::step::When;
use std::ops::Range;

/// The larger half comes first.
fn halves(block: &Range<usize>) -> [Range<usize>; 2] {
    let middle = block.start + block.len().div_ceil(2);
    [block.start..middle, middle..block.end]
}

/// Where a member stands in its block's line.
fn place_in(block: Range<usize>, member: usize) -> usize {
    match halves(&block) {
        _ if block.len() == 1 => 0,
        [first, _] if first.contains(&member) => 2 * place_in(first, member),
        [_, second] => 2 * place_in(second, member) + 1,
    }
}

fn member_at(block: Range<usize>, place: usize) -> usize {
    if block.len() == 1 {
        block.start
    } else {
        member_at(halves(&block)[place % 2].clone(), place / 2)
    }
}

/// Gives the member that holds the chunk for a block, where that has no holder from further up.
fn holders(Position { members, home, .. }: Position) -> impl Fn(Range<usize>) -> usize {
    let home_place = place_in(0..members, home);
    move |block| {
        let place = (2 * home_place + 1) * block.len() / (2 * members);
        member_at(block, place)
    }
}

/// The step in which this member passes the chunk on, and to whom. It is `None` for the home.
fn parent(position: Position, steps: usize) -> Option<(usize, usize)> {
    let Position { members, here, .. } = position;
    let holder_of = holders(position);
    let mut holder = position.home;
    for step in (0..steps).rev() {
        let block = Siblings::new(members, here, step, steps).block(0);
        if !block.contains(&holder) {
            let above = std::mem::replace(&mut holder, holder_of(block));
            if holder == here {
                return Some((step, above));
            }
        }
    }
    None
}

pub(super) fn reduce(position: Position, steps: usize, hop: &mut dyn FnMut(When, Hop)) {
    let siblings = |step| Siblings::new(position.members, position.here, step, steps);
    let holder_of = holders(position);
    let parent = parent(position, steps);
    for number in 0..parent.map_or(steps, |(step, _)| step) {
        siblings(number).sum(&holder_of, &mut |turn, next| hop(When { number, turn }, next));
    }
    if let Some((number, to)) = parent {
        hop(When { number, turn: siblings(number).turn_of(to) }, Hop::Send { to });
    }
}

/// Runs the first half backwards.
pub(super) fn spread(position: Position, steps: usize, hop: &mut dyn FnMut(When, Hop)) {
    let siblings = |step| Siblings::new(position.members, position.here, step, steps);
    let when = |step: usize, turn| When { number: steps - 1 - step, turn };
    let holder_of = holders(position);
    let parent = parent(position, steps);
    if let Some((step, from)) = parent {
        let result = Hop::Receive { from, covers: 0..position.members, entry: 0 };
        hop(when(step, siblings(step).turn_of(from)), result);
    }
    for step in (0..parent.map_or(steps, |(step, _)| step)).rev() {
        let siblings = siblings(step);
        for turn in siblings.turns().filter(|&turn| !siblings.block(turn).is_empty()) {
            hop(when(step, turn), Hop::Send { to: holder_of(siblings.block(turn)) });
        }
    }
}
