//! Gradient buckets.

use crate::{
    harness::Job,
    reference::{assert_reduced, check_sum, input, reduced},
};
use tierce::{GradientBuckets, HeterParallelContext, ReduceOp::Avg, Result};

const LENS: [usize; 7] = [50_000, 3, 0, 20_000, 20_000, 1, 70_000];

fn buckets(ctx: &HeterParallelContext) -> Result<GradientBuckets<f32, Vec<f32>>> {
    let gradients = LENS.iter().enumerate().map(|(i, &len)| (format!("p{i}"), vec![7.0; len]));
    GradientBuckets::with_bucket_bytes(ctx, gradients, 100_000)
}

#[test]
fn gradients_may_come_in_any_order_and_over_several_passes() {
    Job::of(|ctx| {
        let mut buckets = buckets(&ctx)?;
        let mut rng = fastrand::Rng::with_seed(ctx.rank() as u64);
        let mut weights = LENS.map(|len| input::<f32>(ctx.rank(), len));
        buckets.broadcast(&mut weights)?;
        assert!(weights == LENS.map(|len| input::<f32>(0, len)));
        for passes in [1, 2, 4] {
            let mut order = [0, 1, 2, 3, 4, 5, 6];
            for pass in 1..=passes {
                rng.shuffle(&mut order);
                for (i, parameter) in order.into_iter().enumerate() {
                    let part = input::<f32>(ctx.rank(), LENS[parameter]);
                    buckets
                        .gradient_mut(parameter)?
                        .iter_mut()
                        .zip(part)
                        .for_each(|(g, x)| *g += x / passes as f32);
                    if pass == passes {
                        buckets.mark_ready(parameter)?;
                    }
                    if i == 3 {
                        check_sum(&ctx)?;
                    }
                }
            }
            for (mean, len) in buckets.finish()?.into_iter().zip(LENS) {
                assert_reduced(mean.unwrap(), &reduced(Avg, 4, len).unwrap(), Avg);
            }
        }
        Ok(())
    })
    .succeeds();
}

#[test]
fn an_unused_parameter_counts_as_zeros_and_one_that_nobody_used_has_no_mean() {
    Job::of(|ctx| {
        let mut buckets = buckets(&ctx)?;
        for user in 0..4 {
            if ctx.rank() == user {
                buckets.gradient_mut(1)?.fill(8.0);
                buckets.mark_ready(5)?;
            }
            assert_eq!(
                buckets.finish()?,
                [None, Some(&vec![2.0; 3]), None, None, None, None, None]
            );
        }
        Ok(())
    })
    .succeeds();
}

#[test]
fn a_gradient_that_is_marked_twice_is_named_and_nobody_waits() {
    let job = Job::of(|ctx| {
        let mut buckets = buckets(&ctx)?;
        assert!(buckets.mark_ready(7).unwrap_err().to_string().contains("no parameter 7"));
        buckets.mark_ready(3)?;
        if ctx.rank() == 1 {
            buckets.mark_ready(3)?;
        }
        buckets.finish().map(drop)
    });
    let mut ranks = job.start();
    crate::harness::all_fail_with([ranks.remove(1)], &["\"p3\" has been marked ready already"]);
    crate::harness::all_fail_with(ranks, &["RankLost [1]"]);
}

#[test]
fn ranks_whose_parameters_differ_all_hear_which() {
    Job::of(|ctx| {
        let twice = GradientBuckets::new(&ctx, [("w", [0f32]), ("w", [0.0])]).unwrap_err();
        assert_eq!(twice.to_string(), "parameter \"w\" is registered twice");
        GradientBuckets::new(&ctx, [("w", vec![0f32; 4]), ("b", vec![0.0; 2 + ctx.rank() / 2])])
            .map(drop)
    })
    .fails_with(&["rank 0 has \"b\" of 2 × f32 where rank 2 has \"b\" of 3 × f32"]);
}
