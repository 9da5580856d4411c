//! Counters and the timeline. They know nothing of what they observe.
#![forbid(unsafe_code)]

mod meter;
mod trace;

pub use meter::Counters;
pub(crate) use meter::{Meter, Meters};
pub(crate) use trace::Trace;
