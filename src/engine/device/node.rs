//! A node's ranks agree, through shared memory, on whether a call goes by NCCL.

use super::gpu::{Gpu, exchange_in_node, node_barrier};
use crate::{
    cuda::{Communicator, Nccl, UniqueId},
    engine::{call::Call, poll::retry},
    op::Fault,
    topology::LocalRank,
    transport::Votes,
};
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use sha2::{Digest, Sha256};
use std::collections::HashSet;

const LEADER: LocalRank = LocalRank(0);

/// What a rank tells its node about its GPU.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeviceInfo {
    bus_id: [u8; 32],
    /// A hash of `NCCL_HOSTID`. NCCL takes ranks that differ in it for different machines, and so
    /// lets them share a GPU.
    host_id: [u8; 32],
    /// 0 without NCCL.
    nccl_version: i32,
}

impl Gpu {
    /// Whether to launch on NCCL. If so, every rank of the node is in this very call.
    pub(super) async fn meet_node(&self, call: &Call<'_, impl Votes>) -> Result<bool, Fault> {
        if matches!(self.nccl.get(), Some(None)) {
            return Ok(false);
        }
        if !retry(|| call.channel.all_on_device()).await? {
            if !self.has_logged_mixture.replace(true) {
                let me = call.topology.me;
                tracing::warn!(
                    "{me}'s node mixes device and host buffers: staging through the host"
                );
            }
            return Ok(false);
        }
        if self.nccl.get().is_none() {
            let settled = self.settle(call).await?;
            self.nccl.get_or_init(|| settled);
        }
        let by_nccl = self.communicator().is_some();
        if by_nccl {
            node_barrier(call.channel).await?;
            self.shared.set(true);
        }
        Ok(by_nccl)
    }

    async fn settle(&self, call: &Call<'_, impl Votes>) -> Result<Option<Communicator>, Fault> {
        let channel = call.channel;
        let me = call.topology.layout.local_rank(call.topology.me);
        let nccl = Nccl::find();
        let device = self.comm.device();
        let nccl_version = nccl.map_or(Ok(0), Nccl::version)?;
        let host_id = std::env::var_os("NCCL_HOSTID").unwrap_or_default();
        let host_id = Sha256::digest(host_id.as_encoded_bytes()).into();
        let own = DeviceInfo { bus_id: device.bus_id()?, host_id, nccl_version };
        let mut infos = vec![own; call.topology.ranks_here().len()];
        exchange_in_node(channel, bytes_of(&own), |info| {
            for (rank, theirs) in infos.iter_mut().enumerate().filter(|(rank, _)| *rank != me.0) {
                *theirs = pod_read_unaligned(info(LocalRank(rank)));
            }
        })
        .await?;

        let (Some(nccl), None) = (nccl, obstacle(&infos)) else {
            if let Some(obstacle) = obstacle(&infos).filter(|_| me == LEADER) {
                tracing::warn!(
                    "on {}'s node, {obstacle}: staging through the host",
                    call.topology.me
                );
            }
            return Ok(None);
        };
        let mut id: UniqueId = [0; _];
        if me == LEADER {
            id = device.while_current(|| nccl.unique_id())?;
            retry(|| channel.multicast(&id)).await?;
        } else {
            retry(|| channel.receive(call.topology.ranks_here()[LEADER.0], &mut id)).await?;
        }
        let communicator = Communicator::start(nccl, &self.comm, id, me, infos.len())?;
        self.shared.set(true);
        self.until(channel, Some(&communicator), || Ok(true)).await?;
        Ok(Some(communicator))
    }
}

fn obstacle(infos: &[DeviceInfo]) -> Option<&'static str> {
    let gpus: HashSet<_> = infos.iter().map(|info| (info.host_id, info.bus_id)).collect();
    if gpus.len() < infos.len() {
        Some("ranks share a GPU, which NCCL refuses")
    } else if infos.iter().any(|info| info.nccl_version == 0) {
        Some("NCCL is missing (libnccl.so.2 is not on LD_LIBRARY_PATH)")
    } else if infos.iter().any(|info| info.nccl_version != infos[0].nccl_version) {
        Some("ranks have different versions of NCCL")
    } else {
        None
    }
}
