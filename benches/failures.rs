//! What a reset, a cut and a kill cost a job that makes small allreduces one after another.
//!
//! It needs root, and runs as three ranks on a cluster whose commands it uses:
//!
//! ```sh
//! scripts/vcluster -n 3 -d 25 -- cargo bench --bench failures
//! ```

use rustix::process::{Signal, getpid, kill_process};
use std::{
    process::{Command, Stdio},
    time::{Duration, Instant, SystemTime},
};
use tierce::{HeterParallelContext, ReduceOp, Result};

const RANKS: usize = 3;
const RESETS: usize = 15;
const CUT_SECONDS: [u64; 3] = [1, 5, 25];

fn main() -> Result<()> {
    if std::env::var_os("RANK").is_none() {
        start_ranks();
        return Ok(());
    }
    let ctx = HeterParallelContext::from_env()?;
    let report = |what: &str, time: Duration| {
        if ctx.rank() == 0 {
            println!("{what:<44} {time:>9.1?}");
        }
    };
    longest_call_during(&ctx, "sleep 1")?;
    report("the longest call with no fault", longest_call_during(&ctx, "sleep 0.3")?);
    for node in ["node0", "node2"] {
        let reset = || longest_call_during(&ctx, &format!("vreset {node}; sleep 0.6"));
        let mut times = std::iter::repeat_with(reset).take(RESETS).collect::<Result<Vec<_>>>()?;
        times.sort();
        report(&format!("with a reset of all of {node}, the median"), times[RESETS / 2]);
        report("and the worst", times[RESETS - 1]);
    }
    for seconds in CUT_SECONDS {
        let cut = format!("vcut node2; sleep {seconds}; vmend node2; sleep 1");
        report(&format!("with a cut of {seconds} s"), longest_call_during(&ctx, &cut)?);
    }
    time_a_kill(&ctx)
}

fn start_ranks() {
    let start = |rank: usize| {
        Command::new("vsh")
            .arg(format!("node{rank}"))
            .arg("exec \"$PROGRAM\"")
            .env("PROGRAM", std::env::current_exe().unwrap())
            .envs([("RANK", rank.to_string()), ("WORLD_SIZE", RANKS.to_string())])
            .envs([("MASTER_ADDR", "node0"), ("TIERCE_LOG", "error")])
            .spawn()
            .expect("this must run inside scripts/vcluster")
    };
    for mut rank in Vec::from_iter((0..RANKS).map(start)) {
        rank.wait().unwrap();
    }
}

/// The longest call of any rank, while rank 0 has the shell run this line.
fn longest_call_during(ctx: &HeterParallelContext, line: &str) -> Result<Duration> {
    let spawn = || Command::new("bash").args(["-c", line]).stdout(Stdio::null()).spawn().unwrap();
    let mut shell = (ctx.rank() == 0).then(spawn);
    let mut nanos = [0u64];
    let mut has_ended = [false];
    while !has_ended[0] {
        has_ended[0] = shell.as_mut().is_some_and(|shell| shell.try_wait().unwrap().is_some());
        let start = Instant::now();
        ctx.all_reduce(&mut has_ended, ReduceOp::Max)?;
        nanos[0] = nanos[0].max(start.elapsed().as_nanos() as u64);
    }
    ctx.all_reduce(&mut nanos, ReduceOp::Max)?;
    Ok(Duration::from_nanos(nanos[0]))
}

/// The last rank kills itself at a time that all know, since the nodes share a clock.
fn time_a_kill(ctx: &HeterParallelContext) -> Result<()> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let mut nanos = [(now() + Duration::from_secs(1)).as_nanos() as u64];
    ctx.broadcast(&mut nanos, 0)?;
    let time = Duration::from_nanos(nanos[0]);
    if ctx.rank() == RANKS - 1 {
        std::thread::sleep(time - now());
        kill_process(getpid(), Signal::KILL).unwrap();
    }
    ctx.barrier().unwrap_err();
    println!(
        "{:<44} {:>9.1?}",
        format!("from a kill to rank {}'s error", ctx.rank()),
        now() - time
    );
    Ok(())
}
