//! What trainers need around the collectives. It uses only the crate's public API.
#![forbid(unsafe_code)]

mod buckets;
mod closure;
mod pipeline;
mod replicas;
mod roster;
mod serving;

pub use buckets::GradientBuckets;
pub use closure::BoxError;
pub use pipeline::{Activation, Axis, Edge, Grid, GridShape, Pipeline, TaskGraph};
pub use replicas::Replicas;
pub use serving::{
    Block, BlockPlan, Fill, Gradient, Optimizer, Parameter, Parameters, Placement, ServerSetup,
    Synchrony, Trainer,
};
