//! Joins the three levels: the ranks of a node, the nodes of a site, and the sites.
//!
//! A chunk has an owner on each node, a home node at each site, and a home site. An allreduce takes
//! all of these stages. The other collectives take the first three or the last three.
//!
//! 1. It is reduced on each node, to its owner.
//! 2. It is reduced at each site, to its home node.
//! 3. It is reduced between those, to its home site.
//! 4. It is spread from there to the other sites,
//! 5. to the other nodes of each site,
//! 6. and to the other ranks of each node.

use super::{
    level::{Level, Progress},
    routes::{Position, Route},
    scheme::Scheme,
    step::{Action, Area, Pipeline, Place, Planner, When},
};
use crate::{
    op::{Rounds, Shape},
    topology::{Chunks, Node, Rank, Topology},
};
use std::ops::Range;

/// How many chunks a step that is ready may run ahead of its place in the pipeline.
const SLACK: usize = 32;

/// The number of the first step in each stage after the first.
#[derive(Clone, Copy)]
struct Stages {
    reduce_inside: usize,
    reduce_between: usize,
    spread_between: usize,
    spread_inside: usize,
    last: usize,
}

/// A chunk whose bytes and owner no estimate changes, so that a device can be told of them early.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FixedChunk {
    /// In the input, or without one in the output. Each counts only on a rank that has a use for it.
    pub contribution: Range<usize>,
    pub result: Range<usize>,
    pub len: usize,
    /// On this node.
    pub owner: Rank,
    /// The rank that has or wants it, if only one does.
    pub anchor: Option<Rank>,
}

pub(crate) struct Hierarchy<'a> {
    topology: &'a Topology,
    scheme: &'a Scheme,
    rounds: Rounds<'a>,
    /// Of one share in one round. The shares take turns, so that every node has chunks to start with.
    chunks: Chunks,
    shares: usize,
    stages: Stages,
    pipeline: Pipeline,
    /// If set, something else does the first stage and the last, as NCCL does.
    starts: Option<&'a [usize]>,
    /// If set, the contribution and the result both lie here.
    work: Option<Place>,
}

impl<'a> Hierarchy<'a> {
    pub(super) fn new(topology: &'a Topology, scheme: &'a Scheme, rounds: Rounds<'a>) -> Self {
        let layout = &topology.layout;
        let is_dealt = matches!(rounds.shape, Shape::AllGather | Shape::ReduceScatter);
        let shares = if is_dealt { topology.world_size() } else { 1 };
        let chunks = Chunks::new(rounds.stride, scheme.chunk_bytes, scheme.ways);

        let inside = scheme.inside.steps(layout.largest_site());
        let between = scheme.between.steps(layout.site_count()) * scheme.spacing;
        let back = if matches!(scheme.between, Route::Doubling { .. }) { 0 } else { between };
        // Frames are received in order, so the step before a crossing must lead it as far as the step
        // after it trails.
        let crossing = inside + scheme.spacing;
        let spread_between = if rounds.shape.reduces() { crossing + between } else { 1 };
        let stages = Stages {
            reduce_inside: 1,
            reduce_between: crossing,
            spread_between,
            spread_inside: spread_between + back,
            last: spread_between + back + inside,
        };

        let Scheme { group, depth, .. } = *scheme;
        let round_chunks = chunks.count() * scheme.pieces * shares;
        let all_chunks = round_chunks * rounds.count();
        // Only chunks that have no scratch memory may stay open for longer than a round.
        let most = if rounds.shape.spreads() { 2 * round_chunks } else { round_chunks };
        let window = ((stages.last * depth + 1) * group + SLACK).min(most).min(all_chunks);
        let pipeline = Pipeline { chunks: all_chunks, round_chunks, group, depth, window };
        Self {
            topology,
            scheme,
            rounds,
            chunks,
            shares,
            stages,
            pipeline,
            starts: None,
            work: None,
        }
    }

    /// Only the steps between nodes, in place in the output. `starts` says where each
    /// [fixed chunk](Self::fixed_chunks) lies there. An owner's chunk must start as its node's result.
    pub(crate) fn between_nodes(self, starts: &'a [usize]) -> Self {
        Self { starts: Some(starts), ..self }
    }

