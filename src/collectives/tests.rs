//! Whole jobs in one thread, in seeded orders, over links that hold one frame.

use super::{Call, Fault, Shape, Shares, Task, Workspace};
use crate::{
    element::{Reduce, Reducer, Wire},
    topology::{Layout, Rank, Sizes},
    transport::memory::{Network, Port},
};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, pod_read_unaligned};
use fastrand::Rng;
use std::task::{Context, Waker};

/// Stands for an element, and records which contributions went into it.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Symbol {
    /// The sum of a hash of each contributing rank, so that none can be missed or counted twice.
    contributors: u64,
    ranks: u32,
    position: u32,
}

const SYMBOL: usize = size_of::<Symbol>();

fn symbols(ranks: std::ops::Range<usize>, len: usize) -> Vec<Symbol> {
    let hashes = ranks.clone().map(|rank| Rng::with_seed(rank as u64).u64(..));
    let (contributors, ranks) = (hashes.fold(0, u64::wrapping_add), ranks.len() as u32);
    (0..len as u32).map(|position| Symbol { contributors, ranks, position }).collect()
}

/// Also checks the weights that a mean would be given.
struct Tally;

impl Reduce for Tally {
    fn fold<'a>(
        &self,
        own: &mut [u8],
        place: usize,
        ranks: usize,
        part: impl Fn(usize) -> &'a [u8],
    ) {
        for (done, other) in (0..ranks).filter(|&other| other != place).enumerate() {
            self.merge(own, done + 1, part(other), 1);
        }
    }

    fn merge(&self, own: &mut [u8], own_ranks: usize, other: &[u8], other_ranks: usize) {
        for (own, other) in own.chunks_mut(SYMBOL).zip(other.chunks(SYMBOL)) {
            let (mut a, b): (Symbol, Symbol) = (pod_read_unaligned(own), pod_read_unaligned(other));
            assert_eq!(
                (a.position, a.ranks as usize, b.ranks as usize),
                (b.position, own_ranks, other_ranks)
            );
            a.contributors = a.contributors.wrapping_add(b.contributors);
            a.ranks += b.ranks;
            own.copy_from_slice(cast_slice(&[a]));
        }
    }
}

type SimulatedCall<'a> = Call<'a, Port<'a>, Port<'a>>;

/// Runs `program` on every rank, and returns the bytes that each node sent.
fn simulate(
    layout: &Layout,
    sizes: Sizes,
    rng: &mut Rng,
    program: impl AsyncFn(&mut SimulatedCall) -> Result<(), Fault>,
) -> Vec<usize> {
    let network = &Network::new(layout);
    let rank = async |me| {
        let (port, workspace) = (&Port { network, me }, &mut Workspace::new(layout, sizes));
        program(&mut Call { layout, me, link: port, board: port, workspace }).await.unwrap();
    };
    let mut running: Vec<_> = (0..layout.world_size()).map(|me| Box::pin(rank(Rank(me)))).collect();
    while !running.is_empty() {
        // Most rounds leave some ranks out, so that the others run ahead.
        let (everyone, before) = (rng.u8(..4) == 0, running.len());
        rng.shuffle(&mut running);
        running.retain_mut(|rank| {
            (!everyone && rng.bool())
                || rank.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending()
        });
        let stuck = !network.moved.take() && running.len() == before;
        assert!(!(everyone && stuck), "deadlock with {sizes:?} on {layout:?}");
    }
    assert!(network.is_empty(), "a frame was never taken");
    network.sent.take()
}

/// Does one collective with `len` symbols in a share, and checks its result.
async fn perform(call: &mut SimulatedCall<'_>, shape: Shape, len: usize) -> Result<(), Fault> {
    let (me, ranks) = (call.me.0, call.layout.world_size());
    let (of, all) = (|rank, len| symbols(rank..rank + 1, len), |len| symbols(0..ranks, len));
    let (whole, equal) = (Shares::Whole(len * SYMBOL), Shares::Equal { each: len * SYMBOL, ranks });
    let mine = |symbols: Vec<Symbol>| symbols[me * len..][..len].to_vec();
    let none = || (Shares::NONE, Vec::new());
    let (input, (output, mut data), expected) = match shape {
        Shape::AllReduce => (none(), (whole, of(me, len)), all(len)),
        Shape::Broadcast(root) => (none(), (whole, of(me, len)), of(root.0, len)),
        Shape::Reduce(root) if root.0 == me => (none(), (whole, of(me, len)), all(len)),
        Shape::Reduce(_) => ((whole, of(me, len)), none(), Vec::new()),
        Shape::AllGather => {
            let gathered = (0..ranks).flat_map(|rank| of(rank, len)).collect();
            ((whole, of(me, len)), (equal, all(ranks * len)), gathered)
        }
        Shape::ReduceScatter => {
            ((equal, of(me, ranks * len)), (whole, all(len)), mine(all(ranks * len)))
        }
        Shape::Exchange => {
            let dealt = (0..ranks).flat_map(|rank| mine(of(rank, ranks * len))).collect();
            ((equal, of(me, ranks * len)), (equal, all(ranks * len)), dealt)
        }
    };
    let (source, target) = (cast_slice(&input.1), cast_slice_mut(&mut data));
    let (input, wire) = (input.0, Wire::Exact);
    if shape.reduces() {
        call.run(&Task { shape, input, output, reducer: Tally, wire }, source, target).await?;
    } else {
        let task = Task { shape, input, output, reducer: Reducer::overlay(), wire };
        call.run(&task, source, target).await?;
    }
    assert!(data == expected, "{shape:?} is wrong on rank {me}");
    Ok(())
}

