//! A context's working memory and streams on its GPU, and the course of a call on them.

use super::{
    Region, Span, Stream,
    kernels::{Kernel, Kernels},
    memory::{Allocation, Pinned},
    nccl::{Communicator, Group, Math},
    stream::Event,
};
use crate::{
    collectives::{Board, Call, Fault, Task, retry},
    element::{DType, Reducer},
    error::Result,
    topology::ROUND_BYTES,
    transport::{ActiveBoard, Peers, Traffic},
};
use std::{cell::Cell, task::Poll};

/// Room for the halves of one run, or of one stretch of a longer buffer, as `f32`.
pub(super) const WIDE_BYTES: usize = 16 << 20;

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
            shared: Cell::new(false),
            has_logged_mixture: false,
            comm,
        })
    }

    /// Makes the call's work wait, on the device, for what the buffers' streams have queued.
    pub(crate) fn begin<'a>(&self, mut buffers: impl Iterator<Item = &'a Region>) -> Result<()> {
        self.shared.set(false);
        buffers.try_for_each(|buffer| self.comm.wait(&buffer.readiness()?))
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

    /// Waits for the device. No rank leaves before the others' devices are done with it, so one
    /// that is gone by then is known to be lost.
    pub(crate) async fn finish<P: Peers>(&self, board: &ActiveBoard<'_, P>) -> Result<(), Fault> {
        self.wait(board, self.comm.mark()?).await?;
        if self.shared.get() { super::node::barrier(board).await } else { Ok(()) }
    }

    /// After a failure: stops NCCL's kernels, and keeps the buffers' next users behind what is left.
    pub(crate) fn abandon<'a>(&mut self, buffers: impl Iterator<Item = &'a Region>) {
        self.link = NodeLink::ThroughHost;
        for buffer in buffers {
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
        self.until(board, || {
            if let NodeLink::Nccl(communicator) = &self.link {
                communicator.is_ready()?;
            }
            event.is_complete()
        })
        .await
    }

    pub(super) async fn until<P: Peers>(
        &self,
        board: &ActiveBoard<'_, P>,
        done: impl Fn() -> Result<bool>,
    ) -> Result<(), Fault> {
        retry(|| match done()? {
            true => Poll::Ready(Ok(())),
            false => board.await_device(self.shared.get()),
        })
        .await?;
        board.note_progress();
        Ok(())
    }

    /// Ends once the operations are on the stream. On a node of one rank there is nothing to do.
    pub(super) async fn launch<P: Peers>(
        &self,
        board: &ActiveBoard<'_, P>,
        operations: impl FnOnce(&Group) -> Result<()>,
    ) -> Result<(), Fault> {
        let NodeLink::Nccl(communicator) = &self.link else { return Ok(()) };
        communicator.launch(operations)?;
        self.until(board, || communicator.is_ready()).await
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
