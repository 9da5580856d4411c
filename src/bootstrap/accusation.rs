//! How a rank tells `tierce run` who has made its call fail. The launcher sees only exit codes, and a
//! frozen rank has none.
//!
//! The command compiles this file too. Each accusation is one datagram of JSON to the agent on the
//! rank's own host.

use serde::{Deserialize, Serialize};

/// The variable in which an agent gives a rank its [`Address`], as JSON.
pub(crate) const AGENT_VARIABLE: &str = "_TIERCE_AGENT";
/// An accusation names at most so many ranks.
pub(crate) const MAX_ACCUSED: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Address {
    /// The name of an abstract Unix socket.
    pub socket: String,
    /// Any user can send to such a socket, so an accusation must repeat this.
    pub secret: u64,
    /// The place that the launcher gave this process. It may also join other jobs.
    pub rank: usize,
    pub world_size: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Accusation {
    pub secret: u64,
    pub by: usize,
    pub charge: Charge,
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