    /// Each round's chunks, as they are before any is cut into pieces.
    pub(super) fn fixed_chunks(&self) -> Vec<Vec<FixedChunk>> {
        assert_eq!(self.scheme.pieces, 1);
        let Pipeline { chunks, round_chunks, .. } = self.pipeline;
        let fixed = |chunk| FixedChunk {
            contribution: self.contribution(chunk).range(),
            result: self.result(chunk).range(),
            len: self.len(chunk),
            owner: self.owner_here(chunk),
            anchor: self.anchor(self.in_round(chunk)),
        };
        let firsts = (0..chunks).step_by(round_chunks);
        firsts.map(|first| (first..first + round_chunks).map(fixed).collect()).collect()
    }

    /// How many of this plan's chunks lie within so many fixed ones.
    pub(crate) fn pieces_within(&self, fixed: usize) -> usize {
        fixed / self.shares * self.shares * self.scheme.pieces + fixed % self.shares
    }

    /// How many fixed chunks lie within so many of this plan's.
    pub(crate) fn fixed_within(&self, chunks: usize) -> usize {
        let row = self.shares * self.scheme.pieces;
        chunks / row * self.shares + (chunks % row).saturating_sub(row - self.shares)
    }

    /// For an allreduce that is done in place, elsewhere than in the output.
    pub(super) fn in_place(self, work: Place) -> Self {
        Self { work: Some(work), ..self }
    }

    fn longest_chunk(&self) -> usize {
        self.range_in_share(0).len()
    }

    /// The rank that works on the chunk for this node.
    fn owner_here(&self, chunk: usize) -> Rank {
        self.owner(self.in_round(chunk), self.topology.node())
    }

    /// A chunk's owners and homes follow from this number, so every round is planned alike.
    fn in_round(&self, chunk: usize) -> usize {
        chunk % self.pipeline.round_chunks
    }

    /// The number that the chunk would have if none were cut into pieces. It decides the order of a sum.
    fn uncut(&self, chunk: usize) -> usize {
        chunk / self.shares / self.scheme.pieces * self.shares + chunk % self.shares
    }

    fn range_in_share(&self, chunk: usize) -> Range<usize> {
        let pieces = self.scheme.pieces;
        let whole = self.chunks.range(chunk / pieces);
        if pieces == 1 {
            return whole;
        }
        let piece = Chunks::new(whole.len(), usize::MAX, pieces).range(chunk % pieces);
        whole.start + piece.start..whole.start + piece.end
    }

    fn part_of(&self, share: Place, chunk: usize) -> Place {
        let start = chunk / self.pipeline.round_chunks * self.rounds.stride;
        let range = self.range_in_share(self.in_round(chunk) / self.shares);
        self.work.unwrap_or(share).part(start + range.start..start + range.end)
    }

    fn contribution(&self, chunk: usize) -> Place {
        self.part_of(Place::contribution(&self.rounds, Rank(chunk % self.shares)), chunk)
    }

    fn result(&self, chunk: usize) -> Place {
        self.part_of(Place::output(&self.rounds, Rank(chunk % self.shares)), chunk)
    }

    /// The chunk's length, on a rank that has no buffer for it too.
    fn len(&self, chunk: usize) -> usize {
        match self.rounds.shape {
            Shape::AllGather => self.result(chunk).len,
            _ => self.contribution(chunk).len.max(self.result(chunk).len),
        }
    }

    fn placed(&self, chunk: usize, starts: &[usize]) -> Place {
        let row = self.in_round(chunk) / self.shares;
        let whole = self.chunks.range(row / self.scheme.pieces);
        let start = starts[self.uncut(chunk)] + self.range_in_share(row).start - whole.start;
        let len = self.len(chunk);
        if len > 0 { Place { area: Area::Output, start, len } } else { Place::EMPTY }
    }

    /// The rank that has or wants the chunk, if only one does.
    fn anchor(&self, chunk: usize) -> Option<Rank> {
        match self.rounds.shape {
            Shape::AllReduce => None,
            shape => shape.root().or(Some(Rank(chunk % self.shares))),
        }
    }

    fn anchor_node(&self, chunk: usize) -> Option<Node> {
        self.anchor(chunk).map(|rank| self.topology.layout.node_of(rank))
    }

    fn owner(&self, chunk: usize, node: Node) -> Rank {
        let ranks = self.topology.layout.ranks_on(node);
        let anchor = self.anchor(chunk).filter(|_| self.anchor_node(chunk) == Some(node));
        anchor.unwrap_or_else(|| ranks[self.uncut(chunk) % ranks.len()])
    }

    /// Which of so many candidates is the chunk's home. A few homes are neighbours, which gives
    /// them different holders all over a tree.
    fn deal(&self, chunk: usize, candidates: usize) -> usize {
        chunk % self.scheme.homes.min(candidates)
    }

