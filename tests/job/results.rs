//! What the collectives compute.

use crate::{
    harness::{Job, given},
    reference::check_sum,
    table::{self, Host},
};
use std::hash::{DefaultHasher, Hash, Hasher};
use tierce::{ErrorKind, ReduceOp::*, Wire, bf16, f16};

/// One node, nodes of one rank, even nodes, uneven ones, and ranks dealt in turn.
pub fn on_every_layout(job: &Job) {
    for ranks in [&[1][..], &[2], &[3], &[1, 1], &[1, 1, 1], &[2, 2], &[4, 2, 1], &[2, 3, 3]] {
        job.on(ranks).succeeds();
    }
    job.dealt(&[0, 1, 2, 0, 1, 0]).succeeds();
}

#[test]
fn every_collective_type_and_operation_matches_the_serial_reference() {
    on_every_layout(&Job::of(|ctx| table::check_every_type(&ctx, &Host, &[0, 8, 200, 40_008])));
}

#[test]
fn sizes_on_both_sides_of_every_threshold_are_right() {
    on_every_layout(&Job::of(|ctx| {
        let around = |bytes: usize| [bytes - 1, bytes, bytes + 1];
        let shares = (5..=20).map(|power| (1 << power) / ctx.world_size());
        shares.flat_map(around).try_for_each(|each| table::check::<u8>(&ctx, &Host, each, &[Sum]))
    }));
}

#[test]
fn buffers_of_several_rounds_are_right() {
    let job = Job::of(|ctx| table::check::<i64>(&ctx, &Host, 1_500_001, &[Sum]));
    job.on(&[3]).succeeds();
    job.on(&[2, 1]).succeeds();
}

#[test]
fn drawn_layouts_and_sizes_are_right() {
    let job = Job::of(|ctx| {
        let mut rng = fastrand::Rng::with_seed(given("SEED").parse().unwrap());
        (0..6).try_for_each(|_| {
            let most = 1 << rng.u32(..17);
            table::check::<f32>(&ctx, &Host, rng.usize(..most), &[Avg])
        })
    });
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let others = (0..rng.usize(1..8)).map(|_| rng.usize(..4));
        job.dealt(&[0].into_iter().chain(others).collect::<Vec<_>>()).with("SEED", seed).succeeds();
    }
}

#[test]
fn every_rank_and_every_run_gets_the_same_bits() {
    let job = Job::of(|ctx| {
        let mut rng = fastrand::Rng::with_seed(ctx.rank() as u64);
        let mut hash = DefaultHasher::new();
        for (op, len) in
            [Sum, Prod, Min, Max, Avg].into_iter().flat_map(|op| [(op, 999), (op, 99_999)])
        {
            let odd = [0.0, -0.0, f32::from_bits(0x7fc0_0001 + ctx.rank() as u32), rng.f32()];
            let mut data: Vec<f32> = (0..len)
                .map(|i| if i % 5 == 0 { odd[rng.usize(..4)] } else { rng.f32().powi(9) - 0.1 })
                .collect();
            let mut halves: Vec<_> = data.iter().map(|&x| bf16::from_f32(x)).collect();
            ctx.all_reduce(&mut data, op)?;
            ctx.all_reduce(&mut halves, op)?;
            data.iter().zip(halves).for_each(|(x, h)| (x.to_bits(), h.to_bits()).hash(&mut hash));
        }
        println!("{}", hash.finish());
        Ok(())
    });
    for job in [job.on(&[3]), job.on(&[2, 3, 1])] {
        let printed = [job.succeeds(), job.succeeds()].concat();
        assert!(printed.iter().all(|text| *text == printed[0]), "{printed:?}");
    }
}

#[test]
fn a_mean_of_halves_neither_overflows_nor_vanishes() {
    let job = Job::of(|ctx| {
        for len in [1, 100_000] {
            for value in [f16::from_f32(40_000.0), f16::MAX, f16::from_bits(1)] {
                let mut data = vec![value; len];
                ctx.all_reduce(&mut data, Avg)?;
                assert!(data.iter().all(|&mean| mean == value), "{value} became {}", data[0]);
            }
            let mut data = vec![bf16::MAX; len];
            ctx.all_reduce(&mut data, Avg)?;
            assert!(data.iter().all(|&mean| mean == bf16::MAX));
        }
        Ok(())
    });
    for ranks in [&[4][..], &[2, 2], &[3, 1, 2]] {
        job.on(ranks).succeeds();
    }
}

