//! The `tierce` command.
#![cfg(feature = "cli")]

use crate::{
    harness::{IS_RANK, Job, Process, all_succeed, clean_command, eventually},
    reference::check_sum,
};
use rustix::process::Signal;
use std::{process::Command, time::Instant};

pub fn tierce(flags: &str) -> Command {
    let mut command = clean_command(env!("CARGO_BIN_EXE_tierce"));
    command.args(flags.split_whitespace());
    command
}

pub fn run_shell(flags: &str, line: &str) -> Process {
    Process::start(tierce(flags).args(["--", "sh", "-c", line]))
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// Each rank prints its own number and that of a child, which both ignore `SIGTERM`.
pub const STUBBORN: &str = "trap '' TERM; sleep 1000 & echo pids $$ $!; wait";

pub fn await_pids(launcher: &Process, count: usize) -> Vec<String> {
    eventually("the ranks to start", || {
        let text = launcher.text();
        let lines = text.lines().filter_map(|line| line.split_once("pids "));
        let pids: Vec<_> = lines.flat_map(|(_, pids)| pids.split(' ').map(String::from)).collect();
        (pids.len() == count).then_some(pids)
    })
}

pub fn await_death(pids: &[String]) {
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
    let line = "printf $RANK/$WORLD_SIZE; sleep 0.1; printf ' %s' $GROUP_RANK:$LOCAL_RANK/$LOCAL_WORLD_SIZE";
    let text = all_succeed([run_shell("run --layout 2,1", line)]).concat();
    assert_eq!(
        sorted_lines(&text),
        ["[rank 0] 0/3 0:0/2", "[rank 1] 1/3 0:1/2", "[rank 2] 2/3 1:0/1"]
    );
}

#[test]
fn the_first_failure_stops_the_rest_and_sets_the_exit_code() {
    for (failure, code) in [("exit 7", 7), ("kill -9 $$", 137)] {
        let line = format!("[ $RANK = 1 ] && {{ sleep 0.3; {failure}; }}; {STUBBORN}");
        let launcher = run_shell("run -n 3 --grace 1", &line);
        let pids = await_pids(&launcher, 4);
        let (status, text) = launcher.end();
        assert!(status.code() == Some(code) && text.contains("rank 1"), "{status}: {text}");
        await_death(&pids);
    }
}

#[test]
fn no_process_outlives_an_interrupted_or_killed_launcher() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let launcher = run_shell("run -n 2 --grace 1", STUBBORN);
        let pids = await_pids(&launcher, 4);
        launcher.signal(signal);
        assert!(!launcher.end().0.success());
        await_death(&pids);
    }
}

#[test]
fn the_likeliest_cause_is_blamed_and_not_the_survivor_that_ended_first() {
    for (second, third, code, blamed) in [
        ("exit 7", "kill -9 $$", 137, "rank 2 failed"),
        ("exit 7", "exit 1", 7, "rank 1 failed"),
        ("exit 1", "exit 1", 1, "rank 0 failed"),
    ] {
        // Each of the others ends once rank 0 has been reaped.
        let folder = tempfile::tempdir().unwrap();
        let line = format!(
            "cd {}; touch ready$RANK
             if [ $RANK = 0 ]; then
                 until [ -e ready1 -a -e ready2 ]; do sleep 0.01; done; echo $$ > pid; exit 1
             fi
             until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.01; done
             case $RANK in 1) {second};; 2) {third};; *) exec sleep 1000;; esac",
            folder.path().display()
        );
        let (status, text) = run_shell("run -n 4", &line).end();
        assert!(status.code() == Some(code) && text.contains(blamed), "{status}: {text}");
        let (_, others) = text.split_once("other ranks that failed: ").expect(&text);
        assert_eq!(others.split(',').count(), 2, "{text}");
    }
}

/// Each prints the number of a process outside the job's group. Only the last is an orphan, and
/// only that one keeps its variables.
const STRAYS: [&str; 3] = [
    "exec env -i timeout 60 sh -c 'echo pids $$; exec sleep 60'",
    "env -i setsid sh -c 'trap \"\" TERM; echo pids $$; exec sleep 60' & wait",
    "(setsid sh -c 'echo pids $$; exec sleep 60' &); sleep 60",
];

