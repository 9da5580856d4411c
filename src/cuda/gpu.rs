//! A context's working memory and streams on its GPU, and the course of a call on them.

use super::{
    Gate, Region, Span, Stream,
    counters::{Completion, Counters, HealthCheck},
    kernels::{Kernel, Kernels},
    memory::{Allocation, Pinned},
    nccl::{Communicator, Group, Math},
    stream::Event,
};
use crate::{
    collectives::{Board, Call, Fault, Task, retry},
    element::{DType, Reducer},
    error::{Error, Result},
    topology::ROUND_BYTES,
    transport::{ActiveBoard, Peers, Traffic},
};
use std::{
    cell::Cell,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

/// Room for the halves of one run, or of one stretch of a longer buffer, as `f32`.
pub(super) const WIDE_BYTES: usize = 16 << 20;

/// NCCL may notice that a rank has died before we do, and its error does not say which. So that
/// error waits this long for the news of a loss.
const LOSS_DELAY: Duration = Duration::from_secs(2);

/// A call over the real transports.
pub(crate) type LiveCall<'a, P> = Call<'a, Traffic<P>, ActiveBoard<'a, P>>;

/// Whether the node's ranks use NCCL, which they settle when all first bring device memory.
pub(super) enum NodeLink {
    Unsettled,
    Nccl(Communicator),
    ThroughHost,
}

/// All of it is made before the first collective: allocating can wait for a running NCCL kernel.
pub(crate) struct Gpu {
    pub(super) link: NodeLink,
    /// For NCCL and the kernels. Every call ends with it waiting for the other two.
    pub(super) comm: Stream,
    pub(super) to_host: Stream,
    pub(super) from_host: Stream,
    pub(super) kernels: Kernels,
    pub(super) host_input: Pinned,
    pub(super) host_output: Pinned,
    pub(super) wide: Allocation,
    bucket: Allocation,
    counters: Arc<Counters>,
    /// Whether this call has work on the device that needs the node's other ranks.
    pub(super) shared: Cell<bool>,
    pub(super) has_logged_mixture: bool,
}

impl Gpu {
    pub(crate) fn new(comm: Stream) -> Result<Self> {
        let device = comm.device();
        Ok(Self {
            link: NodeLink::Unsettled,
            to_host: Stream::new(device)?,
            from_host: Stream::new(device)?,
            kernels: Kernels::load(device)?,
            host_input: Pinned::new(device, ROUND_BYTES)?,
            host_output: Pinned::new(device, ROUND_BYTES)?,
            wide: Allocation::new(device, WIDE_BYTES)?,
            bucket: Allocation::new(device, ROUND_BYTES)?,
            counters: Counters::new(&comm)?,
            shared: Cell::new(false),
            has_logged_mixture: false,
            comm,
        })
    }

    /// Makes the call's work wait, on the device, for what the buffers' streams have queued.
    pub(crate) fn begin(&self, readiness: Vec<Event>) -> Result<()> {
        self.shared.set(false);
        readiness.iter().try_for_each(|event| self.comm.wait(event))
    }

    /// Queues all that the task needs of the device, and does its part on the network.
    pub(crate) async fn run<P: Peers>(
        &mut self,
        call: &mut LiveCall<'_, P>,
        task: &Task<'_, Reducer>,
        input: Span,
        output: Span,
    ) -> Result<(), Fault> {
        let (layout, reducer) = (call.layout, task.reducer);
        let ranks_here = layout.ranks_on(layout.node_of(call.me)).len();
        let nccl_can = !task.shape.reduces() || Math::of(reducer.dtype, reducer.op).is_some();
        let suits = layout.node_count() == 1 || Self::can_pipeline(task, &call.workspace.sizes);
        if !(suits && (ranks_here == 1 || nccl_can && self.meet_node(call).await?)) {
            self.staged(call, task, input, output).await
        } else if layout.node_count() == 1 {
            self.on_one_node(call, task, input, output).await
        } else {
            self.pipelined(call, task, input, output).await
        }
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
    pub(crate) async fn finish<P: Peers>(
        &self,
        board: &ActiveBoard<'_, P>,
        completion: Option<&Completion>,
    ) -> Result<(), Fault> {
        let Some(completion) = completion else { return self.wait(board, self.comm.mark()?).await };
        let mut health = HealthCheck::new(&self.comm);
        self.wait_for(board, || health.poll().map(|()| completion.has_executed())).await?;
        super::node::barrier(board).await
    }

    /// After a failure: has the gate stop NCCL's kernels, and keeps the buffers' next users behind
    /// what is left.
    pub(crate) fn abandon<'a>(
        &mut self,
        gate: &Arc<Gate>,
        error: &Error,
        buffers: impl Iterator<Item = &'a Region>,
    ) {
        match std::mem::replace(&mut self.link, NodeLink::ThroughHost) {
            NodeLink::Nccl(communicator) => gate.fail(error, communicator),
            NodeLink::Unsettled | NodeLink::ThroughHost => {}
        }
        // A wait for work from outside a capture would break it.
        for buffer in buffers.filter(|buffer| !buffer.stream.is_capturing().unwrap_or(false)) {
            for stream in [&self.to_host, &self.from_host, &self.comm] {
                let _ = buffer.stream.follow(stream);
            }
        }
    }

    /// Gathers tensors into the bucket, widened, and gives the bucket.
    pub(crate) fn concat(
        &self,
        dtype: DType,
        tensors: impl Iterator<Item = Span>,
        divisor: f32,
    ) -> Result<Span> {
        let bucket = self.bucket.span;
        self.kernels.concat_or_split(
            Kernel::Concat,
            &self.comm,
            bucket,
            (dtype, tensors),
            divisor,
        )?;
        Ok(bucket)
    }

    pub(crate) fn split(
        &self,
        dtype: DType,
        tensors: impl Iterator<Item = Span>,
        divisor: f32,
    ) -> Result<()> {
        self.kernels.concat_or_split(
            Kernel::Split,
            &self.comm,
            self.bucket.span,
            (dtype, tensors),
            divisor,
        )
    }

    /// Polls, and never blocks in the driver, so that a lost rank ends in an abort.
    pub(super) async fn wait<P: Peers>(
        &self,
        board: &ActiveBoard<'_, P>,
        event: Event,
    ) -> Result<(), Fault> {
        self.wait_for(board, || event.is_complete()).await
    }

    /// Waits for work on the device, and fails if NCCL has failed or been aborted meanwhile.
    async fn wait_for<P: Peers>(
        &self,
        board: &ActiveBoard<'_, P>,
        done: impl FnMut() -> Result<bool>,
    ) -> Result<(), Fault> {
        let communicator = match &self.link {
            NodeLink::Nccl(communicator) => Some(communicator),
            NodeLink::Unsettled | NodeLink::ThroughHost => None,
        };
        self.until(board, communicator, done).await?;
        if self.shared.get() { board.check_no_abort() } else { Ok(()) }
    }

    /// Waits until `done` says so, and the communicator is ready.
    pub(super) async fn until<P: Peers>(
        &self,
        board: &ActiveBoard<'_, P>,
        communicator: Option<&Communicator>,
        mut done: impl FnMut() -> Result<bool>,
    ) -> Result<(), Fault> {
        let nccl_error = retry(|| {
            // NCCL's error comes before the end of a kernel that it stops, so it is read second.
            let is_done = done()?;
            match communicator.map_or(Ok(true), Communicator::is_ready) {
                Ok(true) if is_done => Poll::Ready(Ok(None)),
                Ok(_) => board.await_device(self.shared.get()),
                Err(error) => Poll::Ready(Ok(Some(error))),
            }
        })
        .await?;
        board.note_progress();
        let Some(error) = nccl_error else { return Ok(()) };
        let since = Instant::now();
        retry(|| {
            if since.elapsed() < LOSS_DELAY {
                return board.await_device(true);
            }
            Poll::Ready(Err(error.clone().into()))
        })
        .await
    }

    /// Ends once the operations are on the stream. On a node of one rank there is nothing to do.
    pub(super) async fn launch<P: Peers>(
        &self,
        board: &ActiveBoard<'_, P>,
        operations: impl FnOnce(&Group) -> Result<()>,
    ) -> Result<(), Fault> {
        let NodeLink::Nccl(communicator) = &self.link else { return Ok(()) };
        communicator.launch(operations)?;
        self.until(board, Some(communicator), || Ok(true)).await
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.link = NodeLink::ThroughHost;
        // Only a failed call leaves work behind, and with NCCL aborted none of it waits for a rank.
        for stream in [&self.to_host, &self.from_host, &self.comm] {
            let _ = stream.synchronize();
        }
    }
}
