//! A node's ranks agree, through shared memory, on whether they use NCCL, and on each launch.

use super::{context::DeviceContext, info::obstacle};
use crate::{
    cuda::{Communicator, Disposable, Nccl, UniqueId},
    engine::poll::retry,
    error::{Error, Result},
    op::{Attempt, Fault, Trouble},
    topology::{LocalRank, Topology},
    transport::Votes,
};
use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

const LEADER: LocalRank = LocalRank(0);
/// NCCL may notice that a rank has died before we do, and its error does not say which. So that
/// error waits this long for the news of a loss.
const LOSS_DELAY: Duration = Duration::from_secs(2);

/// Sends a frame to every other rank of the node, and lends `read` one as long from each of them.
async fn exchange_in_node(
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

/// Every rank's value, by local rank.
async fn gather_in_node<T: Pod>(
    topology: &Topology,
    channel: &impl Votes,
    own: T,
) -> Result<Vec<T>, Fault> {
    let me = topology.local_rank();
    let mut values = vec![own; topology.ranks_here().len()];
    exchange_in_node(channel, bytes_of(&own), |frame| {
        for (rank, value) in values.iter_mut().enumerate().filter(|(rank, _)| *rank != me.0) {
            *value = pod_read_unaligned(frame(LocalRank(rank)));
        }
    })
    .await?;
    Ok(values)
}

pub(super) async fn node_barrier(channel: &impl Votes) -> Result<(), Fault> {
    exchange_in_node(channel, &[], |_| {}).await
}

/// How a rank has come to a call that its node would give to NCCL.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrival {
    OnHost,
    OnDevice,
    Capturing,
}

/// NCCL checks no signature, but these frames carry it. Returns whether any rank is on a device.
pub(super) async fn agree_on_launch(
    topology: &Topology,
    channel: &impl Votes,
    own: Arrival,
) -> Result<bool, Fault> {
    let arrivals = gather_in_node(topology, channel, own as u8).await?;
    let is_capturing = |arrival: u8| arrival == Arrival::Capturing as u8;
    let differs = |&theirs: &u8| is_capturing(theirs) != is_capturing(own as u8);
    if let Some(other) = arrivals.iter().position(differs) {
        let me = topology.me;
        let sides = if own == Arrival::Capturing {
            format!("makes the call, which {me} captures in a CUDA graph")
        } else {
            format!("captures the call in a CUDA graph, and {me} makes it")
        };
        return Err(Trouble::Disagreement(topology.ranks_here()[other], sides).into());
    }
    Ok(arrivals.iter().any(|&arrival| arrival != Arrival::OnHost as u8))
}

/// An error of NCCL's, which is given only if no rank turns out to be lost.
pub(super) struct Suspicion(Error, Instant);

impl Suspicion {
    pub fn new(error: Error) -> Self {
        Self(error, Instant::now())
    }

    /// Fails once it is time to.
    pub fn check(&self) -> Result<()> {
        if self.1.elapsed() < LOSS_DELAY { Ok(()) } else { Err(self.0.clone()) }
    }

    pub fn poll<T>(&self, channel: &impl Votes) -> Attempt<T> {
        self.check()?;
        channel.await_device(true)
    }
}

/// Tells a thread that is making a communicator that its call has ended.
#[derive(Default)]
pub(super) struct Abandonment(pub Arc<AtomicBool>);

impl Drop for Abandonment {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl DeviceContext {
    /// Settles whether the node uses NCCL, if all its ranks have brought device memory to this call.
    /// Returns whether they have.
    pub(super) async fn settle_node(&self, channel: &impl Votes) -> Result<bool, Fault> {
        if !retry(|| channel.all_on_device()).await? {
            self.note_mixture("staging through the host");
            return Ok(false);
        }
        self.is_joining.store(true, SeqCst);
        let communicator = self.join_node(channel).await?;
        self.nccl.get_or_init(|| communicator.map(|new| Arc::new(Disposable::new(new))));
        self.is_joining.store(false, SeqCst);
        Ok(true)
    }

    pub(super) fn note_mixture(&self, remedy: &str) {
        if !self.has_logged_mixture.swap(true, SeqCst) {
            tracing::warn!("{}'s node mixes device and host buffers: {remedy}", self.topology.me);
        }
    }

    async fn join_node(&self, channel: &impl Votes) -> Result<Option<Communicator>, Fault> {
        let topology = &self.topology;
        let me = topology.local_rank();
        let infos = gather_in_node(topology, channel, self.info).await?;
        let (Some(nccl), None) = (Nccl::find(), obstacle(&infos)) else {
            if let Some(obstacle) = obstacle(&infos).filter(|_| me == LEADER) {
                tracing::warn!("on {}'s node, {obstacle}: staging through the host", topology.me);
            }
            return Ok(None);
        };

        let idle = || _ = channel.await_device::<()>(true);
        let device = self.stream.device().clone();
        let mut id: UniqueId = [0; _];
        if me == LEADER {
            let device = device.clone();
            let make = move || device.while_current(|| nccl.unique_id());
            id = self.offload(idle, make).await??;
            retry(|| channel.multicast(&id)).await?;
        } else {
            retry(|| channel.receive(topology.ranks_here()[LEADER.0], &mut id)).await?;
        }
        let abandonment = Abandonment::default();
        let is_abandoned = abandonment.0.clone();
        let place = (me, infos.len());
        let tracks = self.tracks.count();
        let join = move || Communicator::join(nccl, &device, id, place, tracks, &is_abandoned);
        match self.offload(idle, join).await? {
            Ok(communicator) => Ok(Some(communicator)),
            Err(error) => {
                let suspicion = Suspicion::new(error);
                retry(|| suspicion.poll(channel)).await
            }
        }
    }
}
