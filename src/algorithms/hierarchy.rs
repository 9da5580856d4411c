//! Joins the level inside nodes to a [`Route`] between them.
//!
//! A chunk has an owner on each node, and one node is its home. With `h` steps in each half of the
//! route, an allreduce takes all of these. The other collectives take the first two or the last two.
//!
//! | Step | The chunk is |
//! | --- | --- |
//! | 0 | reduced on each node, to its owner |
//! | 1 to `h` | reduced between the owners, to its home |
//! | `h + 1` to `2h` | spread from its home to the other owners |
//! | `2h + 1` | sent to the rest of each node, by its owner |

use super::{
    route::{Hop, Route},
    step::{Action, Area, Pipeline, Place, Planner},
};
use crate::{
    op::{Round, Shape},
    topology::{Chunks, Node, Rank, Topology},
};
use std::ops::Range;

/// How many chunks a step that is ready may run ahead of its place in the pipeline.
const SLACK: usize = 32;

pub(crate) struct Hierarchy<'a> {
    topology: &'a Topology,
    route: &'static dyn Route,
    round: Round<'a>,
    /// Of one share. The shares take turns, so that every node has chunks to start with.
    chunks: Chunks,
    shares: usize,
    pipeline: Pipeline,
    /// False if something else does the first step and the last, as NCCL does.
    has_node_steps: bool,
}

impl<'a> Hierarchy<'a> {
    pub(super) fn new(topology: &'a Topology, route: &'static dyn Route, round: Round<'a>) -> Self {
        let nodes = topology.layout.node_count();
        let (shares, ways) = match round.shape {
            Shape::AllReduce if nodes == 1 => (1, topology.world_size()),
            Shape::AllReduce => (1, nodes),
            Shape::Broadcast(_) | Shape::Reduce(_) => (1, 1),
            _ => (topology.world_size(), 1),
        };
        let chunks = Chunks::new(round.width, topology.sizes.chunk, ways);
        let count = chunks.count() * shares;
        let depth = route.depth(&topology.sizes, count);
        let window = count.min((2 * route.steps(nodes) + 1) * depth + SLACK);
        let pipeline = Pipeline { chunks: count, depth, window };
        Self { topology, route, round, chunks, shares, pipeline, has_node_steps: true }
    }

    /// Only the steps between nodes. An owner's chunk must start as its node's result.
    pub(crate) fn between_nodes(self) -> Self {
        Self { has_node_steps: false, ..self }
    }

    pub(crate) fn longest_chunk(&self) -> usize {
        self.chunks.range(0).len()
    }

    /// Where the chunk lies in the output.
    pub(crate) fn range(&self, chunk: usize) -> Range<usize> {
        self.result(chunk).range()
    }

    /// The rank that works on the chunk for this node.
    pub(crate) fn owner_here(&self, chunk: usize) -> Rank {
        self.owner(chunk, self.topology.node())
    }

    fn contribution(&self, chunk: usize) -> Place {
        let share = Place::contribution(&self.round, Rank(chunk % self.shares));
        share.part(self.chunks.range(chunk / self.shares))
    }

    fn result(&self, chunk: usize) -> Place {
        let share = Place::output(&self.round, Rank(chunk % self.shares));
        share.part(self.chunks.range(chunk / self.shares))
    }

    /// The rank that has or wants the chunk, if only one does.
    fn anchor(&self, chunk: usize) -> Option<Rank> {
        match self.round.shape {
            Shape::AllReduce => None,
            Shape::Broadcast(root) | Shape::Reduce(root) => Some(root),
            _ => Some(Rank(chunk % self.shares)),
        }
    }

    fn home(&self, chunk: usize) -> Node {
        let layout = &self.topology.layout;
        self.anchor(chunk).map_or(Node(chunk % layout.node_count()), |rank| layout.node_of(rank))
    }

    fn owner(&self, chunk: usize, node: Node) -> Rank {
        let layout = &self.topology.layout;
        let ranks = layout.ranks_on(node);
        let anchor = self.anchor(chunk).filter(|&rank| layout.node_of(rank) == node);
        anchor.unwrap_or_else(|| ranks[chunk % ranks.len()])
    }

    fn last_step(&self) -> usize {
        2 * self.route.steps(self.topology.layout.node_count()) + 1
    }

    fn plan_as_owner(&self, chunk: usize, mut step: impl FnMut(usize, Action)) {
        let Self { topology, route, round, .. } = self;
        let layout = &topology.layout;
        let nodes = layout.node_count();
        let half = route.steps(nodes);
        let home = self.home(chunk);
        let here = layout.distance(home, topology.node());
        let owner = |distance| self.owner(chunk, layout.after(home, distance));
        let has_neighbours = self.has_node_steps && topology.ranks_here().len() > 1;
        let wants_result = round.shape.spreads() || self.anchor(chunk) == Some(topology.me);

        // The chunk's latest value lies in `latest`, and any new one goes into `work`.
        let mut latest = self.contribution(chunk);
        let work = if wants_result {
            self.result(chunk)
        } else {
            let start = chunk % self.pipeline.window * self.longest_chunk();
            Place { area: Area::Scratch, start, len: latest.len }
        };

        if round.shape.reduces() {
            let mut own_ranks = topology.ranks_here().len();
            if has_neighbours {
                step(0, Action::Fold { own: latest, into: work });
                latest = work;
            }
            route.reduce(nodes, here, &mut |number, hop| match hop {
                Hop::Send { to } => step(1 + number, Action::Send { to: owner(to), from: latest }),
                Hop::Receive { from, covers } => {
                    let their_ranks =
                        layout.ranks_across(layout.after(home, covers.start), covers.len());
                    let from = owner(from);
                    let own = std::mem::replace(&mut latest, work);
                    step(
                        1 + number,
                        Action::Merge { from, own, into: work, own_ranks, their_ranks },
                    );
                    own_ranks += their_ranks;
                }
            });
        }
        let mut last = half;
        if round.shape.spreads() {
            if round.shape.reduces() && here == 0 && nodes > 1 {
                step(half, Action::Quantize(work));
            }
            route.spread(nodes, here, &mut |number, hop| {
                last = half + 1 + number;
                match hop {
                    Hop::Send { to } => step(last, Action::Send { to: owner(to), from: latest }),
                    Hop::Receive { from, .. } => {
                        step(last, Action::Receive { from: owner(from), into: work });
                        latest = work;
                    }
                }
            });
            if has_neighbours {
                last = self.last_step();
                step(last, Action::Multicast { from: latest });
            }
        }
        // This comes last, when the sends have brought the bytes into the cache.
        if wants_result && latest != work && work.len > 0 {
            step(last, Action::Copy { from: latest, into: work });
        }
    }
}

impl Planner for Hierarchy<'_> {
    fn pipeline(&self) -> Pipeline {
        self.pipeline
    }

    fn plan(&self, chunk: usize, mut step: impl FnMut(usize, Action)) {
        let owner = self.owner_here(chunk);
        if owner == self.topology.me {
            return self.plan_as_owner(chunk, step);
        }
        if self.has_node_steps && self.round.shape.reduces() {
            step(0, Action::Send { to: owner, from: self.contribution(chunk) });
        }
        if self.has_node_steps && self.round.shape.spreads() {
            step(self.last_step(), Action::Receive { from: owner, into: self.result(chunk) });
        }
    }

    /// For partial results that are bound for another node's output.
    fn scratch_bytes(&self) -> usize {
        if self.round.shape.spreads() || self.topology.is_one_node() {
            return 0;
        }
        self.pipeline.window * self.longest_chunk()
    }
}
