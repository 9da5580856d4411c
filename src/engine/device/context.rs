//! What the calls of one context share on its GPU.

use super::{
    graphs::Graphs,
    node::{DeviceInfo, NodeNccl},
    pipes::Pipes,
};
use crate::{
    control::spawn_background,
    cuda::{Communicator, Disposable, Flight, Gate, Gpu, SharedGpu, Stream},
    engine::poll::retry,
    error::{Error, Result},
    op::Fault,
    sync::lock,
    topology::Topology,
    transport::Votes,
};
use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{TryRecvError, channel},
    },
    task::Poll,
    thread::JoinHandle,
};

pub(crate) struct DeviceContext {
    pub(super) gpu: SharedGpu,
    /// All the work of its collectives goes here.
    pub(super) stream: Stream,
    pub(super) topology: Topology,
    pub(super) gate: Arc<Gate>,
    pub(super) info: DeviceInfo,
    /// The node's ranks settle whether they use NCCL when all first bring device memory to a call
    /// that wants it.
    pub(super) nccl: OnceLock<Option<NodeNccl>>,
    /// Whether they are at it now.
    pub(super) is_joining: AtomicBool,
    pub(super) pipes: Pipes,
    pub(super) graphs: OnceLock<Result<Graphs>>,
    pub(super) has_logged_mixture: AtomicBool,
    /// Why the last call took the route that it did, as the debug log has heard.
    pub(super) last_reason: Mutex<&'static str>,
    pub(super) is_closing: AtomicBool,
    /// Tells the node that NCCL's results can no longer be trusted.
    announce_abort: Box<dyn Fn() + Send + Sync>,
    helpers: Mutex<Vec<JoinHandle<()>>>,
}

impl DeviceContext {
    pub(crate) fn new(
        stream: Stream,
        topology: &Topology,
        gate: Arc<Gate>,
        announce_abort: impl Fn() + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let gpu = Gpu::of(stream.device())?;
        if !gpu.can_wait {
            tracing::warn!(
                "a kernel on {}'s GPU cannot wait for the host, as under CUDA_LAUNCH_BLOCKING: \
                 every call will hold the host",
                topology.me
            );
        }
        let is_alone = topology.ranks_here().len() == 1;
        Ok(Arc::new(Self {
            gpu,
            info: if is_alone { DeviceInfo::NONE } else { DeviceInfo::of(stream.device())? },
            stream,
            topology: topology.clone(),
            gate,
            nccl: if is_alone { None.into() } else { OnceLock::new() },
            is_joining: AtomicBool::new(false),
            pipes: Pipes::default(),
            graphs: OnceLock::new(),
            has_logged_mixture: AtomicBool::new(false),
            last_reason: Mutex::new(""),
            is_closing: AtomicBool::new(false),
            announce_abort: Box::new(announce_abort),
            helpers: Mutex::default(),
        }))
    }

    pub(super) fn communicator(&self) -> Option<&Communicator> {
        self.nccl.get()?.as_deref().map(|communicator| &**communicator)
    }

    /// Whether the node has settled on NCCL.
    pub(crate) fn uses_nccl(&self) -> bool {
        self.communicator().is_some()
    }

    /// Whether it has, or still may.
    pub(crate) fn may_use_nccl(&self) -> bool {
        self.nccl.get().is_none_or(Option::is_some)
    }

    /// Starts a thread that may call the driver. Closing the context waits for it.
    pub(super) fn spawn(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = spawn_background("tierce-device", work)
            .map_err(|cause| Error::system("start a thread for the GPU", cause))?;
        let mut helpers = lock(&self.helpers);
        helpers.retain(|helper| !helper.is_finished());
        helpers.push(thread);
        Ok(())
    }

    /// Has such a thread do some work for a call that must not call the driver itself.
    pub(super) async fn offload<T: Send + 'static>(
        &self,
        votes: &impl Votes,
        is_shared: bool,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Result<T>, Fault> {
        let (sender, receiver) = channel();
        self.spawn(move || drop(sender.send(Disposable::new(work()))))?;
        let outcome = retry(|| match receiver.try_recv() {
            Ok(outcome) => Poll::Ready(Ok(outcome.into_inner())),
            Err(TryRecvError::Empty) => votes.await_device(is_shared),
            Err(TryRecvError::Disconnected) => panic!("a thread for the GPU has panicked"),
        });
        let outcome = outcome.await;
        votes.note_progress();
        outcome
    }

    /// Lets the stream go on, or after a failure has the gate decide when it may.
    pub(super) fn conclude(self: &Arc<Self>, flight: &Arc<Flight>, failure: Option<&Error>) {
        let Some(error) = failure else { return self.gate.confirm(flight) };
        let context = self.clone();
        self.gate.fail(flight, error, Box::new(move |announce| context.abort_nccl(announce)));
    }

    fn abort_nccl(&self, announce: &dyn Fn()) {
        let Some(Some(communicator)) = self.nccl.get() else { return };
        (self.announce_abort)();
        match self.graphs.get() {
            None => communicator.abort(announce),
            Some(_) => Graphs::abort(communicator.clone(), announce),
        }
    }

    /// Its calls must have ended, and the gate must have been shut down.
    pub(crate) fn close(self: &Arc<Self>) {
        self.is_closing.store(true, SeqCst);
        let helpers = std::mem::take(&mut *lock(&self.helpers));
        helpers.into_iter().for_each(|helper| drop(helper.join()));
        self.gate.shut_down();
        if self.graphs.get().is_some() {
            // A graph may outlive the context, and NCCL would wait for it to be destroyed.
            return std::mem::forget(self.clone());
        }
        if let Some(communicator) = self.communicator() {
            communicator.abort(&|| {});
        }
        // The last kernel of a call may still be looking at its counters.
        let abandoned = self.gate.take_abandoned();
        let streams = abandoned.iter().map(|flight| flight.stream.clone());
        for stream in streams.chain(self.pipes.streams()).chain([self.stream.clone()]) {
            let _ = stream.synchronize();
        }
    }
}
