//! Jobs on networks of their own, whose links can drop packets.

use crate::{
    harness::{IS_RANK, Job, Process, all_succeed, clean_command, given, skip},
    reference::check_sum,
};
use std::{
    process::Command,
    time::{Duration, Instant},
};
use tierce::{Error, ErrorKind, HeterParallelContext, Result};

fn unshare() -> Command {
    let mut command = clean_command("unshare");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]);
    command.env("PATH", given("PATH") + ":/usr/sbin:/sbin");
    command
}

/// If this machine cannot make networks, it says that the test is skipped.
pub fn has_namespaces() -> bool {
    let can =
        unshare().args(["ip", "link", "add", "type", "veth"]).status().is_ok_and(|s| s.success());
    if !can {
        assert!(given("CI").is_empty(), "CI must be able to make network namespaces");
        skip("it needs `ip` and user namespaces");
    }
    can
}

/// Has `script` start the ranks, as root of new namespaces, and gives what they printed.
pub fn in_namespaces(job: &Job, script: &str) -> Option<String> {
    if !has_namespaces() {
        return None;
    }
    let mut cluster = unshare();
    cluster.args(["sh", "-c", script, "sh"]).args(&job.program).env(IS_RANK, "1");
    Some(all_succeed([Process::start(&mut cluster)]).concat())
}

/// Ranks 0 and 1 at 10.9.0.1, 2 and 3 at 10.9.0.2, and 4 at 10.9.0.3.
const THREE_NODES: &str = include_str!("three_nodes.sh");

/// Has rank `by` send its packets for these nodes to nobody, and then works until that is noticed.
fn lose_packets(ctx: &HeterParallelContext, by: usize, nodes: &[u8]) -> Result<Error> {
    check_sum(ctx)?;
    let start = Instant::now();
    for node in nodes.iter().filter(|_| ctx.rank() == by) {
        let line = format!("neighbour replace 10.9.0.{node} lladdr 02:00:00:00:00:99 dev eth0");
        assert!(clean_command("ip").args(line.split(' ')).status().unwrap().success());
    }
    let error = std::iter::repeat_with(|| check_sum(ctx)).find_map(Result::err).unwrap();
    println!("rank {} after {:?}: {error}", ctx.rank(), start.elapsed());
    assert!(error.kind() == ErrorKind::RankLost && start.elapsed() < Duration::from_secs(30));
    Ok(error)
}

#[test]
fn a_dead_link_that_rank_0_does_not_use_is_found() {
    let job = Job::of(|ctx| {
        let error = lose_packets(&ctx, 4, &[2])?;
        assert!(error.to_string().contains("could not reach it") && error.ranks()[0] >= 2);
        Ok(())
    });
    in_namespaces(&job, THREE_NODES);
}

#[test]
fn after_a_partition_only_the_larger_side_goes_on() {
    let job = Job::of(|ctx| {
        lose_packets(&ctx, 0, &[2, 3])?;
        match ctx.shrink() {
            Ok(survivors) => {
                assert_eq!(survivors.parent_ranks(), [2, 3, 4]);
                check_sum(&survivors)
            }
            Err(error) => {
                assert!(
                    ctx.rank() < 2 && error.to_string().contains("shrink is refused"),
                    "{error}"
                );
                Ok(())
            }
        }
    });
    in_namespaces(&job, THREE_NODES);
}
