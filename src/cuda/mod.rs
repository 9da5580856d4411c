//! CUDA and NCCL, both loaded at run time, and the collectives on device memory.
//!
//! `docs/gpu.md` lists what this code assumes of each, with its source.
#![allow(unsafe_code)]

mod counters;
mod driver;
mod gate;
mod gpu;
#[cfg(feature = "cudarc-019")]
mod interop;
mod kernels;
mod memory;
mod nccl;
mod node;
mod one_node;
mod shuttle;
mod slice;
mod stage;
mod staged;
mod stream;

pub use driver::Device;
pub(crate) use gate::Gate;
pub(crate) use gpu::{Gpu, LiveCall};
pub(crate) use memory::Span;
pub(crate) use shuttle::Shuttle;
pub use slice::DeviceSlice;
pub(crate) use slice::Region;
pub use stream::Stream;
pub(crate) use stream::{CAPTURING, Event};
