//! Watches over a job: heartbeats, the first error relayed to all, and who is still a member.
//!
//! `protocol` decides, and does no I/O. `driver` runs it on the control thread, which never waits
//! for a caller, a file or the log.

mod agreement;
mod census;
mod command;
mod connections;
mod diagnosis;
mod dialling;
mod driver;
#[cfg(test)]
mod driver_tests;
mod exit_hook;
mod flows;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod hook;
mod inquiry;
mod job;
mod linker;
mod membership;
mod message;
mod outage;
mod process_set;
mod protocol;
mod pumping;
mod settlement;
mod shared;
mod shrink;
mod spawned;
mod watch;

pub use agreement::applies_step;
pub(crate) use agreement::{Doubt, DoubtStep, Verdict};
pub(crate) use hook::{HOOK_PERIOD, spawn_background};
pub(crate) use job::Job;
pub(crate) use membership::{Awaited, Membership};
pub(crate) use settlement::Settlement;
pub(crate) use shrink::{Fate, Shrink, ShrinkStep};
