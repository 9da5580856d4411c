//! Data types, operations, and the vector loops that reduce and convert them.

mod convert;
mod copy;
mod encoding;
mod float_mode;
mod isa;
mod loops;
mod overlap;
mod reducer;
mod scale;
#[cfg(test)]
mod tests;
mod types;
mod wire;

pub(crate) use copy::copy;
pub(crate) use encoding::{Encoding, Encodings};
pub use overlap::{have_overlap, overlap};
pub(crate) use reducer::{Reduce, Reducer};
pub(crate) use scale::scale;
pub(crate) use types::Bytes;
pub use types::{DType, Element, ReduceOp};
pub(crate) use wire::Wires;
pub use wire::{Reduction, Wire};
