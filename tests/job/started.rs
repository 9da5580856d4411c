//! The `start_` forms.

use crate::{
    harness::{Job, all_fail_with},
    reference::{check_sum, input, reduced},
};
use std::{sync::Arc, time::Duration};
use tierce::{HostSlice, ReduceOp::*};

#[test]
fn started_and_blocking_calls_take_effect_in_the_order_issued() {
    Job::of(|ctx| {
        let lens = [100_000, 1, 5000, 0, 300_000];
        let sums = lens.map(|len| ctx.start_all_reduce(input::<i32>(ctx.rank(), len), Sum));
        let copy = ctx.start_broadcast(input::<u8>(ctx.rank(), 70_000), 3);
        drop(ctx.start_barrier());
        check_sum(&ctx)?;
        assert!(copy.ends_within(Duration::ZERO) && copy.wait()? == input::<u8>(3, 70_000));
        for (sum, len) in sums.into_iter().zip(lens).rev() {
            assert!(sum.wait()? == reduced::<i32>(Sum, 4, len).unwrap());
        }
        Ok(())
    })
    .succeeds();
}

#[test]
fn every_started_form_can_be_awaited() {
    Job::of(|ctx| {
        let me = ctx.rank() as i32;
        let calls = async {
            assert_eq!(ctx.start_reduce([me], Max, 0).await?, [if me == 0 { 3 } else { me }]);
            assert_eq!(ctx.start_all_reduce_into([me], [0], Sum).await?, ([me], [6]));
            assert_eq!(ctx.start_all_gather([me], [9; 4]).await?.1, [0, 1, 2, 3]);
            assert_eq!(ctx.start_all_gather_in_place([me; 4]).await?, [0, 1, 2, 3]);
            assert_eq!(ctx.start_all_gather_varying([me], [9; 4], &[1; 4]).await?.1, [0, 1, 2, 3]);
            assert_eq!(ctx.start_reduce_scatter([0, 1, 2, 3], [9], Sum).await?.1, [4 * me]);
            assert_eq!(ctx.start_all_to_all([me; 4], [9; 4]).await?.1, [0, 1, 2, 3]);
            let varying = ctx.start_all_to_all_varying([me; 4], [9; 4], &[1; 4], &[1; 4]);
            assert_eq!(varying.await?.1, [0, 1, 2, 3]);
            assert_eq!(ctx.start_gather([me], [9; 4], 1).await?.1[3], if me == 1 { 3 } else { 9 });
            assert_eq!(ctx.start_scatter([5, 6, 7, 8], [0], 2).await?.1, [5 + me]);
            assert_eq!(ctx.start_average(vec![[me as f32]; 2]).await?, [[1.5]; 2]);
            Ok(())
        };
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(calls)
    })
    .succeeds();
}

#[test]
fn a_scope_waits_for_calls_whose_handles_were_forgotten() {
    Job::of(|ctx| {
        let mut arena = input::<i32>(ctx.rank(), 400_000);
        std::thread::sleep(Duration::from_millis(50 * ctx.rank() as u64));
        ctx.scope(|scope| {
            arena
                .chunks_mut(100_000)
                .for_each(|view| std::mem::forget(scope.start_all_reduce(view, Sum)));
        });
        assert!(arena == reduced::<i32>(Sum, 4, arena.len()).unwrap());
        Ok(())
    })
    .succeeds();
}

#[test]
#[allow(unsafe_code)]
fn a_call_keeps_foreign_memory_alive_and_a_dropped_context_waits_for_it() {
    Job::of(|ctx| {
        let mut values = input::<i32>(ctx.rank(), 100_000);
        let address = values.as_mut_ptr();
        let len = values.len();
        let owner = Arc::new(values);
        // SAFETY: the owner holds those elements, and they are read only after the call.
        drop(ctx.start_all_reduce(
            unsafe { HostSlice::from_raw_parts(address, len, owner.clone()) },
            Sum,
        ));
        drop(ctx);
        assert!(Arc::into_inner(owner) == reduced(Sum, 4, len));
        Ok(())
    })
    .succeeds();
}

#[test]
fn a_failed_call_gives_its_buffer_back() {
    let job = Job::of(|ctx| {
        let len = 10 + usize::from(ctx.rank() == 1);
        let failed = ctx.start_all_reduce(vec![1u8; len], Sum).wait().unwrap_err();
        assert_eq!(failed.buffers.len(), len);
        Err(failed.error)
    });
    all_fail_with(job.start(), &["Mismatch [1]"]);
}
