//! The engine as a front end sees it: it runs an [`Op`], starts one, or queues one on a stream.

use super::{
    callbacks::IS_IN_CALLBACK, collective::Turn, communicator::Communicator, completion::Outcome,
    device::DeviceBinding, direct::Reached, messages::Label, poll::poll, resources::Resources,
    started_messages::StartedMessages, worker::Worker,
};
use crate::{
    algorithms::select,
    control::{Job, Membership, Settlement, spawn_background},
    element::Wires,
    error::{Error, Result},
    op::{Buffers, Class, Kind, Op, Shape, Shares, Task},
    topology::{ContextId, ProcessId, Rank},
    transport::{Pace, Waiter},
};
use std::{
    mem::ManuallyDrop,
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

mod starting;
mod streams;

/// A process has one for each job. It ends with the job's last context.
pub(crate) struct Engine {
    progress: Arc<Worker>,
    /// For messages that go through bounce buffers. A call to the driver can block, so none is made on
    /// the progress thread.
    device_messages: OnceLock<Option<Worker>>,
    messages: Arc<StartedMessages>,
}

impl Engine {
    pub(crate) fn new(job: Arc<Job>) -> Result<Arc<Self>> {
        let messages = Arc::new(StartedMessages::new(Arc::new(Resources::new(job.clone()))));
        let progress = Worker::spawn("tierce-progress", job, Some(messages.clone()))
            .map_err(|cause| Error::system("start the progress thread", cause))?;
        Ok(Arc::new(Self {
            progress: Arc::new(progress),
            device_messages: OnceLock::new(),
            messages,
        }))
    }

    /// With no thread to be had, the progress thread does the work.
    fn bounce_worker(&self) -> &Worker {
        let job = &self.messages.resources.job;
        self.device_messages
            .get_or_init(|| Worker::spawn("tierce-bounce", job.clone(), None).ok())
            .as_ref()
            .unwrap_or(&self.progress)
    }
}

#[derive(Clone)]
pub(crate) struct Context {
    communicator: Arc<Communicator>,
    engine: Arc<Engine>,
}

/// Ends a blocking call's turn, even if the call unwinds.
struct TurnGuard<'a>(&'a Communicator, u64);

impl Drop for TurnGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.end_turn(self.1);
    }
}

impl Context {
    /// This process must be one of the members. [`meet`](Self::meet) must come before any call.
    pub(crate) fn new(
        engine: Arc<Engine>,
        id: ContextId,
        members: Arc<[ProcessId]>,
        timeout: Duration,
        binding: DeviceBinding,
        wires: Wires,
    ) -> Result<Self> {
        let resources = engine.messages.resources.clone();
        let membership = Membership::open(resources.job.clone(), id, members, timeout)?;
        let communicator = Arc::new(Communicator::new(resources, membership, binding, wires));
        let context = Self { communicator, engine };
        context.membership().job.log(|| {
            let topology = &context.communicator.topology;
            let sizes = &topology.sizes;
            tracing::debug!(
                "{} of {} takes chunks of up to {} bytes, for {} sets of ranks that share memory, the largest of {}, at {} sites",
                topology.me,
                topology.world_size(),
                sizes.chunk,
                topology.layout.node_count(),
                topology.layout.largest_node(),
                topology.layout.site_count()
            );
        });
        Ok(context)
    }

    /// Waits for the other members.
    pub(crate) fn meet(self) -> Result<Self> {
        self.run(Op { kind: &Kind::Join, buffers: Buffers::default(), timeout: None })?;
        Ok(self)
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    #[inline]
    pub(crate) fn membership(&self) -> &Membership {
        &self.communicator.membership
    }

    #[inline]
    pub(crate) fn rank(&self) -> Rank {
        self.communicator.topology.me
    }

    /// How many sets of ranks share memory.
    pub(crate) fn memory_domains(&self) -> usize {
        self.communicator.topology.layout.node_count()
    }

    /// By rank.
    pub(crate) fn sites(&self) -> Vec<usize> {
        let layout = &self.communicator.topology.layout;
        (0..layout.world_size()).map(|rank| layout.site_of(layout.node_of(Rank(rank)))).collect()
    }

    /// What calls are now planned for.
    pub(crate) fn describe_estimates(&self) -> String {
        let Communicator { estimator, topology, .. } = &*self.communicator;
        estimator.current().describe(&topology.layout)
    }

    /// The algorithm that an exact allreduce of so many bytes would now take, and why.
    pub(crate) fn describe_all_reduce(&self, bytes: usize) -> String {
        let Communicator { estimator, topology, .. } = &*self.communicator;
        let task = Task::moving(Shape::AllReduce, Shares::NONE, Shares::Whole(bytes));
        select(topology, &estimator.current(), &task).describe(&topology.layout)
    }

    pub(crate) fn wires(&self) -> Wires {
        self.communicator.checker.wires
    }

    pub(crate) fn binding(&self) -> &DeviceBinding {
        &self.communicator.binding
    }

    /// Makes a call on this thread. A collective first waits for those that were issued before it.
    #[inline]
    pub(crate) fn run(&self, op: Op) -> Outcome {
        self.membership().job.check_origin()?;
        self.report(if op.kind.is_message() {
            self.communicator.run_message(op)
        } else {
            self.run_collective(op)
        })
    }

    /// Numbers a collective, and waits until those before it have ended.
    #[inline(always)]
    fn take_turn(&self) -> TurnGuard<'_> {
        let communicator = &*self.communicator;
        let number = communicator.turns.issue();
        if !communicator.turns.has_come(number) {
            communicator
                .turns
                .wait(|| communicator.turns.has_come(number), || communicator.consult_hook());
        }
        TurnGuard(communicator, number)
    }