fn shapes(root: usize) -> [Shape; 6] {
    use Shape::*;
    [AllReduce, Broadcast(Rank(root)), Reduce(Rank(root)), AllGather, ReduceScatter, Exchange]
}

fn nodes_of(ranks: &[usize]) -> Vec<usize> {
    ranks.iter().enumerate().flat_map(|(node, &ranks)| vec![node; ranks]).collect()
}

fn small_pieces(lag: usize) -> Sizes {
    Sizes { short: 64, piece: 128, lane: 0, lag, round: 4096 }
}

#[test]
fn every_rank_contributes_once_on_any_layout_in_any_order() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let mut nodes = match seed % 6 {
            0 => nodes_of(&[2, 3, 3]),
            1 => nodes_of(&[4, 2, 1]),
            _ => nodes_of(&(0..rng.usize(1..8)).map(|_| rng.usize(1..6)).collect::<Vec<_>>()),
        };
        if rng.bool() {
            rng.shuffle(&mut nodes);
        }
        let lens = [rng.usize(..6), rng.usize(..40), rng.usize(..500)];
        let (root, sizes) = (rng.usize(..nodes.len()), small_pieces(rng.usize(1..6)));
        simulate(&Layout::by_key(nodes), sizes, rng, async |call| {
            for len in lens {
                for shape in shapes(root) {
                    let is_dealt =
                        !matches!(shape, Shape::AllReduce | Shape::Broadcast(_) | Shape::Reduce(_));
                    perform(call, shape, if is_dealt { len / 8 } else { len }).await?;
                }
            }
            call.barrier().await
        });
    }
}

#[test]
fn each_node_sends_the_least_that_arithmetic_allows() {
    for ranks in [&[4, 4][..], &[2, 2, 2, 2], &[4, 2, 1], &[1; 5], &[8]] {
        let (layout, nodes, len) = (Layout::by_key(nodes_of(ranks)), ranks.len(), 60 << 10);
        let (sizes, rng) = (Sizes::of(&layout), &mut Rng::with_seed(0));
        let mut sent =
            |shape| simulate(&layout, sizes, rng, async |call| perform(call, shape, len).await);
        let (bytes, world) = (len * SYMBOL, layout.world_size());
        assert_eq!(sent(Shape::AllReduce), vec![bytes * 2 * (nodes - 1) / nodes; nodes]);
        assert_eq!(sent(Shape::Broadcast(Rank(0))), [vec![bytes; nodes - 1], vec![0]].concat());
        assert_eq!(sent(Shape::Reduce(Rank(0))), [vec![0], vec![bytes; nodes - 1]].concat());
        let all_but = |node: usize| bytes * (world - ranks[node % nodes]);
        assert_eq!(sent(Shape::ReduceScatter), (0..nodes).map(all_but).collect::<Vec<_>>());
        assert_eq!(sent(Shape::AllGather), (1..=nodes).map(all_but).collect::<Vec<_>>());
    }
}

#[test]
fn a_thousand_ranks_agree() {
    for ranks in [vec![8; 128], [1, 7, 23, 33].repeat(16), vec![1; 1024]] {
        let len = if ranks.len() == 1024 { 4 } else { 1100 };
        simulate(
            &Layout::by_key(nodes_of(&ranks)),
            Sizes { round: 1 << 20, ..small_pieces(2) },
            &mut Rng::with_seed(3),
            async |call| {
                perform(call, Shape::AllReduce, 3).await?;
                perform(call, Shape::AllReduce, len).await?;
                perform(call, Shape::Broadcast(Rank(1000)), 50).await
            },
        );
    }
}

#[test]
fn no_call_ends_before_every_rank_has_entered_it() {
    let layout = Layout::by_key(nodes_of(&[2, 3, 1]));
    let cases = (0..6).flat_map(|late| [(late, 0), (late, 100)]);
    for ((late, len), shape) in cases.flat_map(|case| shapes(0).map(|shape| (case, shape))) {
        let (network, mut context) = (&Network::new(&layout), Context::from_waker(Waker::noop()));
        let rank = async |me| {
            let (port, workspace) =
                (&Port { network, me }, &mut Workspace::new(&layout, small_pieces(1)));
            perform(
                &mut Call { layout: &layout, me, link: port, board: port, workspace },
                shape,
                len,
            )
            .await
        };
        let mut early: Vec<_> =
            (0..6).filter(|&me| me != late).map(|me| Box::pin(rank(Rank(me)))).collect();
        for _ in 0..100 {
            assert!(early.iter_mut().all(|rank| rank.as_mut().poll(&mut context).is_pending()));
        }
    }
}
