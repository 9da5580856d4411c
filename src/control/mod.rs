//! Forms a job and watches over it: rendezvous, heartbeats, and the first error relayed to all.
//!
//! `lobby` and `protocol` decide, and do no I/O. `rendezvous` and `driver` run them on tokio.

mod diagnosis;
mod driver;
mod handshake;
mod job;
mod lobby;
mod machine;
mod message;
mod protocol;
mod rendezvous;
mod socket;
mod watch;

pub(crate) use handshake::Token;
pub(crate) use job::Job;
pub(crate) use message::{ContextId, Seat};
pub(crate) use rendezvous::{Invitation, Venue};
pub(crate) use watch::Membership;
