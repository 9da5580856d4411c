//! What the planners and the executor do together, on simulated links.

use super::{
    poll::poll,
    simulation::{SimulatedCall, perform, run_rank, simulate},
};
use crate::{
    algorithms::{Action, Area, Planner, fixed_chunks, select},
    op::{Fault, Shape, Shares, Task},
    topology::{Estimates, Layout, Node, NodeSet, Rank, Sizes, Speed, Topology},
    transport::simulated::{Model, Network},
};
use fastrand::Rng;
use std::{cell::RefCell, collections::BTreeSet};

fn shapes(root: usize) -> [Shape; 6] {
    use Shape::*;
    [AllReduce, Broadcast(Rank(root)), Reduce(Rank(root)), AllGather, ReduceScatter, Exchange]
}

fn nodes_of(ranks: &[usize]) -> Vec<usize> {
    ranks.iter().enumerate().flat_map(|(node, &ranks)| vec![node; ranks]).collect()
}

/// With these, a few hundred symbols reach every algorithm, and take several rounds.
fn small_chunks(window_chunks: usize) -> Sizes {
    let chunk = 128;
    Sizes {
        short: 64,
        tree: 2048,
        chunk,
        least_chunk: 64,
        window: window_chunks * chunk,
        round: 8192,
    }
}

/// Nodes of any sizes, at up to four sites, with their ranks in any order.
fn any_layout(rng: &mut Rng) -> Layout {
    let mut nodes = match rng.u8(..10) {
        0 => nodes_of(&[2, 3, 3]),
        1 => nodes_of(&[4, 2, 1]),
        2 => vec![0, 1],
        3 | 4 => (0..rng.usize(3..20)).collect(),
        _ => nodes_of(&(0..rng.usize(1..10)).map(|_| rng.usize(1..5)).collect::<Vec<_>>()),
    };
    if rng.bool() {
        rng.shuffle(&mut nodes);
    }
    let site_count = if rng.bool() { 1 } else { rng.usize(2..5) };
    let sites: Vec<_> = nodes.iter().map(|_| rng.usize(..site_count)).collect();
    Layout::by_site(nodes.into_iter().map(|node| (sites[node], node)))
}

fn any_estimates(rng: &mut Rng, layout: &Layout) -> Estimates {
    let mut speed = || Speed {
        latency: 10f64.powf(-6.0 + 5.0 * rng.f64()),
        bandwidth: rng.bool().then(|| 10f64.powf(2.0 + 7.0 * rng.f64())),
    };
    let inside = speed();
    let between = speed();
    let mut slow_nodes = NodeSet::EMPTY;
    let has_slow_nodes = rng.u8(..3) == 0;
    for node in (1..layout.node_count()).filter(|_| has_slow_nodes && rng.u8(..3) == 0) {
        slow_nodes.insert(Node(node));
    }
    Estimates {
        inside,
        between,
        measured_bytes: rng.usize(..10_000),
        slow_nodes,
        ranks_per_core: f64::from(rng.u8(1..20)),
    }
}

fn over_one_frame(
    layout: &Layout,
    sizes: Sizes,
    rng: &mut Rng,
    program: impl AsyncFn(&mut SimulatedCall) -> Result<(), Fault>,
) {
    simulate(&Network::new(layout, Model::ONE_FRAME), layout, sizes, rng, program);
}

