//! The one order in which every rank moves pieces.
//!
//! Each transfer has a job-wide key, and each of a rank's four loops works in key order. Whatever a
//! transfer needs has a smaller key, so the smallest one left can always go: links that hold a
//! single frame never deadlock, however uneven the nodes are.

use super::{plan::Plan, poll::until};
use std::{cell::Cell, cmp::Reverse, collections::BinaryHeap};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub tick: usize,
    pub piece: usize,
    pub step: usize,
}

/// The transfers that a loop has seen coming. Kept between calls, so that they allocate nothing.
pub(crate) type Agenda = BinaryHeap<Reverse<Key>>;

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
        while piece < plan.count() && agenda.peek().is_none_or(|next| next.0.tick > piece) {
            agenda.extend(steps(piece).into_iter().map(|step| Reverse(plan.key(piece, step))));
            piece += 1;
        }
        agenda.pop().map(|next| next.0)
    })
}

/// What the loops of one rank wait for in each other.
#[derive(Default)]
pub(crate) struct Progress {
    /// How many pieces the node stage has made ready for the ring, counting those of other owners.
    collected: Cell<usize>,
    /// The latest transfer from the ring.
    received: Cell<Option<Key>>,
}

impl Progress {
    pub(crate) fn collect_before(&self, piece: usize) {
        self.collected.set(piece);
    }

    pub(super) fn collected(&self, piece: usize) -> impl Future<Output = ()> {
        until(move || self.collected.get() > piece)
    }

    pub(super) fn receive(&self, key: Key) {
        self.received.set(Some(key));
    }

    pub(super) fn received(&self, key: Key) -> impl Future<Output = ()> {
        until(move || self.received.get() >= Some(key))
    }

    /// Waits until a piece that this rank owns has its final value.
    pub(crate) async fn completed(&self, plan: &Plan<'_>, piece: usize) {
        match plan.sends(piece, plan.previous_node()).last() {
            Some(arrival) => self.received(plan.key(piece, arrival)).await,
            None => self.collected(piece).await,
        }
    }
}
