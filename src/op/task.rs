//! What a checked collective is to do, apart from where its buffers lie.
//!
//! A large one goes in rounds, each a complete collective on a stretch of every share. So temporary
//! buffers never exceed one round. A rank that has all its data at hand begins a round while the one
//! before is still arriving.

use super::{Shares, View};
use crate::{
    element::{Encodings, Reducer},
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

    #[inline]
    pub(crate) fn root(self) -> Option<Rank> {
        match self {
            Self::Broadcast(root) | Self::Reduce(root) => Some(root),
            _ => None,
        }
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
    pub encodings: Encodings,
}

/// A task that owns the bounds of its shares.
pub(crate) struct OwnedTask {
    /// Any shares that have bounds are missing here.
    plain: Task<'static>,
    input_bounds: Option<Vec<usize>>,
    output_bounds: Option<Vec<usize>>,
}

impl OwnedTask {
    pub(crate) fn new(task: &Task) -> Self {
        let (input, input_bounds) = task.input.detach();
        let (output, output_bounds) = task.output.detach();
        let Task { shape, reducer, encodings, .. } = *task;
        Self {
            plain: Task { shape, input, output, reducer, encodings },
            input_bounds,
            output_bounds,
        }
    }

    pub(crate) fn get(&self) -> Task<'_> {
        let input = self.input_bounds.as_deref().map_or(self.plain.input, Shares::Bounded);
        let output = self.output_bounds.as_deref().map_or(self.plain.output, Shares::Bounded);
        Task { input, output, ..self.plain }
    }
}

/// One round, or several that follow each other.
#[derive(Clone, Copy)]
pub(crate) struct Rounds<'a> {
    pub shape: Shape,
    pub input: View<'a>,
    pub output: View<'a>,
    /// The longest stretch.
    pub width: usize,
    /// How much of each share a round covers. It is the same on every rank.
    pub stride: usize,
}

impl Rounds<'_> {
    #[inline]
    pub(crate) fn count(&self) -> usize {
        if self.width <= self.stride { 1 } else { self.width.div_ceil(self.stride) }
    }
}

impl<'a> Task<'a> {
    /// A task that moves bytes, and does no arithmetic on them.
    #[inline]
    pub(crate) fn moving(shape: Shape, input: Shares<'a>, output: Shares<'a>) -> Self {
        Self { shape, input, output, reducer: Reducer::overlay(), encodings: Encodings::EXACT }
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

    /// All its rounds together.
    #[inline]
    pub(crate) fn all_rounds(&self, topology: &Topology) -> Rounds<'a> {
        self.stretch(0, self.longest(), self.stride(topology))
    }

    /// Its rounds one by one. In an exchange, ranks with less to move have fewer.
    pub(crate) fn each_round(&self, topology: &Topology) -> impl Iterator<Item = Rounds<'a>> {
        let longest = self.longest();
        let stride = self.stride(topology);
        let starts = (0..longest.max(1)).step_by(stride.max(1));
        starts.map(move |start| self.stretch(start, stride.min(longest - start), stride))
    }

    /// Whether only the two ends of each share know its size.
    #[inline]
    pub(crate) fn is_varying_exchange(&self) -> bool {
        self.shape == Shape::Exchange && matches!(self.input, Shares::Bounded(_))
    }

    /// Rounds are made equal, since a short one would not fill a pipeline.
    #[inline]
    pub(crate) fn stride(&self, topology: &Topology) -> usize {
        let round = topology.sizes.round;
        let longest = self.longest();
        let most = match self.shape {
            Shape::AllReduce | Shape::Broadcast(_) | Shape::Reduce(_) => round,
            Shape::AllGather | Shape::ReduceScatter if self.bytes() <= round => round,
            _ => round / topology.world_size() / GRAIN * GRAIN,
        };
        if self.is_varying_exchange() {
            most
        } else if longest <= most {
            longest
        } else {
            longest.div_ceil(longest.div_ceil(most)).next_multiple_of(GRAIN)
        }
    }

    #[inline]
    fn stretch(&self, start: usize, width: usize, stride: usize) -> Rounds<'a> {
        let input = self.input.view(start, width);
        let output = self.output.view(start, width);
        Rounds { shape: self.shape, input, output, width, stride }
    }
}
