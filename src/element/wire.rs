//! The formats in which sums travel between nodes, as users name them.

use super::{DType, ReduceOp};
use std::fmt;

/// How sums and means of 64 KiB or more travel between nodes.
///
/// Whatever the format, every rank gets the same bits, and NaN and infinity get through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wire {
    /// As they are.
    #[default]
    Exact,
    /// `f32` is rounded to `bf16`: half the bytes.
    Bf16,
    /// `f32` is rounded to eight bits, with a scale for each 64 values: just over a quarter of the
    /// bytes.
    Int8,
    /// As `Int8`, and so are `f16` and `bf16`: just over half of their bytes.
    Int8All,
}

/// An operation, with or without a wire format of its own. Every [`ReduceOp`] converts to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    pub(crate) op: ReduceOp,
    pub(crate) wire: Option<Wire>,
}

impl From<ReduceOp> for Reduction {
    #[inline]
    fn from(op: ReduceOp) -> Self {
        Self { op, wire: None }
    }
}

impl ReduceOp {
    /// This operation in a wire format that overrides the context's, for one call.
    pub fn over(self, wire: Wire) -> Reduction {
        Reduction { op: self, wire: Some(wire) }
    }
}

impl Wire {
    /// Indexed by discriminant.
    pub(crate) const ALL: [Self; 4] = [Self::Exact, Self::Bf16, Self::Int8, Self::Int8All];
    /// Smaller buffers hold losses and counts, and stay exact.
    pub(crate) const MIN_BYTES: usize = 64 << 10;

    /// This format if it touches that type, and otherwise the exact one.
    #[inline]
    fn for_type(self, dtype: DType) -> Self {
        let applies = dtype == DType::F32 || dtype.is_half() && self == Self::Int8All;
        if applies { self } else { Self::Exact }
    }
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["exact", "bf16", "int8", "int8-all"][*self as usize])
    }
}

/// The format between the nodes of a site, and the one between sites.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Wires {
    pub inside: Wire,
    pub between: Wire,
}

impl Wires {
    /// The formats of one call, where these are its context's.
    #[inline]
    pub(crate) fn of_call(self, dtype: DType, Reduction { op, wire }: Reduction) -> Self {
        if !matches!(op, ReduceOp::Sum | ReduceOp::Avg) {
            return Self::default();
        }
        Self {
            inside: wire.unwrap_or(self.inside).for_type(dtype),
            between: wire.unwrap_or(self.between).for_type(dtype),
        }
    }
}
