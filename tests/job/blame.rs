//! Whom the launcher's last line names.
#![cfg(feature = "cli")]

use crate::{
    command::await_pids,
    harness::{IS_RANK, Job, Process, given},
    hosts::{Hosts, Logged, send},
    recovery::recover,
    reference::check_sum,
};
use rustix::process::Signal;
use std::{thread::sleep, time::Duration};

/// Ranks 0 and 1 are on the host 127.0.0.1, and rank 2 is on 127.0.0.2.
fn launch(job: &Job, hosts: &Hosts, flags: &str) -> Process {
    let mut run =
        hosts.tierce(&format!("run --hosts 127.0.0.1:2,127.0.0.2:1 -x {IS_RANK}=1 {flags}"));
    run.arg("--").args(&job.program).env("TIERCE_PEER_TIMEOUT", "4").spawn_logged()
}

#[track_caller]
fn assert_last_line(launcher: Process, start: &str) {
    let (status, text) = launcher.end();
    let last = text.lines().last().unwrap_or_default();
    assert!(!status.success() && last.starts_with(&format!("tierce: {start}")), "{text}");
}

/// A signal to the whole process could go to another thread, and let this one make its next call.
fn freeze() {
    signal_hook::low_level::raise(Signal::STOP.as_raw()).unwrap();
}

#[test]
fn the_rank_that_made_the_others_fail_is_named() {
    let job = Job::of_process(|| {
        let fault = if given("RANK") == "2" { given("FAULT") } else { String::new() };
        let linger = || sleep(Duration::from_secs(1000));
        if fault == "never-joins" {
            linger();
        }
        let ctx = tierce::HeterParallelContext::from_env()?;
        check_sum(&ctx)?;
        match &*fault {
            "freezes" => freeze(),
            "returns" => return Ok(()),
            "dawdles" => linger(),
            "aborts" => (ctx.abort("as planned"), linger()).1,
            _ => {}
        }
        ctx.set_timeout(Duration::from_secs(10));
        check_sum(&ctx)
    });
    let hosts = Hosts::new();
    let launched = [
        ("freezes", "rank 2 was frozen on 127.0.0.2"),
        ("returns", "rank 2 left early on 127.0.0.2"),
        ("dawdles", "rank 2 was late on 127.0.0.2"),
        ("never-joins -x TIERCE_TIMEOUT=8", "rank 2 was late on 127.0.0.2"),
        ("aborts", "rank 2 failed a call on 127.0.0.2"),
    ]
    .map(|(fault, line)| (launch(&job, &hosts, &format!("-x FAULT={fault}")), line));
    for (launcher, line) in launched {
        assert_last_line(launcher, line);
    }
}

#[test]
fn a_frozen_program_behind_a_wrapper_is_named() {
    let job = Job::of(|ctx| {
        (ctx.rank() == 0).then(freeze);
        check_sum(&ctx)
    });
    let mut wrapped = job.clone();
    wrapped.program.splice(..0, ["sh", "-c", "\"$@\"; exit $?", "sh"].map(Into::into));
    assert_last_line(launch(&wrapped, &Hosts::new(), ""), "rank 0 was silent on 127.0.0.1");
}

#[test]
fn a_host_whose_agent_dies_or_freezes_is_named() {
    let job = Job::of(|ctx| {
        println!("pids {}", std::process::id());
        if ctx.rank() == 2 {
            println!("victim {}.", std::process::id());
        }
        loop {
            check_sum(&ctx)?;
        }
    });
    for signal in [Signal::KILL, Signal::KILL, Signal::KILL, Signal::STOP] {
        let hosts = Hosts::new();
        let launcher = launch(&job, &hosts, "");
        await_pids(&launcher, 3);
        launcher.await_text("victim");
        send(&hosts.agent("127.0.0.2"), signal);
        if signal == Signal::STOP {
            let text = launcher.text();
            send(text.split_once("victim ").unwrap().1.split_once('.').unwrap().0, signal);
        }
        assert_last_line(launcher, "127.0.0.2 was lost");
    }
}

#[test]
fn survivors_that_go_on_are_not_kept_waiting_by_a_frozen_rank() {
    let job = Job::of(|ctx| {
        (ctx.rank() == 2).then(freeze);
        recover(ctx).map(|ranks| assert_eq!(ranks, [0, 1]))
    });
    let (status, text) = launch(&job, &Hosts::new(), "--keep-going").end();
    assert!(status.success(), "{text}");
}
