//! How a job forms, and why it does not.

use crate::{
    harness::{Job, Port, Process, all_fail_with, all_succeed, eventually, given},
    namespaces::in_namespaces,
    reference::check_sum,
};
use std::{
    fs::File,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};
use tierce::{HeterParallelContext, Options, ParallelStrategy, Result};

pub fn sum_and_tell(ctx: HeterParallelContext) -> Result<()> {
    check_sum(&ctx)?;
    println!("local rank {} on one of {} nodes", ctx.local_rank(), ctx.node_count());
    Ok(())
}

#[track_caller]
pub fn assert_places(printed: Vec<String>, local_ranks: &[usize], nodes: usize) {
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

pub fn await_listener(port: &Port) -> TcpStream {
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
    let job = listed_job();
    let ports = [(); 4].map(|()| Port::reserve());
    let other = if TcpListener::bind("[::1]:0").is_ok() { "[::1]" } else { "[::ffff:127.0.0.2]" };
    let list = endpoints(&["localhost", other, "127.0.0.1", other], &ports);
    assert_places(job.with("ENDPOINTS", list).succeeds(), &[0, 0, 1, 1], 2);
}

/// See `cluster.sh`.
#[test]
fn containers_with_one_name_one_docker0_and_no_dev_shm_stay_distinct_nodes() {
    let job = Job::of(sum_and_tell);
    let Some(text) = in_namespaces(&job, include_str!("cluster.sh")) else { return };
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
    let without_last = job.on(&[2, 2, 2]);
    let without_first = job.on(&[2, 2, 2]);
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
    let host = ranks.remove(0);
    all_fail_with([host], &["refused a connection from", "the tokens differ", "missing rank 2"]);
    all_fail_with(ranks, &["missing rank 2"]);
}

#[test]
fn the_log_has_no_colours() {
    let job = Job::of(sum_and_tell).with("TIERCE_LOG", "debug").with("NO_COLOR", "");
    let text = job.succeeds().concat();
    assert!(text.contains("DEBUG") && !text.contains('\x1b'), "{text:?}");
}

#[test]
fn options_override_the_token_and_the_timeout() {
    let job = Job::of_process(|| {
        let mut options = Options::default();
        options.token = Some("shared".into());
        options.timeout = given("SECONDS_TO_WAIT").parse().ok().map(Duration::from_secs);
        sum_and_tell(HeterParallelContext::from_env_with(options)?)
    });
    let job = job.with("TIERCE_TIMEOUT", 30).with_on(2, "TIERCE_TOKEN", "its own");
    job.succeeds();
    all_fail_with([job.with("SECONDS_TO_WAIT", 1).start_rank(0)], &["timed out after 1.0s"]);
}

#[test]
fn the_timeout_that_ran_out_is_the_one_reported() {
    let job = Job::of(sum_and_tell).with_on(1, "TIERCE_TIMEOUT", 2);
    let host = job.start_rank(0);
    await_listener(&job.port);
    for (_, text) in [job.start_rank(1), host].map(Process::end) {
        let waited = text.split_once("timed out after ").and_then(|(_, rest)| rest.split_once('s'));
        assert!(
            waited.is_some_and(|(seconds, _)| seconds.parse::<f64>().unwrap() <= 2.0),
            "{text}"
        );
        assert!(text.contains("TIERCE_TIMEOUT on rank 1"), "{text}");
    }
}

/// Gives rank 0, once rank 1 has joined it and been killed.
fn host_of_a_killed_guest(job: &Job) -> Process {
    let host = job.with("TIERCE_LOG", "debug").start_rank(0);
    let _guest = job.start_rank(1);
    host.await_text("rank 1 joined");
    host
}

#[test]
fn a_rank_that_joined_and_died_is_told_from_those_that_never_came() {
    let job = Job::of(sum_and_tell);
    let ranks = [host_of_a_killed_guest(&job), job.with("TIERCE_TIMEOUT", 2).start_rank(2)];
    let words = "missing rank 3, which never joined, and rank 1, which joined and then left";
    all_fail_with(ranks, &["Timeout [1, 3]", words]);
}

#[test]
fn a_rank_restarted_during_the_join_takes_its_seat_again() {
    let job = Job::of(sum_and_tell);
    let host = host_of_a_killed_guest(&job);
    all_succeed([host, job.start_rank(1), job.start_rank(2), job.start_rank(3)]);
}

#[test]
fn a_busy_port_is_named() {
    let job = Job::of(sum_and_tell);
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port().to_string();
    let words = [&port, "the port is busy", "another live context in this process"];
    all_fail_with([job.with("MASTER_PORT", &port).start_rank(0)], &words);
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
    job.fails_with(&["port", "is busy", "another live context"]);
    let late = job.with("WORLD_SIZE", 5).start_rank(2);
    all_fail_with([late], &["is busy", "WORLD_SIZE", "it is 4 on rank 0, and 5 on rank 2"]);
    std::fs::write(folder.path().join("done"), "").unwrap();
    all_succeed(first);
}

#[test]
fn a_rank_from_an_earlier_try_is_refused_and_the_job_goes_on() {
    let job = Job::of(sum_and_tell);
    let earlier = job.with("TIERCE_RESTART_COUNT", 0);
    let job = job.with("TIERCE_RESTART_COUNT", 1);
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
    let job = listed_job().on(&[3]);
    let ports = [(); 3].map(|()| Port::reserve());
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

/// Connections that rank 0 has accepted, and that say nothing.
fn silent_callers(port: &Port, count: usize) -> Vec<TcpStream> {
    let mut callers: Vec<_> = (0..count).map(|_| await_listener(port)).collect();
    callers.iter_mut().for_each(|caller| _ = caller.read(&mut [0]));
    callers
}

#[test]
fn silent_callers_leave_the_job_enough_files() {
    let job = Job::of(sum_and_tell).after_shell("ulimit -n 256");
    let mut ranks = vec![job.start_rank(0)];
    let _silent = silent_callers(&job.port, 248);
    ranks.extend((1..4).map(|rank| job.start_rank(rank)));
    let text = all_succeed(ranks).concat();
    assert!(!text.contains("cannot accept"), "{text}");
}

#[test]
fn a_rank_that_runs_out_of_files_drops_its_oldest_silent_caller() {
    let job = Job::of_process(|| {
        let _held: Vec<_> = (0..210).map(|_| File::open("/dev/null").unwrap()).collect();
        sum_and_tell(HeterParallelContext::from_env()?)
    });
    let job = job.after_shell("ulimit -n 256");
    let host = job.start_rank(0);
    let _silent = silent_callers(&job.port, 60);
    assert!(!host.text().contains("cannot accept"), "{}", host.text());
}
