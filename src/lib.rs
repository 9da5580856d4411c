//! Collective communication for distributed training.
//!
//! A [`HeterParallelContext`] groups a job's ranks into nodes by IP address. It reduces inside each
//! node (NCCL on GPUs, shared memory on CPUs), runs a ring over TCP between nodes, and broadcasts back, with the
//! three stages at work at once.
//!
//! ```
#![doc = include_str!("../examples/average.rs")]
//! ```
//!
//! Start it with `tierce run -n 4 -- PROGRAM`, or with any launcher that sets `RANK`, `WORLD_SIZE`
//! and `MASTER_ADDR`.

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("tierce runs on 64-bit little-endian Linux");

mod algorithms;
mod api;
mod bootstrap;
mod checkpoint;
mod control;
mod cuda;
mod element;
mod engine;
mod error;
mod files;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod limits;
mod net;
mod observe;
mod op;
mod sync;
mod topology;
mod train;
mod transport;

pub use api::{Envelope, Failed, HeterParallelContext, OnStream, Pending, Queued, Scope, Store};
#[doc(hidden)]
pub use api::{binding, diagnosis};
pub use bootstrap::Options;
pub use checkpoint::{CheckpointFormat, ReshardOptions, Resharding, Shard};
pub use cuda::{Device, DeviceSlice, Stream};
pub use element::{Element, ReduceOp, Reduction, Wire};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use observe::Counters;
pub use op::{Buffer, BufferMut, HostSlice};
pub use topology::ParallelStrategy;
pub use train::{
    Activation, Axis, Block, BlockPlan, BoxError, Edge, Fill, Gradient, GradientBuckets, Grid,
    GridShape, Optimizer, Parameter, Parameters, Pipeline, Placement, Replicas, ServerSetup,
    Synchrony, TaskGraph, Trainer,
};
