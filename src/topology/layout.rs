//! Which ranks make up which node, and which nodes make up which site.

use serde::{Deserialize, Serialize};
use std::{collections::HashMap, fmt, hash::Hash, ops::Range};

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

/// A node's place among all. The nodes of a site are neighbours.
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
    /// The first node of each site, and then the number of nodes.
    site_starts: Vec<usize>,
    /// By node.
    sites: Vec<usize>,
    largest_node: usize,
    largest_site: usize,
}

impl Layout {
    /// Groups ranks that have equal keys, in order of first appearance, at one site.
    pub(crate) fn by_key(keys: impl IntoIterator<Item = impl Eq + Hash>) -> Self {
        Self::by_site(keys.into_iter().map(|key| ((), key)))
    }

    /// The same, where each rank has the key of its site and then that of its node.
    pub(crate) fn by_site<S: Eq + Hash, K: Eq + Hash>(keys: impl Iterator<Item = (S, K)>) -> Self {
        let mut by_site = Vec::<Vec<Vec<Rank>>>::new();
        let mut site_numbers = HashMap::new();
        let mut node_numbers = HashMap::new();
        let mut world_size = 0;
        for (site_key, node_key) in keys {
            let site = *site_numbers.entry(site_key).or_insert_with(|| {
                by_site.push(Vec::new());
                by_site.len() - 1
            });
            let node = *node_numbers.entry((site, node_key)).or_insert_with(|| {
                by_site[site].push(Vec::new());
                by_site[site].len() - 1
            });
            by_site[site][node].push(Rank(world_size));
            world_size += 1;
        }

        let mut layout = Self {
            nodes: Vec::new(),
            places: vec![(Node(0), LocalRank(0)); world_size],
            ranks_before: vec![0],
            site_starts: vec![0],
            sites: Vec::new(),
            largest_node: by_site.iter().flatten().map(Vec::len).max().unwrap_or(0),
            largest_site: by_site.iter().map(Vec::len).max().unwrap_or(0),
        };
        for (site, nodes) in by_site.into_iter().enumerate() {
            for ranks in nodes {
                let node = Node(layout.nodes.len());
                for (local_rank, rank) in ranks.iter().enumerate() {
                    layout.places[rank.0] = (node, LocalRank(local_rank));
                }
                layout.ranks_before.push(layout.ranks_before[node.0] + ranks.len());
                layout.sites.push(site);
                layout.nodes.push(ranks);
            }
            layout.site_starts.push(layout.nodes.len());
        }
        layout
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

    #[inline]
    pub(crate) fn site_count(&self) -> usize {
        self.site_starts.len() - 1
    }

    /// In nodes.
    pub(crate) fn largest_site(&self) -> usize {
        self.largest_site
    }

    #[inline]
    pub(crate) fn site_of(&self, node: Node) -> usize {
        self.sites[node.0]
    }

    /// The nodes of these sites.
    pub(crate) fn nodes_at(&self, sites: Range<usize>) -> Range<usize> {
        self.site_starts[sites.start]..self.site_starts[sites.end]
    }

    /// How many ranks these nodes hold.
    pub(crate) fn ranks_across(&self, nodes: Range<usize>) -> usize {
        self.ranks_before[nodes.end] - self.ranks_before[nodes.start]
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
        assert_eq!([0..1, 1..3, 0..3].map(|nodes| layout.ranks_across(nodes)), [3, 3, 6]);
    }

    #[test]
    fn the_nodes_of_a_site_are_neighbours_whatever_the_order_of_ranks() {
        let layout = Layout::by_site("xyxyx".chars().zip("abcba".chars()));
        assert_eq!([0, 1, 2, 3, 4].map(|rank| layout.node_of(Rank(rank)).0), [0, 2, 1, 2, 0]);
        assert_eq!((layout.nodes_at(0..1), layout.nodes_at(1..2)), (0..2, 2..3));
    }
}
