//! What the planners and the executor do together, on simulated links.

use super::{
    poll::poll,
    simulation::{SYMBOL, SimulatedCall, perform, run_rank, simulate},
};
use crate::{
    algorithms::{Algorithm, select},
    op::{Fault, Shape, Shares, Task},
    topology::{Layout, Rank, Sizes, Topology, fifo_bytes},
    transport::simulated::{Model, Network},
};
use fastrand::Rng;

fn shapes(root: usize) -> [Shape; 6] {
    use Shape::*;
    [AllReduce, Broadcast(Rank(root)), Reduce(Rank(root)), AllGather, ReduceScatter, Exchange]
}

fn nodes_of(ranks: &[usize]) -> Vec<usize> {
    ranks.iter().enumerate().flat_map(|(node, &ranks)| vec![node; ranks]).collect()
}

fn small_chunks(depth: usize) -> Sizes {
    Sizes { short: 64, ring: 512, chunk: 128, depth, round: 4096 }
}

fn over_one_frame(
    layout: &Layout,
    sizes: Sizes,
    rng: &mut Rng,
    program: impl AsyncFn(&mut SimulatedCall) -> Result<(), Fault>,
) {
    simulate(&Network::new(layout, Model::ONE_FRAME), layout, sizes, rng, program);
}

/// Does one collective with the real sizes. Returns its time, and the bytes that each node has sent.
fn measure(ranks: &[usize], model: Model, shape: Shape, bytes: usize) -> (f64, Vec<usize>) {
    let layout = Layout::by_key(nodes_of(ranks));
    let network = Network::new(&layout, model);
    let sizes = Sizes::of(&layout, fifo_bytes(&layout));
    let program = async |call: &mut SimulatedCall| perform(call, shape, bytes / SYMBOL, true).await;
    simulate(&network, &layout, sizes, &mut Rng::with_seed(0), program);
    (network.now(), network.sent())
}

