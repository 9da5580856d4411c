//! A node's ranks agree, through shared memory, on whether a call goes by NCCL.

use super::{
    Gpu, LiveCall,
    gpu::NodeLink,
    nccl::{Communicator, Nccl, UniqueId},
};
use crate::{
    collectives::{Board, Fault, Lane, retry},
    topology::LocalRank,
    transport::Peers,
};
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use sha2::{Digest, Sha256};
use std::collections::HashSet;

const LEADER: LocalRank = LocalRank(0);

/// What a rank tells its node about its GPU.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    bus_id: [u8; 32],
    /// A hash of `NCCL_HOSTID`. NCCL takes ranks that differ in it for different machines, and so
    /// lets them share a GPU.
    host_id: [u8; 32],
    /// 0 without NCCL.
    nccl_version: i32,
}

/// NCCL checks no signature, but these frames carry it.
pub(super) async fn barrier(board: &impl Board) -> Result<(), Fault> {
    retry(|| board.post(Lane::All, &[])).await?;
    retry(|| board.take_each(Lane::All, 0, |_| {})).await
}

impl Gpu {
    /// Whether to launch on NCCL. If so, every rank of the node is in this very call.
    pub(super) async fn meet_node<P: Peers>(
        &mut self,
        call: &LiveCall<'_, P>,
    ) -> Result<bool, Fault> {
        if matches!(self.link, NodeLink::ThroughHost) {
            return Ok(false);
        }
        call.board.announce_vote();
        if !retry(|| call.board.all_on_device()).await? {
            if !std::mem::replace(&mut self.has_logged_mixture, true) {
                tracing::warn!(
                    "{}'s node mixes device and host buffers: staging through the host",
                    call.me
                );
            }
            return Ok(false);
        }
        if matches!(self.link, NodeLink::Unsettled) {
            self.link = self.settle(call).await?;
        }
        let by_nccl = matches!(self.link, NodeLink::Nccl(_));
        if by_nccl {
            barrier(call.board).await?;
            self.shared.set(true);
        }
        Ok(by_nccl)
    }

    async fn settle<P: Peers>(&self, call: &LiveCall<'_, P>) -> Result<NodeLink, Fault> {
        let (board, me) = (call.board, call.layout.local_rank(call.me));
        let (nccl, device) = (Nccl::find(), self.comm.device());
        let nccl_version = nccl.map_or(Ok(0), Nccl::version)?;
        let host_id = std::env::var_os("NCCL_HOSTID").unwrap_or_default();
        let host_id = Sha256::digest(host_id.as_encoded_bytes()).into();
        let own = Card { bus_id: device.bus_id()?, host_id, nccl_version };
        let mut cards = vec![own; call.layout.ranks_on(call.layout.node_of(call.me)).len()];
        retry(|| board.post(Lane::All, bytes_of(&own))).await?;
        retry(|| {
            board.take_each(Lane::All, size_of::<Card>(), |card| {
                for (rank, theirs) in cards.iter_mut().enumerate().filter(|(rank, _)| *rank != me.0)
                {
                    *theirs = pod_read_unaligned(card(LocalRank(rank)));
                }
            })
        })
        .await?;

        let (Some(nccl), None) = (nccl, obstacle(&cards)) else {
            if let Some(obstacle) = obstacle(&cards).filter(|_| me == LEADER) {
                tracing::warn!("on {}'s node, {obstacle}: staging through the host", call.me);
            }
            return Ok(NodeLink::ThroughHost);
        };
        let mut id: UniqueId = [0; _];
        if me == LEADER {
            id = device.while_current(|| nccl.unique_id())?;
            retry(|| board.post(Lane::All, &id)).await?;
        } else {
            retry(|| board.take(LEADER, Lane::All, &mut id)).await?;
        }
        let communicator = Communicator::start(nccl, &self.comm, id, me, cards.len())?;
        self.shared.set(true);
        self.until(board, Some(&communicator), || Ok(true)).await?;
        Ok(NodeLink::Nccl(communicator))
    }
}

fn obstacle(cards: &[Card]) -> Option<&'static str> {
    let gpus: HashSet<_> = cards.iter().map(|card| (card.host_id, card.bus_id)).collect();
    if gpus.len() < cards.len() {
        Some("ranks share a GPU, which NCCL refuses")
    } else if cards.iter().any(|card| card.nccl_version == 0) {
        Some("NCCL is missing (libnccl.so.2 is not on LD_LIBRARY_PATH)")
    } else if cards.iter().any(|card| card.nccl_version != cards[0].nccl_version) {
        Some("ranks have different versions of NCCL")
    } else {
        None
    }
}
