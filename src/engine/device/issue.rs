//! The course of a collective on a device, from its checks on the caller's thread to its outcome.

use super::{
    collective::{DeviceCall, Workload},
    context::DeviceContext,
    node::{Arrival, agree_on_launch},
};
use crate::{
    cuda::{CAPTURING, Flight, Region, Stream},
    engine::{
        call::Call,
        collective::{Terms, Turn},
        communicator::Communicator,
        completion::Outcome,
        poll::{poll, retry},
    },
    error::{Error, ErrorKind, Result},
    op::{Bounds, Buffers, Fault, Kind, Op, Signature, Task},
    sync::lock,
    transport::{JobChannel, Votes},
};
use std::{
    cell::Cell,
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::Poll,
    time::{Duration, Instant},
};

/// A call that has had its turn for this long is queued ahead of other contexts' calls.
const BACKLOG_PATIENCE: Duration = Duration::from_secs(1);

/// A collective that no longer needs its [`Op`].
pub(crate) struct DeviceWork {
    signature: Signature,
    timeout: Option<Duration>,
    /// For an exchange of varying shares, the counts that it sends and those that it expects.
    counts: Option<[Vec<usize>; 2]>,
    state: State,
}

enum State {
    Admitted(Arc<DeviceCall>),
    /// It has this that is wrong.
    Refused(String),
    /// The driver's failure is kept for the call to meet, so that the other ranks hear of it too.
    Failed(Error),
}

/// A call or a message that its context's gate has admitted.
#[derive(Clone)]
pub(crate) struct InFlight {
    pub(super) context: Arc<DeviceContext>,
    pub flight: Arc<Flight>,
}

impl InFlight {
    /// `publish` gives the program the outcome: after the gate knows of a failure, and before the device
    /// goes past a success.
    pub fn conclude<T>(
        self,
        communicator: &Communicator,
        outcome: Outcome,
        publish: impl FnOnce(Outcome) -> T,
    ) -> T {
        if let Err(error) = &outcome {
            self.context.conclude(&self.flight, Some(error));
            communicator.resources.backlog.forget(&self.flight);
            return publish(outcome);
        }
        drop(self.flight.return_buffers());
        let published = publish(outcome);
        self.context.conclude(&self.flight, None);
        published
    }
}

/// One that the future of another call looks after. Dropping it fails it, as when a rank is lost.
pub(super) struct Unfinished(Option<InFlight>);

impl Unfinished {
    pub fn new(in_flight: InFlight) -> Self {
        Self(Some(in_flight))
    }

    pub fn confirm(mut self) {
        if let Some(InFlight { context, flight }) = self.0.take() {
            context.conclude(&flight, None);
        }
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(InFlight { context, flight }) = &self.0 {
            let error = Error::new(ErrorKind::System, Vec::new(), "an earlier call has failed");
            context.conclude(flight, Some(&error));
        }
    }
}

impl DeviceWork {
    fn call(&self) -> Option<&Arc<DeviceCall>> {
        if let State::Admitted(call) = &self.state { Some(call) } else { None }
    }

    pub fn in_flight(&self) -> Option<InFlight> {
        self.call()
            .map(|call| InFlight { context: call.context.clone(), flight: call.flight.clone() })
    }

    /// Whether its streams keep it in order, so that its proxy may run beside those of earlier calls.
    pub fn may_be_queued(&self) -> bool {
        self.call().is_some_and(|call| call.may_be_queued())
    }

    /// Gives it its place among the process's launches, as it gets its number.
    pub fn enter_backlog(&self, communicator: &Communicator, number: u64) {
        if let Some(call) = self.call() {
            call.number.store(number, SeqCst);
            let follows_host = communicator.turns.take_open_host_call();
            call.waits_for_turn.store(follows_host, SeqCst);
            communicator.resources.backlog.push(call.clone());
        }
    }
}

impl Communicator {
    /// Drops the buffers that the task does not use. Returns `None` if the rest are on the host, and
    /// otherwise the context's stream or what the call has that is wrong.
    pub(super) fn place(
        &self,
        task: &Task,
        buffers: &mut Buffers,
    ) -> Option<Result<Result<Stream>, String>> {
        buffers.drop_unused(task);
        let first = buffers.regions().next()?;
        if buffers.each().any(|buffer| !buffer.host.is_empty()) {
            let reason = "one buffer on the host and one on a device: expected both in one place";
            return Some(Err(reason.into()));
        }
        let stream = self.binding.stream(Some(first.stream.device()));
        if let Ok(own) = stream.as_ref().map(Stream::device) {
            let mut devices = buffers.regions().map(|region| region.stream.device());
            if let Some(other) = devices.find(|device| device.ordinal() != own.ordinal()) {
                return Some(Err(format!("a buffer on {other:?}: expected the context's {own:?}")));
            }
        }
        Some(Ok(stream))
    }

    /// The first call makes it.
    pub(super) fn device_context(&self, stream: Stream) -> Result<&Arc<DeviceContext>> {
        let made = self.device.get_or_init(|| {
            let announce_abort = self.membership.group.abort_announcer();
            let make =
                || DeviceContext::new(stream, &self.topology, self.gate.clone(), announce_abort);
            self.membership.job.log(make)
        });
        made.as_ref().map_err(Error::clone)
    }

