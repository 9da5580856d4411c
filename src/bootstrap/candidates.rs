//! The addresses at which rank 0 might be, best first.

use super::{interface::source_for, invitation::RootAddress};
use crate::topology::Host;
use std::{collections::HashMap, io, net::SocketAddr, time::Duration};
use tokio::{task::spawn_blocking, time::timeout};

/// Where rank 0 may be on any of a list of hosts, each round tries so many besides the first.
const OTHER_HOSTS_A_ROUND: usize = 8;
/// It is nearly always on the first, so the others are left alone for about half a second.
const ROUNDS_FOR_FIRST_HOST: usize = 12;
/// A name that only shows the network is given up after this long.
const HINT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub address: SocketAddr,
    pub likelihood: Likelihood,
    /// Whether it is on the network that the user has named, while other candidates are not.
    pub is_wanted: bool,
}

/// How likely it is that whoever answers at an address is this job's rank 0.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Likelihood {
    /// Rank 0 can be nowhere else.
    Certain,
    Likely,
    Possible,
}

pub(super) struct Candidates<'a> {
    root: &'a RootAddress,
    round: usize,
    /// The names that are looked up only once.
    known: HashMap<Host, Vec<SocketAddr>>,
}

impl<'a> Candidates<'a> {
    pub fn new(root: &'a RootAddress) -> Self {
        Self { root, round: 0, known: HashMap::new() }
    }

    /// Fails if there are none, since a name does not resolve.
    pub async fn next_round(&mut self) -> io::Result<Vec<Candidate>> {
        self.round += 1;
        match self.root {
            RootAddress::Listed(list) => {
                self.on_hosts(std::slice::from_ref(&list[0].host), &[list[0].address.port()]).await
            }
            RootAddress::Master { hosts, ports } => self.on_hosts(hosts, ports).await,
            RootAddress::Published { addresses, port, named } => {
                let published = addresses.iter().map(|&ip| SocketAddr::new(ip, *port));
                Ok(self.by_network(published.collect(), *port, named).await)
            }
        }
    }

    async fn on_hosts(&mut self, hosts: &[Host], ports: &[u16]) -> io::Result<Vec<Candidate>> {
        // A scheduler may create the name only when rank 0 starts, so it is looked up each time.
        let first = match look_up(&hosts[0]).await {
            Err(cause) if hosts.len() == 1 => return Err(cause),
            found => found.unwrap_or_default(),
        };
        let mut addresses = first.clone();
        if let Some(round) = self.round.checked_sub(ROUNDS_FOR_FIRST_HOST) {
            let others = hosts[1..].chunks(OTHER_HOSTS_A_ROUND).cycle().nth(round);
            for host in others.unwrap_or_default() {
                addresses.extend(self.look_up_once(host).await);
            }
        }
        let is_certain = hosts.len() == 1 && addresses.len() == 1 && ports.len() == 1;
        let mut candidates = Vec::new();
        for &port in ports {
            for &address in &addresses {
                let likelihood = if is_certain {
                    Likelihood::Certain
                } else if port == ports[0] && first.contains(&address) {
                    Likelihood::Likely
                } else {
                    Likelihood::Possible
                };
                let address = with_port(address, port);
                candidates.push(Candidate { address, likelihood, is_wanted: false });
            }
        }
        Ok(candidates)
    }

    /// Loopback comes first, since ranks that arrive by it take the address that the others have
    /// used. Then come the addresses that the user has named, and those on the same network.
    async fn by_network(
        &mut self,
        published: Vec<SocketAddr>,
        port: u16,
        named: &[Host],
    ) -> Vec<Candidate> {
        let (mut local, mut others): (Vec<_>, Vec<_>) =
            published.into_iter().partition(|address| address.ip().is_loopback());
        let mut wanted = Vec::new();
        // Without loopback, the list is the one address that rank 0 was told to use.
        let has_choice = !local.is_empty();
        for host in named.iter().filter(|_| has_choice) {
            let found = self.look_up_once(host).await;
            let found = found.into_iter().filter(|address| !address.ip().is_loopback());
            let found: Vec<_> = found.map(|address| with_port(address, port)).collect();
            wanted.extend(others.extract_if(.., |address| found.contains(address)));
            // Rank 0 cannot publish an IPv6 link-local address, since each machine has its own name
            // for the interface. Its own node must learn that name too, so it avoids loopback.
            if !found.is_empty() && found.iter().all(is_scoped) {
                wanted.extend(&found);
                local.clear();
            }
            let sources: Vec<_> = found.into_iter().filter_map(source_for).collect();
            let is_near =
                |to: &mut SocketAddr| source_for(*to).is_some_and(|s| sources.contains(&s));
            wanted.extend(others.extract_if(.., is_near));
        }
        let is_reached_from_outside = wanted.len() + others.len() > 0;
        let candidate = |&address: &SocketAddr| Candidate {
            address,
            likelihood: if address.ip().is_loopback() && is_reached_from_outside {
                Likelihood::Possible
            } else {
                Likelihood::Likely
            },
            is_wanted: wanted.contains(&address),
        };
        local.iter().chain(&wanted).chain(&others).map(candidate).collect()
    }

    async fn look_up_once(&mut self, host: &Host) -> Vec<SocketAddr> {
        if !self.known.contains_key(host) {
            let found = timeout(HINT_PATIENCE, look_up(host)).await.ok().and_then(Result::ok);
            self.known.insert(host.clone(), found.unwrap_or_default());
        }
        self.known[host].clone()
    }
}

/// A resolver can take many seconds, which the control thread must not wait for.
pub(super) async fn look_up(host: &Host) -> io::Result<Vec<SocketAddr>> {
    if host.is_address() {
        return host.addresses();
    }
    let host = host.clone();
    spawn_blocking(move || host.addresses()).await?
}

pub(super) fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn is_scoped(address: &SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(address) if address.scope_id() != 0)
}
