//! From variables, launchers and stores to a table of the job's processes and their addresses.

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
mod newcomer;
mod notes;
mod options;
mod probing;
mod reach;
mod rendezvous;
mod root;
mod search;
mod sites;
mod wait_list;

pub(crate) use agent::Agent;
pub(crate) use environment::{DEFAULT_PORT, Environment, FOR_EVER, Settings};
pub(crate) use interface::all as all_addresses;
pub(crate) use invitation::{Invitation, Place, Progress, RootAddress};
pub(crate) use message::{
    AddressTable, Ailment, Applicant, Hello, LinkRequest, Offer, Peer, Purpose, Refusal, Reply,
    RoundTrips,
};
pub(crate) use newcomer::Newcomer;
pub(crate) use notes::{Charge, Note};
pub use options::Options;
pub(crate) use rendezvous::Formed;
#[cfg(any(test, fuzzing))]
pub(crate) use root::Root;
pub(crate) use wait_list::{WaitList, Waiting};
