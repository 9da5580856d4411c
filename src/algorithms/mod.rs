//! Planners, which turn a round of a call into steps, and [`select`], which picks one.
//!
//! All of it is pure: it reads no clock, moves no byte and allocates nothing.
#![forbid(unsafe_code)]

mod direct;
mod halving_doubling;
mod hierarchy;
mod pairwise;
mod recursive_doubling;
mod ring;
mod route;
mod select;
mod step;

pub(crate) use hierarchy::Hierarchy;
pub(crate) use select::{Algorithm, select};
pub(crate) use step::{Action, Area, Key, Pipeline, Place, Planner};
