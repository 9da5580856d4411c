//! Many jobs of mixed calls. Each has resets from its start to its end, a short cut, and a random fault.

use crate::{
    harness::{Job, Process, all_succeed, clean_command, given},
    healing::shell,
    recovery::{die, recover},
    reference::input,
    table::{self, Host},
};
use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};
use std::{
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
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

/// Goes on with mixed calls while rank 0 drops a node's packets for a while.
fn work_through_a_cut(
    ctx: &HeterParallelContext,
    group: &HeterParallelContext,
    rng: &mut Rng,
) -> Result<()> {
    let node = ctx.endpoints()[rng.usize(..ctx.world_size())].ip();
    let line = format!(
        "nft 'add table ip cut; add chain ip cut input {{ type filter hook input priority 0; }}
              add rule ip cut input ip saddr {node} drop; add rule ip cut input ip daddr {node} drop'
         sleep {}; nft delete table ip cut",
        rng.f32().powi(3)
    );
    let cut = (ctx.rank() == 0).then(|| std::thread::spawn(move || shell(&line)));
    let mut is_over = [false];
    while !is_over[0] {
        mixed_calls(ctx, group, rng)?;
        is_over[0] = cut.as_ref().is_some_and(|cut| cut.is_finished());
        ctx.broadcast(&mut is_over, 0)?;
    }
    cut.into_iter().for_each(|cut| drop(cut.join().unwrap()));
    Ok(())
}

/// Gives this thread and the processes that it starts a network of their own.
#[allow(unsafe_code)]
fn isolate() {
    // SAFETY: the call takes no pointer, and changes only this thread's network.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0, "the soak needs root");
    shell("ip link set lo up");
}

/// Resets the connections of one node after another, until it is dropped.
fn start_resetting() -> Process {
    let line = "while sleep 0.$((RANDOM % 3))$((RANDOM % 10)); do
                    ss -Kt state established src 127.0.0.$((RANDOM % 3 + 1)) >/dev/null
                done";
    Process::start(clean_command("bash").args(["-c", line]))
}

fn one_rank(ctx: HeterParallelContext) -> Result<()> {
    let rng = &mut Rng::with_seed(given("SEED").parse().unwrap());
    let (nodes, victim, fault) = draw(rng);
    let ctx = Arc::new(ctx);
    let all: Vec<_> = (0..nodes.len()).collect();
    let group = Arc::new(ctx.group(&all)?);
    // The victim may strike while others are still in the last of these calls.
    let early_error = work_through_a_cut(&ctx, &group, rng).err();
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
    let error = early_error.or_else(|| (0..).map(round).find_map(Result::err)).unwrap();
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
#[ignore = "takes minutes, and needs root: cargo test --test job -- --ignored soak"]
fn soak() {
    let job = Job::of(one_rank).with("TIERCE_PEER_TIMEOUT", 3).with("TIERCE_TIMEOUT", 30);
    let jobs = given("JOBS").parse().unwrap_or(1000);
    let shared_memory = || std::fs::read_dir("/dev/shm").unwrap().count();
    let before = shared_memory();
    let healed_jobs = AtomicU64::new(0);
    let one_job = |seed: u64| {
        let (nodes, victim, fault) = draw(&mut Rng::with_seed(seed));
        let job = job.dealt(&nodes).with("SEED", seed);
        let mut ranks = job.start();
        let struck = (!["abort", "mismatch"].contains(&fault)).then(|| ranks.remove(victim));
        let heals = all_succeed(ranks).concat().matches("has healed").count();
        healed_jobs.fetch_add(u64::from(heals > 0), Relaxed);
        drop(struck);
        TcpListener::bind(("127.0.0.1", job.port.0)).expect("the port was left open");
    };
    let failed: Vec<u64> = std::thread::scope(|threads| {
        let fails = |&seed: &u64| std::panic::catch_unwind(|| one_job(seed)).is_err();
        let lanes: Vec<_> = (0..4)
            .map(|lane| {
                threads.spawn(move || {
                    isolate();
                    let _resetter = start_resetting();
                    (lane..jobs).step_by(4).filter(fails).collect::<Vec<_>>()
                })
            })
            .collect();
        lanes.into_iter().flat_map(|lane| lane.join().unwrap()).collect()
    });
    let healed_jobs = healed_jobs.into_inner();
    println!("{jobs} jobs, of which {healed_jobs} healed a link");
    println!("seeds with a hang, a wrong result or a leak: {failed:?}");
    assert!(healed_jobs > jobs / 4, "the resets must reach the jobs");
    assert!(failed.is_empty() && shared_memory() == before);
}
