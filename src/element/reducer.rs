//! Reduces the contributions of several ranks, with the precision that the crate promises.

use super::{
    DType, ReduceOp,
    convert::{narrow, widen},
    isa::Isa,
    loops::{self, Combine},
};

/// Accumulators of this size stay in the first-level cache.
const BLOCK_BYTES: usize = 2048;

#[repr(align(64))]
struct Block([u8; BLOCK_BYTES]);

/// The arithmetic of a collective. Tests put symbols in its place, to see who contributed.
pub(crate) trait Reduce {
    /// Reduces into `own` the contributions of `ranks` ranks, in order. It holds the one at
    /// `place`, and `part` gives each other.
    fn fold<'a>(
        &self,
        own: &mut [u8],
        place: usize,
        ranks: usize,
        part: impl Fn(usize) -> &'a [u8],
    );

    /// Merges two partial results, over `own_ranks` and `other_ranks` ranks, into `own`.
    fn merge(&self, own: &mut [u8], own_ranks: usize, other: &[u8], other_ranks: usize);
}

/// One operation on one type, over a job's ranks.
///
/// A partial `Avg` of `f32` or `f64` is a sum, divided once it covers the job. One of `f16` or
/// `bf16` is a mean all along, since the sum might not fit.
#[derive(Clone, Copy)]
pub(crate) struct Reducer {
    combine: Combine,
    pub(super) isa: Isa,
    pub dtype: DType,
    pub op: ReduceOp,
    world_size: usize,
}

impl Reducer {
    /// `None` if the type lacks the operation.
    #[inline]
    pub(crate) fn new(dtype: DType, op: ReduceOp, world_size: usize) -> Option<Self> {
        let combine = loops::combine(dtype, op)?;
        Some(Self { combine, isa: Isa::best(), dtype, op, world_size })
    }

    /// Bitwise or, which passes on one rank's bytes where the others give zeros.
    pub(crate) fn overlay() -> Self {
        let combine =
            |isa, own: &mut _, other: &_| loops::zip(isa, own, other, |a: u8, b: u8| a | b);
        Self { combine, isa: Isa::best(), dtype: DType::U8, op: ReduceOp::BitOr, world_size: 0 }
    }

    /// Completes a partial result over `ranks` ranks, if those are all.
    #[inline]
    fn finish(&self, values: &mut [u8], ranks: usize) {
        if self.op == ReduceOp::Avg && ranks == self.world_size {
            match self.dtype {
                DType::F64 => loops::divide_f64(self.isa, values, ranks as f64),
                _ => loops::divide_f32(self.isa, values, ranks as f32),
            }
        }
    }

    /// Reduces halves in `f32`. Operand `i`, or `own` for `None`, covers `operand(i).1` ranks.
    fn fold_halves<'a>(
        &self,
        own: &mut [u8],
        operands: usize,
        operand: impl Fn(usize) -> (Option<&'a [u8]>, usize),
    ) {
        let ranks: usize = (0..operands).map(|i| operand(i).1).sum();
        // Scaling by a power of two loses nothing, and keeps a sum of `bf16` within `f32`.
        let unit = (ranks.next_power_of_two() as f32).recip();
        let mut total = Block([0; _]);
        let mut next = Block([0; _]);
        for (own, start) in own.chunks_mut(BLOCK_BYTES / 2).zip((0..).step_by(BLOCK_BYTES / 2)) {
            let total = &mut total.0[..2 * own.len()];
            let next = &mut next.0[..2 * own.len()];
            for i in 0..operands {
                let (halves, weight) = operand(i);
                let halves = halves.map_or(&*own, |halves| &halves[start..][..own.len()]);
                let factor = if self.op == ReduceOp::Avg { weight as f32 * unit } else { 1.0 };
                if i == 0 {
                    widen(self.isa, self.dtype, total, halves, factor);
                } else {
                    widen(self.isa, self.dtype, next, halves, factor);
                    (self.combine)(self.isa, total, next);
                }
            }
            if self.op == ReduceOp::Avg {
                loops::divide_f32(self.isa, total, ranks as f32 * unit);
            }
            narrow(self.isa, self.dtype, own, total);
        }
    }
}

impl Reduce for Reducer {
    #[inline]
    fn fold<'a>(
        &self,
        own: &mut [u8],
        place: usize,
        ranks: usize,
        part: impl Fn(usize) -> &'a [u8],
    ) {
        if ranks == 2 {
            return self.merge(own, 1, part(1 - place), 1);
        }
        if self.dtype.is_half() {
            return self.fold_halves(own, ranks, |i| ((i != place).then(|| part(i)), 1));
        }
        let mut earlier = Block([0; _]);
        for (own, start) in own.chunks_mut(BLOCK_BYTES).zip((0..).step_by(BLOCK_BYTES)) {
            let len = own.len();
            let block = |i| &part(i)[start..][..len];
            if place > 0 {
                let earlier = &mut earlier.0[..len];
                earlier.copy_from_slice(block(0));
                (1..place).for_each(|i| (self.combine)(self.isa, earlier, block(i)));
                (self.combine)(self.isa, own, earlier);
            }
            (place + 1..ranks).for_each(|i| (self.combine)(self.isa, own, block(i)));
            self.finish(own, ranks);
        }
    }

    #[inline]
    fn merge(&self, own: &mut [u8], own_ranks: usize, other: &[u8], other_ranks: usize) {
        if self.dtype.is_half() {
            return self
                .fold_halves(own, 2, |i| [(None, own_ranks), (Some(other), other_ranks)][i]);
        }
        (self.combine)(self.isa, own, other);
        self.finish(own, own_ranks + other_ranks);
    }
}
