//! The course of one collective: it is checked, signed, run and supervised.

use super::{
    average::Buckets,
    call::Call,
    communicator::Communicator,
    estimator::Ticket,
    poll::{poll, retry},
    supervision::{Limit, Supervisor},
    survey::{MAX_FIGURES, Observations, survey},
    workspace::{CourseMemory, Workspace},
};
use crate::{
    algorithms::Algorithm,
    control::Settlement,
    error::{Error, Result},
    op::{Buffers, Fault, Kind, Op, Signature, Task},
    sync::lock,
    topology::Rank,
    transport::{JobChannel, Pace},
};
use std::{
    collections::BTreeSet,
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::Duration,
};

/// Bounds the memory of the debug log, for a program whose sizes never repeat.
const MAX_LOGGED: usize = 1000;

/// A collective that has its number, and is being polled by some thread.
#[derive(Clone, Copy)]
pub(super) struct Turn<'a> {
    pub number: u64,
    /// How many of its sends the direct path has done.
    pub sends_done: usize,
    pub pace: &'a Pace,
}

/// All that the course of a collective depends on, besides its task.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub signature: Signature,
    pub on_device: bool,
    pub timeout: Option<Duration>,
    pub turn: Turn<'a>,
}

impl Communicator {
    /// On host memory.
    pub async fn collective(&self, op: Op<'_, '_>, turn: Turn<'_>) -> Result<()> {
        let Op { kind, buffers, timeout } = op;
        let mut workspace = self.resources.workspaces.take();
        let Workspace { bounds, counts, course } = &mut *workspace;
        let (signature, task) = self.checker.check(kind, &buffers, bounds);
        let terms = Terms { signature, on_device: false, timeout, turn };
        let work = self.conduct(terms, task, course, async |call, task| {
            self.on_host(call, kind, task, buffers, counts).await
        });
        let outcome = work.await;
        self.resources.workspaces.put_back(workspace);
        outcome
    }

    /// Has `work` do a task, between all that comes before and after any. `task` may instead be what
    /// the call has that is wrong.
    #[inline]
    pub async fn conduct(
        &self,
        Terms { signature, on_device, timeout, turn }: Terms<'_>,
        task: Result<Task<'_>, String>,
        CourseMemory { rates, steps }: &mut CourseMemory,
        work: impl AsyncFnOnce(&mut Call<'_, JobChannel<'_>>, &Task<'_>) -> Result<(), Fault>,
    ) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        // The others must still hear of a refused call: if theirs differs, they would wait in vain.
        let signature = if task.is_ok() { signature } else { signature.refused() };
        let channel = self.begin(signature, on_device, turn);
        let start = self.membership.span_start();
        let estimates = self.estimator.initial;
        let mut call = Call { topology: &self.topology, estimates, channel: &channel, steps };
        let mut timed = None;
        if let Ok(task) = &task {
            if let Some(ticket) = self.estimator.admit(task) {
                let work = self.estimate(&mut call, ticket, rates);
                self.supervise(&channel, timeout, turn, pin!(work)).await?;
                timed = (!on_device && self.estimator.begin(task)).then_some(task);
            }
            if let Some(logged) = &self.logged {
                self.log_choice(&mut lock(logged), signature, &call.select(task));
            }
        }
        let outcome = match &task {
            Ok(task) => self.supervise(&channel, timeout, turn, pin!(work(&mut call, task))).await,
            Err(reason) => Box::pin(self.refuse(&mut call, reason, timeout, turn)).await,
        };
        if let (Some(task), Ok(())) = (timed, &outcome) {
            self.estimator.observe(&self.topology, &call.estimates, task);
        }
        if let Some(start) = start {
            // All contexts share the timeline, so it has the job's numbers for ranks.
            let members = self.membership.members();
            let shown = channel.signature.renumbered(|rank| Some(members.get(rank)?.0));
            self.membership.span("calls", signature.name(), &shown.describe(true), start);
        }
        outcome
    }

