//! The one place where an algorithm is chosen. Every rank must choose alike, so only the signature,
//! the layout and the agreed estimates count.
//!
//! Estimates never change the bits of a result. The order of a sum, and the cut into chunks where that
//! decides the order, follow from the size and the layout alone.

use super::{
    algorithm::Algorithm,
    cost::{ASSUMED_BANDWIDTH, Candidate, FEW_MEMBERS, Model},
    hierarchy::{FixedChunk, Hierarchy},
    routes::Route,
    scheme::Scheme,
};
use crate::{
    element::Encodings,
    op::{Shape, Task},
    topology::{Estimates, NodeSet, Speed, Topology},
};

/// In ring order, a round has this many chunks for each home if it can, to fill the pipeline soon.
const CHUNKS_FOR_A_HOME: usize = 4;
/// Until a link's bandwidth is known, its window suits this many bytes a second. Too large a window
/// costs only cache, which matters only on a link that is this fast.
const FAST: f64 = 12.5e9;
/// A window holds this many round trips at the measured rate, and half of one fills a link. If a
/// window has itself limited that rate, it therefore grows at each survey.
const HEADROOM: f64 = 8.0;
/// The same for a link that several nodes share, whose flows would overflow its queue.
const SHARED_HEADROOM: f64 = 1.0;
/// Where fast links feed a slow one, its queue must hold what is in flight. One of this many seconds is assumed,
/// and a group of chunks fills this share of it.
const QUEUE_TIME: f64 = 10e-3;
const GROUP_SHARE: f64 = 0.4;

/// Whether a call takes [`Algorithm::Direct`], which needs no estimates.
#[inline]
pub(crate) fn takes_one_frame<R>(topology: &Topology, task: &Task<R>) -> bool {
    let fits = match task.shape {
        _ if task.is_varying_exchange() => false,
        // Every rank would reduce the whole buffer.
        Shape::AllReduce => task.bytes() <= topology.sizes.short,
        _ => task.longest() <= topology.sizes.chunk,
    };
    fits && (topology.is_one_node() || topology.world_size() == 2)
}

#[inline]
pub(crate) fn select<R>(topology: &Topology, estimates: &Estimates, task: &Task<R>) -> Algorithm {
    if takes_one_frame(topology, task) {
        return Algorithm::Direct;
    }
    if task.shape == Shape::Exchange {
        return exchange(topology, estimates, task.is_varying_exchange());
    }
    if topology.is_one_node() {
        return Algorithm::Hierarchy(on_one_node(topology, task.shape));
    }
    let is_short = task.bytes() <= topology.sizes.short;
    let shape = if is_short { Shape::AllReduce } else { task.shape };
    let stride = if is_short { task.bytes() } else { task.stride(topology) };
    let is_exact = task.encodings == Encodings::EXACT;
    let choice = Choice {
        topology,
        shape,
        bytes: task.bytes().min(topology.sizes.round),
        stride,
        is_short,
        is_exact,
        // Each hop of a lossy format rounds, so there the route itself decides the bits.
        estimates: if is_exact { estimates } else { &Estimates::NOMINAL },
    };
    let scheme = choice.scheme(&estimates.for_windows_of(choice.bytes));
    if is_short { Algorithm::Overlay(scheme) } else { Algorithm::Hierarchy(scheme) }
}

/// Whether a task between nodes has [`fixed_chunks`]. Smaller ones are cut to suit the estimates.
pub(crate) fn has_fixed_chunks<R>(topology: &Topology, task: &Task<R>) -> bool {
    task.shape != Shape::Exchange
        && task.bytes() > topology.sizes.tree
        && !takes_one_frame(topology, task)
}

/// The chunks of each round, in which any algorithm that is selected for the task agrees.
pub(crate) fn fixed_chunks<R>(topology: &Topology, task: &Task<R>) -> Option<Vec<Vec<FixedChunk>>> {
    let algorithm =
        has_fixed_chunks(topology, task).then(|| select(topology, &Estimates::NOMINAL, task));
    let Algorithm::Hierarchy(scheme) = algorithm? else { return None };
    let whole = Scheme { pieces: 1, ..scheme };
    Some(Hierarchy::new(topology, &whole, task.all_rounds(topology)).fixed_chunks())
}

