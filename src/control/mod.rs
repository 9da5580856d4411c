//! Watches over a job: heartbeats, the first error relayed to all, and who is still a member.
//!
//! `protocol` decides, and does no I/O. `driver` runs it on the control thread, which never waits
//! for a caller, a file or the log.

mod command;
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
mod membership;
mod message;
mod process_set;
mod protocol;
mod quorum;
mod settlement;
mod shared;
mod watch;

pub(crate) use hook::{HOOK_PERIOD, spawn_background};
pub(crate) use job::Job;
pub(crate) use membership::{Awaited, Membership};
pub(crate) use quorum::has_quorum;
pub(crate) use settlement::Settlement;
