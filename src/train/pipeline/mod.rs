//! Hybrid parallelism: a grid of ranks, and a pipeline along one of its axes.

mod executor;
mod graph;
mod grid;
mod link;
mod schedule;
mod shape;

pub use executor::Pipeline;
pub use graph::{Edge, TaskGraph};
pub use grid::Grid;
pub use link::Activation;
pub use shape::{Axis, GridShape};
