//! What whole jobs decide, in virtual time and seeded orders.

use super::simulation::{Cluster, PEER_TIMEOUT_TICKS, Program};
use crate::{
    control::message::{AbortRecord, Cause, Loss},
    op::{Collective, Signature},
    topology::{ContextId, ProcessId},
};

fn each_schedule(check: impl Fn(&mut Cluster)) {
    (0..500).for_each(|seed| check(&mut Cluster::new(seed)));
}

#[test]
fn a_healthy_job_accuses_nobody() {
    each_schedule(|cluster| {
        cluster.run_ticks(3 * PEER_TIMEOUT_TICKS);
        assert!(cluster.causes().all(|cause| cause.is_none()));
    });
}

#[test]
fn survivors_name_the_killed_rank_and_not_those_that_left_because_of_it() {
    each_schedule(|cluster| {
        cluster.exit_on_failure = true;
        cluster.run_a_while();
        let victim = cluster.any_process();
        cluster.kill(victim);
        cluster.run_ticks(9);
        let names_it =
            |cause: Option<_>| matches!(cause, Some(&Cause::Lost(process, _)) if process == victim);
        assert!(cluster.causes().all(names_it), "{cluster:?}");
    });
}

#[test]
fn an_abort_that_only_some_heard_from_a_dying_leader_reaches_all_and_stands() {
    each_schedule(|cluster| {
        cluster.run_ticks(2);
        let cause = Cause::Broken { process: ProcessId(0), reason: "it ran out of memory".into() };
        let record =
            AbortRecord { context: ContextId::WORLD, from_call: cluster.rng.u64(..2), cause };
        cluster.propose(ProcessId(0), record.clone());
        cluster.lose_some_messages_from(ProcessId(0));
        cluster.kill(ProcessId(0));
        cluster.run_ticks(30);
        for heard in cluster.aborts() {
            let times = heard.iter().filter(|&heard| *heard == record).count();
            assert!(times == 1 && heard.last() == Some(&record), "{cluster:?}");
        }
    });
}

#[test]
fn a_frozen_rank_is_lost_after_the_peer_timeout_and_no_sooner() {
    each_schedule(|cluster| {
        cluster.run_a_while();
        let victim = cluster.any_process();
        cluster.freeze(victim);
        cluster.run_ticks(PEER_TIMEOUT_TICKS - 12);
        assert!(cluster.causes().all(|cause| cause.is_none()), "{cluster:?}");
        cluster.run_ticks(12 + 20);
        let lost = Cause::Lost(victim, Loss::Silent);
        assert!(cluster.causes().all(|cause| cause == Some(&lost)), "{cluster:?}");
    });
}

#[test]
fn heartbeats_reveal_calls_that_share_no_link() {
    each_schedule(|cluster| {
        let odd = cluster.any_process();
        let call = |process| {
            Signature::new(Collective::Broadcast).root(usize::from(process == odd)).numbered(1)
        };
        let sides: Vec<_> =
            (0..cluster.size()).map(|r| (ProcessId(r), call(ProcessId(r)))).collect();
        sides.iter().for_each(|&(process, call)| cluster.sleep_in(process, call));
        cluster.run_ticks(30);
        let mismatch = Cause::mismatch(sides);
        assert!(cluster.causes().all(|cause| cause == Some(&mismatch)), "{cluster:?}");
    });
}

#[test]
fn a_mismatch_waits_a_second_for_latecomers_but_not_for_ever() {
    each_schedule(|cluster| {
        let call = |process: usize| {
            Signature::new(Collective::Broadcast).root(usize::from(process == 0)).numbered(1)
        };
        let mut sides: Vec<_> = (0..cluster.size()).map(|r| (ProcessId(r), call(r))).collect();
        sides[..2].iter().for_each(|&(process, call)| cluster.sleep_in(process, call));
        let cause = Cause::mismatch(sides[..2].iter().copied());
        cluster
            .propose(ProcessId(1), AbortRecord { context: ContextId::WORLD, from_call: 1, cause });
        cluster.run_ticks(10);

        sides.truncate(cluster.rng.usize(2..=sides.len()));
        sides.iter().for_each(|&(process, call)| cluster.sleep_in(process, call));
        cluster.run_ticks(10);
        let mismatch = Cause::mismatch(sides);
        assert!(cluster.causes().all(|cause| cause == Some(&mismatch)), "{cluster:?}");
    });
}

#[test]
fn resets_and_short_cuts_cost_no_rank_and_lose_no_abort() {
    each_schedule(|cluster| {
        for _ in 0..4 {
            cluster.run_a_while();
            let victim = cluster.any_process();
            if cluster.rng.bool() {
                cluster.reset(victim);
            }
            if cluster.rng.bool() {
                partition(cluster, victim);
                let ticks = cluster.rng.u32(..PEER_TIMEOUT_TICKS);
                cluster.run_ticks(ticks);
                cluster.mend();
                cluster.run_ticks(6);
            }
        }
        cluster.run_ticks(2 * PEER_TIMEOUT_TICKS);
        assert!(cluster.causes().all(|cause| cause.is_none()), "{cluster:?}");

        let process = cluster.any_process();
        let cause = Cause::Aborted { process, reason: "enough".into() };
        cluster.propose(
            process,
            AbortRecord { context: ContextId::WORLD, from_call: 1, cause: cause.clone() },
        );
        cluster.reset(ProcessId(0));
        cluster.run_ticks(5);
        assert!(cluster.causes().all(|heard| heard == Some(&cause)), "{cluster:?}");
    });
}

