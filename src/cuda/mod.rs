//! Wrappers of the CUDA driver, the kernels and NCCL, all loaded at run time.
//!
//! `docs/gpu.md` lists what this code assumes of each, with its source.
#![allow(unsafe_code)]

mod bounce;
mod counters;
mod driver;
mod gate;
#[cfg(feature = "cudarc-019")]
mod interop;
mod kernels;
mod loan;
mod memory;
mod nccl;
mod slice;
mod span;
mod staging;
mod stream;

pub(crate) use bounce::{BounceBuffer, BounceBuffers};
pub(crate) use counters::{Completion, Counters, HealthCheck};
pub use driver::Device;
pub(crate) use gate::Gate;
pub(crate) use kernels::{Kernel, Kernels};
pub(crate) use loan::Loan;
pub(crate) use memory::Allocation;
pub(crate) use nccl::{Communicator, Group, Math, Nccl, UniqueId};
pub use slice::DeviceSlice;
pub(crate) use slice::Region;
pub(crate) use span::Span;
pub(crate) use staging::{Staging, StagingBuffer, Stretch};
pub use stream::Stream;
pub(crate) use stream::{CAPTURING, Event};
