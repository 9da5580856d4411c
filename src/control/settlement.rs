//! Reports a fault, and waits to hear the first cause, of which that fault may be only an echo.

use super::{
    Membership,
    command::Command,
    diagnosis::diagnose,
    message::{AbortRecord, Cause, Loss},
};
use crate::{
    error::Error,
    op::{Signature, Trouble},
    topology::{ProcessId, Rank},
    transport::{Pace, Waiter},
};
use bytemuck::Zeroable;
use std::{
    sync::atomic::Ordering::Relaxed,
    task::Poll,
    time::{Duration, Instant},
};

/// Far longer than the protocol takes to settle a fault, with or without a leader.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Of an abort's reason, in characters.
const MAX_REASON: usize = 1000;

/// A fault that has been proposed to the leader.
pub(crate) struct Settlement {
    title: String,
    own: AbortRecord,
    /// Any record will do that fails the calls from this one on.
    needed: u64,
    deadline: Instant,
}

impl Settlement {
    /// For a collective.
    #[cold]
    pub(crate) fn of_call(membership: &Membership, call: Signature, trouble: Trouble) -> Self {
        membership.watch.state().slept_in = Some(call);
        let cause = cause(membership, trouble, call);
        Self::propose(membership, call.title(), cause, call.number, call.number)
    }

    /// For anything else. It leaves alone the collectives that this rank has finished.
    #[cold]
    pub(crate) fn of_other(membership: &Membership, title: &str, trouble: Trouble) -> Self {
        let next = membership.watch.finished.load(Relaxed);
        let cause = cause(membership, trouble, Signature::zeroed().numbered(next));
        Self::propose(membership, title.into(), cause, next, u64::MAX)
    }

    /// For a program that calls off the collective with this number, and so all later ones.
    pub(crate) fn of_cancellation(membership: &Membership, call: u64, reason: &str) -> Self {
        let cause = cause(membership, Trouble::Aborted(reason.into()), Signature::zeroed());
        Self::propose(membership, "a cancellation".into(), cause, call, call)
    }

    pub(crate) fn of_panic(membership: &Membership) -> Self {
        let cause = Cause::Lost(membership.job.me(), Loss::Panicked);
        let next = membership.watch.finished.load(Relaxed);
        Self::propose(membership, "a panic".into(), cause, next, u64::MAX)
    }

    /// For a context that is being replaced. A member that has exited in good order fails only the
    /// calls that need it. If that has happened in another context, ranks may still be waiting in
    /// this one, for messages that this process will never send.
    pub(crate) fn of_shrink(membership: &Membership) -> Option<Self> {
        let shared = &membership.job.shared;
        let is_lost = |process: &ProcessId| {
            shared.is_gone(*process) && shared.blamed[process.0].load(Relaxed)
        };
        let lost = Rank(membership.members().iter().position(is_lost)?);
        (!membership.is_aborted())
            .then(|| Self::of_other(membership, "shrink", Trouble::Closed(lost)))
    }

    fn propose(
        membership: &Membership,
        title: String,
        cause: Cause,
        from_call: u64,
        needed: u64,
    ) -> Self {
        let own = AbortRecord { context: membership.id(), from_call, cause };
        let mut settlement = Self { title, own, needed, deadline: Instant::now() };
        if settlement.settled(membership).is_none()
            && membership.job.shared.tell(Command::Propose(settlement.own.clone()))
        {
            settlement.deadline += TIMEOUT;
        }
        settlement
    }

    fn settled(&self, membership: &Membership) -> Option<AbortRecord> {
        membership.watch.state().record.clone().filter(|record| record.from_call <= self.needed)
    }

    /// Ready with the error that the call should give.
    pub(crate) fn poll(&self, membership: &Membership) -> Poll<Error> {
        let record = match self.settled(membership) {
            Some(record) => record,
            None if Instant::now() < self.deadline => return Poll::Pending,
            None => {
                membership.watch.fail(&self.own);
                membership.job.shared.announce_news();
                self.own.clone()
            }
        };
        let shared = &membership.job.shared;
        if let Cause::Lost(process, _) = record.cause
            && let Some(is_blamed) = shared.blamed.get(process.0)
        {
            is_blamed.store(true, Relaxed);
        }
        let table = &shared.table;
        Poll::Ready(diagnose(&record.cause, &self.title, membership.members(), table))
    }

    pub(crate) fn wait(self, membership: &Membership) -> Error {
        let pace = Pace::default();
        let mut waiter = Waiter::new(membership.job.links(), &pace);
        waiter.skip_to_sleep();
        waiter.block_on(|| self.poll(membership))
    }
}

fn cause(membership: &Membership, trouble: Trouble, call: Signature) -> Cause {
    let me = membership.job.me();
    let process = |rank: Rank| membership.members()[rank.0];
    let state = membership.watch.state();
    match trouble {
        Trouble::Closed(peer) => {
            let departure = state.departed.get(&process(peer));
            Cause::Lost(process(peer), departure.map_or(Loss::Closed, |departure| departure.loss))
        }
        Trouble::Unreachable(peer, reason) => {
            Cause::Unreachable { process: process(peer), from: me, reason }
        }
        Trouble::Cancelled => match state.bound {
            Some((_, process, loss)) => Cause::Lost(process, loss),
            None => Cause::Lost(me, Loss::Closed),
        },
        Trouble::Mismatch(peer, theirs) => Cause::mismatch([(me, call), (process(peer), theirs)]),
        Trouble::Disagreement(peer, sides) => Cause::Disagreement(process(peer), sides),
        Trouble::Local(reason) => Cause::Broken { process: me, reason },
        Trouble::Remote(peer, reason) => Cause::Broken { process: process(peer), reason },
        Trouble::Aborted(reason) => {
            Cause::Aborted { process: me, reason: reason.chars().take(MAX_REASON).collect() }
        }
        Trouble::TimedOut(waited) => Cause::stalled(me, waited),
        Trouble::Unanswered(peer, waited) => {
            Cause::Unanswered { process: me, by: peer.map(process), waited }
        }
    }
}
