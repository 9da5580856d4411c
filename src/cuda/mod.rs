//! Wrappers of the CUDA driver, the kernels and NCCL, all loaded at run time.
//!
//! `docs/gpu.md` lists what this code assumes of each, with its source.
#![allow(unsafe_code)]

mod arena;
mod bounce;
mod conversion;
mod counters;
mod disposal;
mod driver;
mod flight;
mod gate;
mod gpu;
mod health;
#[cfg(feature = "cudarc-019")]
mod interop;
mod kernels;
mod loan;
mod lookup;
mod memory;
mod nccl;
mod slice;
mod span;
mod stream;

pub(crate) use bounce::{BounceBuffer, BounceBuffers};
pub(crate) use conversion::Conversion;
pub(crate) use disposal::{Disposable, outside_the_driver};
pub use driver::Device;
pub(crate) use flight::Flight;
pub(crate) use gate::Gate;
pub(crate) use gpu::{CALL_SCRATCH_BYTES, Gpu, SharedGpu};
pub(crate) use health::HealthCheck;
pub(crate) use kernels::{Kernels, Move};
pub(crate) use loan::Loan;
pub use lookup::{gpu_of, has_driver, shared_device};
pub(crate) use memory::Allocation;
pub(crate) use nccl::{Communicator, Group, Math, Nccl, UniqueId};
pub use slice::DeviceSlice;
pub(crate) use slice::Region;
pub(crate) use span::Span;
pub use stream::Stream;
pub(crate) use stream::{CAPTURING, Event};
