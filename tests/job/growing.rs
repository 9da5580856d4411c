//! Newcomers that join a running job.

use crate::{
    harness::{Job, Process, all_fail_with, all_succeed, eventually, given},
    messages::check_ring,
    namespaces::in_namespaces,
    recovery::die,
    reference::check_sum,
    table::Host,
};
use rustix::process::Signal;
use std::{thread::sleep, time::Duration};
use tempfile::TempDir;
use tierce::{ErrorKind, HeterParallelContext, ReduceOp, Result};

/// Counts steps until the file `DONE` exists, through any losses and growths. It prints each size that the job
/// takes, and at last the count.
pub fn count_steps(mut ctx: HeterParallelContext) -> Result<()> {
    let mut steps = 0;
    loop {
        match count_with(&ctx, &mut steps) {
            Ok(Some(larger)) => ctx = larger,
            Ok(None) => break,
            Err(error) if error.kind() == ErrorKind::RankLost => {
                println!("lost a rank");
                ctx = ctx.shrink()?;
            }
            Err(error) => return Err(error),
        }
    }
    println!("counted {steps} steps");
    Ok(())
}

fn count_with(ctx: &HeterParallelContext, steps: &mut u64) -> Result<Option<HeterParallelContext>> {
    let mut most = [*steps];
    ctx.all_reduce(&mut most, ReduceOp::Max)?;
    *steps = most[0];
    check_sum(ctx).and_then(|()| check_ring(ctx, &Host))?;
    println!(
        "pids {} is rank {} of {} on {} nodes",
        std::process::id(),
        ctx.rank(),
        ctx.world_size(),
        ctx.node_count()
    );
    loop {
        if let Some(larger) = ctx.grow()? {
            assert_eq!(larger.rank(), ctx.rank());
            return Ok(Some(larger));
        }
        let mut is_done = [u8::from(std::fs::exists(given("DONE")).unwrap())];
        ctx.all_reduce(&mut is_done, ReduceOp::Max)?;
        *steps += 1;
        if is_done == [1] {
            return Ok(None);
        }
        sleep(Duration::from_millis(5));
    }
}

/// Waits until the last size that a process has printed is this one.
pub fn await_size(process: &Process, size: usize) {
    eventually(&format!("a job of {size}"), || {
        let text = process.text();
        let last = text
            .lines()
            .rfind(|line| line.contains(" is rank ") || line.contains("lost a rank"))?;
        last.contains(&format!(" of {size} on ")).then_some(())
    });
}

struct Running {
    job: Job,
    folder: TempDir,
}

impl Running {
    fn new(job: &Job) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let job =
            job.with("DONE", folder.path().join("done").display()).with("TIERCE_TOKEN", "hush");
        Self { job, folder }
    }

    /// A process on node `at` that knows only the token, and the node `through`.
    fn newcomer(&self, at: usize, through: usize) -> Job {
        (self.job.after_shell("unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT"))
            .with("TIERCE_IFACE", format!("127.0.0.{}", at + 1))
            .with("TIERCE_JOIN", format!("127.0.0.{}:{}", through + 1, self.job.port.0))
    }

    /// All must have counted the same steps.
    #[track_caller]
    fn finish(self, members: impl IntoIterator<Item = Process>) -> Vec<String> {
        std::fs::write(self.folder.path().join("done"), "").unwrap();
        let printed = all_succeed(members);
        let counts: Vec<_> =
            printed.iter().map(|text| text.lines().find(|l| l.starts_with("counted"))).collect();
        assert!(counts.iter().all(|count| count.is_some() && *count == counts[0]), "{printed:?}");
        printed
    }
}

#[test]
fn newcomers_come_last_through_any_node_and_share_their_nodes_memory() {
    let running = Running::new(&Job::of(count_steps).on(&[2, 1]));
    let mut members = running.job.with("TIERCE_WIRE", "bf16").start();
    for (size, (at, through)) in (4..).zip([(1, 1), (2, 0), (0, 2)]) {
        members.push(running.newcomer(at, through).start_rank(0));
        members.iter().for_each(|member| await_size(member, size));
    }
    let printed = running.finish(members);
    assert!(printed[5].contains("is rank 5 of 6 on 3 nodes"), "{printed:?}");
    assert!(
        !printed.concat().contains("WARN") && !printed.concat().contains("lost"),
        "{printed:?}"
    );
}

#[test]
fn a_job_of_one_grows_by_many_at_once_and_can_be_encrypted() {
    let running = Running::new(&Job::of(count_steps).on(&[1]).with("TIERCE_ENCRYPT", 1));
    // They may start before the job does.
    let mut members: Vec<_> = (0..8).map(|at| running.newcomer(at / 2, 0).start_rank(0)).collect();
    members.extend(running.job.start());
    members.iter().for_each(|member| await_size(member, 9));
    running.finish(members);
}

#[test]
fn a_job_outlives_all_of_its_first_members() {
    let running = Running::new(&Job::of(count_steps).dealt(&[0, 0, 1]));
    let mut members = running.job.start();
    // The first newcomer calls the port that rank 0 had, which its neighbour has taken over.
    for (at, through) in [(2, 0), (2, 1), (3, 2), (0, 3)] {
        members.iter().for_each(|member| await_size(member, 3));
        drop(members.remove(0));
        members.iter().for_each(|member| await_size(member, 2));
        members.push(running.newcomer(at, through).start_rank(0));
    }
    members.iter().for_each(|member| await_size(member, 3));
    running.finish(members);
}

