//! Ranks that disagree, leave or die.

use crate::{
    harness::{Job, all_fail_with, given},
    reference::check_sum,
};
use rustix::process::Signal;
use tierce::{ReduceOp::*, Wire};

#[test]
fn ranks_that_differ_all_hear_both_sides() {
    let job = Job::of(|ctx| {
        let mut data = vec![0f32; 2048];
        let odd = ctx.rank() == 2;
        let failure = match (&*given("DIFFERENCE"), odd) {
            ("root", _) => ctx.broadcast(&mut data, odd.into()),
            ("wire", true) => ctx.all_reduce(&mut data, Sum.over(Wire::Int8)),
            ("lengths", _) => ctx.average(&mut <[_; 2]>::from(data.split_at_mut(odd.into()))),
            ("pair", _) => {
                let sent = if odd { [2, 0, 1, 1] } else { [1; 4] };
                ctx.all_to_all_varying(&[0u8; 4], &mut [0; 4], &sent, &[1; 4])
            }
            (_, false) => ctx.all_reduce(&mut data, Sum),
            ("count", _) => ctx.all_reduce(&mut data[..1024], Sum),
            ("empty", _) => ctx.all_reduce(&mut data[..0], Sum),
            ("path", _) => ctx.all_reduce(&mut vec![0f32; 1 << 20], Sum),
            ("type", _) => ctx.all_reduce(&mut [0i32; 2048], Sum),
            ("operation", _) => ctx.all_reduce(&mut data, Max),
            ("refused", _) => ctx.all_reduce(&mut data, BitOr),
            _ => ctx.barrier(),
        };
        let failure = failure.unwrap_err();
        assert_eq!(ctx.barrier().unwrap_err().to_string(), failure.to_string());
        Err(failure)
    });
    for (difference, odd, usual) in [
        ("count", "passed 1024 × f32", "ranks 0, 1 and 3 passed 2048 × f32"),
        ("empty", "passed 0 × f32", "passed 2048 × f32"),
        ("path", "passed 1048576 × f32", "passed 2048 × f32"),
        ("type", "2048 × i32", "2048 × f32"),
        ("operation", "with Max", "with Sum"),
        ("refused", "with BitOr", "with Sum"),
        ("wire", "over the int8 wire format", "with Sum"),
        ("lengths", "whose lengths have checksum", "ranks 0, 1 and 3"),
        ("pair", "elements to rank", "which expects 1"),
        ("root", "with root 1", "with root 0"),
        ("collective", "called barrier #1", "called all_reduce #1"),
    ] {
        let words = ["Mismatch", "does not match", "rank 2 (127.0.0.", odd, usual];
        let job = job.with("DIFFERENCE", difference);
        let jobs = [job.on(&[2, 2]), job.on(&[4]), job.on(&[1, 1, 1, 1])];
        jobs.each_ref().map(Job::start).into_iter().for_each(|ranks| all_fail_with(ranks, &words));
    }
}

#[test]
fn a_killed_rank_is_named_by_every_survivor() {
    let job = Job::of(|ctx| {
        println!("joined");
        loop {
            check_sum(&ctx)?;
        }
    });
    for victim in [0, 1, 4] {
        let mut ranks = job.on(&[2, 1, 2]).start();
        ranks.iter().for_each(|rank| rank.await_text("joined"));
        ranks.remove(victim).signal(Signal::KILL);
        let blame = format!("RankLost [{victim}]: rank {victim} (127.0.0.");
        all_fail_with(ranks, &[&blame, "was lost during all_reduce #"]);
    }
}

#[test]
fn a_rank_that_returns_early_is_named() {
    let job =
        Job::of(
            |ctx| if given("LEAVER") == ctx.rank().to_string() { Ok(()) } else { check_sum(&ctx) },
        );
    for leaver in [0, 3] {
        let mut ranks = job.with("LEAVER", leaver).start();
        assert!(ranks.remove(leaver).end().0.success());
        all_fail_with(ranks, &[&format!("RankLost [{leaver}]"), "during all_reduce #1"]);
    }
}

#[test]
fn a_rank_may_exit_straight_after_its_last_call() {
    let job = Job::of(|ctx| {
        let mut data = vec![1u8; given("LEN").parse().unwrap()];
        match &*given("CALL") {
            "broadcast" => ctx.broadcast(&mut data, 0)?,
            _ => ctx.all_reduce(&mut data, Sum)?,
        }
        std::process::exit(0)
    });
    for round in 0..24 {
        let job = job.with("LEN", [0, 100, 3_000_000][round % 3]);
        job.with("CALL", ["broadcast", "all_reduce"][round % 2]).on(&[2, 1, 2]).succeeds();
    }
}

#[test]
fn a_rank_that_never_enters_a_call_is_named_at_the_timeout() {
    let job = Job::of_process(|| {
        let ctx = tierce::HeterParallelContext::from_env()?;
        while ctx.rank() == 1 {
            std::thread::park();
        }
        ctx.barrier()
    });
    let mut ranks = job.with("TIERCE_TIMEOUT", 4).start();
    let _absent = ranks.remove(1);
    all_fail_with(ranks, &["Timeout [1]: barrier #1 timed out after 4s", "never entered it"]);
}
