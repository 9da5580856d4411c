//! [`HeterParallelContext`], and what it can tell of itself.

use super::lineage::Lineage;
use crate::{
    engine::Context,
    error::Result,
    observe::Counters,
    op::{Buffers, Kind, Op},
    topology::Layout,
};
use std::{fmt, net::SocketAddr};

/// This process's part in a job: the ranks that it reduces with, and the links to them.
///
/// Every rank must make the same collective calls in the same order. A call returns once its result
/// is complete. After an error between ranks its output is unspecified, and every later call gives
/// the same error.
///
/// ```
/// use tierce::{HeterParallelContext, ReduceOp};
///
/// let ctx = HeterParallelContext::from_env()?;
/// let mut gradients = vec![0.5f32; 1000];
/// ctx.all_reduce(&mut gradients, ReduceOp::Avg)?;
/// # Ok::<(), tierce::Error>(())
/// ```
pub struct HeterParallelContext {
    pub(super) inner: Context,
    /// By IP address alone.
    nodes: Layout,
    /// Each rank's number in the context that this one came from.
    pub(super) parent_ranks: Vec<usize>,
    pub(super) server_count: Option<usize>,
    pub(super) lineage: Lineage,
}

impl HeterParallelContext {
    pub(super) fn around(inner: Context, parent_ranks: Vec<usize>, lineage: Lineage) -> Self {
        let membership = inner.membership();
        let address = |process| membership.job.peer(process).address;
        let nodes =
            Layout::by_key(membership.members().iter().map(|&process| address(process).ip()));
        membership.job.log(|| {
            tracing::info!(
                "{} ({}) joined {} ranks on {} nodes",
                inner.rank(),
                address(membership.job.me()),
                nodes.world_size(),
                nodes.node_count()
            );
        });
        Self { inner, nodes, parent_ranks, server_count: None, lineage }
    }

    /// Makes a blocking call. A receive returns its sender.
    #[inline]
    pub(super) fn run(&self, kind: Kind, buffers: Buffers) -> Result<Option<usize>> {
        self.inner.run(Op { kind: &kind, buffers, timeout: None })
    }

    /// This process's place among the ranks, from 0.
    pub fn rank(&self) -> usize {
        self.inner.rank().0
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.nodes.world_size()
    }

    /// This process's place among the ranks of its node, from 0.
    pub fn local_rank(&self) -> usize {
        self.nodes.local_rank(self.inner.rank()).0
    }

    /// The number of nodes, which is the number of distinct IP addresses.
    pub fn node_count(&self) -> usize {
        self.nodes.node_count()
    }

    /// Each rank's site, numbered from 0 in the order of the ranks. Sites are found by measuring, or
    /// given by `TIERCE_SITE`.
    pub fn sites(&self) -> Vec<usize> {
        self.inner.sites()
    }

    /// How many of the last ranks are [parameter servers](crate::ServerSetup), if the launcher says.
    /// Paddle's does.
    pub fn server_count(&self) -> Option<usize> {
        self.server_count
    }

    /// Where each rank listens. Those with one IP address form a node.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        let membership = self.inner.membership();
        membership.members().iter().map(|&process| membership.job.peer(process).address).collect()
    }

    /// For each rank, the bytes that this one has exchanged with it, how long it has waited for it, and how
    /// often their link has healed.
    pub fn counters(&self) -> Vec<Counters> {
        self.inner.membership().group.counters()
    }

    /// Runs `work`, and shows it in the timeline if there is one (`TIERCE_TRACE`).
    pub fn span<R>(&self, name: &str, detail: impl fmt::Display, work: impl FnOnce() -> R) -> R {
        let start = self.inner.membership().span_start();
        let result = work();
        if let Some(start) = start {
            self.inner.membership().span("tasks", name, &detail.to_string(), start);
        }
        result
    }
}

/// Waits for the calls that were started. In a panic it first aborts them.
impl Drop for HeterParallelContext {
    fn drop(&mut self) {
        self.inner.close();
    }
}

impl fmt::Debug for HeterParallelContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HeterParallelContext")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .field("node_count", &self.node_count())
            .finish_non_exhaustive()
    }
}
