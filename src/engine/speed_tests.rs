//! The bytes and the virtual time that calls take on simulated links, with the real sizes.

use super::simulation::simulate;
use crate::{
    element::{Encodings, Reduce},
    op::{Shape, Shares, Task},
    topology::{Estimates, Layout, Node, NodeSet, Rank, Sizes, Speed, fifo_bytes},
    transport::simulated::{Cable, Model, Network},
};
use fastrand::Rng;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIGABIT: f64 = 125e6;

/// Leaves the buffers untouched, so that they take no memory.
struct Idle;

impl Reduce for Idle {
    fn fold<'a>(&self, _: &mut [u8], _: usize, _: usize, _: impl Fn(usize) -> &'a [u8]) {}

    fn merge(&self, _: &mut [u8], _: usize, _: &[u8], _: usize) {}
}

struct Cluster {
    layout: Layout,
    model: Model,
}

struct Outcome {
    seconds: f64,
    /// By node.
    sent: Vec<usize>,
    between_sites: usize,
}

impl Cluster {
    fn new(layout: Layout, latency: f64, bandwidth: f64) -> Self {
        // Frames are lent, not copied, only where a node has one rank.
        let carries_bytes = layout.largest_node() > 1;
        let model = Model {
            inside: Cable { latency, bandwidth },
            between: Cable { latency: 10e-3, bandwidth: GIGABIT / 10.0 },
            odd_node: None,
            window: usize::MAX,
            carries_bytes,
        };
        Self { layout, model }
    }

    fn of_nodes(nodes: usize, latency: f64, bandwidth: f64) -> Self {
        Self::new(Layout::by_key(0..nodes), latency, bandwidth)
    }

    /// With these numbers of ranks on its nodes.
    fn on_ethernet(ranks: &[usize]) -> Self {
        let nodes = ranks.iter().enumerate().flat_map(|(node, &ranks)| vec![node; ranks]);
        Self::new(Layout::by_key(nodes), 100e-6, GIGABIT)
    }

    fn estimates(&self) -> Estimates {
        let Model { inside, between, odd_node, .. } = self.model;
        let speed = |Cable { latency, bandwidth }| Speed { latency, bandwidth: Some(bandwidth) };
        let mut slow_nodes = NodeSet::EMPTY;
        if let Some((node, _)) = odd_node {
            slow_nodes.insert(node);
        }
        Estimates {
            inside: speed(inside),
            between: speed(between),
            slow_nodes,
            ..Estimates::NOMINAL
        }
    }

    /// `shares` gives a rank's input and output.
    fn run<'a>(&self, shape: Shape, shares: impl Fn(Rank) -> [Shares<'a>; 2]) -> Outcome {
        let layout = &self.layout;
        let network = Network::new(layout, self.model);
        let sizes = Sizes::of(layout, fifo_bytes(layout));
        simulate(&network, layout, sizes, &mut Rng::with_seed(0), async |call| {
            call.estimates = self.estimates();
            let [input, output] = shares(call.topology.me);
            let task = Task { shape, input, output, reducer: Idle, encodings: Encodings::EXACT };
            call.run(&task, &vec![0; input.total()], &mut vec![0; output.total()]).await
        });
        let between_sites = network.most_between_sites();
        Outcome { seconds: network.now(), sent: network.sent(), between_sites }
    }

    /// `bytes` is the size of the larger buffer.
    fn measure(&self, shape: Shape, bytes: usize) -> Outcome {
        let ranks = self.layout.world_size();
        let whole = Shares::Whole(bytes);
        let equal = Shares::Equal { each: bytes / ranks, ranks };
        self.run(shape, |me| match shape {
            Shape::Broadcast(root) if root == me => [whole, Shares::NONE],
            Shape::Reduce(root) if root != me => [whole, Shares::NONE],
            Shape::AllReduce | Shape::Broadcast(_) | Shape::Reduce(_) => [Shares::NONE, whole],
            Shape::AllGather => [Shares::NONE, equal],
            Shape::ReduceScatter => [equal, Shares::Whole(bytes / ranks)],
            Shape::Exchange => [equal, equal],
        })
    }

    /// The limit is the bytes that a node must send, at its link's rate, and one delay.
    fn share_of_limit(&self, shape: Shape, bytes: usize) -> f64 {
        let away = 1.0 - 1.0 / self.layout.node_count() as f64;
        let buffers = match shape {
            Shape::AllReduce => 2.0 * away,
            Shape::Broadcast(_) | Shape::Reduce(_) => 1.0,
            _ => away,
        };
        let Cable { latency, bandwidth } = self.model.inside;
        (buffers * bytes as f64 / bandwidth + latency) / self.measure(shape, bytes).seconds
    }
}

