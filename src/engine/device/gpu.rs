//! A context's working memory and streams on its GPU, and the waits for them.

use crate::{
    cuda::{
        Allocation, Communicator, Completion, Counters, Event, Gate, Group, HealthCheck, Kernels,
        StagingBuffer, Stream,
    },
    engine::poll::retry,
    error::{Error, Result},
    op::{Attempt, Fault},
    topology::{LocalRank, ROUND_BYTES},
    transport::Votes,
};
use std::{
    cell::{Cell, OnceCell, RefCell},
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

/// Room for the halves of one run, or of one stretch of a longer buffer, as `f32`.
pub(super) const WIDE_BYTES: usize = 16 << 20;

/// NCCL may notice that a rank has died before we do, and its error does not say which. So that
/// error waits this long for the news of a loss.
const LOSS_DELAY: Duration = Duration::from_secs(2);

/// Sends a frame to every other rank of the node, and lends `read` one as long from each of them.
pub(super) async fn exchange_in_node(
    channel: &impl Votes,
    frame: &[u8],
    mut read: impl for<'a> FnMut(&'a dyn Fn(LocalRank) -> &'a [u8]),
) -> Result<(), Fault> {
    let expecting = |attempt: Attempt| {
        if attempt.is_pending() {
            channel.expect_each();
        }
        attempt
    };
    retry(|| expecting(channel.multicast(frame))).await?;
    retry(|| expecting(channel.read_each(frame.len(), &mut read))).await
}

/// NCCL checks no signature, but these frames carry it.
pub(super) async fn node_barrier(channel: &impl Votes) -> Result<(), Fault> {
    exchange_in_node(channel, &[], |_| {}).await
}

/// All of it is made before the first collective: allocating can wait for a running NCCL kernel.
pub(crate) struct Gpu {
    /// The node's ranks settle whether they use NCCL when all first bring device memory.
    pub(super) nccl: OnceCell<Option<Communicator>>,
    /// For NCCL and the kernels. Every call ends with it waiting for the other two.
    pub(super) comm: Stream,
    pub(super) to_host: Stream,
    pub(super) from_host: Stream,
    pub(super) kernels: Kernels,
    pub(super) host_input: RefCell<StagingBuffer>,
    pub(super) host_output: RefCell<StagingBuffer>,
    pub(super) wide: Allocation,
    pub(super) bucket: Allocation,
    counters: Arc<Counters>,
    /// Whether this call has work on the device that needs the node's other ranks.
    pub(super) shared: Cell<bool>,
    pub(super) has_logged_mixture: Cell<bool>,
    /// Why the last call took the way that it did, as the debug log has heard.
    pub(super) last_reason: Cell<&'static str>,
}

impl Gpu {
    pub(crate) fn new(comm: Stream) -> Result<Self> {
        let device = comm.device();
        Ok(Self {
            nccl: OnceCell::new(),
            to_host: Stream::new(device)?,
            from_host: Stream::new(device)?,
            kernels: Kernels::load(device)?,
            host_input: StagingBuffer::new(device, ROUND_BYTES)?.into(),
            host_output: StagingBuffer::new(device, ROUND_BYTES)?.into(),
            wide: Allocation::new(device, WIDE_BYTES)?,
            bucket: Allocation::new(device, ROUND_BYTES)?,
            counters: Counters::new(&comm)?,
            shared: Cell::new(false),
            has_logged_mixture: Cell::new(false),
            last_reason: Cell::new(""),
            comm,
        })
    }

    /// Makes the call's work wait, on the device, for what the buffers' streams have queued.
    pub(crate) fn begin(&self, readiness: Vec<Event>) -> Result<()> {
        self.shared.set(false);
        readiness.iter().try_for_each(|event| self.comm.wait(event))
    }

    pub(super) fn communicator(&self) -> Option<&Communicator> {
        self.nccl.get()?.as_ref()
    }

    /// Queues the end of a call whose result still depends on the node's other ranks.
    pub(crate) fn queue_completion(&self) -> Result<Option<Completion>> {
        self.shared.get().then(|| self.counters.queue_completion()).transpose()
    }

    /// Waits for the device. No rank leaves before the others' devices are done with it, so one
    /// that is gone by then is known to be lost.
    ///
    /// With a completion it makes no call to the driver. A [`Gate`] may be waiting for this to end,
    /// and a `cudaFree` for the gate, with the driver's lock held.
    pub(crate) async fn finish(
        &self,
        channel: &impl Votes,
        completion: Option<&Completion>,
    ) -> Result<(), Fault> {
        let Some(completion) = completion else {
            return self.wait(channel, self.comm.mark()?).await;
        };
        let mut health = HealthCheck::new(&self.comm);
        self.wait_for(channel, || health.poll().map(|()| completion.has_executed())).await?;
        node_barrier(channel).await
    }

    /// After a failure, has the gate stop NCCL's kernels.
    pub(crate) fn abandon(&mut self, gate: &Arc<Gate>, error: &Error) {
        if let Some(communicator) = self.nccl.take().flatten() {
            gate.fail(error, communicator);
        }
    }

    /// Polls, and never blocks in the driver, so that a lost rank ends in an abort.
    pub(super) async fn wait(&self, channel: &impl Votes, event: Event) -> Result<(), Fault> {
        self.wait_for(channel, || event.is_complete()).await
    }

    /// Waits for work on the device, and fails if NCCL has failed or been aborted meanwhile.
    pub(super) async fn wait_for(
        &self,
        channel: &impl Votes,
        done: impl FnMut() -> Result<bool>,
    ) -> Result<(), Fault> {
        self.until(channel, self.communicator(), done).await?;
        if self.shared.get() { channel.check_no_abort() } else { Ok(()) }
    }

    /// Waits until `done` says so, and the communicator is ready.
    pub(super) async fn until(
        &self,
        channel: &impl Votes,
        communicator: Option<&Communicator>,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<(), Fault> {
        let nccl_error = retry(|| {
            // NCCL's error comes before the end of a kernel that it stops, so it is read second.
            let is_done = done()?;
            match communicator.map_or(Ok(true), Communicator::is_ready) {
                Ok(true) if is_done => Poll::Ready(Ok(None)),
                Ok(_) => channel.await_device(self.shared.get()),
                Err(error) => Poll::Ready(Ok(Some(error))),
            }
        })
        .await?;
        channel.note_progress();
        let Some(error) = nccl_error else { return Ok(()) };
        let since = Instant::now();
        retry(|| {
            if since.elapsed() < LOSS_DELAY {
                return channel.await_device(true);
            }
            Poll::Ready(Err(error.clone().into()))
        })
        .await
    }

    /// Ends once the operations are on the stream. On a node of one rank there is nothing to do.
    pub(super) async fn launch(
        &self,
        channel: &impl Votes,
        operations: impl FnOnce(&Group) -> Result<()>,
    ) -> Result<(), Fault> {
        let Some(communicator) = self.communicator() else { return Ok(()) };
        communicator.launch(operations)?;
        self.until(channel, Some(communicator), || Ok(true)).await
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.nccl.take();
        // Only a failed call leaves work behind, and with NCCL aborted none of it waits for a rank.
        for stream in [&self.to_host, &self.from_host, &self.comm] {
            let _ = stream.synchronize();
        }
    }
}
