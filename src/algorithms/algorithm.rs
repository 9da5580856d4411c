//! What can be chosen for a call, and the planner of each choice.

use super::{
    direct::Direct,
    hierarchy::Hierarchy,
    overlay::Overlay,
    pairwise::Pairwise,
    routes::Route,
    scheme::Scheme,
    step::{Action, Pipeline, Planner, When},
};
use crate::{
    op::{Rounds, Shape, Shares, Task},
    topology::{Layout, Topology},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Algorithm {
    Direct,
    Pairwise {
        window_bytes: usize,
        burst: usize,
        skips_node: bool,
    },
    Overlay(Scheme),
    /// On one node, only the level inside the node is left.
    Hierarchy(Scheme),
}

impl Algorithm {
    /// What it is, and why it is chosen.
    pub(crate) fn describe(&self, layout: &Layout) -> String {
        let scheme = match self {
            Self::Direct => {
                return "one frame between each pair of ranks, since that holds it all".into();
            }
            Self::Pairwise { .. } => {
                return "pairwise transfers, since each byte has one reader".into();
            }
            Self::Overlay(scheme) | Self::Hierarchy(scheme) => scheme,
        };
        let routes = match (layout.largest_site(), layout.site_count()) {
            (1, 1) => {
                return "chunks through shared memory, since it is too large for one frame".into();
            }
            (_, 1) => format!("{} between nodes", scheme.inside),
            (1, _) => format!("{} between sites", scheme.between),
            _ => format!("{} inside sites and {} between them", scheme.inside, scheme.between),
        };
        if scheme.relieved.is_empty() {
            format!("{routes}, since that should take the least time")
        } else {
            format!("{routes}, since slow nodes then carry the least")
        }
    }

    /// The hops that a chunk takes between the nodes of a site, and between sites.
    pub(crate) fn hops(&self, layout: &Layout, shape: Shape) -> [usize; 2] {
        let (Self::Overlay(scheme) | Self::Hierarchy(scheme)) = self else { return [1, 1] };
        let hops = |route: Route, members| {
            let has_both_halves =
                shape == Shape::AllReduce && !matches!(route, Route::Doubling { .. });
            route.steps(members) * if has_both_halves { 2 } else { 1 }
        };
        [hops(scheme.inside, layout.largest_site()), hops(scheme.between, layout.site_count())]
    }

    /// The timeline's names for its transfers inside a node, to other nodes, and from them.
    pub(crate) fn stages(&self) -> [&'static str; 3] {
        match self {
            Self::Hierarchy(Scheme { inside: Route::Ring, between: Route::Ring, .. }) => {
                ["node stage", "ring out", "ring in"]
            }
            _ => ["node stage", "network out", "network in"],
        }
    }

    /// Whether a barrier must come first. A rank whose result does not depend on all the others must
    /// still hear from them, or it could succeed in a call that they never made.
    pub(crate) fn needs_barrier<R>(&self, task: &Task<R>) -> bool {
        match (self, task.shape, task.input, task.output) {
            (Self::Direct | Self::Overlay(_), ..) => false,
            (_, Shape::AllReduce | Shape::ReduceScatter, ..) => false,
            (_, Shape::AllGather, _, Shares::Equal { .. }) => false,
            (Self::Hierarchy(scheme), Shape::Broadcast(_) | Shape::Reduce(_), ..) => {
                !scheme.agrees_on_the_way()
            }
            (_, Shape::Exchange, Shares::Equal { each, .. }, Shares::Equal { .. }) => each == 0,
            // The ranks have compared their counts.
            (_, Shape::Exchange, Shares::Bounded(_), _) => false,
            _ => true,
        }
    }

    /// The same exchange, where something else moves the shares that stay in a node.
    pub(crate) fn exchange_between_nodes(mut self) -> Self {
        if let Self::Pairwise { skips_node, .. } = &mut self {
            *skips_node = true;
        }
        self
    }

    /// Its planner, if its level inside nodes is apart from those between them.
    pub(crate) fn hierarchy<'a>(
        &'a self,
        topology: &'a Topology,
        rounds: Rounds<'a>,
    ) -> Option<Hierarchy<'a>> {
        let Self::Hierarchy(scheme) = self else { return None };
        Some(Hierarchy::new(topology, scheme, rounds))
    }

    pub(crate) fn planner<'a>(
        &'a self,
        topology: &'a Topology,
        rounds: Rounds<'a>,
    ) -> impl Planner {
        match self {
            Self::Direct => Chosen::Direct(Direct { topology, round: rounds }),
            &Self::Pairwise { window_bytes, burst, skips_node } => {
                Chosen::Pairwise(Pairwise { topology, rounds, window_bytes, burst, skips_node })
            }
            Self::Overlay(scheme) => Chosen::Overlay(Overlay::new(topology, scheme, rounds)),
            Self::Hierarchy(scheme) => Chosen::Hierarchy(Hierarchy::new(topology, scheme, rounds)),
        }
    }
}

enum Chosen<'a> {
    Direct(Direct<'a>),
    Pairwise(Pairwise<'a>),
    Overlay(Overlay<'a>),
    Hierarchy(Hierarchy<'a>),
}

macro_rules! delegate {
    ($chosen:expr, $($call:tt)*) => {
        match $chosen {
            Chosen::Direct(planner) => planner.$($call)*,
            Chosen::Pairwise(planner) => planner.$($call)*,
            Chosen::Overlay(planner) => planner.$($call)*,
            Chosen::Hierarchy(planner) => planner.$($call)*,
        }
    };
}

impl Planner for Chosen<'_> {
    fn pipeline(&self) -> Pipeline {
        delegate!(self, pipeline())
    }

    fn plan(&self, chunk: usize, step: impl FnMut(When, Action)) {
        delegate!(self, plan(chunk, step));
    }

    fn longest_frame(&self) -> usize {
        delegate!(self, longest_frame())
    }

    fn scratch_bytes(&self) -> usize {
        delegate!(self, scratch_bytes())
    }

    fn stack_bytes(&self) -> usize {
        delegate!(self, stack_bytes())
    }
}
