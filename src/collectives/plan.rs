//! The route of each piece of a large buffer, as every rank works it out.
//!
//! A piece has an owner on each of the `N` nodes, and one of those nodes is its home.
//!
//! | Step | The piece is |
//! | --- | --- |
//! | 0 | reduced on each node, to its owner |
//! | 1 to `N − 1` | passed round the ring and added to, from the node after its home to its home |
//! | `N` to `2N − 2` | passed on from its home, complete |
//! | `2N − 1` | published on each node, by its owner |

use super::schedule::Key;
use crate::topology::{Layout, Node, Pieces, Rank, Sizes};
use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    AllReduce,
    Broadcast { root: Rank },
}

pub(super) struct Plan<'a> {
    pub layout: &'a Layout,
    pub me: Rank,
    pub pieces: Pieces,
    shape: Shape,
    lag: usize,
}

impl<'a> Plan<'a> {
    pub fn new(layout: &'a Layout, me: Rank, sizes: &Sizes, shape: Shape, bytes: usize) -> Self {
        let ways = match layout.node_count() {
            1 => layout.world_size(),
            nodes => nodes,
        };
        Self { layout, me, pieces: Pieces::new(bytes, sizes.piece, ways), shape, lag: sizes.lag }
    }

    pub fn node(&self) -> Node {
        self.layout.node_of(self.me)
    }

    /// The rank that has or wants the piece, if only one does.
    fn anchor(&self) -> Option<Rank> {
        match self.shape {
            Shape::AllReduce => None,
            Shape::Broadcast { root } => Some(root),
        }
    }

    pub fn home(&self, piece: usize) -> Node {
        self.anchor()
            .map_or(Node(piece % self.layout.node_count()), |rank| self.layout.node_of(rank))
    }

    pub fn owner(&self, piece: usize, node: Node) -> Rank {
        let ranks = self.layout.ranks_on(node);
        let anchor = self.anchor().filter(|&rank| self.layout.node_of(rank) == node);
        anchor.unwrap_or(ranks[piece % ranks.len()])
    }

    pub fn owns(&self, piece: usize) -> bool {
        self.owner(piece, self.node()) == self.me
    }

    /// Whether pieces take the first half of the steps.
    pub fn reduces(&self) -> bool {
        matches!(self.shape, Shape::AllReduce)
    }

    pub fn ring_steps(&self) -> Range<usize> {
        let nodes = self.layout.node_count();
        (if self.reduces() { 1 } else { nodes })..self.last_step()
    }

    pub fn last_step(&self) -> usize {
        2 * self.layout.node_count() - 1
    }

    /// The ring steps at which `node` sends the piece on: at most one in each half.
    pub fn sends(&self, piece: usize, node: Node) -> impl Iterator<Item = usize> + use<> {
        let distance = self.layout.distance(self.home(piece), node);
        let steps = self.ring_steps();
        [distance, distance + self.layout.node_count()]
            .into_iter()
            .filter(move |s| steps.contains(s))
    }

    pub fn key(&self, piece: usize, step: usize) -> Key {
        Key { tick: piece + step * self.lag, piece, step }
    }
}
