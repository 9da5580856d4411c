//! A context's ranks, as one of them sees them.

use super::{Layout, LocalRank, Node, Rank, Sizes};

/// All that an algorithm may know besides its call. Every rank has the same, apart from `me`.
#[derive(Clone, Debug)]
pub(crate) struct Topology {
    /// Here a node is a set of ranks that share memory.
    pub layout: Layout,
    pub sizes: Sizes,
    pub me: Rank,
}

impl Topology {
    #[inline]
    pub(crate) fn world_size(&self) -> usize {
        self.layout.world_size()
    }

    #[inline]
    pub(crate) fn is_one_node(&self) -> bool {
        self.layout.node_count() == 1
    }

    #[inline]
    pub(crate) fn node(&self) -> Node {
        self.layout.node_of(self.me)
    }

    #[inline]
    pub(crate) fn local_rank(&self) -> LocalRank {
        self.layout.local_rank(self.me)
    }

    /// The ranks of this node, this one included, by local rank.
    #[inline]
    pub(crate) fn ranks_here(&self) -> &[Rank] {
        self.layout.ranks_on(self.node())
    }

    #[inline]
    pub(crate) fn is_near(&self, rank: Rank) -> bool {
        self.layout.node_of(rank) == self.node()
    }

    #[inline]
    pub(crate) fn site(&self) -> usize {
        self.layout.site_of(self.node())
    }

    #[inline]
    pub(crate) fn is_at_site(&self, rank: Rank) -> bool {
        self.layout.site_of(self.layout.node_of(rank)) == self.site()
    }

    /// The rank `distance` places after this one. `distance` is at most the number of ranks.
    #[inline]
    pub(crate) fn after(&self, distance: usize) -> Rank {
        let rank = self.me.0 + distance;
        Rank(rank.checked_sub(self.world_size()).unwrap_or(rank))
    }

    #[inline]
    pub(crate) fn before(&self, distance: usize) -> Rank {
        self.after(self.world_size() - distance)
    }
}
