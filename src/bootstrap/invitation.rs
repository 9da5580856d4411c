//! What a rank knows before it joins.

use super::Agent;
use crate::{
    net::Token,
    topology::{Endpoint, Host, Rank},
};
use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

pub(crate) struct Invitation {
    pub identity: String,
    pub token: Token,
    pub rank: Rank,
    pub world_size: usize,
    pub root_address: RootAddress,
    /// The address to listen at and to advertise, if the user chose one.
    pub interface: Option<IpAddr>,
    /// The address to advertise in its place, which no interface needs to have.
    pub public_address: Option<IpAddr>,
    /// Where to listen, if not on any free port.
    pub ports: Option<RangeInclusive<u16>>,
    /// The addresses of the other cards that carry data.
    pub more_cards: Vec<IpAddr>,
    pub site: Option<String>,
    pub timeout: Duration,
    pub peer_timeout: Duration,
    pub agent: Option<Agent>,
}

/// A process's place in the job that it is about to join.
pub(crate) struct Place {
    pub rank: Rank,
    pub world_size: usize,
    pub root_address: RootAddress,
    /// Tells this job from others that might use its port. Every node must give the same.
    pub identity: String,
}

pub(crate) enum RootAddress {
    /// Every rank's endpoint is known.
    Listed(Vec<Endpoint>),
    /// Rank 0 is on one of these hosts, most likely the first, and takes the first free of these ports.
    Master { hosts: Vec<Host>, ports: Vec<u16> },
    /// Rank 0 listens where it can, and has told the others its port and its addresses, best first.
    Published {
        addresses: Vec<IpAddr>,
        port: u16,
        /// The hosts that the user has named, which show the network that they want.
        named: Vec<Host>,
    },
}

/// How far a join has come.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Progress {
    /// This rank listens on this port.
    Listening(u16),
    /// It has no connection to rank 0.
    Searching,
    /// It has one, and waits for the other ranks.
    Connected,
}
