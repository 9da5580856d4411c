//! The route of each piece of a round, as every rank works it out.
//!
//! A piece has an owner on each of the `N` nodes, and one of those nodes is its home. An allreduce
//! takes all of these steps, and the other collectives take the first half or the second.
//!
//! | Step | The piece is |
//! | --- | --- |
//! | 0 | reduced on each node, to its owner |
//! | 1 to `N − 1` | passed round the ring and added to, from the node after its home to its home |
//! | `N` to `2N − 2` | passed on from its home, complete |
//! | `2N − 1` | published on each node, by its owner |

use super::{Round, Shape, schedule::Key, shares::View};
use crate::topology::{Layout, LocalRank, Node, Pieces, Rank, Sizes};
use std::ops::Range;

pub(crate) struct Plan<'a> {
    pub layout: &'a Layout,
    pub me: Rank,
    pub shape: Shape,
    pub round: Round<'a>,
    /// Of one share. The shares take turns, so that every node has pieces to start with.
    pieces: Pieces,
    shares: usize,
    lag: usize,
}

impl<'a> Plan<'a> {
    pub fn new(
        layout: &'a Layout,
        me: Rank,
        sizes: &Sizes,
        shape: Shape,
        round: Round<'a>,
    ) -> Self {
        let (shares, ways) = match shape {
            Shape::AllReduce if layout.node_count() == 1 => (1, layout.world_size()),
            Shape::AllReduce => (1, layout.node_count()),
            Shape::Broadcast(_) | Shape::Reduce(_) => (1, 1),
            _ => (layout.world_size(), 1),
        };
        let pieces = Pieces::new(round.width, sizes.piece, ways);
        Self { layout, me, shape, round, pieces, shares, lag: sizes.lag }
    }

    pub fn count(&self) -> usize {
        self.pieces.count() * self.shares
    }

    pub fn longest_piece(&self) -> usize {
        self.pieces.range(0).len()
    }

    /// Where the piece lies in the buffer that `view` describes.
    pub fn range(&self, piece: usize, view: &View) -> Range<usize> {
        let share = view.range(Rank(piece % self.shares));
        let Range { start, end } = self.pieces.range(piece / self.shares);
        (share.start + start).min(share.end)..(share.start + end).min(share.end)
    }

    pub fn len(&self, piece: usize) -> usize {
        let Round { input, output, .. } = &self.round;
        self.range(piece, input).len().max(self.range(piece, output).len())
    }

    pub fn node(&self) -> Node {
        self.layout.node_of(self.me)
    }

    pub fn previous_node(&self) -> Node {
        self.layout.after(self.node(), self.layout.node_count() - 1)
    }

    /// The rank that has or wants the piece, if only one does.
    pub fn anchor(&self, piece: usize) -> Option<Rank> {
        match self.shape {
            Shape::AllReduce => None,
            Shape::Broadcast(root) | Shape::Reduce(root) => Some(root),
            _ => Some(Rank(piece % self.shares)),
        }
    }

    pub fn home(&self, piece: usize) -> Node {
        match self.anchor(piece) {
            Some(rank) => self.layout.node_of(rank),
            None => Node(piece % self.layout.node_count()),
        }
    }

    pub fn owner(&self, piece: usize, node: Node) -> Rank {
        let ranks = self.layout.ranks_on(node);
        let anchor = self.anchor(piece).filter(|&rank| self.layout.node_of(rank) == node);
        anchor.unwrap_or_else(|| ranks[piece % ranks.len()])
    }

    pub fn local_owner(&self, piece: usize) -> LocalRank {
        self.layout.local_rank(self.owner(piece, self.node()))
    }

    pub fn owns(&self, piece: usize) -> bool {
        self.owner(piece, self.node()) == self.me
    }

    pub(super) fn ring_steps(&self) -> Range<usize> {
        let nodes = self.layout.node_count();
        let first = if self.shape.reduces() { 1 } else { nodes };
        first..if self.shape.spreads() { self.last_step() } else { nodes }
    }

    pub(super) fn last_step(&self) -> usize {
        2 * self.layout.node_count() - 1
    }

    /// The ring steps at which `node` sends the piece on: at most one in each half.
    pub(super) fn sends(&self, piece: usize, node: Node) -> impl Iterator<Item = usize> + use<> {
        let distance = self.layout.distance(self.home(piece), node);
        let steps = self.ring_steps();
        [distance, distance + self.layout.node_count()]
            .into_iter()
            .filter(move |s| steps.contains(s))
    }

    pub(super) fn key(&self, piece: usize, step: usize) -> Key {
        Key { tick: piece + step * self.lag, piece, step }
    }
}