    fn home_node(&self, chunk: usize, site: usize) -> Node {
        let nodes = self.topology.layout.nodes_at(site..site + 1);
        let anchor = self.anchor_node(chunk).filter(|node| nodes.contains(&node.0));
        let dealt = Node(nodes.start + self.deal(chunk, nodes.len()));
        match anchor {
            Some(anchor) if !self.scheme.relays => anchor,
            None if self.scheme.relieved.is_empty() => dealt,
            _ => {
                let may_be =
                    |&node: &Node| Some(node) != anchor && !self.scheme.relieved.contains(node);
                let mut candidates = nodes.map(Node).filter(may_be);
                let count = candidates.clone().count().max(1);
                candidates.nth(self.deal(chunk, count)).unwrap_or(dealt)
            }
        }
    }

    fn position_inside(&self, chunk: usize) -> Position {
        let site = self.topology.site();
        let nodes = self.topology.layout.nodes_at(site..site + 1);
        let anchor = self.anchor_node(chunk).filter(|node| nodes.contains(&node.0));
        Position {
            members: nodes.len(),
            here: self.topology.node().0 - nodes.start,
            home: self.home_node(chunk, site).0 - nodes.start,
            last: anchor.map_or(self.uncut(chunk) % nodes.len(), |node| node.0 - nodes.start),
        }
    }

    fn position_between(&self, chunk: usize) -> Position {
        let layout = &self.topology.layout;
        let members = layout.site_count();
        let anchor = self.anchor_node(chunk).map(|node| layout.site_of(node));
        let home = anchor.unwrap_or_else(|| self.deal(chunk, members));
        let last = anchor.unwrap_or(self.uncut(chunk) % members);
        Position { members, here: self.topology.site(), home, last }
    }

    fn stack_depth(&self) -> usize {
        let layout = &self.topology.layout;
        let inside = self.scheme.inside.stack_depth(layout.largest_site());
        inside.max(self.scheme.between.stack_depth(layout.site_count()))
    }

    /// Whether the chunk also takes the stages that its call lacks, with empty frames.
    fn agrees(&self, chunk: usize) -> bool {
        self.in_round(chunk) == 0
            && self.rounds.shape.root().is_some()
            && self.scheme.agrees_on_the_way()
    }

    fn has_neighbours(&self) -> bool {
        self.starts.is_none() && self.topology.ranks_here().len() > 1
    }

    fn progress(&self, chunk: usize) -> Progress {
        let longest = self.longest_chunk();
        let wants_result = self.rounds.shape.spreads()
            || self.anchor(self.in_round(chunk)) == Some(self.topology.me);
        let placed = self.starts.map(|starts| self.placed(chunk, starts));
        let work = match placed {
            Some(place) => place,
            None if wants_result => self.result(chunk),
            None => {
                let start = chunk % self.pipeline.window * longest;
                Place { area: Area::Scratch, start, len: self.len(chunk) }
            }
        };
        let start = self.in_round(chunk) % self.pipeline.group * self.stack_depth() * longest;
        let stack = Place { area: Area::Stack, start, len: longest };
        let first = placed.unwrap_or_else(|| self.contribution(chunk));
        Progress::new(first, work, stack, self.topology.ranks_here().len())
    }

    fn plan_as_owner(&self, chunk: usize, step: &mut impl FnMut(When, Action)) {
        let Self { topology, scheme, stages, .. } = self;
        let layout = &topology.layout;
        let shape = self.rounds.shape;
        let number = self.in_round(chunk);
        let first_node = layout.nodes_at(topology.site()..topology.site() + 1).start;
        let inside = Level {
            route: scheme.inside,
            position: self.position_inside(number),
            owner: &|node| self.owner(number, Node(first_node + node)),
            ranks: &|nodes| layout.ranks_across(first_node + nodes.start..first_node + nodes.end),
            spacing: 1,
        };
        let between = Level {
            route: scheme.between,
            position: self.position_between(number),
            owner: &|site| self.owner(number, self.home_node(number, site)),
            ranks: &|sites| layout.ranks_across(layout.nodes_at(sites)),
            spacing: scheme.spacing,
        };
        let levels = [&inside, &between];
        let home = (inside.owner)(inside.position.home);
        let relay = shape.root().filter(|&root| between.is_home() && root != home);
        let mut progress = self.progress(chunk);
        let empty = || Progress::new(Place::EMPTY, Place::EMPTY, Place::EMPTY, 0);

        if let Some(root) = relay.filter(|_| shape.spreads()) {
            self.relay(root, home, When::FIRST, &mut progress, step);
        }
        if shape.reduces() {
            self.reduce(levels, &mut progress, step);
        } else if self.agrees(chunk) {
            // The data wait for this, so it must not wait for them.
            self.reduce(levels, &mut empty(), &mut |_, action| step(When::FIRST, action));
        }
        if shape.spreads() {
            self.spread(levels, &mut progress, step);
        } else if self.agrees(chunk) {
            self.spread(levels, &mut empty(), step);
        }
        let last = When::step(stages.last);
        if let Some(root) = relay.filter(|_| shape.reduces()) {
            self.relay(home, root, last, &mut progress, step);
        }
        // This comes last, when the sends have brought the bytes into the cache.
        let Progress { latest, work, .. } = progress;
        if work.area == Area::Output && latest != work && work.len > 0 {
            step(last, Action::Copy { from: latest, into: work });
        }
    }

