//! What a rank knows before it joins.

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
}

pub(crate) enum RootAddress {
    /// Every rank's endpoint is known.
    Listed(Vec<Endpoint>),
    /// Only rank 0's is.
    Master(Host, u16),
    /// Rank 0 listens where it can, and has told the others its port and its addresses, best first.
    Published(Vec<IpAddr>, u16),
}
