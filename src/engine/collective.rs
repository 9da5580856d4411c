//! The course of one collective: it is checked, signed, run and supervised.

use super::{
    average::Buckets,
    call::Call,
    communicator::Communicator,
    device::DeviceCall,
    estimator::Ticket,
    poll::{poll, retry},
    supervision::{Limit, Supervisor},
    survey::{MAX_FIGURES, Observations, survey},
    workspace::Workspace,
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
    /// Whether the program goes on meanwhile.
    pub is_started: bool,
    /// How many of its sends the direct path has done.
    pub sends_done: usize,
    pub pace: &'a Pace,
}

impl Communicator {
    pub async fn collective(&self, op: Op<'_, '_>, turn: Turn<'_>) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let Op { kind, mut buffers, timeout } = op;
        let mut workspace = self.resources.workspaces.take();
        let Workspace { bounds, counts, rates, steps } = &mut *workspace;
        let (signature, mut task) = self.checker.check(kind, &buffers, bounds);
        let mut device = None;
        if buffers.is_on_device()
            && let Ok(checked) = &task
        {
            match DeviceCall::prepare(&self.binding, checked, &mut buffers) {
                Ok(prepared) => device = prepared,
                Err(reason) => task = Err(reason),
            }
        }

        // The others must still hear of a refused call: if theirs differs, they would wait in vain.
        let signature = if task.is_ok() { signature } else { signature.refused() };
        let channel = self.begin(signature, device.is_some(), turn);
        let start = self.membership.span_start();
        let estimates = self.estimator.initial;
        let mut call = Call { topology: &self.topology, estimates, channel: &channel, steps };
        let mut timed = None;
        if let Ok(task) = &task {
            if let Some(ticket) = self.estimator.admit(task) {
                let work = self.estimate(&mut call, ticket, rates);
                self.supervise(&channel, timeout, turn, pin!(work)).await?;
                timed = self.estimator.begin(task).then_some(*task);
            }
            if let Some(logged) = &self.logged {
                self.log_choice(&mut lock(logged), signature, &call.select(task));
            }
        }
        let outcome = match (task, device) {
            (Ok(task), None) => {
                let work = self.on_host(&mut call, kind, &task, buffers, counts);
                self.supervise(&channel, timeout, turn, pin!(work)).await
            }
            (Ok(task), Some(device)) => {
                let work = self.on_device(&mut call, device, kind, &task, &buffers, timeout, turn);
                Box::pin(work).await
            }
            (Err(reason), _) => Box::pin(self.refuse(&mut call, &reason, timeout, turn)).await,
        };
        if let (Some(task), Ok(())) = (timed, &outcome) {
            self.estimator.observe(&self.topology, &call.estimates, &task);
        }
        if let Some(start) = start {
            self.membership.span(
                "calls",
                signature.name(),
                &channel.signature.describe(true),
                start,
            );
        }
        self.resources.workspaces.put_back(workspace);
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
        membership.group.vote(turn.number, on_device);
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
        if let Some(tensors) = buffers.list.take() {
            let world_size = self.topology.world_size();
            let buckets = Buckets { task, dtype: tensors.dtype(), world_size };
            return buckets.average_on_host(call, tensors).await;
        }
        if let Kind::AllToAllVarying { sent, expected } = kind {
            call.compare_counts(sent, expected, counts).await?;
        }
        let (input, output) = buffers.on_host();
        call.run(task, input, output).await
    }

    #[expect(clippy::too_many_arguments)]
    async fn on_device(
        &self,
        call: &mut Call<'_, JobChannel<'_>>,
        device: DeviceCall,
        kind: &Kind<'_>,
        task: &Task<'_>,
        buffers: &Buffers<'_>,
        timeout: Option<Duration>,
        turn: Turn<'_>,
    ) -> Result<()> {
        let channel = call.channel;
        let mut gpu = lock(&self.gpu).take();
        let mut loan = None;
        let launched = || self.turns.launch(turn.number);
        self.gate.begin();
        let outcome = {
            let mut work = pin!(async {
                if let Kind::AllToAllVarying { sent, expected } = kind {
                    call.compare_counts(sent, expected, &mut Vec::new()).await?;
                }
                let launched = turn.is_started.then_some(&launched as &dyn Fn());
                device.run(call, task, buffers, &mut gpu, &mut loan, &self.gate, launched).await
            });
            let logged = poll_fn(|_| self.membership.job.log(|| poll(work.as_mut())));
            self.supervise(channel, timeout, turn, pin!(logged)).await
        };
        if let (Some(gpu), Err(error)) = (&mut gpu, &outcome) {
            self.membership.group.announce_abort();
            gpu.abandon(&self.gate, error);
        }
        // This may wait for the driver's lock, so it comes after the gate has been told.
        drop(loan);
        *lock(&self.gpu) = gpu;
        outcome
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
                return Poll::Ready(Ok(()));
            }
            // A call that overlaps an earlier one is timed only from the end of that.
            if !self.turns.has_come(turn.number) {
                channel.moved.set(true);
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
