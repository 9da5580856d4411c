//! `tierce run --elastic` and `--join`.
#![cfg(feature = "cli")]

use crate::{
    command::{await_death, tierce},
    growing::count_steps,
    harness::{IS_RANK, Job, Process, all_succeed, eventually, given},
    hosts::{Hosts, Logged, send},
};
use rustix::process::Signal;
use std::{path::Path, process::Command};

fn start(mut run: Command, job: &Job, hosts: &Hosts) -> Process {
    run.args([
        "-x",
        &format!("{IS_RANK}=1"),
        "-x",
        &format!("DONE={}", hosts.path("done").display()),
    ]);
    run.arg("--").args(&job.program).env("MASTER_PORT", job.port.0.to_string()).spawn_logged()
}

fn with_token(mut run: Command) -> Command {
    run.env("TIERCE_TOKEN", "hush");
    run
}

/// Waits until a line of `text` has all these words, and returns the process that has printed it.
fn await_line(text: impl Fn() -> String, words: &[&str]) -> String {
    eventually(&words.join(" and "), || {
        let text = text();
        let line = text.lines().rfind(|line| words.iter().all(|words| line.contains(words)))?;
        Some(line.split_once("pids ")?.1.split(' ').next()?.into())
    })
}

#[test]
fn each_lost_rank_is_started_again_and_joins() {
    let job = Job::of(count_steps);
    let hosts = Hosts::new();
    let launcher =
        start(with_token(tierce("run --elastic --layout 2,1 --max-restarts 1")), &job, &hosts);
    let victims =
        [0, 1, 2].map(|rank| await_line(|| launcher.text(), &[&format!("is rank {rank} of 3")]));
    for (rank, victim) in victims.iter().enumerate() {
        let seen = launcher.text().len();
        send(victim, Signal::KILL);
        await_line(
            || launcher.text()[seen..].to_owned(),
            &[&format!("[rank {rank}]"), "is rank 2 of 3 on 2"],
        );
    }
    std::fs::write(hosts.path("done"), "").unwrap();
    let text = all_succeed([launcher]).concat();
    assert_eq!(
        (text.matches("; restart 1 of 1").count(), text.matches("counted").count()),
        (3, 3),
        "{text}"
    );
    assert!(!text.contains("hush"), "{text}");
}

#[test]
fn the_printed_command_joins_and_the_job_outlives_its_first_launcher() {
    let job = Job::of(count_steps);
    let hosts = Hosts::new();
    let first = start(tierce("run --elastic --layout 1,1"), &job, &hosts);
    first.await_text(" -- PROGRAM");
    let text = first.text();
    let (token, flags) =
        text.split_once("TIERCE_TOKEN=").unwrap().1.split_once(" tierce ").unwrap();
    let mut join = tierce(&format!("{} -n 2", flags.split_once(" -- ").unwrap().0));
    join.env("TIERCE_TOKEN", token);
    let second = start(join, &job, &hosts);
    await_line(|| second.text(), &["is rank 3 of 4"]);
    first.signal(Signal::KILL);
    await_line(|| second.text(), &["is rank 1 of 2"]);
    std::fs::write(hosts.path("done"), "").unwrap();
    all_succeed([second]);
}

#[test]
fn ranks_behind_ssh_outlive_the_launcher_and_are_still_restarted() {
    let job = Job::of(count_steps);
    let hosts = Hosts::new();
    let run = hosts.tierce("run --elastic --hosts 127.0.0.1:1,127.0.0.2:1 --max-restarts 1");
    let launcher = start(with_token(run), &job, &hosts);
    let pids =
        [0, 1].map(|rank| await_line(|| launcher.text(), &[&format!("is rank {rank} of 2")]));
    let agents = ["127.0.0.1", "127.0.0.2"].map(|host| hosts.agent(host));
    launcher.signal(Signal::KILL);
    let logs = || {
        let files = std::fs::read_dir(hosts.path("")).unwrap().map(|entry| entry.unwrap().path());
        let logs = files.filter(|path| path.extension().is_some_and(|ending| ending == "log"));
        logs.map(|path| std::fs::read_to_string(path).unwrap()).collect::<Vec<_>>()
    };
    eventually("both agents to go on alone", || (logs().len() == 2).then_some(()));
    send(&pids[0], Signal::KILL);
    await_line(|| logs().concat(), &["[rank 0]", "is rank 1 of 2"]);
    std::fs::write(hosts.path("done"), "").unwrap();
    await_death(&agents);
    assert_eq!(logs().concat().matches("counted").count(), 2, "{:?}", logs());
}

#[test]
fn a_job_that_loses_all_its_ranks_at_once_fails() {
    let job = Job::of(|ctx| {
        ctx.barrier()?;
        std::process::exit(7)
    });
    let hosts = Hosts::new();
    let (status, text) =
        start(with_token(tierce("run --elastic -n 2 --max-restarts 99")), &job, &hosts).end();
    assert!(
        status.code() == Some(7) && text.contains("it has ended") && !text.contains("restart 2"),
        "{text}"
    );
}

#[test]
fn a_job_fails_soon_if_a_first_rank_is_lost_for_good_before_it_has_formed() {
    let job = Job::of(count_steps).after_shell("if [ $RANK = $VICTIM ]; then exit 7; fi");
    for victim in [0, 2] {
        let run = tierce(&format!("run --elastic -n 3 --max-restarts 1 -x VICTIM={victim}"));
        let (status, text) = start(with_token(run), &job.again(), &Hosts::new()).end();
        let last = text.lines().last().unwrap();
        assert!(text.contains("restart 1 of 1") && text.contains("the job cannot form"), "{text}");
        assert!(
            status.code() == Some(7) && last.contains(&format!("rank {victim} failed")),
            "{text}"
        );
    }
}

#[test]
fn a_ranks_error_fails_the_job_unless_survivors_have_gone_on_without_it() {
    let job = Job::of(|ctx| {
        ctx.barrier()?;
        if ctx.rank() == 0 {
            std::process::exit(7);
        }
        assert!(ctx.barrier().is_err());
        if given("SHRINKS") == "true" {
            ctx.shrink()?;
        }
        // This rank ends last.
        eventually("the test's word", || Path::new(&given("DONE")).exists().then_some(()));
        Ok(())
    });
    for (shrinks, code) in [(true, 0), (false, 7)] {
        let hosts = Hosts::new();
        let run = with_token(tierce(&format!("run --elastic -n 2 -x SHRINKS={shrinks}")));
        let launcher = start(run, &job.again(), &hosts);
        launcher.await_text("; the others go on");
        std::fs::write(hosts.path("done"), "").unwrap();
        let (status, text) = launcher.end();
        assert_eq!(status.code(), Some(code), "{text}");
    }
}

#[test]
fn a_frozen_rank_does_not_keep_the_launcher_from_ending() {
    let job = Job::of(count_steps);
    let hosts = Hosts::new();
    let mut run = with_token(tierce("run --elastic -n 3"));
    run.env("TIERCE_PEER_TIMEOUT", "4");
    let launcher = start(run, &job, &hosts);
    send(&await_line(|| launcher.text(), &["is rank 2 of 3"]), Signal::STOP);
    await_line(|| launcher.text(), &["is rank 1 of 2"]);
    std::fs::write(hosts.path("done"), "").unwrap();
    all_succeed([launcher]);
}