#[test]
fn halves_are_summed_in_f32_inside_a_node() {
    let job = Job::of(|ctx| {
        for len in [1, 100_000] {
            let mut data = vec![bf16::from_f32([256.0, 1.0, 1.0][ctx.rank()]); len];
            ctx.all_reduce(&mut data, Sum)?;
            assert!(data.iter().all(|sum| sum.to_f32() == 258.0));
        }
        Ok(())
    });
    job.on(&[3]).succeeds();
}

#[test]
fn min_and_max_pass_on_any_ranks_nan() {
    Job::of(|ctx| {
        for (op, len) in [(Min, 8), (Max, 8), (Min, 100_000), (Max, 100_000)] {
            let own = |i: usize| if i % 8 == ctx.rank() { f32::NAN } else { i as f32 };
            let mut data: Vec<_> = (0..len).map(own).collect();
            ctx.all_reduce(&mut data, op)?;
            assert!(data.iter().enumerate().all(|(i, x)| x.is_nan() == (i % 8 < 4)));
        }
        Ok(())
    })
    .succeeds();
}

#[test]
fn a_call_that_every_rank_refuses_leaves_the_context_usable() {
    Job::of(|ctx| {
        let three = &mut [0u8; 3];
        let four = &mut [0u8; 4];
        let eight = &mut [0u8; 8];
        for (outcome, expected) in [
            (ctx.broadcast(three, 4), "broadcast has root 4: expected a rank from 0 to 3"),
            (ctx.reduce(three, Sum, usize::MAX), "reduce has root 18446744073709551615"),
            (
                ctx.all_reduce(three, Avg),
                "all_reduce has Avg on u8: expected a floating-point type",
            ),
            (ctx.average(&mut [[1u8]]), "average has Avg on u8"),
            (ctx.all_reduce_into(three, four, Sum), "an output of 4 elements: expected 3"),
            (ctx.all_gather(three, eight), "an output of 8 elements: expected 12"),
            (
                ctx.all_gather_in_place(three),
                "3 elements in its buffer: expected a multiple of the 4",
            ),
            (ctx.reduce_scatter(three, four, Sum), "3 elements in its input"),
            (ctx.reduce_scatter(eight, four, Sum), "an output of 4 elements: expected 2"),
            (ctx.all_to_all(four, eight), "an output of 8 elements: expected 4"),
            (ctx.all_gather_varying(three, eight, &[3, 5]), "2 counts for its output"),
            (ctx.all_gather_varying(three, eight, &[2; 4]), "an input of 3 elements: expected 2"),
            (
                ctx.all_to_all_varying(four, eight, &[usize::MAX; 4], &[2; 4]),
                "the sum of its counts",
            ),
        ] {
            let refusal = outcome.unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
            assert!(refusal.to_string().contains(expected), "{refusal}");
        }
        check_sum(&ctx)
    })
    .succeeds();
}

#[test]
fn a_lossy_wire_format_stays_near_and_gives_every_rank_the_same_bits() {
    let job = Job::of(|ctx| {
        let mut rng = fastrand::Rng::with_seed(ctx.rank() as u64);
        let mut normal = || (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (rng.f32() * 6.3).cos();
        let mut input: Vec<f32> = (0..1_000_004).map(|_| normal()).collect();
        input[ctx.rank()] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0][ctx.rank() % 4];
        for op in [Sum, Avg] {
            let mut exact = input.clone();
            let mut lossy = input.clone();
            ctx.all_reduce(&mut exact, op.over(Wire::Exact))?;
            ctx.all_reduce(&mut lossy, op)?;
            assert!(lossy[0].is_nan() && lossy[1..3] == [f32::INFINITY, f32::NEG_INFINITY]);
            let squares = |f: &dyn Fn(usize) -> f32| {
                (8..input.len()).map(|i| f(i).powi(2) as f64).sum::<f64>()
            };
            let error = (squares(&|i| lossy[i] - exact[i]) / squares(&|i| exact[i])).sqrt();
            println!("relative error of {op:?}: {error}");
            assert!(error > 0.0 && error < given("LIMIT").parse().unwrap());

            let bits: Vec<u32> = lossy.iter().map(|x| x.to_bits()).collect();
            let mut first = bits.clone();
            ctx.broadcast(&mut first, 0)?;
            assert!(bits == first);
        }
        let mut counts = vec![1001.0f32; (64 << 10) / 4 - 1];
        ctx.all_reduce(&mut counts, Sum)?;
        assert!(counts.iter().all(|&sum| sum == 1001.0 * ctx.world_size() as f32));
        Ok(())
    });
    for (wire, limit) in [("bf16", 0.005), ("INT8", 0.02)] {
        let job = job.with("TIERCE_WIRE", wire).with("LIMIT", limit);
        println!("{wire}: {}", job.on(&[2, 1, 1, 2]).succeeds()[0]);
    }
}
