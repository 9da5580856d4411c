//! The course of one collective on a device, and the choice of its way through the node.

use super::{binding::DeviceBinding, gpu::Gpu};
use crate::{
    cuda::{CAPTURING, Event, Gate, Kernel, Loan, Math, Region, Span, Stream},
    engine::{average::Buckets, call::Call},
    error::{ErrorKind, Result},
    op::{Buffers, Fault, Task},
    transport::Votes,
};

/// A call whose buffers have passed the checks. A failure of the driver is kept for the call to
/// meet, so that the other ranks hear of it too.
pub(crate) struct DeviceCall {
    comm: Result<Stream>,
    readiness: Result<Vec<Event>>,
}

impl DeviceCall {
    /// Drops the buffers that the task does not use. Returns `None` if the rest are on the host, or
    /// else what the call has that is wrong.
    pub fn prepare(
        binding: &DeviceBinding,
        task: &Task,
        buffers: &mut Buffers,
    ) -> Result<Option<Self>, String> {
        buffers.input.take_if(|input| input.bytes > task.input.total());
        buffers.output.take_if(|output| output.bytes > task.output.total());
        let Some(first) = buffers.regions().next() else { return Ok(None) };
        if buffers.each().any(|buffer| !buffer.host.is_empty()) {
            return Err(
                "one buffer on the host and one on a device: expected both in one place".into()
            );
        }
        let comm = binding.stream(Some(first.stream.device()));
        if let Ok(own) = comm.as_ref().map(Stream::device) {
            let mut devices = buffers.regions().map(|region| region.stream.device());
            if let Some(other) = devices.find(|device| device.ordinal() != own.ordinal()) {
                return Err(format!("a buffer on {other:?}: expected the context's {own:?}"));
            }
        }
        let readiness: Result<Vec<_>> = buffers.regions().map(Region::readiness).collect();
        if readiness.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
            return Err(CAPTURING.into());
        }
        Ok(Some(Self { comm, readiness }))
    }

    /// `gpu` and `loan` are the caller's, since it needs them after a failure. A started call has
    /// `launched` hear when it has queued its last stage.
    #[expect(clippy::too_many_arguments)]
    pub async fn run<'a>(
        self,
        call: &mut Call<'_, impl Votes>,
        task: &Task<'_>,
        buffers: &'a Buffers<'_>,
        gpu: &mut Option<Gpu>,
        loan: &mut Option<Loan<'a>>,
        gate: &Gate,
        launched: Option<&dyn Fn()>,
    ) -> Result<(), Fault> {
        let gpu = &*match gpu {
            Some(gpu) => gpu,
            none => none.insert(Gpu::new(self.comm?)?),
        };
        gpu.begin(self.readiness?)?;
        let lent =
            loan.insert(Loan::new(buffers.regions(), &[&gpu.to_host, &gpu.from_host, &gpu.comm]));
        if let Some(list) = &buffers.list {
            let buckets =
                Buckets { task, dtype: list.dtype(), world_size: call.topology.world_size() };
            gpu.average(call, &buckets, lent).await?;
        } else {
            let mut spans = lent.spans();
            let mut next_if =
                |is_there: bool| is_there.then(|| spans.next()).flatten().unwrap_or_default();
            let input = next_if(buffers.input.is_some_and(|input| input.device.is_some()));
            let output = next_if(true);
            gpu.run(call, task, input, output).await?;
        }
        let completion = gpu.queue_completion()?;
        if let Some(launched) = launched {
            gate.expect(completion.clone());
            launched();
        }
        gpu.finish(call.channel, completion.as_ref()).await?;
        gate.open();
        if let Some(loan) = loan.take() {
            loan.end();
        }
        Ok(())
    }
}

impl Gpu {
    /// Queues all that the task needs of the device, and does its part on the network.
    async fn run(
        &self,
        call: &mut Call<'_, impl Votes>,
        task: &Task<'_>,
        input: Span<'_>,
        output: Span<'_>,
    ) -> Result<(), Fault> {
        let topology = call.topology;
        let is_alone = topology.ranks_here().len() == 1;
        let nccl_can =
            !task.shape.reduces() || Math::of(task.reducer.dtype, task.reducer.op).is_some();
        let suits = topology.is_one_node() || Self::can_pipeline(task, &call.select(task));
        if !(suits && (is_alone || nccl_can && self.meet_node(call).await?)) {
            let reason = match (suits, nccl_can) {
                (false, _) => "only a large allreduce or broadcast is pipelined between nodes",
                (true, false) => "NCCL lacks the operation",
                (true, true) => "its node does not use NCCL",
            };
            self.note_way("pinned memory alone", reason);
            self.staged(call, task, input, output).await
        } else if topology.is_one_node() {
            self.note_way("NCCL alone", "all ranks are on one node");
            self.on_one_node(call, task, input, output).await
        } else {
            self.note_way(
                "a pipeline through pinned memory",
                "it is a large allreduce or broadcast",
            );
            self.pipelined(call, task, input, output).await
        }
    }

    fn note_way(&self, way: &'static str, reason: &'static str) {
        if self.last_reason.replace(reason) != reason {
            tracing::debug!("a call on the device takes {way}, since {reason}");
        }
    }

    async fn average(
        &self,
        call: &mut Call<'_, impl Votes>,
        buckets: &Buckets<'_>,
        tensors: &Loan<'_>,
    ) -> Result<(), Fault> {
        let bucket = self.bucket.span();
        let dtype = buckets.dtype;
        for (task, elements) in buckets.each() {
            let parts = tensors.spans().scan(0, |passed, tensor| {
                let part = buckets.part(tensor.bytes / dtype.size(), passed, &elements);
                Some(part.map(|part| tensor.slice(part.in_tensor)))
            });
            let convert = |kernel, divisor| {
                let parts = (dtype, parts.clone().flatten());
                self.kernels.concat_or_split(kernel, &self.comm, bucket, parts, divisor)
            };
            convert(Kernel::Concat, buckets.divisor())?;
            self.run(call, &task, Span::default(), bucket.slice(0..task.output.total())).await?;
            convert(Kernel::Split, buckets.divisor().recip())?;
        }
        Ok(())
    }
}
