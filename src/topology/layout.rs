//! Which ranks make up which node.

use serde::{Deserialize, Serialize};
use std::{collections::HashMap, fmt, hash::Hash};

/// The most ranks in a job.
pub(crate) const MAX_RANKS: usize = 16_384;
/// The most ranks on one node.
pub(crate) const MAX_NODE_RANKS: usize = 1024;

/// A rank's place in its context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Rank(pub usize);

/// A rank's place on its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LocalRank(pub usize);

/// A node's place in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Node(pub usize);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}

/// Ranks grouped into nodes. Nodes may differ in size, and their ranks need not be neighbours.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    nodes: Vec<Vec<Rank>>,
    places: Vec<(Node, LocalRank)>,
    /// How many ranks the nodes before each one hold, and then all of them.
    ranks_before: Vec<usize>,
    largest_node: usize,
}

impl Layout {
    /// Groups ranks that have equal keys, in order of first appearance.
    pub(crate) fn by_key(keys: impl IntoIterator<Item = impl Eq + Hash>) -> Self {
        let mut nodes = Vec::<Vec<Rank>>::new();
        let mut places = Vec::new();
        let mut seen = HashMap::new();
        for (rank, key) in keys.into_iter().enumerate() {
            let node = *seen.entry(key).or_insert_with(|| {
                nodes.push(Vec::new());
                nodes.len() - 1
            });
            places.push((Node(node), LocalRank(nodes[node].len())));
            nodes[node].push(Rank(rank));
        }
        let mut ranks_before = vec![0];
        for (node, ranks) in nodes.iter().enumerate() {
            ranks_before.push(ranks_before[node] + ranks.len());
        }
        let largest_node = nodes.iter().map(Vec::len).max().unwrap_or(0);
        Self { nodes, places, ranks_before, largest_node }
    }

    #[inline]
    pub(crate) fn world_size(&self) -> usize {
        self.places.len()
    }

    #[inline]
    pub(crate) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn largest_node(&self) -> usize {
        self.largest_node
    }

    #[inline]
    pub(crate) fn node_of(&self, rank: Rank) -> Node {
        self.places[rank.0].0
    }

    #[inline]
    pub(crate) fn local_rank(&self, rank: Rank) -> LocalRank {
        self.places[rank.0].1
    }

    /// Indexed by local rank.
    #[inline]
    pub(crate) fn ranks_on(&self, node: Node) -> &[Rank] {
        &self.nodes[node.0]
    }

    /// The node `hops` places further round the ring.
    pub(crate) fn after(&self, node: Node, hops: usize) -> Node {
        Node((node.0 + hops) % self.node_count())
    }

    /// How many hops lead from one node to another.
    pub(crate) fn distance(&self, from: Node, to: Node) -> usize {
        (to.0 + self.node_count() - from.0) % self.node_count()
    }

    /// How many ranks there are on `nodes` nodes in ring order, from `first` on.
    pub(crate) fn ranks_across(&self, first: Node, nodes: usize) -> usize {
        let end = first.0 + nodes;
        let wrapped = end.saturating_sub(self.node_count());
        self.ranks_before[end - wrapped] - self.ranks_before[first.0] + self.ranks_before[wrapped]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_form_in_order_of_first_appearance() {
        let layout = Layout::by_key("bacabb".chars());
        assert_eq!(layout.ranks_on(Node(0)), [Rank(0), Rank(4), Rank(5)]);
        assert_eq!((layout.node_of(Rank(3)), layout.local_rank(Rank(3))), (Node(1), LocalRank(1)));
        assert_eq!([1, 2, 3].map(|nodes| layout.ranks_across(Node(2), nodes)), [1, 4, 6]);
    }
}
