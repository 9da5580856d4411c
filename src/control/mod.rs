//! Forms a job and watches over it: rendezvous, heartbeats, and the first error relayed to all.
//!
//! `lobby` and `protocol` decide, and do no I/O. `rendezvous` and `driver` run them on tokio.

mod connection;
mod diagnosis;
mod dialling;
mod driver;
mod farewell;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod handshake;
mod job;
mod lobby;
mod machine;
mod membership;
mod message;
mod protocol;
mod quorum;
mod rendezvous;
mod socket;
mod waits;
mod watch;

pub(crate) use handshake::Token;
pub(crate) use job::{HOOK_PERIOD, Job, spawn_background};
pub(crate) use machine::random;
pub(crate) use membership::Membership;
pub(crate) use message::{ContextId, Seat};
pub(crate) use quorum::has_quorum;
pub(crate) use rendezvous::{Invitation, Venue};
