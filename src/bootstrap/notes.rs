//! What a rank tells `tierce run`, above all who has made its call fail. The launcher sees only exit
//! codes, and a frozen rank has none.
//!
//! The command compiles this file too. Each note is one datagram of JSON to the agent on the rank's own
//! host.

use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// The variable in which an agent gives a rank its [`Address`], as JSON.
pub(crate) const AGENT_VARIABLE: &str = "_TIERCE_AGENT";
/// A note names at most so many ranks.
pub(crate) const MAX_ACCUSED: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Address {
    /// The name of an abstract Unix socket.
    pub socket: String,
    /// Any user can send to such a socket, so a note must repeat this.
    pub secret: u64,
    /// The place that the launcher gave this process. It may also join other jobs.
    pub rank: usize,
    pub world_size: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Datagram {
    pub secret: u64,
    /// The rank that the launcher gave the sender.
    pub from: usize,
    pub note: Note,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    Accusation(Accusation),
    /// The sender is waiting for the other first ranks of an elastic job.
    Forming,
    /// The sender has this number in an elastic job, which answers at these nodes.
    Member {
        job: u64,
        process: usize,
        nodes: Vec<SocketAddr>,
    },
    /// The sender has gone on without these processes of an elastic job.
    WentOn {
        job: u64,
        without: Vec<usize>,
    },
    /// The job that the sender was to join has ended.
    TooLate,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Accusation {
    pub charge: Charge,
    /// In an elastic job, the accused have their numbers in this job, and not the launcher's.
    pub job: Option<u64>,
    pub accused: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Charge {
    /// It is frozen, or out of reach.
    Silent,
    /// It did not join, or did not enter a call, in time.
    Absent,
    /// It left while it was needed.
    Ended,
    /// It aborted a call, or could not go on with it.
    Failed,
}
