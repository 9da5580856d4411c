//! Lets a rank with host buffers join a call whose other ranks in the node have queued NCCL.
//!
//! Those cannot take a launch back, so this rank makes the call on copies on its own GPU.

use super::{
    collective::{DeviceCall, Workload, wants_nccl},
    context::DeviceContext,
    issue::{InFlight, Unfinished},
    node::{Arrival, agree_on_launch},
};
use crate::{
    cuda::{DeviceSlice, Stream},
    engine::{call::Call, communicator::Communicator, poll::until},
    error::Result,
    op::{Buffers, Fault, Task},
    transport::{JobChannel, Votes},
};
use std::sync::Arc;

impl Communicator {
    /// The context's side on the GPU, if the node's other ranks may have given this task to NCCL.
    #[inline]
    pub fn may_borrow(&self, task: &Task) -> Option<&Arc<DeviceContext>> {
        self.nccl_context().filter(|_| wants_nccl(&self.topology, task))
    }

    /// Makes the call if any of them has. Returns whether that is so.
    #[cold]
    pub async fn borrow_if_needed(
        &self,
        context: &Arc<DeviceContext>,
        call: &mut Call<'_, JobChannel<'_>>,
        task: &Task<'_>,
        buffers: &mut Buffers<'_>,
    ) -> Result<bool, Fault> {
        let channel = call.channel;
        if !agree_on_launch(&self.topology, channel, Arrival::OnHost).await? {
            return Ok(false);
        }
        self.membership.job.log(|| context.note_mixture("copying this rank's to its GPU"));
        let number = channel.signature.number;
        until(|| self.turns.has_come(number)).await;

        buffers.drop_unused(task);
        let contents: Vec<_> = buffers.each().map(|buffer| buffer.host.to_vec()).collect();
        let workload = Workload::of_copies(task, buffers);
        let own = context.clone();
        let upload = move || {
            let stream = Stream::new(own.stream.device())?;
            let copies = contents.iter().map(|bytes| DeviceSlice::from_host(&stream, bytes));
            let copies = copies.collect::<Result<Vec<_>>>()?;
            let regions = copies.iter().map(|copy| copy.region.share()).collect();
            let device = DeviceCall::admit(&own, workload, regions, number, true)?;
            let unfinished =
                Unfinished::new(InFlight { context: own, flight: device.flight.clone() });
            Ok((device, unfinished, copies))
        };
        let idle = || _ = channel.await_device::<()>(false);
        let (device, unfinished, mut copies) = context.offload(idle, upload).await??;
        let queued = device.clone();
        context.spawn(move || queued.queue())?;
        self.logged(self.serve_when_queued(call, &device)).await?;
        unfinished.confirm();

        let outputs = copies.split_off(buffers.input.is_some().into());
        let download = move || outputs.iter().map(DeviceSlice::to_vec).collect::<Result<Vec<_>>>();
        let results = context.offload(idle, download).await??;
        for (index, result) in results.iter().enumerate() {
            match &mut buffers.list {
                Some(list) => list.output(index).host.0.copy_from_slice(result),
                None => buffers.on_host().1.copy_from_slice(result),
            }
        }
        Ok(true)
    }
}
