//! What whole jobs decide, in virtual time and seeded orders.

use super::simulation::{Cluster, PEER_TIMEOUT_TICKS};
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
fn after_any_faults_every_rank_has_an_error_and_at_most_one_job_goes_on() {
    for seed in 0..5000 {
        let cluster = &mut Cluster::new(seed);
        let mut only_kills = true;
        for _ in 0..cluster.rng.usize(1..3) {
            cluster.run_a_while();
            let victim = cluster.any_process();
            let fault = cluster.rng.u8(..4);
            let size = cluster.size();
            let others = (0..size).map(ProcessId).filter(|&process| process != victim);
            only_kills &= fault == 0;
            match fault {
                0 => cluster.kill(victim),
                1 => cluster.freeze(victim),
                2 => {
                    let other = cluster.rng.choice(others.collect::<Vec<_>>()).unwrap();
                    cluster.cut(victim, other);
                }
                _ => {
                    let (mut near, far): (Vec<_>, Vec<_>) =
                        others.enumerate().partition(|&(i, _)| i > 0 && cluster.rng.bool());
                    near.push((0, victim));
                    near.iter().for_each(|a| far.iter().for_each(|b| cluster.cut(a.1, b.1)));
                }
            }
        }
        for _ in 0..2 * cluster.size() {
            cluster.run_ticks(PEER_TIMEOUT_TICKS + 5);
            cluster.test_the_ways();
        }
        cluster.run_ticks(20);
        assert!(cluster.causes().all(|cause| cause.is_some()), "a hang: {cluster:?}");

        // Whoever waits for others must find them all there, waiting for the same.
        let shrinks = cluster.shrinks();
        let mut jobs: Vec<_> = shrinks.values().flatten().collect();
        jobs.dedup();
        let is_whole = |job: &&Vec<ProcessId>| {
            job.iter().all(|process| {
                shrinks.get(process).is_some_and(|s| s.as_ref().is_none_or(|s| s == *job))
            })
        };
        assert!(jobs.iter().all(is_whole), "a shrink hangs, seed {seed}: {shrinks:?}");
        assert!(jobs.len() <= 1, "two jobs, seed {seed}: {shrinks:?}");
        assert!(!only_kills || shrinks.values().all(Option::is_some), "seed {seed}: {shrinks:?}");
    }
}