fn exchange(topology: &Topology, estimates: &Estimates, is_varying: bool) -> Algorithm {
    let Topology { layout, sizes, .. } = topology;
    let speed = if layout.site_count() > 1 { estimates.between } else { estimates.inside };
    let speed = Speed { bandwidth: speed.bandwidth.or(Some(ASSUMED_BANDWIDTH)), ..speed };
    // Single frames pace uneven shares best. But a window of them spans many peers, if there are many,
    // and each flow then learns only its small part of the link's rate.
    let has_bursts = !is_varying && layout.node_count() > FEW_MEMBERS;
    let burst = if has_bursts { sizes.window.div_ceil(sizes.chunk) } else { 1 };
    let least = if has_bursts { 2 * sizes.chunk } else { sizes.window };
    Algorithm::Pairwise {
        window_bytes: least + in_flight(speed, SHARED_HEADROOM),
        burst,
        skips_node: false,
    }
}

/// The bytes that keep a link busy through a round trip.
fn in_flight(speed: Speed, headroom: f64) -> usize {
    (2.0 * speed.latency
        * speed.bandwidth.map_or(FAST, |rate| (headroom * rate).min(FAST.max(2.0 * rate))))
        as usize
}

fn on_one_node(topology: &Topology, shape: Shape) -> Scheme {
    let sizes = &topology.sizes;
    Scheme {
        inside: Route::Ring,
        between: Route::Ring,
        chunk_bytes: sizes.chunk,
        ways: if shape == Shape::AllReduce { topology.world_size() } else { 1 },
        pieces: 1,
        homes: 1,
        relieved: NodeSet::EMPTY,
        relays: false,
        group: 1,
        depth: sizes.window.div_ceil(sizes.chunk),
        spacing: 1,
    }
}

/// A call between nodes.
struct Choice<'a> {
    topology: &'a Topology,
    estimates: &'a Estimates,
    shape: Shape,
    /// Of one round: the whole buffer, and one share.
    bytes: usize,
    stride: usize,
    is_short: bool,
    is_exact: bool,
}

