//! What is known of a context's network. Every rank of the context has the same figures.

use super::{Layout, Node};
use crate::error::listed;
use std::fmt;

/// Only so many nodes can be found slow, since relieving one takes a link between every two.
pub(crate) const MAX_RATED_NODES: usize = 256;

/// The links of one level.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Speed {
    /// In seconds, one way.
    pub latency: f64,
    /// In bytes a second, once calls have shown it.
    pub bandwidth: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Estimates {
    /// Between the nodes of a site.
    pub inside: Speed,
    /// Between sites.
    pub between: Speed,
    /// The bandwidths come from calls of about this size.
    pub measured_bytes: usize,
    pub slow_nodes: NodeSet,
    /// On the most oversubscribed machine.
    pub ranks_per_core: f64,
}

impl Estimates {
    /// They stand in for measurements where those could change the bits of a result.
    pub(crate) const NOMINAL: Self = Self {
        inside: Speed { latency: 500e-6, bandwidth: Some(1.25e9) },
        between: Speed { latency: 20e-3, bandwidth: Some(125e6) },
        measured_bytes: usize::MAX,
        slow_nodes: NodeSet::EMPTY,
        ranks_per_core: 1.0,
    };

    /// Without the bandwidths, if those come from much smaller calls. Such calls may never have filled
    /// a link, and a window that suits their rate would hold this one back.
    pub(crate) fn for_windows_of(&self, bytes: usize) -> Self {
        if bytes / 2 <= self.measured_bytes {
            return *self;
        }
        let inside = Speed { bandwidth: None, ..self.inside };
        let between = Speed { bandwidth: None, ..self.between };
        Self { inside, between, ..*self }
    }

    pub(crate) fn describe(&self, layout: &Layout) -> String {
        let mut text = match (layout.largest_site(), layout.site_count()) {
            (_, 1) => format!("{} between nodes", self.inside),
            (1, _) => format!("{} between sites", self.between),
            _ => format!("{} inside sites, and {} between them", self.inside, self.between),
        };
        if !self.slow_nodes.is_empty() {
            let slow =
                (0..layout.node_count()).map(Node).filter(|&node| self.slow_nodes.contains(node));
            text += &format!(
                ", with a slow node at {}",
                listed(slow.map(|node| layout.ranks_on(node)[0]))
            );
        }
        text
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a round trip of {:.2} ms", 2e3 * self.latency)?;
        self.bandwidth.map_or(Ok(()), |rate| write!(f, " at {:.2} Gbit/s", rate * 8e-9))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NodeSet([u64; MAX_RATED_NODES / 64]);

impl NodeSet {
    pub(crate) const EMPTY: Self = Self([0; _]);

    /// The node must be below [`MAX_RATED_NODES`].
    pub(crate) fn insert(&mut self, node: Node) {
        self.0[node.0 / 64] |= 1 << (node.0 % 64);
    }

    pub(crate) fn contains(&self, node: Node) -> bool {
        self.0.get(node.0 / 64).is_some_and(|word| word >> (node.0 % 64) & 1 == 1)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::EMPTY
    }
}
