//! From variables, launchers and stores to a table of the job's processes and their addresses.

mod accusation;
mod agent;
mod application;
mod candidates;
mod environment;
mod interface;
mod invitation;
mod launchers;
mod listening;
mod log;
mod machine;
mod message;
mod neighbours;
mod options;
mod probing;
mod reach;
mod rendezvous;
mod root;
mod search;
mod sites;

pub(crate) use accusation::Charge;
pub(crate) use agent::Agent;
pub(crate) use environment::{Environment, FOR_EVER};
pub(crate) use interface::all as all_addresses;
pub(crate) use invitation::{Invitation, Place, Progress, RootAddress};
pub(crate) use message::{
    AddressTable, Ailment, Applicant, Hello, LinkRequest, Peer, Purpose, Refusal, Reply, RoundTrips,
};
pub use options::Options;
pub(crate) use rendezvous::Formed;
#[cfg(any(test, fuzzing))]
pub(crate) use root::Root;