#[test]
fn a_successor_has_the_whole_peer_timeout_unless_the_leader_itself_fell_silent() {
    each_schedule(|cluster| {
        if cluster.size() < 4 {
            return;
        }
        cluster.shrink_on_failure = true;
        let last = ProcessId(cluster.size() - 1);
        cluster.freeze(last);
        cluster.run_ticks(2 * PEER_TIMEOUT_TICKS);
        cluster.kill(last);
        cluster.freeze(ProcessId(1));
        cluster.kill(ProcessId(0));
        cluster.run_ticks(PEER_TIMEOUT_TICKS - 12);
        cluster.mend();
        cluster.run_ticks(2 * PEER_TIMEOUT_TICKS);
        let survivors = Vec::from_iter(1..last.0);
        assert!(cluster.jobs()[1..last.0].iter().all(|job| *job == survivors), "{cluster:?}");
    });
}

/// Cuts `victim` and some others off from the rest, of whom there is at least one.
fn partition(cluster: &mut Cluster, victim: ProcessId) {
    let others = (0..cluster.size()).map(ProcessId).filter(|&process| process != victim);
    let (mut near, far): (Vec<_>, Vec<_>) =
        others.enumerate().partition(|&(i, _)| i > 0 && cluster.rng.bool());
    near.push((0, victim));
    near.iter().for_each(|a| far.iter().for_each(|b| cluster.cut(a.1, b.1)));
}

/// Returns true if the fault is a kill.
fn strike(cluster: &mut Cluster) -> bool {
    let victim = cluster.any_process();
    let fault = cluster.rng.u8(..4);
    let other = ProcessId((victim.0 + cluster.rng.usize(1..cluster.size())) % cluster.size());
    match fault {
        0 => cluster.kill(victim),
        1 => cluster.freeze(victim),
        2 => cluster.cut(victim, other),
        _ => partition(cluster, victim),
    }
    fault == 0
}

/// No two ranks have each gone on without the other.
fn assert_one_job(cluster: &Cluster) {
    let jobs = cluster.jobs();
    for (one, its_job) in jobs.iter().enumerate() {
        let is_apart = |other: usize| !its_job.contains(&other) && !jobs[other].contains(&one);
        assert!(!(0..one).any(is_apart), "two jobs: {cluster:?}");
    }
}

#[test]
fn after_any_faults_every_rank_has_an_error_and_ends_its_shrink() {
    for seed in 0..3000 {
        let cluster = &mut Cluster::new(seed);
        let mut only_kills = true;
        for _ in 0..cluster.rng.usize(1..3) {
            cluster.run_a_while();
            only_kills &= strike(cluster);
        }
        for _ in 0..2 * cluster.size() {
            cluster.run_ticks(PEER_TIMEOUT_TICKS + 9);
            cluster.test_the_ways();
        }
        cluster.shrink_on_failure = true;
        cluster.exit_after_shrink = true;
        cluster.run_ticks(3 * PEER_TIMEOUT_TICKS);
        assert!(cluster.causes().all(|cause| cause.is_some()), "a hang: {cluster:?}");
        for program in cluster.programs() {
            let may_be_refused = !only_kills && *program == Program::Refused;
            assert!(*program == Program::GoneOn || may_be_refused, "{cluster:?}");
        }
        assert_one_job(cluster);
    }
}

#[test]
fn a_job_never_becomes_two_even_after_one_part_has_finished_and_exited() {
    let mut gone_on = 0;
    for seed in 0..10_000 {
        let cluster = &mut Cluster::new(seed);
        cluster.shrink_on_failure = true;
        cluster.exit_after_shrink = true;
        for _ in 0..cluster.rng.usize(2..8) {
            let [one, other] = [(); 2].map(|()| cluster.any_process());
            match cluster.rng.u8(..8) {
                0 => cluster.mend(),
                1 => cluster.reset(one),
                2 => cluster.accuse(one, other),
                3 => {
                    let ticks = cluster.rng.u32(..3 * PEER_TIMEOUT_TICKS);
                    cluster.run_ticks(ticks);
                }
                4 => cluster.run_a_while(),
                _ => _ = strike(cluster),
            }
        }
        let ticks = cluster.rng.u32(..3 * PEER_TIMEOUT_TICKS);
        cluster.run_ticks(ticks);
        // What was on its way to a rank is often lost by the time that it can hear again.
        for process in (0..cluster.size()).map(ProcessId) {
            cluster.reset(process);
        }
        cluster.mend();
        cluster.run_ticks(3 * PEER_TIMEOUT_TICKS);
        assert_one_job(cluster);
        gone_on += usize::from(cluster.jobs().iter().any(|job| job.len() < cluster.size()));
    }
    assert!(gone_on > 2000, "{gone_on}");
}