#[track_caller]
fn assert_reaches(least: f64, share: f64, case: impl std::fmt::Debug) {
    assert!((least..=1.0001).contains(&share), "{case:?} reaches {share} of the limit");
}

fn check_allreduce_on(node_counts: impl IntoIterator<Item = usize>) {
    for nodes in node_counts {
        let cluster = Cluster::of_nodes(nodes, 100e-6, 10.0 * GIGABIT);
        assert_reaches(0.95, cluster.share_of_limit(Shape::AllReduce, 64 * MIB), nodes);
    }
}

#[test]
fn a_large_allreduce_fills_its_links_on_some_numbers_of_nodes() {
    check_allreduce_on([2, 3, 5, 8, 17, 32, 33, 65, 130]);
    for ranks in [&[4, 4][..], &[4, 2, 1]] {
        let share = Cluster::on_ethernet(ranks).share_of_limit(Shape::AllReduce, 8 * MIB);
        assert_reaches(0.95, share, ranks);
    }
}

#[test]
#[ignore = "it takes minutes, and .ci/full runs it"]
fn a_large_allreduce_fills_its_links_on_every_number_of_nodes() {
    check_allreduce_on((2..=130).chain([1024]));
}

#[test]
fn a_long_fast_link_is_filled() {
    for nodes in [2, 3, 4, 7, 16, 33] {
        let cluster = Cluster::of_nodes(nodes, 1e-3, 100.0 * GIGABIT);
        assert_reaches(0.9, cluster.share_of_limit(Shape::AllReduce, 256 * MIB), nodes);
    }
}

#[test]
fn every_other_collective_fills_a_long_link_too() {
    use Shape::*;
    for shape in [Broadcast(Rank(1)), Reduce(Rank(1)), AllGather, ReduceScatter, Exchange] {
        for nodes in [2, 4, 9] {
            let share = Cluster::of_nodes(nodes, 10e-3, GIGABIT).share_of_limit(shape, 144 * MIB);
            assert_reaches(0.9, share, (shape, nodes));
        }
    }
}

#[test]
fn each_node_sends_the_least_that_arithmetic_allows() {
    for ranks in [&[4, 4][..], &[2, 2, 2, 2], &[4, 2, 1], &[1; 5], &[8]] {
        let nodes = ranks.len();
        let world_size = ranks.iter().sum::<usize>();
        let bytes = 6720 * KIB;
        let sent = |shape| Cluster::on_ethernet(ranks).measure(shape, bytes).sent;
        let total = |shape| sent(shape).iter().sum::<usize>();
        assert_eq!(sent(Shape::AllReduce), vec![bytes * 2 * (nodes - 1) / nodes; nodes]);
        for shape in [Shape::Broadcast(Rank(0)), Shape::Reduce(Rank(0))] {
            assert_eq!(total(shape), bytes * (nodes - 1), "{shape:?} on {ranks:?}");
        }
        let all_but = |node: usize| bytes / world_size * (world_size - ranks[node]);
        assert_eq!(sent(Shape::ReduceScatter), (0..nodes).map(all_but).collect::<Vec<_>>());
        assert_eq!(total(Shape::AllGather), bytes * (nodes - 1));
    }
}

#[test]
fn small_and_middle_sizes_take_a_logarithmic_number_of_hops() {
    use Shape::*;
    for nodes in [3, 4, 5, 13, 33, 100] {
        let cluster = Cluster::of_nodes(nodes, 1.0, 1e12);
        let most_hops = f64::from(nodes.next_power_of_two().ilog2() + 1);
        for shape in [AllReduce, Broadcast(Rank(1)), Reduce(Rank(1)), AllGather, ReduceScatter] {
            for bytes in [64, KIB, 16 * KIB].map(|share| share * nodes) {
                let hops = cluster.measure(shape, bytes).seconds.floor();
                assert!(
                    hops <= most_hops,
                    "{shape:?} of {bytes} takes {hops} hops on {nodes} nodes"
                );
            }
        }
    }
}

