//! How a job forms, and why it does not.

use crate::{
    harness::{
        IS_RANK, Job, Port, Process, all_fail_with, all_succeed, clean_command, eventually, given,
    },
    reference::check_sum,
};
use std::{
    io::Write,
    net::{TcpListener, TcpStream},
    time::Duration,
};
use tierce::{HeterParallelContext, ParallelStrategy, Result};

fn sum_and_tell(ctx: HeterParallelContext) -> Result<()> {
    check_sum(&ctx)?;
    println!("local rank {} on one of {} nodes", ctx.local_rank(), ctx.node_count());
    Ok(())
}

#[track_caller]
fn assert_places(printed: Vec<String>, local_ranks: &[usize], nodes: usize) {
    for (text, local_rank) in printed.iter().zip(local_ranks) {
        assert!(
            text.contains(&format!("local rank {local_rank} on one of {nodes} nodes")),
            "{text}"
        );
    }
}

/// Ranks that join by the list in `ENDPOINTS`.
fn listed_job() -> Job {
    let job = Job::of_process(|| {
        let endpoints: Vec<_> = given("ENDPOINTS").split(',').map(String::from).collect();
        let current = &endpoints[given("RANK").parse::<usize>().unwrap()];
        sum_and_tell(HeterParallelContext::new(ParallelStrategy::new(&endpoints, current)?)?)
    });
    job.with("TIERCE_IFACE", "")
}

fn endpoints(hosts: &[&str], ports: &[Port]) -> String {
    let each = hosts.iter().zip(ports).map(|(host, port)| format!("{host}:{}", port.0));
    each.collect::<Vec<_>>().join(",")
}

fn await_listener(port: &Port) -> TcpStream {
    eventually("rank 0 to listen", || TcpStream::connect(("127.0.0.1", port.0)).ok())
}

#[test]
fn ranks_dealt_in_turn_are_grouped_by_address() {
    assert_places(Job::of(sum_and_tell).dealt(&[0, 1, 0, 1, 2]).succeeds(), &[0, 0, 1, 1, 0], 3);
}

#[test]
fn a_host_name_that_resolves_to_another_loopback_address_makes_one_node() {
    let job = Job::of(sum_and_tell).with("TIERCE_IFACE", "").with("MASTER_ADDR", "127.0.1.1");
    assert_places(job.succeeds(), &[0, 1, 2, 3], 1);
}

#[test]
fn endpoints_may_mix_names_ipv4_and_ipv6() {
    let (job, ports) = (listed_job(), [(); 4].map(|()| Port::reserve()));
    let other = if TcpListener::bind("[::1]:0").is_ok() { "[::1]" } else { "[::ffff:127.0.0.2]" };
    let list = endpoints(&["localhost", other, "127.0.0.1", other], &ports);
    assert_places(job.with("ENDPOINTS", list).succeeds(), &[0, 0, 1, 1], 2);
}

/// See `cluster.sh`.
#[test]
fn containers_with_one_name_one_docker0_and_no_dev_shm_stay_distinct_nodes() {
    let job = Job::of(sum_and_tell);
    let unshare = || {
        let mut command = clean_command("unshare");
        command.args(["--map-root-user", "--net", "--mount", "--uts"]);
        command.env("PATH", given("PATH") + ":/usr/sbin:/sbin");
        command
    };
    if !unshare().args(["ip", "link", "add", "type", "veth"]).status().is_ok_and(|s| s.success()) {
        assert!(given("CI").is_empty(), "CI must be able to make network namespaces");
        return writeln!(std::io::stderr(), "skipped: needs `ip` and user namespaces").unwrap();
    }
    let mut cluster = unshare();
    cluster.args(["sh", "-c", include_str!("cluster.sh"), "sh"]).args(&job.program);
    let text = all_succeed([Process::start(cluster.env(IS_RANK, "1"))]).concat();
    let count = |local_rank| text.matches(&format!("local rank {local_rank} on one of 2")).count();
    assert_eq!([count(0), count(1)], [2, 2], "{text}");
}

#[test]
fn rank_0_may_start_last() {
    let job = Job::of(sum_and_tell).with("TIERCE_PEER_TIMEOUT", 5);
    let mut ranks: Vec<_> = (1..4).map(|rank| job.start_rank(rank)).collect();
    ranks[0].await_text("rank 1 is waiting for rank 0");
    ranks.push(job.start_rank(0));
    all_succeed(ranks);
}

