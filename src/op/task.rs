//! What a checked collective is to do, apart from where its buffers lie.
//!
//! A large one goes in rounds, each a complete collective on a stretch of every share. So temporary
//! buffers never exceed one round.

use super::{Shares, View};
use crate::{
    element::{Reducer, Wire},
    topology::{GRAIN, Rank, Topology},
};

/// How data flow. Several collectives share one shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    AllReduce,
    Broadcast(Rank),
    Reduce(Rank),
    AllGather,
    ReduceScatter,
    /// Each share of the input goes to its rank, and each share of the output comes from its rank.
    Exchange,
}

impl Shape {
    #[inline]
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce(_) | Self::ReduceScatter)
    }

    /// Whether every rank ends with the same data.
    #[inline]
    pub(crate) fn spreads(self) -> bool {
        matches!(self, Self::AllReduce | Self::Broadcast(_) | Self::AllGather)
    }
}

/// Without an input, a rank's contribution lies in its share of the output.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a, R = Reducer> {
    pub shape: Shape,
    pub input: Shares<'a>,
    pub output: Shares<'a>,
    pub reducer: R,
    pub wire: Wire,
}

#[derive(Clone, Copy)]
pub(crate) struct Round<'a> {
    pub shape: Shape,
    pub input: View<'a>,
    pub output: View<'a>,
    /// The longest stretch.
    pub width: usize,
}

impl<'a> Task<'a> {
    /// A task that moves bytes, and does no arithmetic on them.
    #[inline]
    pub(crate) fn moving(shape: Shape, input: Shares<'a>, output: Shares<'a>) -> Self {
        Self { shape, input, output, reducer: Reducer::overlay(), wire: Wire::Exact }
    }

    #[inline]
    pub(crate) fn barrier() -> Self {
        Self::moving(Shape::AllReduce, Shares::NONE, Shares::NONE)
    }
}

impl<'a, R> Task<'a, R> {
    pub(crate) fn has_input(&self) -> bool {
        self.input.total() > 0
    }

    /// The size of the larger buffer. It is the same on every rank, except in an exchange.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.input.total().max(self.output.total())
    }

    /// The longest share. It is the same on every rank, except in an exchange of varying shares.
    #[inline]
    pub(crate) fn longest(&self) -> usize {
        self.input.longest().max(self.output.longest())
    }

    /// The round that covers `width` bytes of every share, from `start` on.
    #[inline]
    pub(crate) fn round(&self, start: usize, width: usize) -> Round<'a> {
        let input = self.input.view(start, width);
        let output = self.output.view(start, width);
        Round { shape: self.shape, input, output, width }
    }

    /// In an exchange, ranks with less to move have fewer rounds.
    pub(crate) fn rounds(&self, topology: &Topology) -> impl Iterator<Item = Round<'a>> {
        let longest = self.longest();
        let most = topology.sizes.round;
        let stride = match self.shape {
            Shape::AllReduce | Shape::Broadcast(_) | Shape::Reduce(_) => most,
            Shape::AllGather | Shape::ReduceScatter if self.bytes() <= most => most,
            _ => most / topology.world_size() / GRAIN * GRAIN,
        };
        let starts = (0..longest.max(1)).step_by(stride);
        starts.map(move |start| self.round(start, stride.min(longest - start)))
    }
}
