//! Planners, which turn the rounds of a call into steps, and [`select`], which picks one.
//!
//! All of it is pure: it reads no clock, moves no byte and allocates nothing.
#![forbid(unsafe_code)]

mod algorithm;
mod cost;
mod direct;
mod hierarchy;
mod level;
mod overlay;
mod pairwise;
mod routes;
mod scheme;
mod select;
mod step;

pub(crate) use algorithm::Algorithm;
pub(crate) use cost::contention;
pub(crate) use hierarchy::FixedChunk;
pub(crate) use select::{fixed_chunks, has_fixed_chunks, select, takes_one_frame};
pub(crate) use step::{Action, Area, Key, Pipeline, Place, Planner, When};
