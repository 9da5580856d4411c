//! The fewest hops between nodes, for buffers so small that only latency counts.
//!
//! Every collective is done as an allreduce of its whole buffer. One that only moves data is a
//! bitwise or, in which each rank gives zeros outside its own share.

use super::step::{Action, Area, Pipeline, Place, Planner};
use crate::{
    op::{Round, Shape},
    topology::{Node, Topology},
};

pub(super) struct RecursiveDoubling<'a> {
    pub topology: &'a Topology,
    pub round: Round<'a>,
}

impl RecursiveDoubling<'_> {
    /// Where the allreduce is done: in the output, if that has room for all of it.
    fn work(&self) -> Place {
        let input = self.round.input.shares.total();
        let output = self.round.output.shares.total();
        Place::new(if output >= input { Area::Output } else { Area::Scratch }, 0..input.max(output))
    }

    /// Puts this rank's contribution into the working memory.
    fn prepare(&self, step: &mut impl FnMut(usize, Action)) {
        let Self { topology, round } = self;
        let work = self.work();
        let own = match round.shape {
            Shape::Broadcast(root) if root != topology.me => 0..0,
            Shape::AllGather => round.output.range(topology.me),
            _ => work.range(),
        };
        step(0, Action::Clear(work.part(0..own.start)));
        step(0, Action::Clear(work.part(own.end..work.len)));
        if round.input.shares.total() > 0 {
            let from = Place::new(Area::Input, 0..own.len());
            step(0, Action::Copy { from, into: work.part(own) });
        }
    }

    /// The steps of a node's leader. A power of two of the nodes exchange in pairs. The first few of
    /// them also stand in for the node after theirs, which hands its data in and gets the result back.
    fn between_nodes(&self, last: usize, step: &mut impl FnMut(usize, Action)) {
        let layout = &self.topology.layout;
        let work = self.work();
        let doublings = layout.node_count().ilog2() as usize;
        let extra = layout.node_count() - (1 << doublings);
        let node_at = |position: usize| position + position.min(extra);
        let leader = |node: usize| layout.ranks_on(Node(node))[0];
        let ranks = |first: usize, end: usize| layout.ranks_across(Node(first), end - first);
        let merge = |node, own_ranks, their_ranks| Action::Merge {
            from: leader(node),
            own: work,
            into: work,
            own_ranks,
            their_ranks,
        };

        let node = self.topology.node().0;
        let position = if node < 2 * extra { node / 2 } else { node - extra };
        if node != node_at(position) {
            step(1, Action::Send { to: leader(node - 1), from: work });
            step(last, Action::Receive { from: leader(node - 1), into: work });
            return;
        }
        if position < extra {
            step(1, merge(node + 1, ranks(node, node + 1), ranks(node + 1, node + 2)));
        }
        for doubling in 0..doublings {
            let span = 1 << doubling;
            let covered = |position: usize| {
                let first = position & !(span - 1);
                ranks(node_at(first), node_at(first + span))
            };
            let partner = node_at(position ^ span);
            step(2 + doubling, Action::Send { to: leader(partner), from: work });
            step(2 + doubling, merge(partner, covered(position), covered(position ^ span)));
        }
        if position < extra {
            step(last, Action::Send { to: leader(node + 1), from: work });
        }
    }
}

impl Planner for RecursiveDoubling<'_> {
    fn pipeline(&self) -> Pipeline {
        Pipeline::ONE_CHUNK
    }

    fn plan(&self, _: usize, mut step: impl FnMut(usize, Action)) {
        let Self { topology, round } = self;
        let work = self.work();
        let ranks_here = topology.ranks_here();
        let leader = ranks_here[0];
        let last = topology.layout.node_count().ilog2() as usize + 3;

        self.prepare(&mut step);
        if topology.me != leader {
            step(0, Action::Send { to: leader, from: work });
            step(last, Action::Receive { from: leader, into: work });
        } else if ranks_here.len() == 1 {
            self.between_nodes(last - 1, &mut step);
        } else {
            step(0, Action::Fold { own: work, into: work });
            self.between_nodes(last - 1, &mut step);
            step(last, Action::Multicast { from: work });
        }
        if round.shape == Shape::ReduceScatter {
            let from = work.part(round.input.range(topology.me));
            step(last, Action::Copy { from, into: Place::output(round, topology.me) });
        }
    }

    fn scratch_bytes(&self) -> usize {
        let work = self.work();
        if work.area == Area::Scratch { work.len } else { 0 }
    }
}
