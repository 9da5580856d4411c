//! Counters and the timeline. They know nothing of what they observe.
#![forbid(unsafe_code)]

mod figures;
mod log;
mod meter;
mod trace;

pub(crate) use figures::{Figures, Traffic};
pub(crate) use log::{flush_lines, log_aside, queue_line};
pub use meter::Counters;
pub(crate) use meter::Meters;
pub(crate) use trace::Trace;
