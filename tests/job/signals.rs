//! What the launcher does with each signal.
#![cfg(feature = "cli")]

use crate::{
    command::{STUBBORN, await_death, await_pids, run_shell},
    harness::{IS_RANK, Job, Process, all_succeed, eventually, given},
    hosts::{Hosts, Logged, send},
    reference::check_sum,
};
use rustix::process::Signal;
use std::{thread::sleep, time::Duration};

/// Each rank takes four seconds to save.
const SAVER: &str = "trap 'echo saving; sleep 4 && echo saved; exit' TERM; echo pids $$; while :; do sleep 0.1; done";

fn assert_both_save(launcher: Process) {
    let (status, text) = launcher.end();
    assert_eq!((status.code(), text.matches("] saved").count()), (Some(143), 2), "{text}");
}

#[test]
fn ranks_have_time_to_save_however_often_sigterm_comes() {
    let launcher = run_shell("run -n 2", SAVER);
    await_pids(&launcher, 2);
    launcher.signal(Signal::TERM);
    launcher.await_text("the ranks have 30s to stop");
    launcher.signal(Signal::TERM);
    assert_both_save(launcher);
}

#[test]
fn a_program_saves_though_its_wrapper_has_died() {
    let mut run = crate::command::tierce("run -n 2 -- sh -c");
    let launcher = run.args(["sh -c \"$0\"; echo unreached", SAVER]).spawn_logged();
    await_pids(&launcher, 2);
    launcher.signal(Signal::TERM);
    assert_both_save(launcher);
}

#[test]
fn ranks_save_when_the_agents_are_signalled_too() {
    let hosts = Hosts::new();
    let launcher = hosts.shell("run --hosts a:1,b:1", SAVER);
    await_pids(&launcher, 2);
    for host in ["a", "b"] {
        send(&hosts.agent(host), Signal::USR1);
    }
    launcher.signal(Signal::TERM);
    eventually("both to save", || (launcher.text().matches("saving").count() == 2).then_some(()));
    for host in ["a", "b"] {
        send(&hosts.agent(host), Signal::TERM);
    }
    assert_both_save(launcher);
}

#[test]
fn ctrl_c_ends_the_grace() {
    let launcher = run_shell("run -n 2 --grace 1000", STUBBORN);
    let pids = await_pids(&launcher, 4);
    launcher.signal(Signal::TERM);
    launcher.await_text("Ctrl-C kills them now");
    launcher.signal(Signal::INT);
    await_death(&pids);
}

#[test]
fn warnings_reach_every_rank_and_the_job_goes_on() {
    let hosts = Hosts::new();
    let line = "for name in USR1 USR2 ALRM XCPU; do trap \"echo heard $name\" $name; done
                echo pids $$; until [ -e done ]; do sleep 0.05; done";
    let launcher = hosts.shell("run --hosts a:1,b:1", line);
    await_pids(&launcher, 2);
    let signals = [Signal::USR1, Signal::USR2, Signal::ALARM, Signal::XCPU, Signal::USR1];
    for (sent, signal) in signals.into_iter().enumerate() {
        launcher.signal(signal);
        let heard = || launcher.text().matches("heard").count();
        eventually("both ranks to hear", || (heard() == 2 * (sent + 1)).then_some(()));
    }
    std::fs::write(hosts.path("done"), "").unwrap();
    all_succeed([launcher]);
}

fn is_stopped(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("State:\tT")
}

#[test]
fn a_job_can_be_suspended_for_longer_than_its_peer_timeout() {
    let job = Job::of(|ctx| {
        println!("pids {}", std::process::id());
        let mut is_done = [0u8];
        while is_done == [0] {
            check_sum(&ctx)?;
            is_done[0] = std::fs::exists(given("DONE")).unwrap().into();
            ctx.broadcast(&mut is_done, 0)?;
        }
        Ok(())
    });
    let hosts = Hosts::new();
    let mut run =
        hosts.tierce(&format!("run --hosts 127.0.0.1:2,127.0.0.2:1 -x {IS_RANK}=1 -x DONE=done"));
    let launcher = run.arg("--").args(&job.program).env("TIERCE_PEER_TIMEOUT", "4").spawn_logged();
    let mut pids = await_pids(&launcher, 3);
    pids.push(launcher.id().to_string());
    launcher.signal(Signal::TSTP);
    eventually("all to stop", || pids.iter().all(|pid| is_stopped(pid)).then_some(()));
    sleep(Duration::from_secs(7));
    launcher.signal(Signal::CONT);
    sleep(Duration::from_secs(2));
    std::fs::write(hosts.path("done"), "").unwrap();
    all_succeed([launcher]);
}

#[test]
fn a_suspended_job_ends_with_its_launcher() {
    let launcher = run_shell("run -n 2", STUBBORN);
    let pids = await_pids(&launcher, 4);
    launcher.signal(Signal::TSTP);
    eventually("all to stop", || pids.iter().all(|pid| is_stopped(pid)).then_some(()));
    launcher.signal(Signal::KILL);
    await_death(&pids);
}