    #[inline]
    fn begin<'a>(
        &'a self,
        signature: Signature,
        on_device: bool,
        turn: Turn<'a>,
    ) -> JobChannel<'a> {
        let membership = &self.membership;
        membership.enter(turn.number);
        // A later vote would hide that this rank has aborted NCCL.
        if !membership.is_doomed(turn.number) {
            membership.group.vote(turn.number, on_device);
        }
        let signature = signature.numbered(turn.number);
        let channel =
            JobChannel::new(&membership.group, signature, turn.pace, membership.job.trace());
        channel.sends_done.set(turn.sends_done);
        channel
    }

    /// Gives the call the estimates that all ranks have for it, after a survey if one is due.
    async fn estimate(
        &self,
        call: &mut Call<'_, JobChannel<'_>>,
        ticket: Ticket,
        figures: &mut Vec<f32>,
    ) -> Result<(), Fault> {
        call.estimates = self.estimator.estimates_for(ticket).await;
        figures.clear();
        figures.reserve(MAX_FIGURES);
        if !ticket.has_survey {
            return Ok(());
        }
        let group = &self.membership.group;
        let is_even = self.estimator.take_even_load();
        // A link that has carried little, for other calls, would add the rate of a burst.
        let busiest = group.members.iter().map(|&peer| group.links.recent_bytes(peer)).max();
        let least_bytes = busiest.unwrap_or(0) / 4 + 1;
        let own = Observations {
            call_bytes: ticket.measured_bytes,
            call_bandwidth: self.estimator.take_bandwidth(),
            link_rate: |peer: Rank| {
                group.links.take_rate(group.members[peer.0], least_bytes).filter(|_| is_even)
            },
        };
        call.channel.is_metered.set(false);
        survey(call, own, figures).await?;
        call.channel.is_metered.set(true);
        self.estimator.finish_survey(call.estimates);
        if self.logged.is_some() {
            let findings = call.estimates.describe(&self.topology.layout);
            self.membership
                .job
                .log(|| tracing::debug!("{} plans for {findings}", self.topology.me));
        }
        Ok(())
    }

    /// The debug log hears of each distinct call once, and again if its algorithm changes.
    #[cold]
    fn log_choice(
        &self,
        logged: &mut BTreeSet<(Signature, String)>,
        signature: Signature,
        algorithm: &Algorithm,
    ) {
        let choice = algorithm.describe(&self.topology.layout);
        if logged.len() < MAX_LOGGED && logged.insert((signature, choice.clone())) {
            self.membership.job.log(|| {
                tracing::debug!(
                    "{}'s {}{} takes {choice}",
                    self.topology.me,
                    signature.name(),
                    signature.arguments().map_or(String::new(), |text| format!(" on {text}")),
                );
            });
        }
    }

    async fn on_host(
        &self,
        call: &mut Call<'_, JobChannel<'_>>,
        kind: &Kind<'_>,
        task: &Task<'_>,
        mut buffers: Buffers<'_>,
        counts: &mut Vec<usize>,
    ) -> Result<(), Fault> {
        if let Kind::AllToAllVarying { sent, expected } = kind {
            call.compare_counts(sent, expected, counts).await?;
        }
        if let Some(device) = self.may_borrow(task)
            && Box::pin(self.borrow_if_needed(device, call, task, &mut buffers)).await?
        {
            return Ok(());
        }
        if let Some(tensors) = buffers.list.take() {
            let world_size = self.topology.world_size();
            let buckets = Buckets { task: *task, dtype: tensors.dtype(), world_size };
            return buckets.average_on_host(call, tensors).await;
        }
        let (input, output) = buffers.on_host();
        call.run(task, input, output).await
    }

    async fn refuse(
        &self,
        call: &mut Call<'_, JobChannel<'_>>,
        reason: &str,
        timeout: Option<Duration>,
        turn: Turn<'_>,
    ) -> Result<()> {
        let channel = call.channel;
        let reason = format!("{} has {reason}", channel.signature.name());
        let barrier = Task::barrier();
        match self.supervise(channel, timeout, turn, pin!(call.run(&barrier, &[], &mut []))).await {
            Ok(()) => Err(Error::invalid(reason)),
            Err(error) => Err(Error::new(
                error.kind(),
                error.ranks().into(),
                format!("{error}; here, {reason}"),
            )),
        }
    }

    /// Polls `work` until it has ended and its frames have left, or until it has failed and the
    /// first cause of that is known.
    async fn supervise(
        &self,
        channel: &JobChannel<'_>,
        timeout: Option<Duration>,
        turn: Turn<'_>,
        mut work: Pin<&mut impl Future<Output = Result<(), Fault>>>,
    ) -> Result<()> {
        let membership = &self.membership;
        let mut supervisor = Supervisor::default();
        let mut has_ended = false;
        let supervised = retry(|| {
            membership.check(turn.number)?;
            has_ended = has_ended || poll(work.as_mut())?.is_ready();
            if channel.flush()?.is_ready() && has_ended && channel.has_dispatched() {
                supervisor.count_sleep(membership, channel);
                return Poll::Ready(Ok(()));
            }
            // A call that overlaps an earlier one is timed only from the end of that.
            if !self.turns.has_come(turn.number) {
                channel.moved.set(true);
                supervisor.forget_sleep();
            }
            let limit = Limit { timeout, since: None };
            supervisor.attend_collective(membership, channel, limit, turn.pace)?;
            Poll::Pending
        });
        let Err(fault) = supervised.await else { return Ok(()) };
        let settlement = Settlement::of_call(membership, channel.signature, *fault);
        Err(poll_fn(|_| settlement.poll(membership)).await)
    }
}
