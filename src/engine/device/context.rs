//! What the calls of one context share on its GPU.

use super::{
    info::{DeviceInfo, SharedNccl},
    lines::{Pairs, Pipe},
    tracks::Tracks,
};
use crate::{
    control::spawn_background,
    cuda::{Allocation, Communicator, Disposable, Flight, Gate, Gpu, Region, SharedGpu, Stream},
    engine::poll::retry,
    error::{Error, Result},
    op::Fault,
    sync::lock,
    topology::Topology,
};
use std::{
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::AtomicBool,
        mpsc::{TryRecvError, channel},
    },
    task::Poll,
    thread::JoinHandle,
};

static OPEN: Mutex<Vec<Weak<DeviceContext>>> = Mutex::new(Vec::new());

/// The state that all of a context's captured calls share.
pub(super) struct Graphs {
    pub flight: Arc<Flight>,
    pub scratch: Allocation,
}

pub(crate) struct DeviceContext {
    pub(super) gpu: SharedGpu,
    /// The one that the program knows as the communication stream.
    pub(super) stream: Stream,
    pub(super) tracks: Tracks,
    pub(super) topology: Topology,
    pub(super) gate: Arc<Gate>,
    pub(super) info: DeviceInfo,
    /// The node's ranks settle whether they use NCCL when all first bring device memory to a call
    /// that wants it.
    pub(super) nccl: OnceLock<Option<SharedNccl>>,
    /// Whether they are at it now.
    pub(super) is_joining: AtomicBool,
    /// Its lock is held while a message is queued, and comes before that of the pairs.
    pub(super) pipes: Mutex<Vec<Pipe>>,
    pub(super) pairs: Mutex<Pairs>,
    pub(super) graphs: OnceLock<Result<Graphs>>,
    pub(super) has_logged_mixture: AtomicBool,
    /// Why the last call took the route that it did, as the debug log has heard.
    pub(super) last_reason: Mutex<&'static str>,
    pub(super) is_closing: AtomicBool,
    /// Tells the node that NCCL's results can no longer be trusted.
    pub(super) announce_abort: Box<dyn Fn() + Send + Sync>,
    pub(super) helpers: Mutex<Vec<JoinHandle<()>>>,
    /// Contexts that were closed while a message of this one's kept the device from being idle.
    pub(super) wards: Mutex<Vec<Arc<Self>>>,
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
        let context = Arc::new(Self {
            gpu,
            info: if is_alone { DeviceInfo::NONE } else { DeviceInfo::of(stream.device())? },
            tracks: Tracks::new(&stream, topology)?,
            stream,
            topology: topology.clone(),
            gate,
            nccl: if is_alone { None.into() } else { OnceLock::new() },
            is_joining: AtomicBool::new(false),
            pipes: Mutex::default(),
            pairs: Mutex::default(),
            graphs: OnceLock::new(),
            has_logged_mixture: AtomicBool::new(false),
            last_reason: Mutex::new(""),
            is_closing: AtomicBool::new(false),
            announce_abort: Box::new(announce_abort),
            helpers: Mutex::default(),
            wards: Mutex::default(),
        });
        let mut open = lock(&OPEN);
        open.retain(|other| other.strong_count() > 0);
        open.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// The process's other contexts on this GPU.
    pub(super) fn others(&self) -> Vec<Arc<Self>> {
        let all: Vec<_> = lock(&OPEN).iter().filter_map(Weak::upgrade).collect();
        let is_other =
            |other: &Arc<Self>| !std::ptr::eq(&**other, self) && Arc::ptr_eq(&other.gpu, &self.gpu);
        all.into_iter().filter(is_other).collect()
    }

    pub(super) fn communicator(&self) -> Option<&Communicator> {
        self.nccl.get()?.as_deref().map(|communicator| &**communicator)
    }

    /// Makes the communication stream wait for every collective that has been queued.
    pub(crate) fn merge_tracks(&self) -> Result<()> {
        self.tracks.merge()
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

    /// Has such a thread do some work for a call that must not wait for it. `idle` is called meanwhile.
    pub(super) async fn offload<T: Send + 'static>(
        &self,
        idle: impl Fn(),
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Result<T>, Fault> {
        let (sender, receiver) = channel();
        self.spawn(move || drop(sender.send(Disposable::new(work()))))?;
        retry(|| match receiver.try_recv() {
            Ok(outcome) => Poll::Ready(Ok(outcome.into_inner())),
            Err(TryRecvError::Empty) => {
                idle();
                Poll::Pending
            }
            Err(TryRecvError::Disconnected) => panic!("a thread for the GPU has panicked"),
        })
        .await
    }

    /// Gives a flight its buffers. It must then be concluded.
    pub(super) fn admit(&self, flight: &Arc<Flight>, buffers: Vec<Region>) -> Result<()> {
        flight.borrow(buffers)?;
        self.gate.admit(flight)
    }
}