    fn run_collective(&self, mut op: Op) -> Outcome {
        let communicator = &*self.communicator;
        if op.buffers.is_on_device()
            && let Some(outcome) = self.run_on_device(&mut op)
        {
            return outcome;
        }
        let guard = self.take_turn();
        let number = guard.1;
        let outcome = match communicator.run_directly(&mut op, number) {
            Reached::End => Ok(()),
            Reached::Sends(sends_done) => self.run_in_full(op, number, sends_done),
        };
        communicator.conclude(number, outcome).map(|()| None)
    }

    #[inline(never)]
    fn run_in_full(&self, op: Op, number: u64, sends_done: usize) -> Result<()> {
        let pace = Pace::default();
        let turn = Turn { number, sends_done, pace: &pace };
        self.block_on(&pace, self.communicator.collective(op, turn))
    }

    fn block_on<T>(&self, pace: &Pace, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        Waiter::new(self.membership().job.links(), pace).block_on(|| poll(future.as_mut()))
    }

    /// Waits up to `limit` for a message that no receive has taken.
    pub(crate) fn probe(
        &self,
        from: Option<usize>,
        tag: Option<u64>,
        limit: Duration,
    ) -> Result<Option<(Rank, Label)>> {
        let pace = Pace::default();
        let found = self.block_on(&pace, self.communicator.probe(from, tag, limit, &pace));
        self.report(found)
    }

    /// For an outcome on its way to the program. Its error lets go of any stream that waits.
    #[inline]
    pub(crate) fn report<T>(&self, outcome: Result<T>) -> Result<T> {
        if let Err(error) = &outcome
            && self.membership().job.check_origin().is_ok()
        {
            self.communicator.acknowledge(error);
        }
        outcome
    }

    pub(crate) fn abort(&self, reason: &str) {
        self.communicator.abort(reason);
    }

    /// Fails this context too, if the loss of one of its members has failed another.
    pub(crate) fn spread_loss(&self) {
        if let Some(settlement) = Settlement::of_shrink(self.membership()) {
            settlement.wait(self.membership());
        }
    }

    /// Waits for something that comes about when started calls of this context end. In a panic, it
    /// first aborts them.
    pub(crate) fn wait_for_started(&self, is_done: impl Fn() -> bool) {
        let communicator = &self.communicator;
        if self.membership().job.check_origin().is_err() {
            return;
        }
        self.abort_if_panicking();
        if !is_done() {
            self.engine.progress.hurry();
            communicator.turns.wait(is_done, || communicator.consult_hook());
        }
    }

    fn abort_if_panicking(&self) {
        if std::thread::panicking() {
            Settlement::of_panic(self.membership()).wait(self.membership());
        }
    }

    /// Whether a started call of one of these classes has yet to end.
    pub(crate) fn has_open(&self, classes: &[Class]) -> bool {
        self.communicator.turns.has_open(classes)
    }

    /// Waits for the calls that were started. It must come before the context is dropped.
    pub(crate) fn close(&self) {
        // A waker or a buffer's owner is dropping it, on a thread that those calls need, and that must
        // not wait for a GPU. So another thread waits. If none can start, the context is leaked.
        let has_device = self.communicator.opened_device().is_some();
        if IS_IN_CALLBACK.get() && (has_device || self.has_open(&Class::ALL)) {
            self.abort_if_panicking();
            let context = ManuallyDrop::new(self.clone());
            let close = move || ManuallyDrop::into_inner(context).close();
            return drop(spawn_background("tierce-close", close));
        }
        self.wait_for_started(|| !self.has_open(&Class::ALL));
        if self.membership().job.check_origin().is_ok() {
            self.communicator.gate.shut_down();
            if let Some(device) = self.communicator.opened_device() {
                device.close();
            }
        }
    }
}
