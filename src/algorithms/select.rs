//! The one place where an algorithm is chosen. Every rank must choose alike, so only the signature
//! and the layout count, and nothing that is measured.

use super::{
    direct::Direct,
    halving_doubling::HalvingDoubling,
    hierarchy::Hierarchy,
    pairwise::Pairwise,
    recursive_doubling::RecursiveDoubling,
    ring::Ring,
    route::Route,
    step::{Action, Pipeline, Planner},
};
use crate::{
    op::{Round, Shape, Shares, Task},
    topology::Topology,
};

/// Halving and doubling has a whole round in flight at once, so this bounds its working memory.
const MAX_HALVING_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    Direct,
    Pairwise,
    RecursiveDoubling,
    HalvingDoubling,
    /// On one node, the ring has no steps, and only the level inside the node is left.
    Ring,
}

#[inline]
pub(crate) fn select<R>(topology: &Topology, task: &Task<R>) -> Algorithm {
    let sizes = &topology.sizes;
    let nodes = topology.layout.node_count();
    let fits_one_frame = match (task.shape, task.input) {
        // Here only the two ends of a share know its size.
        (Shape::Exchange, Shares::Bounded(_)) => false,
        // Every rank would reduce the whole buffer.
        (Shape::AllReduce, _) => task.bytes() <= sizes.short,
        _ => task.longest() <= sizes.chunk,
    };
    if fits_one_frame && (nodes == 1 || topology.world_size() == 2) {
        return Algorithm::Direct;
    }
    if task.shape == Shape::Exchange {
        return Algorithm::Pairwise;
    }
    if nodes > 1 && task.bytes() <= sizes.short {
        return Algorithm::RecursiveDoubling;
    }
    // With one home for all chunks, a tree makes that node send or receive several copies.
    let is_rooted = matches!(task.shape, Shape::Broadcast(_) | Shape::Reduce(_));
    let homes = if is_rooted { 1 } else { nodes };
    if nodes >= 4 && task.bytes() <= (homes * sizes.ring).min(MAX_HALVING_BYTES) {
        return Algorithm::HalvingDoubling;
    }
    Algorithm::Ring
}

impl Algorithm {
    /// Why [`select`] chooses it, for the log.
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Direct => "one frame between each pair of ranks holds it all",
            Self::Pairwise => "each byte has one reader",
            Self::RecursiveDoubling => "it is so small that only latency counts",
            Self::HalvingDoubling => "the ring's hops would take longer than its bytes",
            Self::Ring => "it is large enough to fill the pipeline",
        }
    }

    /// The timeline's names for its transfers inside a node, to other nodes, and from them.
    pub(crate) fn stages(self) -> [&'static str; 3] {
        if self == Self::Ring {
            ["node stage", "ring out", "ring in"]
        } else {
            ["node stage", "network out", "network in"]
        }
    }

    /// Whether a barrier must come first. A rank whose result does not depend on all the others must
    /// still hear from them, or it could succeed in a call that they never made.
    pub(crate) fn needs_barrier<R>(self, task: &Task<R>) -> bool {
        match (task.shape, task.input, task.output) {
            _ if matches!(self, Self::Direct | Self::RecursiveDoubling) => false,
            (Shape::AllReduce | Shape::ReduceScatter, ..) => false,
            (Shape::AllGather, _, Shares::Equal { .. }) => false,
            (Shape::Exchange, Shares::Equal { each, .. }, Shares::Equal { .. }) => each == 0,
            // The ranks have compared their counts.
            (Shape::Exchange, Shares::Bounded(_), _) => false,
            _ => true,
        }
    }

    fn route(self) -> Option<&'static dyn Route> {
        match self {
            Self::HalvingDoubling => Some(&HalvingDoubling),
            Self::Ring => Some(&Ring),
            Self::Direct | Self::Pairwise | Self::RecursiveDoubling => None,
        }
    }

    /// Whether its level inside nodes is apart from the one between them.
    pub(crate) fn is_hierarchical(self) -> bool {
        self.route().is_some()
    }

    /// The planner of an algorithm that is hierarchical.
    pub(crate) fn hierarchy<'a>(self, topology: &'a Topology, round: Round<'a>) -> Hierarchy<'a> {
        Hierarchy::new(topology, self.route().expect("the algorithm has a route"), round)
    }

    pub(crate) fn planner<'a>(self, topology: &'a Topology, round: Round<'a>) -> impl Planner {
        match self {
            Self::Direct => Chosen::Direct(Direct { topology, round }),
            Self::Pairwise => Chosen::Pairwise(Pairwise { topology, round }),
            Self::RecursiveDoubling => Chosen::Doubling(RecursiveDoubling { topology, round }),
            _ => Chosen::Hierarchy(self.hierarchy(topology, round)),
        }
    }
}

enum Chosen<'a> {
    Direct(Direct<'a>),
    Pairwise(Pairwise<'a>),
    Doubling(RecursiveDoubling<'a>),
    Hierarchy(Hierarchy<'a>),
}

macro_rules! delegate {
    ($chosen:expr, $($call:tt)*) => {
        match $chosen {
            Chosen::Direct(planner) => planner.$($call)*,
            Chosen::Pairwise(planner) => planner.$($call)*,
            Chosen::Doubling(planner) => planner.$($call)*,
            Chosen::Hierarchy(planner) => planner.$($call)*,
        }
    };
}

impl Planner for Chosen<'_> {
    fn pipeline(&self) -> Pipeline {
        delegate!(self, pipeline())
    }

    fn plan(&self, chunk: usize, step: impl FnMut(usize, Action)) {
        delegate!(self, plan(chunk, step));
    }

    fn scratch_bytes(&self) -> usize {
        delegate!(self, scratch_bytes())
    }
}