    /// Passes the chunk between a root and its home.
    fn relay(
        &self,
        from: Rank,
        to: Rank,
        when: When,
        progress: &mut Progress,
        step: &mut impl FnMut(When, Action),
    ) {
        if self.topology.me == from {
            step(when, Action::Send { to, from: progress.latest });
        } else if self.topology.me == to {
            progress.renew();
            step(when, Action::Receive { from, into: progress.work });
        }
    }

    fn reduce(
        &self,
        [inside, between]: [&Level; 2],
        progress: &mut Progress,
        step: &mut impl FnMut(When, Action),
    ) {
        if self.has_neighbours() {
            step(When::FIRST, Action::Fold { own: progress.renew(), into: progress.work });
        }
        progress.reduce(inside, self.stages.reduce_inside, step);
        if inside.is_home() {
            progress.reduce(between, self.stages.reduce_between, step);
        }
    }

    fn spread(
        &self,
        [inside, between]: [&Level; 2],
        progress: &mut Progress,
        step: &mut impl FnMut(When, Action),
    ) {
        let Self { topology, stages, .. } = self;
        let shape = self.rounds.shape;
        let source = shape.root().filter(|_| shape.spreads());
        let place = progress.work;
        let quantize = |for_other_sites| Action::Quantize { place, for_other_sites };
        let is_sum = shape == Shape::AllReduce && inside.is_home();
        if is_sum && between.is_home() && topology.layout.site_count() > 1 {
            step(When::step(stages.spread_between), quantize(true));
        }
        if inside.is_home() {
            progress.spread(between, stages.spread_between, source, step);
        }
        // A site of one node does this too, so that its ranks get the same bits as the others.
        if is_sum && topology.layout.largest_site() > 1 {
            step(When::step(stages.spread_inside), quantize(false));
        }
        progress.spread(inside, stages.spread_inside, source, step);
        if self.has_neighbours() {
            step(When::step(stages.last), Action::Multicast { from: progress.latest });
        }
    }
}

impl Planner for Hierarchy<'_> {
    fn pipeline(&self) -> Pipeline {
        self.pipeline
    }

    fn plan(&self, chunk: usize, mut step: impl FnMut(When, Action)) {
        let owner = self.owner_here(chunk);
        if owner == self.topology.me {
            return self.plan_as_owner(chunk, &mut step);
        }
        if self.starts.is_some() {
            return;
        }
        let shape = self.rounds.shape;
        if shape.reduces() || self.agrees(chunk) {
            let from = if shape.reduces() { self.contribution(chunk) } else { Place::EMPTY };
            step(When::FIRST, Action::Send { to: owner, from });
        }
        if shape.spreads() || self.agrees(chunk) {
            let into = if shape.spreads() { self.result(chunk) } else { Place::EMPTY };
            step(When::step(self.stages.last), Action::Receive { from: owner, into });
        }
    }

    fn longest_frame(&self) -> usize {
        self.longest_chunk()
    }

    fn scratch_bytes(&self) -> usize {
        if self.rounds.shape.spreads() || self.topology.is_one_node() || self.starts.is_some() {
            return 0;
        }
        self.pipeline.window * self.longest_chunk()
    }

    fn stack_bytes(&self) -> usize {
        let entries = if self.rounds.shape.reduces() { self.stack_depth() } else { 0 };
        self.pipeline.group * entries * self.longest_chunk()
    }
}
