//! What trainers need around the collectives. It communicates only through the public API.
#![forbid(unsafe_code)]

mod agreement;
mod buckets;
mod closure;
mod parameter_server;
mod pipeline;
mod replicas;

pub use buckets::GradientBuckets;
pub use closure::BoxError;
pub use parameter_server::{
    Block, BlockPlan, Fill, Gradient, Optimizer, Parameter, Parameters, Placement, ServerSetup,
    Synchrony, Trainer,
};
pub use pipeline::{Activation, Axis, Edge, Grid, GridShape, Pipeline, TaskGraph};
pub use replicas::Replicas;
