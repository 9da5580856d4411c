//! Many jobs of mixed calls, with a random fault in each.

use crate::{
    harness::{Job, all_succeed, given},
    recovery::{die, recover},
    reference::input,
    table::{self, Host},
};
use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};
use std::{net::TcpListener, sync::Arc, time::Duration};
use tierce::{ErrorKind, HeterParallelContext, ReduceOp::Sum, Result};

/// Each rank's node, the victim, and its fault.
fn draw(rng: &mut Rng) -> (Vec<usize>, usize, &'static str) {
    let nodes: Vec<_> = (0..rng.usize(3..7)).map(|rank| rank.min(rng.usize(..3))).collect();
    let faults = ["kill", "kill", "kill", "freeze", "exit", "panic", "abort", "mismatch"];
    (nodes.clone(), rng.usize(..nodes.len()), rng.choice(faults).unwrap())
}

fn mixed_calls(
    ctx: &HeterParallelContext,
    group: &HeterParallelContext,
    rng: &mut Rng,
) -> Result<()> {
    let me = ctx.rank();
    let ranks = ctx.world_size();
    let most = 1 << rng.u32(..15);
    let len = rng.usize(..most);
    let previous = (me + ranks - 1) % ranks;
    table::check::<i32>(if rng.bool() { ctx } else { group }, &Host, len, &[Sum])?;
    let started =
        ctx.start_send_recv(input::<i64>(me, len), (me + 1) % ranks, vec![0; len], previous);
    assert!(started.wait()?.1 == input::<i64>(previous, len));
    Ok(())
}

fn one_rank(ctx: HeterParallelContext) -> Result<()> {
    let rng = &mut Rng::with_seed(given("SEED").parse().unwrap());
    let (nodes, victim, fault) = draw(rng);
    let ctx = Arc::new(ctx);
    let all: Vec<_> = (0..nodes.len()).collect();
    let group = Arc::new(ctx.group(&all)?);
    let delay = rng.u64(..30_000);
    let last_round = rng.usize(..4);
    let strike = (ctx.rank() == victim).then(|| {
        let both = [&ctx, &group].map(Arc::clone);
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_micros(delay));
            match fault {
                "kill" => die(),
                "freeze" => kill_process(getpid(), Signal::STOP).unwrap(),
                "exit" => std::process::exit(3),
                "abort" => both.iter().for_each(|ctx| ctx.abort("enough")),
                _ => {}
            }
        })
    });
    let round = |round| match (ctx.rank() == victim && round == last_round, fault) {
        (true, "panic") => panic!("as planned"),
        (_, "mismatch") if round == last_round => {
            ctx.broadcast(&mut [0], usize::from(ctx.rank() == victim))
        }
        _ => mixed_calls(&ctx, &group, rng),
    };
    let error = (0..).map(round).find_map(Result::err).unwrap();
    let kind = [("abort", ErrorKind::Aborted), ("mismatch", ErrorKind::Mismatch)];
    let kind =
        kind.into_iter().find(|kind| kind.0 == fault).map_or(ErrorKind::RankLost, |kind| kind.1);
    assert!(error.kind() == kind && error.ranks() == [victim], "{fault} of {victim}: {error}");

    strike.into_iter().for_each(|thread| thread.join().unwrap());
    let expected: Vec<_> =
        all.into_iter().filter(|&r| r != victim || kind != ErrorKind::RankLost).collect();
    let ctx = Arc::into_inner(ctx).unwrap();
    assert_eq!(recover(ctx)?, expected);
    Ok(())
}

#[test]
#[ignore = "takes minutes: cargo test --test job -- --ignored soak"]
fn soak() {
    let job = Job::of(one_rank).with("TIERCE_PEER_TIMEOUT", 2).with("TIERCE_TIMEOUT", 30);
    let jobs = given("JOBS").parse().unwrap_or(1000);
    let shared_memory = || std::fs::read_dir("/dev/shm").unwrap().count();
    let before = shared_memory();
    let one_job = |seed: u64| {
        let (nodes, victim, fault) = draw(&mut Rng::with_seed(seed));
        let job = job.dealt(&nodes).with("SEED", seed);
        let mut ranks = job.start();
        let struck = (!["abort", "mismatch"].contains(&fault)).then(|| ranks.remove(victim));
        all_succeed(ranks);
        drop(struck);
        TcpListener::bind(("127.0.0.1", job.port.0)).expect("the port was left open");
    };
    let failed: Vec<u64> = std::thread::scope(|threads| {
        let fails = |&seed: &u64| std::panic::catch_unwind(|| one_job(seed)).is_err();
        let lanes: Vec<_> = (0..4)
            .map(|lane| {
                threads.spawn(move || (lane..jobs).step_by(4).filter(fails).collect::<Vec<_>>())
            })
            .collect();
        lanes.into_iter().flat_map(|lane| lane.join().unwrap()).collect()
    });
    println!("{jobs} jobs; seeds with a hang, a wrong result or a leak: {failed:?}");
    assert!(failed.is_empty() && shared_memory() == before);
}
