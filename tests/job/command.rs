//! The `tierce` command.
#![cfg(feature = "cli")]

use crate::{
    harness::{IS_RANK, Job, Process, all_succeed, clean_command, eventually},
    reference::check_sum,
};
use rustix::process::Signal;
use std::process::Command;

pub fn tierce(flags: &str) -> Command {
    let mut command = clean_command(env!("CARGO_BIN_EXE_tierce"));
    command.args(flags.split_whitespace());
    command
}

fn run_shell(flags: &str, line: &str) -> Process {
    Process::start(tierce(flags).args(["--", "sh", "-c", line]))
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// Each rank prints its own number and that of a child, which both ignore `SIGTERM`.
const STUBBORN: &str = "trap '' TERM; sleep 1000 & echo pids $$ $!; wait";

fn await_pids(launcher: &Process, count: usize) -> Vec<String> {
    eventually("the ranks to start", || {
        let text = launcher.text();
        let lines = text.lines().filter_map(|line| line.split_once("pids "));
        let pids: Vec<_> = lines.flat_map(|(_, pids)| pids.split(' ').map(String::from)).collect();
        (pids.len() == count).then_some(pids)
    })
}

fn await_death(pids: &[String]) {
    let alive =
        |pid| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    eventually("every process to end", || (!pids.iter().any(alive)).then_some(()));
}

#[test]
fn run_starts_a_program_on_the_nodes_of_a_layout() {
    let job = Job::of(|ctx| {
        assert_eq!((ctx.world_size(), ctx.node_count()), (7, 3));
        check_sum(&ctx)
    });
    let mut run = tierce("run --layout 4,2,1 --");
    all_succeed([Process::start(run.args(&job.program).env(IS_RANK, "1"))]);
}

#[test]
fn run_sets_the_variables_and_prefixes_whole_lines() {
    let line = "printf $RANK/$WORLD_SIZE; sleep 0.1; printf ' %s' $LOCAL_RANK/$LOCAL_WORLD_SIZE";
    let text = all_succeed([run_shell("run --layout 2,1", line)]).concat();
    assert_eq!(sorted_lines(&text), ["[rank 0] 0/3 0/2", "[rank 1] 1/3 1/2", "[rank 2] 2/3 0/1"]);
}

#[test]
fn the_first_failure_stops_the_rest_and_sets_the_exit_code() {
    for (failure, code) in [("exit 7", 7), ("kill -9 $$", 137)] {
        let line = format!("[ $RANK = 1 ] && {{ sleep 0.3; {failure}; }}; {STUBBORN}");
        let launcher = run_shell("run -n 3", &line);
        let pids = await_pids(&launcher, 4);
        let (status, text) = launcher.end();
        assert!(status.code() == Some(code) && text.contains("rank 1"), "{status}: {text}");
        await_death(&pids);
    }
}

#[test]
fn no_process_outlives_an_interrupted_or_killed_launcher() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let launcher = run_shell("run -n 2", STUBBORN);
        let pids = await_pids(&launcher, 4);
        launcher.signal(signal);
        assert!(!launcher.end().0.success());
        await_death(&pids);
    }
}

#[test]
fn a_bad_flag_is_named_with_what_was_expected() {
    for (flags, code, expected) in [
        ("run -n 0 -- true", 2, "'0' for '-n <N>': expected a number of ranks"),
        ("run --layout 2,,1 -- true", 2, "'2,,1' for '--layout <4,2,1>': expected the ranks"),
        ("run -n 2 --layout 2 -- true", 2, "cannot be used with"),
        ("run -- no-such-program", 127, "cannot start \"no-such-program\""),
        ("bench -e 12Q", 2, "'12Q' for '--max-bytes <SIZE>': expected a size"),
        ("bench -b 2K -e 1K", 2, "--min-bytes is 2048: expected at most"),
    ] {
        let (status, text) = Process::start(&mut tierce(flags)).end();
        assert!(status.code() == Some(code) && text.contains(expected), "{status}: {text}");
    }
}

#[test]
fn bench_prints_a_table_or_json() {
    let bench = |flags| all_succeed([Process::start(&mut tierce(flags))]).concat();
    let table = bench("bench --layout 2,2 -b 1M -e 1M -i 1");
    assert!(table.contains("ranks: 4, nodes: 2") && table.contains("busbw"), "{table}");
    let row: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
    assert_eq!((row[0], row[1], row[5]), ("1048576", "262144", "0"));

    let json = bench("bench --layout 2,2 -b 64K -e 1M -i 1 --json");
    let rows: Vec<serde_json::Value> = json.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(rows.iter().map(|row| &row["bytes"]).collect::<Vec<_>>(), [65536, 262144, 1048576]);
    let ratio = rows[0]["busbw_gbps"].as_f64().unwrap() / rows[0]["algbw_gbps"].as_f64().unwrap();
    assert!((ratio - 1.5).abs() < 1e-9 && rows[0]["wrong"] == 0);
}