#[test]
fn the_old_context_and_its_groups_go_on_but_cannot_shrink() {
    let job = Job::of(|ctx| {
        if !given("TIERCE_JOIN").is_empty() {
            return check_sum(&ctx);
        }
        let group = ctx.group(&[1, 0])?;
        let larger = eventually("a newcomer", || ctx.grow().transpose())?;
        [&larger, &ctx, &group].into_iter().try_for_each(check_sum)?;
        assert!(ctx.shrink().unwrap_err().to_string().contains("have grown"));
        Ok(())
    });
    let running = Running::new(&job.on(&[1, 1]));
    all_succeed(running.job.start().into_iter().chain([running.newcomer(2, 1).start_rank(0)]));
}

/// Dies `DELAY` microseconds after the log has shown these words.
fn die_after(words: &'static str) -> impl tracing::Subscriber {
    struct Trigger(&'static str);
    impl std::io::Write for Trigger {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            if let (true, Ok(delay)) =
                (String::from_utf8_lossy(line).contains(self.0), given("DELAY").parse())
            {
                std::thread::spawn(move || (sleep(Duration::from_micros(delay)), die()));
            }
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_writer(move || Trigger(words))
        .finish()
}

#[test]
fn a_newcomer_that_dies_while_joining_harms_nobody() {
    let job = Job::of_process(|| {
        tracing::subscriber::with_default(die_after("applying to rank 0"), || {
            count_steps(HeterParallelContext::from_env()?)
        })
    });
    let running = Running::new(&job.on(&[2, 1]));
    let mut members = running.job.start();
    for delay in (0..20).map(|step| step * step * 30) {
        running.newcomer(delay % 3, 1).with("DELAY", delay).start_rank(0).end();
    }
    members.iter().for_each(|member| await_size(member, 3));
    members.push(running.newcomer(2, 0).start_rank(0));
    members.iter().for_each(|member| await_size(member, 4));
    running.finish(members);
}

#[test]
fn a_member_may_die_at_any_point_of_a_growth() {
    let job = Job::of_process(|| {
        tracing::subscriber::with_default(die_after("a newcomer is waiting"), || {
            count_steps(HeterParallelContext::from_env()?)
        })
    });
    for round in 0..30 {
        // The newcomer calls the victim, which is rank 0 or rank 1.
        let victim = round % 2;
        let running = Running::new(&job.on(&[1, 1, 2]).with_on(victim, "DELAY", round * 700));
        let mut members = running.job.start();
        members.iter().for_each(|member| await_size(member, 4));
        members.push(running.newcomer(3, victim).start_rank(0));
        members.remove(victim).end();
        await_size(&members[3], 4);
        running.finish(members);
    }
}

#[test]
fn a_frozen_newcomer_holds_the_job_up_only_for_a_while() {
    let running = Running::new(&Job::of(count_steps).on(&[1, 1]).with("TIERCE_LOG", "info"));
    let mut members = running.job.start();
    await_size(&members[0], 2);
    members[0].signal(Signal::STOP);
    let frozen = running.newcomer(2, 1).start_rank(0);
    members[1].await_text("a newcomer is waiting");
    frozen.signal(Signal::STOP);
    members[0].signal(Signal::CONT);
    members.push(running.newcomer(3, 0).start_rank(0));
    members.iter().for_each(|member| await_size(member, 3));
    frozen.signal(Signal::CONT);
    members.push(frozen);
    members.iter().for_each(|member| await_size(member, 4));
    running.finish(members);
}

#[test]
fn a_wrong_token_is_refused_and_a_job_that_ends_is_not_waited_for() {
    let running = Running::new(&Job::of(count_steps).on(&[1, 1]));
    let members = running.job.start();
    let stranger = running.newcomer(2, 1).with("TIERCE_TOKEN", "wrong").start_rank(0);
    all_fail_with([stranger], &["cannot join the job at 127.0.0.2:", "the tokens differ"]);
    all_fail_with(
        [running.job.start_rank(1)],
        &["an elastic job that has already started", "TIERCE_JOIN"],
    );
    let late = running.newcomer(2, 1).with("TIERCE_RESTART_COUNT", 1);
    running.finish(members);
    all_fail_with([late.start_rank(0)], &["it has ended"]);
}

#[test]
fn a_job_that_is_not_elastic_says_so_and_goes_on() {
    let job = Job::of(|ctx| {
        eventually("the test", || std::fs::exists(given("DONE")).unwrap().then_some(()));
        check_sum(&ctx).map(|()| println!("counted"))
    });
    let running = Running::new(&job);
    let members = running.job.start();
    all_fail_with(
        [running.newcomer(2, 0).start_rank(0)],
        &["that job is not elastic", "--elastic"],
    );
    running.finish(members);
}

/// The first rank knows only loopback until another machine calls it.
#[test]
fn a_job_on_one_machine_grows_to_another_at_the_usual_port() {
    let job = Job::of(|mut ctx| {
        while ctx.world_size() < 3 {
            ctx = eventually("a newcomer", || ctx.grow().transpose())?;
        }
        check_sum(&ctx).map(|()| println!("on {} nodes", ctx.node_count()))
    });
    let script = r#"set -eu
        mount -t tmpfs none /run
        ip netns add b
        ip link add eth0 type veth peer name eth0 netns b
        ip address add 10.9.0.1/24 dev eth0; ip -n b address add 10.9.0.2/24 dev eth0
        for link in lo eth0; do ip link set $link up; ip -n b link set $link up; done
        export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1
        RANK=0 "$@" & first=$!
        RANK=1 "$@" & second=$!
        TIERCE_JOIN=10.9.0.77,10.9.0.1 ip netns exec b "$@"
        wait $first; wait $second"#;
    assert!(in_namespaces(&job, script).is_none_or(|text| text.matches("on 2 nodes").count() == 3));
}
