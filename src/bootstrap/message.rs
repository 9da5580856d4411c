//! What processes say when they call each other. Any change here needs a new version in
//! `net/handshake.rs`.

use super::machine::Machine;
use crate::{
    error::{Error, ErrorKind},
    net::set_zone,
    observe::Figures,
    topology::{Endpoint, ProcessId, Rank},
};
use serde::{Deserialize, Serialize};
use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

/// What a connection is for: its first message, once it has proved the token.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Hello {
    Join(Box<Applicant>),
    Member {
        job: u64,
        process: ProcessId,
        purpose: Purpose,
    },
    /// A newcomer asks for a place in the running job.
    Wait,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    /// Reports go one way, and directives the other.
    Follow,
    /// The same, from a leader that cannot be called.
    Lead,
    /// Carries the frames of every context, in both directions.
    Link(LinkRequest),
    /// Carries more of the caller's frames, for this generation of a link, between these cards.
    Flow { generation: u64, card: usize },
    /// Only tests whether this pair of cards can carry flows again.
    CardTest(usize),
    /// Fetches the node's shared memory.
    Memory,
    /// Asks what the other process is waiting for.
    Inquiry,
    /// Only tests whether the other process is still in the job.
    Ping,
    /// Asks for the other process's waits and traffic.
    Figures,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LinkRequest {
    pub generation: u64,
    /// The caller's present generation, or 0.
    pub replaces: u64,
    /// The pair of cards that the connection joins.
    pub card: usize,
    /// What the caller has found wrong with that generation.
    pub ailment: Option<Ailment>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Ailment {
    Reset,
    /// Of a flow between these cards.
    Silence {
        card: usize,
    },
}

/// The answer to a [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Welcome,
    AddressTable(AddressTable),
    /// Comes before the table. The applicant answers which of these is nearest, and how near.
    Measure(Probe),
    /// The same. The applicant answers with the places of those that it cannot connect to.
    Reach(Probe),
    /// The caller should try again.
    Busy,
    /// The called process has given the caller up.
    GivenUp,
    /// The called process has no descriptor to keep the connection with.
    OutOfFiles,
    /// The answer to an inquiry, in words that follow the process's name.
    Waiting(Option<String>),
    /// The job that holds this port is ending, or the called process is not its rank 0.
    Later,
    Refused(Refusal),
    Figures(Figures),
    /// To a newcomer, as often as it answers with `()`. It could also ask at these nodes.
    KeepWaiting(Vec<SocketAddr>),
    /// To a newcomer. The connection then stays open until the members have grown, or have given that up.
    Offer(Box<Offer>),
    /// To a newcomer, from a job that has not said that it takes any.
    NotElastic,
}

