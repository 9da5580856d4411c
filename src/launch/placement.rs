//! How many ranks go on each node, and the variables that tell each its place.

use std::net::Ipv4Addr;

/// The most ranks that one launcher starts.
const MAX_RANKS: usize = 1024;

/// Ranks on nodes of this machine, which sit at 127.0.0.1, 127.0.0.2 and so on.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    ranks_per_node: Vec<usize>,
}

/// One rank's place.
pub(super) struct Slot {
    pub address: Ipv4Addr,
    pub local_rank: usize,
    pub local_world_size: usize,
}

impl Placement {
    pub fn one_node(ranks: usize) -> Self {
        Self { ranks_per_node: vec![ranks] }
    }

    /// One node, from a count such as `4`.
    pub fn from_count(text: &str) -> Result<Self, String> {
        let single = Self::from_layout(text).ok().filter(|placement| placement.node_count() == 1);
        single.ok_or_else(|| format!("expected a number of ranks from 1 to {MAX_RANKS}"))
    }

    /// From a list such as `4,2,1`.
    pub fn from_layout(text: &str) -> Result<Self, String> {
        let count = |text: &str| text.trim().parse().ok().filter(|n| (1..=MAX_RANKS).contains(n));
        let counts: Option<Vec<usize>> = text.split(',').map(count).collect();
        let counts = counts.filter(|counts| counts.iter().sum::<usize>() <= MAX_RANKS);
        counts.map(|ranks_per_node| Self { ranks_per_node }).ok_or_else(|| {
            format!("expected the ranks on each node, such as 4,2,1: at least 1 each, and at most {MAX_RANKS} in all")
        })
    }

    pub fn world_size(&self) -> usize {
        self.ranks_per_node.iter().sum()
    }

    pub(super) fn node_count(&self) -> usize {
        self.ranks_per_node.len()
    }

    /// In rank order.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.ranks_per_node.iter().zip(Ipv4Addr::LOCALHOST.to_bits()..).flat_map(
            |(&ranks, address)| {
                (0..ranks).map(move |local_rank| Slot {
                    address: address.into(),
                    local_rank,
                    local_world_size: ranks,
                })
            },
        )
    }
}
