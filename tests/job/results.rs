//! What the collectives compute.

use crate::{
    for_each_type,
    harness::Job,
    reference::{OPS, Sample, assert_reduced, check_sum, input, reduced},
};
use std::hash::{DefaultHasher, Hash, Hasher};
use tierce::{ErrorKind, HeterParallelContext, ReduceOp::*, Result, bf16, f16};

/// One node, nodes of one rank, even nodes, uneven ones, and ranks dealt in turn.
pub fn on_every_layout(job: &Job) {
    for ranks in [&[1][..], &[2], &[3], &[1, 1], &[1, 1, 1], &[2, 2], &[4, 2, 1], &[2, 3, 3]] {
        job.on(ranks).succeeds();
    }
    job.dealt(&[0, 1, 2, 0, 1, 0]).succeeds();
}

fn check_all_reduce<T: Sample>(ctx: &HeterParallelContext, bytes: usize) -> Result<()> {
    let len = bytes / size_of::<T>();
    for op in OPS {
        let mut data = input::<T>(ctx.rank(), len);
        match reduced::<T>(op, ctx.world_size(), len) {
            Some(expected) => {
                ctx.all_reduce(&mut data, op)?;
                assert_reduced(&data, &expected, op);
            }
            None => {
                let refusal = ctx.all_reduce(&mut data, op).unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
                assert!(refusal.to_string().contains(&format!("cannot apply {op:?}")), "{refusal}");
            }
        }
    }
    Ok(())
}

fn check_broadcast<T: Sample>(ctx: &HeterParallelContext, bytes: usize) -> Result<()> {
    let len = bytes / size_of::<T>();
    for root in 0..ctx.world_size() {
        let mut data = input::<T>(ctx.rank(), len);
        ctx.broadcast(&mut data, root)?;
        assert!(data == input::<T>(root, len), "{len} elements from rank {root}");
    }
    Ok(())
}

#[test]
fn every_type_and_operation_matches_the_serial_reference() {
    on_every_layout(&Job::of(|ctx| {
        for bytes in [0, 8, 1000, 150_008] {
            for_each_type!(check_all_reduce(&ctx, bytes));
            for_each_type!(check_broadcast(&ctx, bytes));
        }
        Ok(())
    }));
}

#[test]
fn sizes_on_both_sides_of_every_threshold_are_right() {
    on_every_layout(&Job::of(|ctx| {
        for bytes in (5..=22).flat_map(|power| [-1, 0, 1].map(|d| ((1 << power) + d) as usize)) {
            let mut data = input::<u8>(ctx.rank(), bytes);
            ctx.all_reduce(&mut data, Sum)?;
            assert_reduced(&data, &reduced(Sum, ctx.world_size(), bytes).unwrap(), Sum);
            let (root, mut data) = (bytes % ctx.world_size(), input::<u8>(ctx.rank(), bytes));
            ctx.broadcast(&mut data, root)?;
            assert!(data == input::<u8>(root, bytes), "{bytes} bytes from rank {root}");
        }
        Ok(())
    }));
}

#[test]
fn every_rank_and_every_run_gets_the_same_bits() {
    let job = Job::of(|ctx| {
        let (mut rng, mut hash) =
            (fastrand::Rng::with_seed(ctx.rank() as u64), DefaultHasher::new());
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
        let refusal = ctx.broadcast(&mut [0u8; 3], 4).unwrap_err().to_string();
        assert_eq!(refusal, "broadcast has root 4: expected a rank from 0 to 3");
        assert!(ctx.broadcast(&mut [0u8; 3], usize::MAX).is_err());
        check_sum(&ctx)
    })
    .succeeds();
}
