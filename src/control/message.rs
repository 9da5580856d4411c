//! What ranks say to each other. Any change here needs a new `handshake::VERSION`.
//!
//! Every rank named in a message is a rank of the job.

use super::machine::Machine;
use crate::{
    collectives::Signature,
    error::{Error, ErrorKind},
    topology::{Endpoint, Rank},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::{net::SocketAddr, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ContextId(pub u64);

impl ContextId {
    /// The context of all the job's ranks.
    pub(crate) const WORLD: Self = Self(0);

    /// A name that every rank works out alike, from this one and some numbers.
    pub(crate) fn derive(self, numbers: impl IntoIterator<Item = usize>) -> Self {
        let mut hash = Sha256::new_with_prefix(self.0.to_le_bytes());
        numbers.into_iter().for_each(|number| hash.update(number.to_le_bytes()));
        Self(bytemuck::pod_read_unaligned(&hash.finalize()[..8]))
    }
}

/// What a connection is for: its first message, once it has proved the token.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Hello {
    Join(Box<Applicant>),
    Member { job: u64, rank: Rank, purpose: Purpose },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Purpose {
    /// Reports go one way, and orders the other.
    Follow,
    /// Carries the frames of a context.
    Link(ContextId),
    /// Carries the caller's messages in a context.
    Mail(ContextId),
    /// Only tests the way.
    Ping,
}

/// The answer to a [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Welcome,
    Roster(Roster),
    /// The job that holds this port is ending.
    Later,
    Refused(Refusal),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Refusal {
    /// The caller belongs to another job, which is no reason for this one to stop.
    Stranger(String),
    /// This rank's idea of the job differs, so nobody can go on.
    Conflict(Rank, String),
    Missing(Vec<Rank>, String),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Stranger(text) => Self::join(text),
            Refusal::Conflict(rank, text) => Self::new(ErrorKind::Join, vec![rank.0], text),
            Refusal::Missing(ranks, text) => {
                Self::new(ErrorKind::Timeout, ranks.iter().map(|rank| rank.0).collect(), text)
            }
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Applicant {
    /// The launcher's name for this try at this job.
    pub identity: String,
    pub rank: Rank,
    pub world_size: usize,
    /// Empty where ranks know only the address of rank 0.
    pub endpoints: Vec<Endpoint>,
    pub address: SocketAddr,
    /// Whether `address` is a guess, to be replaced by the one at which other machines found rank 0.
    pub provisional: bool,
    pub machine: Machine,
    pub unix_name: u64,
    /// How much longer it will wait.
    pub patience: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Roster {
    pub job: u64,
    pub seats: Vec<Seat>,
    pub peer_timeout: Duration,
}

/// Where a rank is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub address: SocketAddr,
    /// Ranks with the same IP address and the same domain share memory.
    pub memory_domain: u64,
    /// Whether its machine has fewer cores than ranks.
    pub crowded: bool,
    pub(super) unix_name: u64,
}

impl Seat {
    /// Equal for the ranks that share memory.
    pub(crate) fn memory_key(&self) -> impl Eq + std::hash::Hash + use<> {
        (self.address.ip(), self.memory_domain)
    }
}

/// From a rank to the hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Report {
    /// The first one also ends what a follower repeats to a new hub.
    Beat,
    Status(ContextId, Status),
    /// Something settled, which a new hub may not have heard.
    Fact(Fact),
    Propose(Verdict),
    /// Asks who has entered a stalled call, and fails nothing.
    Inquire(Verdict),
}

/// From the hub to a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Order {
    /// The first one also ends what a hub tells a new follower.
    Beat,
    /// The answer to an inquiry.
    Roll(Verdict),
    Fact(Fact),
    /// Asks the context's members for their status.
    Ask(ContextId),
}

/// Where a rank stands in one context.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Status {
    /// How many calls it has entered.
    pub entered: u64,
    /// The latest call in which it had to sleep.
    pub slept_in: Option<Signature>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Fact {
    Gone(Rank, Loss),
    /// The rank has dropped a context of so many members, having entered so many calls.
    Left {
        context: ContextId,
        rank: Rank,
        members: usize,
        entered: u64,
    },
    Failed(Verdict),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Loss {
    /// It dropped the context, or exited, and said so.
    Left,
    /// It has exited, and nobody was there to hear whether it said so.
    Closed,
    /// It ended without a word.
    Died,
    Panicked,
    Silent,
    /// It is alive for all that is known, but this other rank cannot reach it.
    CutOff(Rank),
}

/// A context's calls fail from one on. Those before it can still end well.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub context: ContextId,
    pub from_call: u64,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Cause {
    Lost(Rank, Loss),
    Unreachable {
        rank: Rank,
        from: Rank,
        reason: String,
    },
    Broken {
        rank: Rank,
        reason: String,
    },
    Aborted {
        rank: Rank,
        reason: String,
    },
    /// A message of `rank` waited in vain for one other rank, or for any.
    Unanswered {
        rank: Rank,
        by: Option<Rank>,
        waited: Duration,
    },
    Mismatch(Vec<(Rank, Signature)>),
    /// The text follows the rank's name.
    Disagreement(Rank, String),
    /// The call made no progress for `waited`, with these ranks in it.
    Stalled {
        present: Vec<Rank>,
        waited: Duration,
    },
}
