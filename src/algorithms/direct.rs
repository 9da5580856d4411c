//! One hop: every rank sends one frame to every other, and takes one from each.
//!
//! A rank with nothing for another sends it an empty frame. So every rank sees every signature, and
//! the call needs no barrier.

use super::step::{Action, Pipeline, Place, Planner, When};
use crate::{
    op::{Rounds, Shape},
    topology::{Rank, Topology},
};

/// For the ranks of one node, or for two ranks anywhere.
pub(super) struct Direct<'a> {
    pub topology: &'a Topology,
    pub round: Rounds<'a>,
}

impl Direct<'_> {
    #[inline]
    fn outgoing(&self, to: Rank) -> Place {
        let Self { topology, round } = self;
        match round.shape {
            Shape::Broadcast(root) if root != topology.me => Place::EMPTY,
            Shape::Reduce(root) if root != to => Place::EMPTY,
            Shape::ReduceScatter | Shape::Exchange => Place::input(round, to),
            _ => Place::contribution(round, topology.me),
        }
    }

    #[inline]
    fn incoming(&self, from: Rank) -> Place {
        match self.round.shape {
            Shape::Broadcast(root) if root != from => Place::EMPTY,
            _ => Place::output(&self.round, from),
        }
    }
}

impl Planner for Direct<'_> {
    #[inline]
    fn pipeline(&self) -> Pipeline {
        Pipeline::ONE_CHUNK
    }

    #[inline]
    fn plan(&self, _: usize, mut step: impl FnMut(When, Action)) {
        let Self { topology, round } = self;
        let me = topology.me;
        let distances = 1..topology.world_size();
        let is_shared = topology.is_one_node() && !distances.is_empty();
        if is_shared && round.shape.spreads() {
            step(When::FIRST, Action::Multicast { from: self.outgoing(me) });
        } else {
            for to in distances.clone().map(|distance| topology.after(distance)) {
                step(When::FIRST, Action::Send { to, from: self.outgoing(to) });
            }
        }

        let own = self.outgoing(me);
        let into = self.incoming(me);
        if round.shape.reduces() && is_shared {
            step(When::FIRST, Action::Fold { own, into });
        } else if round.shape.reduces() && !distances.is_empty() {
            let from = topology.after(1);
            step(When::FIRST, Action::Merge { from, own, into, own_ranks: 1, their_ranks: 1 });
        } else {
            if into.len > 0 {
                step(When::FIRST, Action::Copy { from: own, into });
            }
            for from in distances.map(|distance| topology.before(distance)) {
                step(When::FIRST, Action::Receive { from, into: self.incoming(from) });
            }
        }
    }
}