/// A place in the larger job that a running job's members are about to form.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub rank: Rank,
    pub world_size: usize,
    /// Tells this try at growing from any other.
    pub identity: String,
    /// Where its rank 0 listens: the addresses, best first, and the port.
    pub addresses: Vec<IpAddr>,
    pub port: u16,
    /// Rank 0's address in the running job, which shows the network to take.
    pub network: IpAddr,
    /// How long the members will wait.
    pub patience: Duration,
    /// The running job's settings, so that a newcomer needs only the token. The wire formats are places in
    /// `Wire::ALL`.
    pub wires: [usize; 2],
    pub job_port: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Probe {
    pub targets: Vec<SocketAddr>,
    /// How long to wait for each connection.
    pub patience: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// The caller belongs to another job, which is no reason for this one to stop.
    Stranger(String),
    /// This rank's idea of the job differs, so nobody can go on.
    Conflict(Rank, String),
    /// This rank's system denies it something that it needs, so nobody can go on.
    Unable(Rank, String),
    Missing(Vec<Rank>, String),
    /// Neither of these can call the other.
    Unreachable([Rank; 2], String),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Stranger(text) => Self::join(text),
            Refusal::Conflict(rank, text) => Self::new(ErrorKind::Join, vec![rank.0], text),
            Refusal::Unable(rank, text) => Self::new(ErrorKind::System, vec![rank.0], text),
            Refusal::Unreachable(ranks, text) => {
                Self::new(ErrorKind::Join, ranks.map(|rank| rank.0).into(), text)
            }
            Refusal::Missing(ranks, text) => {
                Self::new(ErrorKind::Timeout, ranks.iter().map(|rank| rank.0).collect(), text)
            }
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Applicant {
    /// The launcher's name for this try at this job.
    pub identity: String,
    pub rank: Rank,
    pub world_size: usize,
    /// Empty where ranks know only the address of rank 0.
    pub endpoints: Vec<Endpoint>,
    pub address: SocketAddr,
    /// Whether `address` is a guess, to be replaced by the one at which other machines found rank 0.
    pub provisional: bool,
    pub inner_address: Option<SocketAddr>,
    /// Where it listens on its other cards.
    pub more_cards: Vec<SocketAddr>,
    pub site: Option<String>,
    /// To rank 0.
    pub round_trip: Duration,
    /// The address at which it has called rank 0.
    pub called: Option<SocketAddr>,
    pub machine: Machine,
    /// It is random, so it also tells this application from the process's others.
    pub unix_name: u64,
    /// How much longer it will wait.
    pub patience: Duration,
    /// If so, it calls only to tell the others.
    pub is_out_of_files: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AddressTable {
    pub job: u64,
    /// By process.
    pub peers: Vec<Peer>,
    pub peer_timeout: Duration,
    pub round_trips: RoundTrips,
}

/// What is usual between the nodes of a site, and the longest between sites.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RoundTrips {
    pub inside: Duration,
    pub between: Duration,
}

/// Where a process is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub address: SocketAddr,
    pub more_cards: Vec<SocketAddr>,
    /// Where its own machine reaches it, if `address` is a public one that no interface has.
    pub inner_address: Option<SocketAddr>,
    /// Whether rank 0 could not connect to it, as when it is behind NAT. It then makes its connections itself.
    pub is_hidden: bool,
    /// The nodes that could not call its node, though it could call them.
    pub blocked_callers: Vec<IpAddr>,
    /// For rank 0, another address at which ranks have reached it, if its own is only a guess.
    pub forwarded_from: Option<SocketAddr>,
    /// Sites are numbered in the order of their first ranks.
    pub site: usize,
    /// Ranks with the same IP address and the same domain share memory.
    pub memory_domain: u64,
    /// On its machine.
    pub cores_per_rank: f32,
    pub unix_name: u64,
}

impl Peer {
    /// A process that has its machine to itself.
    pub(crate) fn at(address: SocketAddr) -> Self {
        Self {
            address,
            more_cards: Vec::new(),
            inner_address: None,
            is_hidden: false,
            blocked_callers: Vec::new(),
            forwarded_from: None,
            site: 0,
            memory_domain: 0,
            cores_per_rank: 1.0,
            unix_name: 0,
        }
    }

    /// See [`set_zone`].
    pub(super) fn set_zone(&mut self, zone: u32) {
        set_zone(&mut self.address, zone);
    }

    /// Whether this is the place that was given for that very application.
    pub(crate) fn is_from(&self, applicant: &Applicant) -> bool {
        self.unix_name == applicant.unix_name
    }

    pub(crate) fn is_reached_from(&self, other: &Self) -> bool {
        let caller = other.address.ip();
        caller == self.address.ip() || !self.is_hidden && !self.blocked_callers.contains(&caller)
    }

    /// The address at which `caller` should call this process's card.
    pub(crate) fn card_for(&self, caller: &Self, number: usize) -> SocketAddr {
        let is_inside =
            number.is_multiple_of(self.card_count()) && self.memory_key() == caller.memory_key();
        self.inner_address.filter(|_| is_inside).unwrap_or(self.card(number))
    }

    pub(crate) fn card_count(&self) -> usize {
        1 + self.more_cards.len()
    }

    /// Past its last card, the numbers start again.
    pub(crate) fn card(&self, number: usize) -> SocketAddr {
        (number % self.card_count())
            .checked_sub(1)
            .map_or(self.address, |index| self.more_cards[index])
    }

    /// Equal for the ranks that share memory.
    pub(crate) fn memory_key(&self) -> impl Eq + std::hash::Hash + use<> {
        (self.address.ip(), self.memory_domain)
    }
}
