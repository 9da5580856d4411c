//! What a rank knows before it joins.

use super::{Agent, Environment, Offer, Settings, WaitList};
use crate::{
    net::Token,
    topology::{Endpoint, Host, Rank},
};
use std::{net::IpAddr, ops::RangeInclusive, sync::Arc, time::Duration};

#[derive(Clone)]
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
    /// Whether the members of a running job are forming this one.
    pub is_growth: bool,
    /// It is shared with the jobs that this one grows into.
    pub wait_list: Arc<WaitList>,
}

impl Invitation {
    /// `job_port` is where the job's nodes will answer newcomers, if it is elastic.
    pub fn new(
        place: Place,
        settings: &Settings,
        environment: &Environment,
        job_port: u16,
    ) -> Self {
        let Place { rank, world_size, root_address, identity } = place;
        Self {
            identity,
            token: Token::new(&settings.token, settings.encrypts),
            rank,
            world_size,
            root_address,
            interface: settings.cards.first().copied(),
            public_address: settings.address,
            ports: settings.ports.clone(),
            more_cards: settings.cards.iter().skip(1).copied().collect(),
            site: settings.site.clone(),
            timeout: settings.timeout,
            peer_timeout: settings.peer_timeout,
            agent: Agent::find(environment),
            is_growth: false,
            wait_list: WaitList::new(job_port),
        }
    }

    /// For the place that `offer` gives, with this process's own settings.
    pub fn accepting(&self, offer: &Offer) -> Self {
        Self {
            identity: offer.identity.clone(),
            rank: offer.rank,
            world_size: offer.world_size,
            root_address: RootAddress::Published {
                addresses: offer.addresses.clone(),
                port: offer.port,
                named: vec![offer.network.into()],
            },
            timeout: offer.patience,
            is_growth: true,
            ..self.clone()
        }
    }
}

/// A process's place in the job that it is about to join.
pub(crate) struct Place {
    pub rank: Rank,
    pub world_size: usize,
    pub root_address: RootAddress,
    /// Tells this job from others that might use its port. Every node must give the same.
    pub identity: String,
}

#[derive(Clone)]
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
    /// It has one, or is rank 0, and waits for the other ranks.
    Connected,
}
