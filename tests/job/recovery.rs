//! Going on without lost ranks.

use crate::{
    harness::{Job, all_fail_with, all_succeed, given},
    messages::check_ring,
    reference::check_sum,
    table::Host,
};
use rustix::process::{Signal, getpid, kill_process};
use tierce::{ErrorKind, HeterParallelContext, Result};

pub fn die() {
    kill_process(getpid(), Signal::KILL).unwrap();
}

/// Shrinks as often as it takes to get some work done, and gives the first ranks of those who did.
pub fn recover(mut ctx: HeterParallelContext) -> Result<Vec<usize>> {
    let mut ranks: Vec<_> = (0..ctx.world_size()).collect();
    loop {
        ctx = ctx.shrink()?;
        ranks = ctx.parent_ranks().iter().map(|&rank| ranks[rank]).collect();
        match check_sum(&ctx) {
            Err(error) if error.kind() == ErrorKind::RankLost => {}
            outcome => return outcome.map(|()| ranks),
        }
    }
}

#[test]
fn survivors_go_on_in_their_old_order_loss_after_loss() {
    let job = Job::of(|mut ctx| {
        for (victim, first_number) in [(0, 0), (2, 3), (0, 1)] {
            check_sum(&ctx).and_then(|()| check_ring(&ctx, &Host))?;
            // The victim waits until the others' last calls have surely ended.
            ctx.barrier()?;
            (ctx.rank() == victim).then(die);
            let error = check_sum(&ctx).unwrap_err();
            assert_eq!(error.ranks(), [victim]);
            let note = format!("; rank {victim} here joined the job as rank {first_number}");
            assert_eq!(error.to_string().ends_with(&note), victim != first_number, "{error}");
            let expected: Vec<_> = (0..ctx.world_size()).filter(|&rank| rank != victim).collect();
            ctx = ctx.shrink()?;
            assert_eq!(ctx.parent_ranks(), expected);
        }
        check_sum(&ctx)
    });
    let ranks = job.on(&[2, 2]).start().into_iter().enumerate();
    let (survivor, _dead): (Vec<_>, Vec<_>) = ranks.partition(|(rank, _)| *rank == 2);
    all_succeed(survivor.into_iter().map(|(_, process)| process));
}

#[test]
fn a_second_loss_during_a_shrink_is_left_out_too() {
    let job = Job::of(|ctx| {
        (ctx.rank() == 0).then(die);
        ctx.barrier().unwrap_err();
        if ctx.rank() == 1 {
            let delay = std::time::Duration::from_micros(given("DELAY").parse().unwrap());
            std::thread::spawn(move || (std::thread::sleep(delay), die()));
            let _survivors = ctx.shrink();
            std::thread::sleep(std::time::Duration::MAX);
        }
        assert_eq!(recover(ctx)?, [2, 3, 4]);
        Ok(())
    });
    for delay in [0, 300, 1000, 2000, 4000, 8000, 50_000] {
        let mut ranks = job.on(&[2, 2, 1]).with("DELAY", delay).start();
        all_succeed(ranks.split_off(2));
    }
}

#[test]
fn a_shrink_after_a_groups_loss_ends_the_others_messages() {
    let job = Job::of(|ctx| {
        let group = (ctx.rank() != 1).then(|| ctx.group(&[0, 2])).transpose()?;
        ctx.barrier()?;
        let error = match group {
            Some(_) if ctx.rank() == 2 => std::process::exit(0),
            Some(group) => group.barrier().unwrap_err(),
            None => ctx.recv(&mut [0], 0).unwrap_err(),
        };
        assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
        assert_eq!(recover(ctx)?, [0, 1]);
        Ok(())
    });
    let mut ranks = job.on(&[2, 1]).with("TIERCE_TIMEOUT", 20).start();
    let _leaver = ranks.pop();
    all_succeed(ranks);
}

#[test]
fn a_context_that_failed_without_a_loss_shrinks_to_all_its_ranks() {
    Job::of(|ctx| {
        ctx.broadcast(&mut [0], ctx.rank()).unwrap_err();
        assert_eq!(recover(ctx)?, [0, 1, 2, 3]);
        Ok(())
    })
    .succeeds();
}

#[test]
fn a_frozen_rank_counts_against_the_survivors_and_cannot_come_back() {
    let job = Job::of(|ctx| {
        println!("joined");
        while ctx.barrier().is_ok() {}
        println!("survivors: {:?}", recover(ctx)?);
        std::thread::sleep(std::time::Duration::MAX);
        Ok(())
    });
    let freeze = |victim| {
        let mut ranks = job.on(&[1, 1]).with("TIERCE_PEER_TIMEOUT", 2).start();
        ranks.iter().for_each(|rank| rank.await_text("joined"));
        let frozen = ranks.remove(victim);
        frozen.signal(Signal::STOP);
        (frozen, ranks)
    };
    let [(_first, second), (frozen, first)] = [0, 1].map(freeze);
    all_fail_with(second, &["shrink is refused: only ranks [1] of 2"]);
    first[0].await_text("survivors: [0]");
    frozen.signal(Signal::CONT);
    all_fail_with([frozen], &["the others have given up rank 1"]);
}
