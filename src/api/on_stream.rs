//! The form of each call that only queues it on its buffers' streams.

use super::{
    binding::{follow, wait},
    context::HeterParallelContext,
};
use crate::{
    cuda::{DeviceSlice, Region, Stream},
    element::{Element, Reduction},
    engine::Request,
    error::Result,
    op::{Buffers, Kind, Op, Readable, Typed, Writable},
};
use std::fmt;

/// Calls that behave as kernels do. See [`HeterParallelContext::on_stream`].
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a>(&'a HeterParallelContext);

/// A call that has been queued. It runs whether or not this is kept.
pub struct Queued(Vec<Request>);

impl HeterParallelContext {
    /// Calls that return as soon as they are queued. Each comes after what its buffers' streams have
    /// queued so far, and before what they queue next.
    ///
    /// ```no_run
    /// # use tierce::{DeviceSlice, ReduceOp, Stream};
    /// # let ctx = tierce::HeterParallelContext::from_env()?;
    /// let compute = Stream::new(&ctx.device()?)?;
    /// let mut gradients = DeviceSlice::<f32>::zeros(&compute, 1 << 20)?;
    /// ctx.on_stream().all_reduce(&mut gradients, ReduceOp::Avg)?;
    /// // Launch the optimizer's kernels on `compute`.
    /// # Ok::<(), tierce::Error>(())
    /// ```
    ///
    /// If a call fails later, its streams stay behind it until [`Queued::wait`], or any other call on
    /// this context, has given the error. Where none has within five seconds, the process ends with the
    /// diagnosis.
    ///
    /// On one node, a collective can be captured in a CUDA graph. Its buffers must outlive the graph.
    pub fn on_stream(&self) -> OnStream<'_> {
        OnStream(self)
    }
}

impl Queued {
    /// Blocks until the call has ended, on the device too.
    ///
    /// # Errors
    /// Those of the blocking form.
    pub fn wait(self) -> Result<()> {
        self.0.iter().try_for_each(|request| wait(request).map(drop))
    }

    fn before<'a>(self, streams: impl IntoIterator<Item = &'a Stream>) -> Result<Self> {
        for stream in streams {
            for request in &self.0 {
                follow(request, stream)?;
            }
        }
        Ok(self)
    }
}

impl fmt::Debug for Queued {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_ended = self.0.iter().all(|request| request.outcome().is_some());
        f.debug_struct("Queued").field("ended", &has_ended).finish()
    }
}

