//! What whole jobs decide, in virtual time and seeded orders.

use super::simulation::{Cluster, PEER_TIMEOUT_TICKS};
use crate::{
    collectives::{Collective, Signature},
    control::message::{Cause, ContextId, Loss, Verdict},
    topology::Rank,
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
        let victim = cluster.any_rank();
        cluster.kill(victim);
        cluster.run_ticks(9);
        let lost = Cause::Lost(victim, Loss::Closed);
        assert!(cluster.causes().all(|cause| cause == Some(&lost)), "{cluster:?}");
    });
}

#[test]
fn a_verdict_that_only_some_heard_from_a_dying_hub_reaches_all_and_stands() {
    each_schedule(|cluster| {
        cluster.run_ticks(2);
        let cause = Cause::Broken { rank: Rank(0), reason: "it ran out of memory".into() };
        let verdict = Verdict { context: ContextId::WORLD, from_call: 0, cause };
        cluster.propose(Rank(0), verdict.clone());
        cluster.lose_some_messages_from(Rank(0));
        cluster.kill(Rank(0));
        cluster.run_ticks(30);
        for heard in cluster.verdicts() {
            let times = heard.iter().filter(|&heard| *heard == verdict).count();
            assert!(times == 1 && heard.last() == Some(&verdict), "{cluster:?}");
        }
    });
}

#[test]
fn a_frozen_rank_is_lost_after_the_peer_timeout_and_no_sooner() {
    each_schedule(|cluster| {
        cluster.run_a_while();
        let victim = cluster.any_rank();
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
        let odd = cluster.any_rank();
        let call =
            |rank| Signature::new(Collective::Broadcast).root(usize::from(rank == odd)).numbered(1);
        let sides: Vec<_> = (0..cluster.size()).map(|r| (Rank(r), call(Rank(r)))).collect();
        sides.iter().for_each(|&(rank, call)| cluster.sleep_in(rank, call));
        cluster.run_ticks(30);
        let mismatch = Cause::Mismatch(sides);
        assert!(cluster.causes().all(|cause| cause == Some(&mismatch)), "{cluster:?}");
    });
}
