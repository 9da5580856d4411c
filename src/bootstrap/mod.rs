//! From variables, launchers and stores to a table of the job's processes and their addresses.

mod environment;
mod interface;
mod invitation;
mod launchers;
mod listening;
mod log;
mod machine;
mod message;
mod options;
mod probing;
mod reach;
mod rendezvous;
mod root;
mod sites;

pub(crate) use environment::{Environment, FOR_EVER};
pub(crate) use interface::all as all_addresses;
pub(crate) use invitation::{Invitation, RootAddress};
pub(crate) use message::{
    AddressTable, Ailment, Applicant, Hello, LinkRequest, Peer, Purpose, Refusal, Reply, RoundTrips,
};
pub use options::Options;
pub(crate) use rendezvous::Formed;
#[cfg(any(test, fuzzing))]
pub(crate) use root::Root;
