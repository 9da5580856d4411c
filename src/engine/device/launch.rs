//! What every route needs to queue its half of a task.

use super::data::Data;
use crate::{
    cuda::{Communicator, Conversion, Group, Kernels, Math, Move, Span, Stream},
    element::{DType, ReduceOp, Reducer},
    error::Result,
    op::Task,
    topology::Topology,
};
use std::ops::Range;

pub(super) struct Launch<'a> {
    pub kernels: &'a Kernels,
    pub stream: &'a Stream,
    pub track: usize,
    pub topology: &'a Topology,
    pub nccl: Option<&'a Communicator>,
    pub task: &'a Task<'a>,
    pub input: Data<'a>,
    pub output: Data<'a>,
    pub scratch: Span<'a>,
    pub pinned: Span<'a>,
}

/// A range of the task's input or output, and the working memory that stands for it.
pub(super) type Stretch<'a> = (Range<usize>, Span<'a>);

impl<'a> Launch<'a> {
    /// Where this rank's contribution lies.
    pub fn contribution(&self) -> Data<'a> {
        if self.task.has_input() { self.input } else { self.output }
    }

    /// A node of one rank has no NCCL, and nothing for it to do.
    pub fn on_nccl(&self, operations: impl FnOnce(&Group) -> Result<()>) -> Result<()> {
        self.nccl.map_or(Ok(()), |nccl| nccl.launch(self.stream, self.track, operations))
    }

    pub fn convert<'b>(
        &self,
        conversion: Conversion,
        moves: impl IntoIterator<Item = Move<'b>>,
    ) -> Result<()> {
        self.kernels.convert(self.stream, conversion, moves)
    }

    /// Fills working memory from `data`. If that is widened, `conversion` must be a copy.
    pub fn read(
        &self,
        data: Data<'a>,
        conversion: Conversion,
        stretches: impl IntoIterator<Item = Stretch<'a>>,
    ) -> Result<()> {
        let moves = stretches.into_iter().flat_map(|(range, to)| {
            let at = move |position| conversion.target_bytes(position);
            let parts = data.parts(range);
            parts.map(move |(part, from)| Move { to: to.slice(at(part.start)..at(part.end)), from })
        });
        self.convert(either(data.widen, conversion), moves)
    }

    /// The same from working memory to the output.
    pub fn write(
        &self,
        conversion: Conversion,
        stretches: impl IntoIterator<Item = Stretch<'a>>,
    ) -> Result<()> {
        let moves = stretches.into_iter().flat_map(|(range, from)| {
            let at = move |position| conversion.source_bytes(position);
            let parts = self.output.parts(range);
            parts.map(move |(part, to)| Move { to, from: from.slice(at(part.start)..at(part.end)) })
        });
        self.convert(either(self.output.narrow, conversion), moves)
    }
}

/// The one that is no copy.
fn either(first: Conversion, second: Conversion) -> Conversion {
    assert!(first == Conversion::COPY || second == Conversion::COPY, "a kernel converts once");
    if first == Conversion::COPY { second } else { first }
}

/// How NCCL reduces over the ranks of a node.
#[derive(Clone, Copy)]
pub(super) struct NodeReduction {
    pub math: Math,
    /// To the values that it reduces, and from its result to the one that the host would have.
    pub before: Conversion,
    pub after: Conversion,
}

impl NodeReduction {
    /// Returns `None` if it cannot.
    pub fn of(Reducer { dtype, op, .. }: Reducer, topology: &Topology) -> Option<Self> {
        let ranks = topology.ranks_here().len();
        let mut after = Conversion::COPY;
        match op {
            ReduceOp::Min | ReduceOp::Max if dtype.is_float() => {
                let [before, after] = Conversion::keys(dtype, op);
                let math = Math::of(before.target_type(), ReduceOp::Max)?;
                return Some(Self { math, before, after });
            }
            // Scaling by a power of two loses nothing, and keeps a sum of `bf16` within `f32`.
            ReduceOp::Avg if dtype.is_half() => {
                let power = ranks.next_power_of_two() as f32;
                return Some(Self {
                    math: Math::of(DType::F32, op)?,
                    before: Conversion::divide(dtype, DType::F32, power),
                    after: Conversion::divide(DType::F32, dtype, ranks as f32 / power),
                });
            }
            // Any other mean is a sum until it covers the job.
            ReduceOp::Avg if topology.is_one_node() => {
                after = Conversion::divide(dtype, dtype, ranks as f32);
            }
            _ => {}
        }
        Some(Self { math: Math::of(dtype, op)?, before: Conversion::COPY, after })
    }

    /// For a task that has been given to NCCL. Returns `None` if it only moves data.
    pub fn of_task(task: &Task, topology: &Topology) -> Option<Self> {
        task.shape.reduces().then(|| Self::of(task.reducer, topology)).flatten()
    }
}
