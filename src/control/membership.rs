//! A context's standing in its job: which calls have begun, who has left, and whether it has failed.

use super::{
    Job, census,
    command::Command,
    diagnosis::diagnose,
    message::{Cause, Loss},
    watch::{WaitingMessage, Watch},
};
use crate::{
    error::Result,
    observe::Figures,
    op::{Fault, Signature, Trouble},
    topology::{ContextId, ProcessId, Rank},
    transport::Group,
};
use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    time::{Duration, Instant},
};

/// The ranks that it takes and gives are the context's own. Dropping it leaves the context.
pub(crate) struct Membership {
    pub job: Arc<Job>,
    pub group: Group,
    pub(super) watch: Arc<Watch>,
    timeout_nanos: AtomicU64,
}

/// What a message waits for.
#[derive(Clone, Copy)]
pub(crate) struct Awaited {
    /// `send`, `recv` or `probe`.
    pub title: &'static str,
    /// `None` stands for any rank.
    pub peer: Option<Rank>,
}

impl Membership {
    pub(crate) fn open(
        job: Arc<Job>,
        context: ContextId,
        members: Arc<[ProcessId]>,
        timeout: Duration,
    ) -> Result<Self> {
        let group = Group::open(job.links().clone(), context, members.clone())?;
        let watch = Arc::new(Watch::new(context, members));
        job.shared.tell(Command::Open(watch.clone()));
        Ok(Self { job, group, watch, timeout_nanos: AtomicU64::new(timeout.as_nanos() as u64) })
    }

    #[inline]
    pub(crate) fn id(&self) -> ContextId {
        self.group.id
    }

    /// By rank.
    #[inline]
    pub(crate) fn members(&self) -> &[ProcessId] {
        &self.group.members
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_nanos.load(Relaxed))
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.timeout_nanos.store(timeout.as_nanos() as u64, Relaxed);
        if self.job.check_origin().is_ok() {
            self.job.shared.announce_news();
        }
    }

    /// Now, if there is a timeline.
    #[inline]
    pub(crate) fn span_start(&self) -> Option<Instant> {
        self.job.trace().map(|_| Instant::now())
    }

    #[cold]
    pub(crate) fn span(&self, kind: &'static str, name: &str, detail: &str, start: Instant) {
        if let Some(trace) = self.job.trace() {
            trace.span(self.id().0, kind, name, detail, start);
        }
    }

    /// Collectives begin in order, and succeed in order.
    #[inline]
    pub(crate) fn enter(&self, call: u64) {
        self.watch.entered.store(call + 1, Relaxed);
    }

    #[inline]
    pub(crate) fn finish(&self, call: u64) {
        self.watch.finished.store(call + 1, Relaxed);
    }

    #[inline]
    pub(crate) fn is_doomed(&self, call: u64) -> bool {
        self.watch.fails_from.load(Relaxed) <= call
    }

    /// Fails if the collective with this number is doomed.
    #[inline]
    pub(crate) fn check(&self, call: u64) -> Result<(), Fault> {
        if self.is_doomed(call) { Err(Trouble::Cancelled.into()) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn is_aborted(&self) -> bool {
        self.watch.is_aborted.load(Relaxed)
    }

    /// For a call that is no collective, and which any abort fails.
    #[inline]
    pub(crate) fn check_usable(&self, title: &str) -> Result<()> {
        self.job.check_origin()?;
        if self.is_aborted()
            && let Some(record) = &self.watch.state().record
        {
            return Err(diagnose(&record.cause, title, self.members(), &self.job.shared.table));
        }
        Ok(())
    }

    /// Whether the context was aborted because `peer` ended without a word. What it had sent before
    /// is still good.
    pub(crate) fn was_aborted_by_death_of(&self, peer: Rank) -> bool {
        let death = Cause::Lost(self.members()[peer.0], Loss::Died);
        self.watch.state().record.as_ref().is_some_and(|record| record.cause == death)
    }

    pub(crate) fn has_departed(&self, peer: Rank) -> bool {
        let peer = self.members()[peer.0];
        self.job.is_gone(peer) || self.watch.state().departed.contains_key(&peer)
    }

    /// If `peer` has left the context in good order, how many frames of its messages must have been
    /// read before it is certain that no more will come.
    pub(crate) fn frames_before_departure(&self, peer: Rank) -> Option<u64> {
        let departure = *self.watch.state().departed.get(&self.members()[peer.0])?;
        (departure.loss == Loss::Left).then_some(departure.frames)
    }

    /// Leaves a context that makes no calls, and tells the others `word` in place of their number. That
    /// reaches them whatever else has failed, and even if this process then leaves the job.
    pub(crate) fn announce(self, word: u64) {
        self.watch.entered.store(word, Relaxed);
        self.watch.finished.store(word, Relaxed);
    }

    /// By rank, what each member has announced.
    pub(crate) fn announcements(&self) -> Vec<Option<u64>> {
        let state = self.watch.state();
        let word = |process| state.departed.get(process).filter(|left| left.loss == Loss::Left);
        self.members().iter().map(|process| word(process).map(|left| left.entered)).collect()
    }

    /// A member that is gone without ever having left this context.
    pub(crate) fn lost_member(&self) -> Option<Rank> {
        let mut ranks = (0..self.members().len()).map(Rank);
        ranks.find(|&rank| {
            self.job.is_gone(self.members()[rank.0]) && self.frames_before_departure(rank).is_none()
        })
    }

    /// Has the heartbeats tell of a collective that waits. Of several, the earliest counts.
    pub(crate) fn note_waiting_call(&self, call: Signature) {
        if self.watch.waiting_call().is_none_or(|other| call.number <= other.number) {
            self.watch.state().slept_in = Some(call);
        }
        self.watch.slept.store(true, Relaxed);
    }

    pub(crate) fn note_waiting_message(&self, Awaited { title, peer }: Awaited, seen: Instant) {
        let peer = peer.map(|peer| self.members()[peer.0]);
        self.watch.state().waiting_message = Some(WaitingMessage { title, peer, seen });
    }

    /// Counts time in which a collective has made no progress.
    pub(crate) fn note_wait(&self, idle: Duration) {
        self.watch.waited_nanos.fetch_add(idle.as_nanos() as u64, Relaxed);
    }

    /// The figures of each member that answers in time. A job of one process has none.
    pub(crate) fn take_census(&self) -> HashMap<ProcessId, Figures> {
        let is_asked =
            |process: &ProcessId| *process != self.job.me() && !self.job.is_gone(*process);
        let others = self.members().iter().copied().filter(is_asked).collect();
        let (sender, answers) = mpsc::channel();
        self.job.shared.tell(Command::Census(others, sender));
        let deadline = Instant::now() + census::LIMIT;
        let next = || answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
        std::iter::from_fn(next).collect()
    }

    pub(crate) fn warn_of_call(&self, call: u64, idle: Duration) {
        self.job.shared.tell(Command::WarnOfCall(self.id(), call, idle));
    }

    pub(crate) fn warn_of_message(&self, Awaited { title, peer }: Awaited, idle: Duration) {
        let whom = peer.map_or("any rank".into(), |peer| peer.to_string());
        let warning = format!("{title} has waited {idle:.0?} for {whom}");
        let peer = peer.map(|peer| self.members()[peer.0]);
        if !self.job.shared.tell(Command::WarnOfMessage(self.id(), warning.clone(), peer)) {
            self.job.log(|| tracing::warn!("{warning}"));
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.job.check_origin().is_ok() {
            self.group.close();
            self.job.shared.tell(Command::Close(self.id()));
        }
    }
}