/// Each of these fails at once if the context has failed. Arguments that are refused make it block
/// until the other ranks have heard of that.
impl OnStream<'_> {
    fn collective(self, kind: Kind, buffers: Buffers) -> Result<Queued> {
        let regions = Region::one_per_stream(buffers.regions());
        let streams: Vec<_> = regions.map(|region| region.stream.clone()).collect();
        let request = self.0.inner.queue_collective(Op { kind: &kind, buffers, timeout: None })?;
        Queued(request.into_iter().collect()).before(&streams)
    }

    fn message<T: Element>(self, kind: Kind<'static>, data: &DeviceSlice<T>) -> Request {
        self.0.inner.queue_message(kind, T::DTYPE, &data.region)
    }

    /// Queues [`all_reduce`](HeterParallelContext::all_reduce).
    pub fn all_reduce<T: Element>(
        self,
        data: &mut DeviceSlice<T>,
        op: impl Into<Reduction>,
    ) -> Result<Queued> {
        self.collective(Kind::AllReduce(op.into()), Buffers::output(data.output()))
    }

    /// Queues [`all_reduce_into`](HeterParallelContext::all_reduce_into).
    pub fn all_reduce_into<T: Element>(
        self,
        input: &DeviceSlice<T>,
        output: &mut DeviceSlice<T>,
        op: impl Into<Reduction>,
    ) -> Result<Queued> {
        self.collective(Kind::AllReduce(op.into()), Buffers::both(input.input(), output.output()))
    }

    /// Queues [`average`](HeterParallelContext::average).
    pub fn average<T: Element>(self, tensors: &mut [DeviceSlice<T>]) -> Result<Queued> {
        self.collective(Kind::Average, Buffers::list(Typed::of(&mut &mut *tensors)))
    }

    /// Queues [`broadcast`](HeterParallelContext::broadcast).
    pub fn broadcast<T: Element>(self, data: &mut DeviceSlice<T>, root: usize) -> Result<Queued> {
        self.collective(Kind::Broadcast { root }, Buffers::in_place(data, root != self.0.rank()))
    }

    /// Queues [`reduce`](HeterParallelContext::reduce).
    pub fn reduce<T: Element>(
        self,
        data: &mut DeviceSlice<T>,
        op: impl Into<Reduction>,
        root: usize,
    ) -> Result<Queued> {
        let kind = Kind::Reduce { reduction: op.into(), root };
        self.collective(kind, Buffers::in_place(data, root == self.0.rank()))
    }

    /// Queues [`all_gather`](HeterParallelContext::all_gather).
    pub fn all_gather<T: Element>(
        self,
        input: &DeviceSlice<T>,
        output: &mut DeviceSlice<T>,
    ) -> Result<Queued> {
        self.collective(Kind::AllGather, Buffers::both(input.input(), output.output()))
    }

    /// Queues [`all_gather_in_place`](HeterParallelContext::all_gather_in_place).
    pub fn all_gather_in_place<T: Element>(self, data: &mut DeviceSlice<T>) -> Result<Queued> {
        self.collective(Kind::AllGather, Buffers::output(data.output()))
    }

    /// Queues [`all_gather_varying`](HeterParallelContext::all_gather_varying).
    pub fn all_gather_varying<T: Element>(
        self,
        input: &DeviceSlice<T>,
        output: &mut DeviceSlice<T>,
        counts: &[usize],
    ) -> Result<Queued> {
        let kind = Kind::AllGatherVarying { counts: counts.into() };
        self.collective(kind, Buffers::both(input.input(), output.output()))
    }

    /// Queues [`reduce_scatter`](HeterParallelContext::reduce_scatter).
    pub fn reduce_scatter<T: Element>(
        self,
        input: &DeviceSlice<T>,
        output: &mut DeviceSlice<T>,
        op: impl Into<Reduction>,
    ) -> Result<Queued> {
        self.collective(
            Kind::ReduceScatter(op.into()),
            Buffers::both(input.input(), output.output()),
        )
    }

    /// Queues [`all_to_all`](HeterParallelContext::all_to_all).
    pub fn all_to_all<T: Element>(
        self,
        input: &DeviceSlice<T>,
        output: &mut DeviceSlice<T>,
    ) -> Result<Queued> {
        self.collective(Kind::AllToAll, Buffers::both(input.input(), output.output()))
    }

    /// Queues [`all_to_all_varying`](HeterParallelContext::all_to_all_varying).
    pub fn all_to_all_varying<T: Element>(
        self,
        input: &DeviceSlice<T>,
        output: &mut DeviceSlice<T>,
        sent: &[usize],
        expected: &[usize],
    ) -> Result<Queued> {
        let kind = Kind::AllToAllVarying { sent: sent.into(), expected: expected.into() };
        self.collective(kind, Buffers::both(input.input(), output.output()))
    }

    /// Queues [`gather`](HeterParallelContext::gather).
    pub fn gather<T: Element>(
        self,
        input: &DeviceSlice<T>,
        output: &mut DeviceSlice<T>,
        root: usize,
    ) -> Result<Queued> {
        self.collective(Kind::Gather { root }, Buffers::both(input.input(), output.output()))
    }

    /// Queues [`scatter`](HeterParallelContext::scatter).
    pub fn scatter<T: Element>(
        self,
        input: &DeviceSlice<T>,
        output: &mut DeviceSlice<T>,
        root: usize,
    ) -> Result<Queued> {
        self.collective(Kind::Scatter { root }, Buffers::both(input.input(), output.output()))
    }

    /// Queues [`send`](HeterParallelContext::send). The stream waits until the receive has matched it.
    pub fn send<T: Element>(self, data: &DeviceSlice<T>, to: usize) -> Result<Queued> {
        Queued(vec![self.message(Kind::Send { to, tag: 0 }, data)]).before([data.stream()])
    }

    /// Queues [`recv`](HeterParallelContext::recv).
    pub fn recv<T: Element>(self, data: &mut DeviceSlice<T>, from: usize) -> Result<Queued> {
        let kind = Kind::Recv { from: Some(from), tag: 0 };
        Queued(vec![self.message(kind, data)]).before([data.stream()])
    }

    /// Queues [`send_recv`](HeterParallelContext::send_recv).
    pub fn send_recv<T: Element>(
        self,
        input: &DeviceSlice<T>,
        to: usize,
        output: &mut DeviceSlice<T>,
        from: usize,
    ) -> Result<Queued> {
        let both = Buffers::both(input.input(), output.output());
        self.0.inner.check_message(&Kind::SendRecv { to, from }, &both)?;
        drop(both);
        let receive = self.message(Kind::Recv { from: Some(from), tag: 0 }, output);
        let send = self.message(Kind::Send { to, tag: 0 }, input);
        Queued(vec![receive, send]).before([input.stream(), output.stream()])
    }
}
