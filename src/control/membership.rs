//! A context's standing in its job: it numbers calls, reports faults, and hears their first cause.

use super::{
    Job,
    diagnosis::diagnose,
    driver::Command,
    message::{Cause, ContextId, Loss, Seat, Verdict},
    watch::{State, Watch},
};
use crate::{
    collectives::{Fault, Signature, Trouble},
    error::{Error, Result},
    observe::Meters,
    topology::Rank,
};
use std::{
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// Far longer than the protocol takes to settle a fault, with or without a hub.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(10);
/// Of an abort's reason, in characters.
const MAX_REASON: usize = 1000;

/// The ranks that it takes and gives are the context's own. Dropping it leaves the context.
pub(crate) struct Membership {
    pub job: Arc<Job>,
    /// For each member.
    pub meters: Vec<Meters>,
    pub(super) watch: Arc<Watch>,
    pub(super) timeout: Mutex<Duration>,
    /// The call that has last been logged as waiting, and how many times.
    pub(super) logged: [AtomicU64; 2],
    /// When a join first saw that a member was gone.
    pub(super) first_missed: OnceLock<Instant>,
}

impl Membership {
    /// `members` are the job's ranks.
    pub(crate) fn open(
        job: Arc<Job>,
        context: ContextId,
        members: Arc<[Rank]>,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let watch = Watch::new(context, members)
            .map_err(|cause| Error::system("make an eventfd", cause))?;
        let (meters, watch) =
            (watch.members.iter().map(|_| Meters::default()).collect(), Arc::new(watch));
        job.tell(Command::Open(watch.clone()));
        Ok(Arc::new(Self {
            job,
            meters,
            watch,
            timeout: Mutex::new(timeout),
            logged: Default::default(),
            first_missed: OnceLock::new(),
        }))
    }

    pub(crate) fn id(&self) -> ContextId {
        self.watch.context
    }

    /// The job's rank for each of the context's.
    pub(crate) fn members(&self) -> &[Rank] {
        &self.watch.members
    }

    pub(crate) fn seats(&self) -> Vec<Seat> {
        self.members().iter().map(|rank| self.job.seats()[rank.0].clone()).collect()
    }

    pub(crate) fn timeout(&self) -> Duration {
        *self.timeout.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock().unwrap_or_else(PoisonError::into_inner) = timeout;
        self.watch.notify();
    }

    /// Now, if there is a timeline.
    #[inline]
    pub(crate) fn span_start(&self) -> Option<Instant> {
        self.job.shared.trace.get().map(|_| Instant::now())
    }

    #[cold]
    pub(crate) fn span(&self, kind: &'static str, name: &str, detail: &str, start: Instant) {
        self.job
            .shared
            .trace
            .get()
            .into_iter()
            .for_each(|trace| trace.span((self.id().0, kind), name, detail, start));
    }

    /// Numbers the next collective. Those of one context are made one at a time.
    #[inline]
    pub(crate) fn enter(&self) -> u64 {
        let number = self.watch.entered.load(Relaxed);
        self.watch.entered.store(number + 1, Relaxed);
        number
    }

    #[inline]
    pub(crate) fn finish(&self, call: u64) {
        self.watch.finished.store(call + 1, Relaxed);
    }

    #[inline]
    pub(crate) fn check(&self, call: u64) -> Result<(), Fault> {
        if self.watch.fails_from.load(Relaxed) <= call {
            Err(Trouble::Cancelled.into())
        } else {
            Ok(())
        }
    }

    /// For a call that is no collective, and which any verdict fails.
    pub(crate) fn check_usable(&self, title: &str) -> Result<()> {
        self.job.check_origin()?;
        let cause = self.watch.state().verdict.as_ref().map(|verdict| verdict.cause.clone());
        cause.map_or(Ok(()), |cause| {
            Err(diagnose(&cause, title, self.members(), &self.job.shared.roster))
        })
    }

    /// Fails the context for every member, unless it has failed already.
    pub(crate) fn abort(&self, reason: &str) {
        if self.job.check_origin().is_ok() {
            drop(self.settle_other("abort", Trouble::Aborted(reason.into())));
        }
    }

    pub(crate) fn report_panic(&self) {
        let (from_call, cause) =
            (self.watch.finished.load(Relaxed), Cause::Lost(self.job.rank, Loss::Panicked));
        if self.job.check_origin().is_ok() {
            drop(self.decide(
                "a panic",
                Verdict { context: self.id(), from_call, cause },
                u64::MAX,
            ));
        }
    }

    /// Reports a collective's fault, and waits to hear the first cause, of which it may be an echo.
    #[cold]
    pub(crate) fn settle(&self, call: Signature, trouble: Trouble) -> Error {
        self.watch.state().slept_in = Some(call);
        self.decide(&call.title(), self.verdict(trouble, call), call.number)
    }

    /// The same for any other call. It leaves alone the collectives that this rank has finished.
    #[cold]
    pub(crate) fn settle_other(&self, title: &str, trouble: Trouble) -> Error {
        let next =
            <Signature as bytemuck::Zeroable>::zeroed().numbered(self.watch.finished.load(Relaxed));
        self.decide(title, self.verdict(trouble, next), u64::MAX)
    }

    fn verdict(&self, trouble: Trouble, call: Signature) -> Verdict {
        let (me, members, waited) = (self.job.rank, self.members(), self.timeout());
        let bound = self.watch.state().bound;
        let cause = match trouble {
            Trouble::Closed(peer) => {
                let known = bound.filter(|bound| bound.1 == members[peer.0]);
                Cause::Lost(members[peer.0], known.map_or(Loss::Closed, |bound| bound.2))
            }
            Trouble::Cancelled => bound
                .map_or(Cause::Lost(me, Loss::Closed), |(_, rank, loss)| Cause::Lost(rank, loss)),
            Trouble::Mismatch(peer, theirs) => {
                Cause::Mismatch(vec![(me, call), (members[peer.0], theirs)])
            }
            Trouble::Disagreement(peer, sides) => Cause::Disagreement(members[peer.0], sides),
            Trouble::Local(reason) => Cause::Broken { rank: me, reason },
            Trouble::Aborted(reason) => {
                Cause::Aborted { rank: me, reason: reason.chars().take(MAX_REASON).collect() }
            }
            Trouble::TimedOut => Cause::Stalled { present: vec![me], waited },
            Trouble::Unanswered(peer) => {
                Cause::Unanswered { rank: me, by: peer.map(|peer| members[peer.0]), waited }
            }
        };
        Verdict { context: self.id(), from_call: call.number, cause }
    }

    /// Proposes `own`, unless a verdict covers the calls from `needed` on, and diagnoses that one.
    fn decide(&self, title: &str, own: Verdict, needed: u64) -> Error {
        let undecided =
            |state: &mut State| state.verdict.as_ref().is_none_or(|v| v.from_call > needed);
        let mut state = self.watch.state();
        if undecided(&mut state) && self.job.tell(Command::Propose(own.clone())) {
            let waited = self.watch.decided.wait_timeout_while(state, VERDICT_TIMEOUT, undecided);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        let settled = if undecided(&mut state) { None } else { state.verdict.clone() };
        drop(state);
        let verdict = settled.unwrap_or(own);
        self.watch.fail(&verdict);
        diagnose(&verdict.cause, title, self.members(), &self.job.shared.roster)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.job.tell(Command::Close(self.id()));
    }
}