#[test]
fn every_rank_contributes_once_on_any_layout_by_any_route_in_any_order() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let layout = any_layout(rng);
        let estimates = any_estimates(rng, &layout);
        let lens = [rng.usize(..4), rng.usize(..70), rng.usize(..600)];
        let root = rng.usize(..layout.world_size());
        let is_in_place = rng.bool();
        over_one_frame(&layout, small_chunks(rng.usize(1..6)), rng, async |call| {
            call.estimates = estimates;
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
fn no_measurement_changes_the_order_of_a_sum() {
    let mut cases_with_a_choice = 0;
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let layout = any_layout(rng);
        let root = Rank(rng.usize(..layout.world_size()));
        let shape =
            [Shape::AllReduce, Shape::Reduce(root), Shape::ReduceScatter][rng.usize(..4) % 3];
        let most = rng.choice([3, 70, 600]).unwrap();
        let len = rng.usize(1..most).div_ceil(if shape == Shape::ReduceScatter { 8 } else { 1 });
        let mut results = BTreeSet::new();
        let mut traffic = BTreeSet::new();
        for _ in 0..5 {
            let estimates = any_estimates(rng, &layout);
            let orders = RefCell::new(vec![Vec::new(); layout.world_size()]);
            let network = Network::new(&layout, Model::ONE_FRAME);
            simulate(&network, &layout, small_chunks(2), rng, async |call| {
                call.estimates = estimates;
                let order = perform(call, shape, len, true).await?;
                orders.borrow_mut()[call.topology.me.0] = order;
                Ok(())
            });
            let orders = orders.into_inner();
            let is_alike = orders.iter().all(|order| *order == orders[0]);
            assert!(is_alike || shape != Shape::AllReduce, "ranks differ with seed {seed}");
            results.insert(orders);
            traffic.insert(network.sent());
        }
        assert_eq!(results.len(), 1, "{shape:?} of {len} with seed {seed}");
        cases_with_a_choice += usize::from(traffic.len() > 1);
    }
    assert!(cases_with_a_choice > 100, "{cases_with_a_choice}");
}

/// A device is told where each chunk goes before its call has any estimates.
#[test]
fn no_measurement_changes_the_bytes_that_a_rank_owns() {
    let mut cases_in_pieces = 0;
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let layout = any_layout(rng);
        let ranks = layout.world_size();
        let estimates = any_estimates(rng, &layout);
        let topology = Topology { layout, sizes: small_chunks(2), me: Rank(rng.usize(..ranks)) };
        let each = rng.usize(1..20_000 / ranks);
        let all = Shares::Equal { each, ranks };
        let task = match shapes(rng.usize(..ranks))[rng.usize(..5)] {
            Shape::AllGather => Task::moving(Shape::AllGather, Shares::Whole(each), all),
            Shape::ReduceScatter => Task::moving(Shape::ReduceScatter, all, Shares::Whole(each)),
            shape => Task::moving(shape, Shares::NONE, Shares::Whole(each * ranks)),
        };
        let fixed = fixed_chunks(&topology, &task).filter(|_| !topology.is_one_node());
        let Some(fixed) = fixed.map(|rounds| rounds.concat()) else { continue };
        let starts: Vec<_> = (0..fixed.len()).map(|chunk| chunk * 1000).collect();
        let algorithm = select(&topology, &estimates, &task);
        let plan = algorithm.hierarchy(&topology, task.all_rounds(&topology)).unwrap();
        let plan = plan.between_nodes(&starts);
        let pieces = plan.pipeline().chunks;
        let mut touched = vec![BTreeSet::new(); fixed.len()];
        for piece in 0..pieces {
            plan.plan(piece, |_, action| {
                let place = if let Action::Send { from, .. } = action {
                    Some(from)
                } else {
                    action.target()
                };
                if let Some(place) =
                    place.filter(|place| place.area == Area::Output && place.len > 0)
                {
                    let chunk = place.start / 1000;
                    assert!(
                        plan.pieces_within(chunk) <= piece && plan.fixed_within(piece) <= chunk
                    );
                    touched[chunk].extend(place.range());
                }
            });
        }
        for ((chunk, touched), start) in fixed.iter().zip(touched).zip(starts.iter().copied()) {
            let len = if chunk.owner == topology.me { chunk.len } else { 0 };
            assert!(touched.into_iter().eq(start..start + len), "{chunk:?} with seed {seed}");
        }
        assert_eq!(
            (plan.pieces_within(fixed.len()), plan.fixed_within(pieces)),
            (pieces, fixed.len())
        );
        cases_in_pieces += usize::from(pieces > fixed.len());
    }
    assert!(cases_in_pieces > 50, "{cases_in_pieces}");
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
fn a_thousand_ranks_agree() {
    for ranks in [vec![8; 128], [1, 7, 23, 33].repeat(16), vec![1; 1024]] {
        let len = if ranks.len() == 1024 { 4 } else { 1100 };
        let sizes = Sizes { tree: 128, round: 1 << 20, ..small_chunks(2) };
        over_one_frame(
            &Layout::by_key(nodes_of(&ranks)),
            sizes,
            &mut Rng::with_seed(3),
            async |call| {
                perform(call, Shape::AllReduce, 2, true).await?;
                perform(call, Shape::AllReduce, len, true).await?;
                perform(call, Shape::Broadcast(Rank(1000)), 50, true).await.map(drop)
            },
        );
    }
}

#[test]
fn no_call_ends_before_every_rank_has_entered_it() {
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let layout = any_layout(rng);
        let estimates = any_estimates(rng, &layout);
        let ranks = 0..layout.world_size();
        let root = rng.usize(ranks.clone());
        let cases = [0, 2, 20, 100].map(|len| (rng.usize(ranks.clone()), len)).into_iter();
        for ((late, len), shape) in cases.flat_map(|case| shapes(root).map(|shape| (case, shape))) {
            let network = Network::new(&layout, Model { window: usize::MAX, ..Model::ONE_FRAME });
            let program = async |call: &mut SimulatedCall| {
                call.estimates = estimates;
                perform(call, shape, len, false).await.map(drop)
            };
            let topology =
                |me| Topology { layout: layout.clone(), sizes: small_chunks(1), me: Rank(me) };
            let early = ranks.clone().filter(|&me| me != late);
            let mut early: Vec<_> =
                early.map(|me| Box::pin(run_rank(&network, topology(me), &program))).collect();
            for _ in 0..100 {
                assert!(
                    early.iter_mut().all(|rank| poll(rank.as_mut()).is_pending()),
                    "{shape:?} of {len} with seed {seed}"
                );
            }
        }
    }
}