    /// Notes how far the buffers' streams have come. Returns `None` for a call that is to run on the
    /// host after all.
    pub fn prepare_on_device(&self, op: &mut Op) -> Option<DeviceWork> {
        let Op { kind, buffers, timeout } = op;
        let mut bounds = Bounds::default();
        let (signature, task) = self.checker.check(kind, buffers, &mut bounds);
        let state = match task.map(|task| (self.place(&task, buffers), task)) {
            Err(reason) | Ok((Some(Err(reason)), _)) => State::Refused(reason),
            Ok((None, _)) => return None,
            Ok((Some(Ok(stream)), task)) => {
                self.admit(stream, &task, buffers).unwrap_or_else(State::Failed)
            }
        };
        Some(DeviceWork { signature, timeout: *timeout, counts: counts_of(kind), state })
    }

    fn admit(&self, stream: Result<Stream>, task: &Task, buffers: &Buffers) -> Result<State> {
        // A stream that followed this call would end the process, where the program can have an error.
        if self.membership.is_doomed(self.turns.next()) {
            self.membership.check_usable("a call")?;
        }
        if buffers.is_capturing()? {
            return Ok(State::Refused(CAPTURING.into()));
        }
        let context = self.device_context(stream?)?;
        let regions = buffers.regions().map(Region::share).collect();
        let workload = Workload::new(task, buffers);
        let is_in_line = self.binding.is_exposed.load(SeqCst);
        DeviceCall::admit(context, workload, regions, self.turns.next(), is_in_line)
            .map(State::Admitted)
    }

    /// The proxy's whole course.
    pub async fn device_collective(&self, work: DeviceWork, turn: Turn<'_>) -> Result<()> {
        let task = match &work.state {
            State::Admitted(device) => Ok(device.workload.task()),
            State::Refused(reason) => Err(reason.clone()),
            State::Failed(_) => Ok(Task::barrier()),
        };
        let terms =
            Terms { signature: work.signature, on_device: true, timeout: work.timeout, turn };
        let mut workspace = self.resources.workspaces.take();
        let outcome =
            self.conduct(terms, task, &mut workspace.course, async |call, _| match &work.state {
                State::Admitted(device) => {
                    if let Some([sent, expected]) = &work.counts {
                        call.compare_counts(sent, expected, &mut Vec::new()).await?;
                    }
                    self.logged(self.run_proxy(call, device)).await
                }
                State::Failed(error) => Err(error.clone().into()),
                State::Refused(_) => unreachable!("a refused call has no task"),
            });
        let outcome = outcome.await;
        self.resources.workspaces.put_back(workspace);
        outcome
    }

    /// Has the job's log hear what `work` says.
    pub(super) async fn logged<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|_| self.membership.job.log(|| poll(work.as_mut()))).await
    }

    async fn run_proxy(
        &self,
        call: &mut Call<'_, JobChannel<'_>>,
        device: &DeviceCall,
    ) -> Result<(), Fault> {
        let channel = call.channel;
        let was_held = !device.may_be_queued();
        device.waits_for_turn.store(false, SeqCst);
        if device.needs_settling() && !device.context.settle_node(channel).await? {
            device.wants_nccl.store(false, SeqCst);
        }
        if was_held {
            self.resources.backlog.drain_elsewhere()?;
        }
        if device.nccl().is_some() {
            agree_on_launch(&self.topology, channel, Arrival::OnDevice).await?;
        }
        self.serve_when_queued(call, device).await
    }

    pub(super) async fn serve_when_queued(
        &self,
        call: &mut Call<'_, JobChannel<'_>>,
        device: &DeviceCall,
    ) -> Result<(), Fault> {
        let channel = call.channel;
        let mut since = Instant::now();
        let routes = retry(|| {
            device.flight.check()?;
            if since.elapsed() > BACKLOG_PATIENCE {
                since = Instant::now();
                self.resources.backlog.pass_earlier(&device.flight)?;
            }
            device
                .routes
                .get()
                .map_or_else(|| channel.await_device(false), |routes| Poll::Ready(Ok(routes)))
        })
        .await?;
        let route = routes[0].describe(&self.topology, &device.workload.task());
        if std::mem::replace(&mut *lock(&device.context.last_reason), route) != route {
            tracing::debug!("a call on the device takes {route}");
        }
        // The time for which it waits behind the compute says nothing about the network.
        let task = device.workload.task();
        let is_timed = Cell::new(false);
        device.serve(call, routes, &|| is_timed.set(self.estimator.begin(&task))).await?;
        if is_timed.get() {
            self.estimator.observe(&self.topology, &call.estimates, &task);
        }
        Ok(())
    }
}

fn counts_of(kind: &Kind) -> Option<[Vec<usize>; 2]> {
    let Kind::AllToAllVarying { sent, expected } = kind else { return None };
    Some([sent.to_vec(), expected.to_vec()])
}
