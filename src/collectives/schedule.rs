//! The one order in which every rank moves pieces.
//!
//! Each transfer has a job-wide key, and each of a rank's four loops works in key order. Whatever a
//! transfer needs has a smaller key, so the smallest one left can always go: links that hold a
//! single frame never deadlock, however uneven the nodes are.

use super::{plan::Plan, poll::until};
use std::{cell::Cell, cmp::Reverse, collections::BinaryHeap};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub tick: usize,
    pub piece: usize,
    pub step: usize,
}

/// The transfers that a loop has seen coming. Kept between calls, so that they allocate nothing.
pub(super) type Agenda = BinaryHeap<Reverse<Key>>;

/// One loop's transfers in key order, given the `steps` that it takes for each piece.
pub(super) fn in_order<'a, S: IntoIterator<Item = usize>>(
    plan: &'a Plan,
    agenda: &'a mut Agenda,
    steps: impl Fn(usize) -> S + 'a,
) -> impl Iterator<Item = Key> + 'a {
    agenda.clear();
    let mut piece = 0;
    std::iter::from_fn(move || {
        // No key of a piece has a tick below the piece's number.
        while piece < plan.pieces.count() && agenda.peek().is_none_or(|next| next.0.tick > piece) {
            agenda.extend(steps(piece).into_iter().map(|step| Reverse(plan.key(piece, step))));
            piece += 1;
        }
        agenda.pop().map(|next| next.0)
    })
}

/// How far a loop has come.
#[derive(Default)]
pub(super) struct Cursor(Cell<Option<Key>>);

impl Cursor {
    pub fn finish(&self, key: Key) {
        self.0.set(Some(key));
    }

    pub fn finished(&self, key: Key) -> impl Future<Output = ()> {
        until(move || self.0.get() >= Some(key))
    }
}

/// What the loops of one rank wait for in each other.
#[derive(Default)]
pub(super) struct Progress {
    /// Of the loop that reduces the node's contributions.
    pub collected: Cursor,
    /// Of the loop that receives from the ring.
    pub received: Cursor,
}