#[test]
fn a_node_that_never_starts_is_listed_by_every_rank() {
    let job = Job::of(sum_and_tell).on(&[2, 2, 2]).with("TIERCE_TIMEOUT", 3);
    let (without_last, without_first) = (job.on(&[2, 2, 2]), job.on(&[2, 2, 2]));
    let ranks = [0, 1, 2, 3].map(|rank| without_last.start_rank(rank));
    let orphans = [2, 3].map(|rank| without_first.start_rank(rank));
    all_fail_with(ranks, &["Timeout [4, 5]", "missing rank 4 and rank 5"]);
    all_fail_with(orphans, &["Timeout [0]", "missing rank 0 (127.0.0.1:"]);
}

#[test]
fn a_rank_with_the_wrong_token_is_refused_and_missed() {
    let job = Job::of(sum_and_tell).with("TIERCE_TIMEOUT", 3).with("TIERCE_TOKEN", "right");
    let mut ranks = job.with_on(2, "TIERCE_TOKEN", "wrong").start();
    all_fail_with([ranks.remove(2)], &["rank 2 was refused", "TIERCE_TOKEN"]);
    all_fail_with(ranks, &["missing rank 2"]);
}

#[test]
fn a_busy_port_is_named() {
    let (job, holder) = (Job::of(sum_and_tell), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = holder.local_addr().unwrap().port().to_string();
    all_fail_with([job.with("MASTER_PORT", &port).start_rank(0)], &[&port, "the port is busy"]);
}

#[test]
fn a_second_job_on_a_running_jobs_port_is_turned_away() {
    let job = Job::of(|ctx| {
        println!("joined");
        eventually("the second job", || std::fs::exists(given("DONE")).unwrap().then_some(()));
        check_sum(&ctx)
    });
    let folder = tempfile::tempdir().unwrap();
    let job = job.with("DONE", folder.path().join("done").display());
    let first = job.start();
    first.iter().for_each(|rank| rank.await_text("joined"));
    job.fails_with(&["port", "is busy"]);
    std::fs::write(folder.path().join("done"), "").unwrap();
    all_succeed(first);
}

#[test]
fn a_rank_from_an_earlier_try_is_refused_and_the_job_goes_on() {
    let job = Job::of(sum_and_tell);
    let (earlier, job) =
        (job.with("TORCHELASTIC_RESTART_COUNT", 0), job.with("TORCHELASTIC_RESTART_COUNT", 1));
    let mut ranks = vec![job.start_rank(0)];
    all_fail_with([earlier.start_rank(1)], &["another try", "RESTART_COUNT=0", "RESTART_COUNT=1"]);
    ranks.extend((1..4).map(|rank| job.start_rank(rank)));
    all_succeed(ranks);
}

#[test]
fn a_rank_that_joins_twice_is_named() {
    let job = Job::of(sum_and_tell);
    all_fail_with([0, 1, 1].map(|rank| job.start_rank(rank)), &["rank 1 joined twice"]);
}

#[test]
fn ranks_that_disagree_on_the_worlds_size_all_hear_of_it() {
    let job = Job::of(sum_and_tell).with_on(2, "WORLD_SIZE", 5);
    job.fails_with(&["WORLD_SIZE", "it is 4 on rank 0, and 5 on rank 2"]);
}

#[test]
fn ranks_that_disagree_on_the_list_all_hear_of_it() {
    let (job, ports) = (listed_job().on(&[3]), [(); 3].map(|()| Port::reserve()));
    let job = job.with("ENDPOINTS", endpoints(&["127.0.0.1"; 3], &ports));
    for entry in [0, 2] {
        let mut hosts = ["127.0.0.1"; 3];
        hosts[entry] = "127.0.0.9";
        let job = job.with_on(1, "ENDPOINTS", endpoints(&hosts, &ports));
        job.fails_with(&[&format!("the list of endpoints: entry {entry}"), "127.0.0.9"]);
    }
}

#[test]
fn health_checks_are_ignored() {
    let job = Job::of(sum_and_tell);
    let mut ranks = vec![job.start_rank(0)];
    let _silent: Vec<_> = (0..300).map(|_| await_listener(&job.port)).collect();
    let mut http = await_listener(&job.port);
    http.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n").unwrap();
    std::thread::sleep(Duration::from_millis(100));
    ranks.extend((1..4).map(|rank| job.start_rank(rank)));
    all_succeed(ranks);
}

#[test]
fn two_hundred_ranks_need_fewer_than_1024_files() {
    let job = Job::of(sum_and_tell).after_shell("ulimit -n 1024");
    job.on(&[200]).succeeds();
    job.on(&[1; 200]).succeeds();
}