#[test]
fn processes_that_leave_the_group_end_with_the_job() {
    for stray in STRAYS {
        for killed in [true, false] {
            let folder = tempfile::tempdir().unwrap();
            let flag = folder.path().join("fail");
            let wait = format!("until [ -e {} ]; do sleep 0.01; done", flag.display());
            let line = format!("[ $RANK = 0 ] && {{ {wait}; exit 3; }}; {stray}");
            let launcher = run_shell("run -n 2 --grace 1", &line);
            let pids = await_pids(&launcher, 1);
            let start = Instant::now();
            if killed {
                launcher.signal(Signal::KILL)
            } else {
                std::fs::write(flag, "").unwrap()
            }
            assert_eq!(launcher.end().0.code(), (!killed).then_some(3));
            await_death(&pids);
            assert!(start.elapsed().as_secs() < 50, "this ran to its own end: {stray}");
        }
    }
}

#[test]
fn a_rank_hears_the_signal_that_stops_the_launcher() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM")] {
        let rank = format!("trap 'echo heard {name}; exit' {name}; echo pids $$; sleep 60 & wait");
        let line = r#"[ $RANK = 1 ] && exec setsid sh -c "$0"; eval "$0""#;
        let launcher = Process::start(tierce("run -n 2 -- sh -c").args([line, &rank]));
        await_pids(&launcher, 2);
        launcher.signal(signal);
        let (status, text) = launcher.end();
        assert_eq!(status.code(), Some(128 + signal.as_raw()), "{text}");
        assert_eq!(text.matches(&format!("heard {name}")).count(), 2, "{text}");
    }
}

#[test]
fn each_launch_gives_its_ranks_a_new_token() {
    let token = || {
        let text = all_succeed([run_shell("run -n 2", "echo =$TIERCE_TOKEN")]).concat();
        let tokens: Vec<_> = text.lines().map(|line| line.split_once('=').unwrap().1).collect();
        assert!(!tokens[0].is_empty() && tokens[0] == tokens[1], "{text}");
        tokens[0].to_owned()
    };
    assert_ne!(token(), token());
}

#[test]
fn a_bad_flag_is_named_with_what_was_expected() {
    for (flags, code, expected) in [
        ("run -n 0 -- true", 2, "'0' for '-n <N>': expected a number of ranks"),
        ("run --layout 2,,1 -- true", 2, "'2,,1' for '--layout <4,2,1>': expected the ranks"),
        ("run --layout -1 -- true", 2, "'-1' for '--layout <4,2,1>': expected the ranks"),
        ("run --layout -1,2 -- true", 2, "'-1,2' for '--layout <4,2,1>': expected the ranks"),
        ("run -n 2 --layout 2 -- true", 2, "cannot be used with"),
        ("run --grace -1 -- true", 2, "'-1' for '--grace <SECONDS>': expected a number of seconds"),
        ("run -- no-such-program", 127, "cannot start \"no-such-program\""),
        ("bench -e 12Q", 2, "'12Q' for '--max-bytes <SIZE>': expected a size"),
        ("bench -b 2K -e 1K", 2, "--min-bytes is 2048: expected at most"),
    ] {
        let (status, text) = Process::start(&mut tierce(flags)).end();
        assert!(status.code() == Some(code) && text.contains(expected), "{status}: {text}");
    }
}

#[test]
fn bench_checks_every_collective_on_the_host_and_on_a_device() {
    let machine = crate::gpu::Machine::new();
    for collective in
        "all_reduce broadcast reduce all_gather reduce_scatter all_to_all gather scatter".split(' ')
    {
        for memory in ["", "--device"] {
            let mut bench = tierce(&format!(
                "bench --layout 2,1 -b 100K -e 100K -i 1 -c {collective} {memory}"
            ));
            let table = all_succeed([Process::start(bench.envs(machine.variables()))]).concat();
            assert!(
                table.contains(&format!("# {collective},")) && table.ends_with(" 0\n"),
                "{table}"
            );
        }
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
