//! Data types, operations, and the vector loops that reduce and convert them.

mod convert;
mod isa;
mod loops;
mod reducer;
#[cfg(test)]
mod tests;
mod types;

pub(crate) use reducer::{Reduce, Reducer};
pub(crate) use types::{DType, with_bytes_mut};
pub use types::{Element, ReduceOp};
