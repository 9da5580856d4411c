//! What a collective is to do, apart from where its buffers lie.
//!
//! A large one goes in rounds, each a complete collective on a stretch of every share. So whatever
//! has to be staged, from a device or past an input that must not change, has a bounded size.

use super::shares::{Shares, View};
use crate::{
    element::Wire,
    topology::{GRAIN, Rank, Sizes},
};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    /// In the output.
    AllReduce,
    /// In the output.
    Broadcast(Rank),
    /// In the root's output, and from the others' inputs.
    Reduce(Rank),
    /// In the output.
    AllGather,
    ReduceScatter,
    /// Each share of the input goes to its rank, and each share of the output comes from its rank.
    Exchange,
}

impl Shape {
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce(_) | Self::ReduceScatter)
    }

    /// Whether every rank ends with the same output.
    pub(crate) fn spreads(self) -> bool {
        matches!(self, Self::AllReduce | Self::Broadcast(_) | Self::AllGather)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Task<'a, R> {
    pub shape: Shape,
    pub input: Shares<'a>,
    pub output: Shares<'a>,
    pub reducer: R,
    pub wire: Wire,
}

#[derive(Clone, Copy)]
pub(crate) struct Round<'a> {
    pub input: View<'a>,
    pub output: View<'a>,
    /// The longest stretch.
    pub width: usize,
}

impl<'a, R> Task<'a, R> {
    /// Whether this rank's contribution lies in the output when the rounds begin.
    pub(crate) fn starts_in_output(&self, me: Rank) -> bool {
        match self.shape {
            Shape::AllReduce | Shape::AllGather => true,
            Shape::Broadcast(root) | Shape::Reduce(root) => root == me,
            Shape::ReduceScatter | Shape::Exchange => false,
        }
    }

    /// Where in the output the input must first be copied, if the call is not in place.
    pub(crate) fn seed(&self, me: Rank) -> Option<Range<usize>> {
        (self.starts_in_output(me) && self.input.total() > 0).then(|| self.output.of(me))
    }

    pub(crate) fn is_short(&self, sizes: &Sizes) -> bool {
        self.shape != Shape::Exchange && self.bytes() <= sizes.short
    }

    /// The same on every rank, except in an exchange.
    fn bytes(&self) -> usize {
        self.input.total().max(self.output.total())
    }

    /// In an exchange, ranks with less to move have fewer rounds.
    pub(crate) fn rounds(
        &self,
        sizes: &Sizes,
        world_size: usize,
    ) -> impl Iterator<Item = Round<'a>> + use<'a, R> {
        let Self { input, output, .. } = *self;
        let longest = input.longest().max(output.longest());
        let stride = match self.shape {
            Shape::AllReduce | Shape::Broadcast(_) | Shape::Reduce(_) => sizes.round,
            Shape::AllGather | Shape::ReduceScatter if self.bytes() <= sizes.round => sizes.round,
            _ => sizes.round / world_size / GRAIN * GRAIN,
        };
        (0..longest.max(1)).step_by(stride).map(move |start| {
            let width = stride.min(longest - start);
            Round { input: input.view(start, width), output: output.view(start, width), width }
        })
    }
}
