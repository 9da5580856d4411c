//! Calls on device memory. The host never waits for the device, and the network never calls CUDA.
//!
//! A call has two halves. The thread that issues it queues the first on a stream: NCCL's operations,
//! our kernels, and copies to and from pinned memory. The progress thread runs the second, its
//! proxy, which compares signatures and moves the pinned bytes between nodes. The two meet only
//! through the counters of a [`Flight`](crate::cuda::Flight). Each route has both halves in one file.

mod backlog;
mod binding;
mod borrowing;
mod bounce;
mod collective;
mod context;
mod data;
mod ending;
mod graphs;
mod info;
mod issue;
mod launch;
mod lines;
mod message;
mod node;
mod one_node;
mod pairs;
mod pipes;
mod proxy;
mod split;
mod split_plan;
mod staged;
mod tracks;

pub(super) use backlog::Backlog;
pub(crate) use binding::DeviceBinding;
pub(super) use context::DeviceContext;
pub(super) use issue::{DeviceWork, InFlight};
pub(super) use message::Carrier;