#[test]
fn every_rank_contributes_once_on_any_layout_in_any_order() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let mut nodes = match seed % 8 {
            0 => nodes_of(&[2, 3, 3]),
            1 => nodes_of(&[4, 2, 1]),
            2 => vec![0, 1],
            _ => nodes_of(&(0..rng.usize(1..10)).map(|_| rng.usize(1..5)).collect::<Vec<_>>()),
        };
        if rng.bool() {
            rng.shuffle(&mut nodes);
        }
        let lens = [rng.usize(..6), rng.usize(..40), rng.usize(..500)];
        let root = rng.usize(..nodes.len());
        let is_in_place = rng.bool();
        over_one_frame(&Layout::by_key(nodes), small_chunks(rng.usize(1..6)), rng, async |call| {
            for len in lens {
                for shape in shapes(root) {
                    let is_dealt =
                        matches!(shape, Shape::AllGather | Shape::ReduceScatter | Shape::Exchange);
                    perform(call, shape, if is_dealt { len / 8 } else { len }, is_in_place).await?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn an_exchange_of_uneven_shares_ends_although_ranks_differ_in_their_rounds() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let ranks = rng.usize(1..7);
        let layout = Layout::by_key((0..ranks).map(|_| rng.u8(..3)).collect::<Vec<_>>());
        let share = |from: usize, to: usize| {
            let mut rng = Rng::with_seed(seed << 8 | (from * 8 + to) as u64);
            let most = 1 << rng.u32(..13);
            (0..rng.usize(..most)).map(|_| rng.u8(..)).collect::<Vec<_>>()
        };
        let bounds = |shares: &[Vec<u8>]| {
            (0..=ranks).map(|rank| shares[..rank].iter().map(Vec::len).sum()).collect::<Vec<_>>()
        };
        over_one_frame(&layout, small_chunks(1), rng, async |call| {
            let me = call.topology.me.0;
            let sent: Vec<_> = (0..ranks).map(|to| share(me, to)).collect();
            let expected: Vec<_> = (0..ranks).map(|from| share(from, me)).collect();
            let [input, output] = [bounds(&sent), bounds(&expected)];
            let mut received = vec![0; output[ranks]];
            let task =
                Task::moving(Shape::Exchange, Shares::Bounded(&input), Shares::Bounded(&output));
            call.run(&task, &sent.concat(), &mut received).await?;
            assert!(received == expected.concat());
            Ok(())
        });
    }
}

#[test]
fn each_node_sends_the_least_that_arithmetic_allows() {
    for ranks in [&[4, 4][..], &[2, 2, 2, 2], &[4, 2, 1], &[1; 5], &[8]] {
        let nodes = ranks.len();
        let bytes = 960 << 10;
        let sent = |shape| measure(ranks, Model::ONE_FRAME, shape, bytes).1;
        assert_eq!(sent(Shape::AllReduce), vec![bytes * 2 * (nodes - 1) / nodes; nodes]);
        assert_eq!(sent(Shape::Broadcast(Rank(0))), [vec![bytes; nodes - 1], vec![0]].concat());
        assert_eq!(sent(Shape::Reduce(Rank(0))), [vec![0], vec![bytes; nodes - 1]].concat());
        let all_but = |node: usize| bytes * (ranks.iter().sum::<usize>() - ranks[node % nodes]);
        assert_eq!(sent(Shape::ReduceScatter), (0..nodes).map(all_but).collect::<Vec<_>>());
        assert_eq!(sent(Shape::AllGather), (1..=nodes).map(all_but).collect::<Vec<_>>());
    }
}

#[test]
fn halving_and_doubling_sends_the_rings_bytes_in_a_logarithmic_number_of_hops() {
    let hops_only = Model { latency: 1.0, bandwidth: f64::INFINITY, window: usize::MAX };
    for (nodes, hops) in [(4, 4), (5, 6), (8, 6), (13, 8), (33, 12)] {
        let bytes = nodes * (16 << 10);
        let layout = Layout::by_key(0..nodes);
        let topology = Topology { sizes: Sizes::of(&layout, 0), layout, me: Rank(0) };
        let task = Task::moving(Shape::AllReduce, Shares::NONE, Shares::Whole(bytes));
        assert_eq!(select(&topology, &task), Algorithm::HalvingDoubling);
        let (time, sent) = measure(&vec![1; nodes], hops_only, Shape::AllReduce, bytes);
        assert!(time <= f64::from(hops), "{nodes} nodes take {time} hops");
        assert_eq!(sent, vec![bytes * 2 * (nodes - 1) / nodes; nodes]);
    }
}

#[test]
fn a_large_allreduce_fills_its_links() {
    let ethernet = Model { latency: 100e-6, bandwidth: 125e6, window: 4 << 20 };
    for ranks in [&[1, 1][..], &[4, 4], &[4, 2, 1], &[1; 8]] {
        let bytes = 8 << 20;
        let nodes = ranks.len() as f64;
        let limit = bytes as f64 * 2.0 * (nodes - 1.0) / nodes / ethernet.bandwidth;
        let share = limit / measure(ranks, ethernet, Shape::AllReduce, bytes).0;
        assert!((0.95..=1.0).contains(&share), "{ranks:?} reach {share} of the limit");
    }
}

#[test]
fn a_thousand_ranks_agree() {
    for ranks in [vec![8; 128], [1, 7, 23, 33].repeat(16), vec![1; 1024]] {
        let len = if ranks.len() == 1024 { 4 } else { 1100 };
        let sizes = Sizes { ring: 128, round: 1 << 20, ..small_chunks(2) };
        over_one_frame(
            &Layout::by_key(nodes_of(&ranks)),
            sizes,
            &mut Rng::with_seed(3),
            async |call| {
                perform(call, Shape::AllReduce, 3, true).await?;
                perform(call, Shape::AllReduce, len, true).await?;
                perform(call, Shape::Broadcast(Rank(1000)), 50, true).await
            },
        );
    }
}

#[test]
fn no_call_ends_before_every_rank_has_entered_it() {
    for nodes in [&[2, 3, 1][..], &[3], &[1, 1], &[1; 4]] {
        let layout = Layout::by_key(nodes_of(nodes));
        let ranks = 0..layout.world_size();
        let cases = ranks.clone().flat_map(|late| [0, 2, 20, 100].map(|len| (late, len)));
        for ((late, len), shape) in cases.flat_map(|case| shapes(0).map(|shape| (case, shape))) {
            let network = Network::new(&layout, Model { window: usize::MAX, ..Model::ONE_FRAME });
            let program = async |call: &mut SimulatedCall| perform(call, shape, len, false).await;
            let topology =
                |me| Topology { layout: layout.clone(), sizes: small_chunks(1), me: Rank(me) };
            let early = ranks.clone().filter(|&me| me != late);
            let mut early: Vec<_> =
                early.map(|me| Box::pin(run_rank(&network, topology(me), &program))).collect();
            for _ in 0..100 {
                assert!(
                    early.iter_mut().all(|rank| poll(rank.as_mut()).is_pending()),
                    "{shape:?} of {len}"
                );
            }
        }
    }
}