impl Choice<'_> {
    /// Whether each rank's share has its own home.
    fn is_dealt(&self) -> bool {
        matches!(self.shape, Shape::AllGather | Shape::ReduceScatter)
    }

    fn is_small(&self) -> bool {
        self.bytes <= self.topology.sizes.tree
    }

    /// The number of homes at which every node and every site has its turn.
    fn all_homes(&self) -> usize {
        let layout = &self.topology.layout;
        layout.largest_site().next_multiple_of(layout.site_count())
    }

    fn chunk_bytes(&self) -> usize {
        let sizes = &self.topology.sizes;
        let ways = if self.is_dealt() { 1 } else { self.all_homes() };
        let filling = (self.stride / ways / CHUNKS_FOR_A_HOME).next_power_of_two();
        if self.is_small() { sizes.chunk } else { filling.clamp(sizes.least_chunk, sizes.chunk) }
    }

    fn model(&self, members: usize, speed: Speed) -> Model {
        let Self { shape, bytes, .. } = *self;
        let ranks_per_core = self.estimates.ranks_per_core;
        Model {
            shape,
            members,
            bytes,
            chunk_bytes: self.chunk_bytes(),
            is_large: !self.is_small(),
            speed,
            ranks_per_core,
        }
    }

    /// The cheapest of the routes that give this call its bits. Doubling needs the level to be the top.
    fn best(&self, model: &Model, is_top: bool) -> Candidate {
        let members = model.members;
        if members == 1 {
            return Candidate { route: Route::Ring, homes: 1 };
        }
        let adds = self.shape.reduces();
        let may_ring = !self.is_short && (!adds || !self.is_small() || members == 2);
        let may_tree = !adds || self.is_small();
        let may_double =
            is_top && self.is_exact && self.shape == Shape::AllReduce && self.is_small();
        let fewest_homes = if self.is_dealt() { members } else { 1 };
        let most_homes = if self.is_short { 1 } else { members };
        let rings = model.in_ring_order().filter(|_| may_ring);
        let trees = model.trees(fewest_homes, most_homes).filter(|_| may_tree);
        model.cheapest(rings.chain(trees).chain(model.doublings().filter(|_| may_double)))
    }

    fn best_between(&self) -> Candidate {
        let sites = self.topology.layout.site_count();
        let best = self.best(&self.model(sites, self.estimates.between), true);
        match best.route {
            // Two sites exchange their sums: the same bytes and the same bits, in one crossing.
            _ if sites == 2 && self.is_exact && self.shape == Shape::AllReduce => {
                Candidate { route: Route::Doubling { steps: 1 }, homes: 1 }
            }
            // Each pair of sites has a path of its own, and a ring would leave most of them idle.
            Route::Ring if sites > 2 && self.shape.root().is_none() => {
                Candidate { route: Route::Star, ..best }
            }
            _ => best,
        }
    }

    /// `measured` decides only how much is in flight.
    fn scheme(&self, measured: &Estimates) -> Scheme {
        let layout = &self.topology.layout;
        let nodes = layout.largest_site();
        let between = self.best_between();
        let mut inside =
            self.best(&self.model(nodes, self.estimates.inside), layout.site_count() == 1);
        let mut relieved = NodeSet::EMPTY;
        if self.shape == Shape::AllReduce && !self.is_short && !self.estimates.slow_nodes.is_empty()
        {
            let route = if self.is_small() { Route::Tree { steps: 1 } } else { Route::Star };
            inside = Candidate { route, homes: nodes };
            relieved = self.estimates.slow_nodes;
        }

        let has_every_home = !self.is_short && (!self.is_small() || inside.route == Route::Ring);
        let homes = if has_every_home { self.all_homes() } else { inside.homes.max(between.homes) };
        let has_sites = layout.site_count() > 1;
        let group = match has_sites {
            _ if self.is_dealt() => layout.world_size(),
            false => homes.min(nodes - relieved.len()),
            true => homes,
        };
        let flows_meet = has_sites || !relieved.is_empty();
        let cutting = self.estimates.for_windows_of(self.bytes);
        let tightest = if has_sites { cutting.between } else { cutting.inside };
        let queue_bytes = match tightest.bandwidth {
            Some(rate) if flows_meet && !self.is_small() => rate * QUEUE_TIME,
            _ => f64::INFINITY,
        };
        let pieces = self.pieces(GROUP_SHARE * queue_bytes / group as f64);
        let uncut = |route| match route {
            Route::Ring if pieces > 1 && self.shape.reduces() => Route::Star,
            _ => route,
        };
        let mut scheme = Scheme {
            inside: if nodes > 1 { uncut(inside.route) } else { inside.route },
            between: if has_sites { uncut(between.route) } else { between.route },
            chunk_bytes: self.chunk_bytes(),
            ways: if self.is_dealt() { 1 } else { homes },
            pieces,
            homes,
            relieved,
            relays: self.shape.root().is_some()
                && inside.route != Route::Ring
                && inside.homes > 1
                && nodes > 2,
            group,
            depth: 1,
            spacing: 1,
        };
        // A site's nodes need not move chunks much faster than those can leave the site.
        let inside_speed = match measured.between.bandwidth {
            Some(rate) if has_sites => Speed { bandwidth: Some(rate), ..measured.inside },
            _ => measured.inside,
        };
        let least = self.topology.sizes.window.min(queue_bytes as usize);
        // Frames that a home passes on wait in sockets until their turn, so those must not trail far.
        let headroom = if scheme.relays { SHARED_HEADROOM } else { HEADROOM };
        scheme.depth =
            self.depth(&scheme, scheme.inside, nodes, in_flight(inside_speed, headroom), least);
        if has_sites {
            let depth = self.depth(
                &scheme,
                scheme.between,
                layout.site_count(),
                in_flight(measured.between, SHARED_HEADROOM),
                least,
            );
            scheme.spacing = depth.div_ceil(scheme.depth);
        }
        scheme
    }

    /// Into how many pieces a chunk is cut, to come down to about so many bytes.
    fn pieces(&self, bytes: f64) -> usize {
        // A star would bring every node's bytes to the root.
        if matches!(self.shape, Shape::Reduce(_)) {
            return 1;
        }
        let piece_bytes = (bytes as usize).max(self.topology.sizes.least_chunk);
        1 << (self.chunk_bytes() / piece_bytes).max(1).ilog2()
    }

    /// How many groups of chunks keep a level's links busy while a step is on its way.
    fn depth(
        &self,
        scheme: &Scheme,
        route: Route,
        members: usize,
        in_flight: usize,
        least_bytes: usize,
    ) -> usize {
        let chunk_bytes = scheme.chunk_bytes / scheme.pieces;
        let group_bytes = scheme.group * chunk_bytes;
        let groups =
            (self.bytes / group_bytes).max(self.stride / chunk_bytes / scheme.ways) + scheme.pieces;
        // The part of a group that one member sends in the lightest step.
        let sent = match route {
            Route::Ring if self.shape.root().is_none() => group_bytes / members,
            Route::Tree { steps: 2.. } | Route::Doubling { steps: 2.. } => return groups,
            Route::Doubling { .. } => group_bytes,
            _ => group_bytes - group_bytes / members.max(2),
        };
        let least = least_bytes.div_ceil(group_bytes);
        in_flight.div_ceil(sent.max(1)).max(least).clamp(1, groups)
    }
}