/// The time may grow with the size, and by about half besides, as when two hops become three.
#[test]
fn no_size_and_no_number_of_nodes_is_a_cliff() {
    use Shape::*;
    for shape in [AllReduce, Broadcast(Rank(1)), AllGather] {
        for (latency, bandwidth) in [(50e-6, 10.0 * GIGABIT), (5e-3, GIGABIT)] {
            let time = |nodes, bytes| {
                Cluster::of_nodes(nodes, latency, bandwidth).measure(shape, bytes).seconds
            };
            let check = |before: f64, after: f64, growth: f64, case: (usize, usize)| {
                let ratio = after / before / growth;
                assert!(
                    ratio < 1.6,
                    "{shape:?} jumps {ratio} times at {case:?}, {latency} s apart"
                );
            };
            for nodes in [4, 16, 33] {
                let sizes = std::iter::successors(Some(KIB), |bytes| Some(bytes * 5 / 4));
                let sizes = sizes
                    .take_while(|&bytes| bytes < 8 * MIB)
                    .map(|bytes| bytes.next_multiple_of(4 * nodes));
                let times: Vec<_> = sizes.map(|bytes| (bytes, time(nodes, bytes))).collect();
                for pair in times.windows(2) {
                    check(pair[0].1, pair[1].1, 1.25, (nodes, pair[1].0));
                }
            }
            for bytes in [4 * KIB, 512 * KIB] {
                let times: Vec<_> = (4..40).map(|nodes| (nodes, time(nodes, bytes))).collect();
                for pair in times.windows(2) {
                    check(pair[0].1, pair[1].1, 1.0, (pair[1].0, bytes));
                }
            }
        }
    }
}

#[test]
fn a_sum_crosses_between_sites_as_seldom_as_it_can() {
    let bytes = 24 * MIB;
    for (sites, crossings) in [("abababab", 1.0), ("abbbb", 1.0), ("abcaba", 2.0 / 3.0)] {
        let cluster = Cluster::new(Layout::by_site(sites.chars().zip(0..)), 250e-6, GIGABIT);
        let outcome = cluster.measure(Shape::AllReduce, bytes);
        let least = crossings * bytes as f64;
        assert!(outcome.between_sites as f64 <= 1.01 * least, "{sites}: {}", outcome.between_sites);
        assert_reaches(0.9, least / cluster.model.between.bandwidth / outcome.seconds, sites);
    }
}

#[test]
fn a_slow_node_carries_the_buffer_once() {
    let bytes = 24 * MIB;
    for nodes in [3, 4, 9] {
        let mut cluster = Cluster::of_nodes(nodes, 250e-6, GIGABIT);
        cluster.model.odd_node = Some((Node(2), GIGABIT / 10.0));
        let outcome = cluster.measure(Shape::AllReduce, bytes);
        assert_eq!(outcome.sent[2], bytes);
        assert_reaches(0.9, bytes as f64 / (GIGABIT / 10.0) / outcome.seconds, nodes);
    }
}

#[test]
fn an_exchange_of_uneven_shares_keeps_every_link_busy() {
    let nodes = 8;
    let small = MIB / 4;
    let large = 6 * MIB;
    let bounds_of = |me: usize| {
        let start = |to: usize| to * small + if to + me >= nodes { large } else { 0 };
        (0..=nodes).map(start).collect::<Vec<_>>()
    };
    let bounds: Vec<_> = (0..nodes).map(bounds_of).collect();
    let cluster = Cluster::of_nodes(nodes, 250e-6, GIGABIT);
    let outcome = cluster.run(Shape::Exchange, |me| [Shares::Bounded(&bounds[me.0]); 2]);
    assert_reaches(0.9, outcome.sent[0] as f64 / GIGABIT / outcome.seconds, "the exchange");
}
