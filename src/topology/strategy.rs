//! The list of a job's endpoints, checked and resolved.

use super::{Host, Layout, MAX_RANKS, Rank};
use crate::error::{Error, Result, listed};
use serde::{Deserialize, Serialize};
use std::{
    collections::HashMap,
    fmt,
    net::{IpAddr, SocketAddr},
};

/// Who takes part in a job, and which of them this process is.
///
/// An endpoint is the `host:port` at which a rank listens, and its place in the list is its rank.
/// Endpoints with the same IP address form a node.
///
/// ```
/// let endpoints = ["10.0.0.1:7000", "10.0.0.2:7000", "10.0.0.1:7001"].map(String::from);
/// let strategy = tierce::ParallelStrategy::new(&endpoints, "10.0.0.1:7001")?;
/// assert_eq!((strategy.rank(), strategy.local_rank(), strategy.node_count()), (2, 1, 2));
/// # Ok::<(), tierce::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ParallelStrategy {
    pub(crate) endpoints: Vec<Endpoint>,
    rank: Rank,
    layout: Layout,
}

impl ParallelStrategy {
    /// Resolves the endpoints, and finds `current_endpoint` among them.
    ///
    /// # Errors
    /// If an endpoint is malformed, does not resolve, is unspecified (`0.0.0.0`, `::`) or is listed
    /// twice, or the current one is not listed.
    pub fn new(endpoints: &[String], current_endpoint: &str) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&endpoints.len()) {
            let count = endpoints.len();
            return Err(Error::invalid(format!(
                "the list has {count} endpoints: expected 1 to {MAX_RANKS}"
            )));
        }
        let mut known = HashMap::new();
        let mut ranks = HashMap::new();
        let mut resolved = Vec::new();
        for (rank, text) in endpoints.iter().enumerate() {
            let endpoint = Endpoint::resolve(text, &mut known)?;
            if let Some(first) = ranks.insert(endpoint.address, rank) {
                return Err(Error::invalid(format!(
                    "endpoint {endpoint} is listed twice, as rank {first} ({:?}) and as rank \
                     {rank} ({text:?}): each rank needs a port of its own",
                    endpoints[first]
                )));
            }
            resolved.push(endpoint);
        }
        let current = Endpoint::resolve(current_endpoint, &mut known)?;
        let Some(&rank) = ranks.get(&current.address) else {
            return Err(Error::invalid(format!(
                "the current endpoint {current_endpoint:?} is not in the list: expected one of {}",
                listed(&resolved)
            )));
        };
        let layout = Layout::by_key(resolved.iter().map(|endpoint| endpoint.address.ip()));
        Ok(Self { endpoints: resolved, rank: Rank(rank), layout })
    }

    /// The current endpoint's place in the list.
    pub fn rank(&self) -> usize {
        self.rank.0
    }

    /// The number of endpoints.
    pub fn world_size(&self) -> usize {
        self.endpoints.len()
    }

    /// The current endpoint's place among those with its IP address.
    pub fn local_rank(&self) -> usize {
        self.layout.local_rank(self.rank).0
    }

    /// The number of distinct IP addresses.
    pub fn node_count(&self) -> usize {
        self.layout.node_count()
    }
}

/// One entry of the list, as it was written and as it resolves here.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    pub host: Host,
    pub address: SocketAddr,
}

impl Endpoint {
    fn resolve(text: &str, known: &mut HashMap<Host, IpAddr>) -> Result<Self> {
        let parsed = text.trim().rsplit_once(':').and_then(|(host, port)| {
            let ambiguous = host.contains(':') && !host.starts_with('[');
            Some((Host::parse(host)?, port.parse().ok().filter(|&port| port != 0 && !ambiguous)?))
        });
        let Some((host, port)) = parsed else {
            return Err(Error::invalid(format!(
                "bad endpoint {text:?}: expected host:port with a port from 1 to 65535, such as \
                 10.0.0.1:7000 or [fd00::1]:7000"
            )));
        };
        let ip =
            known.get(&host).map_or_else(|| host.resolve(), |&ip| Ok(ip)).map_err(|cause| {
                Error::invalid(format!("the host of endpoint {text:?} does not resolve: {cause}"))
            })?;
        if ip.is_unspecified() {
            return Err(Error::invalid(format!(
                "endpoint {text:?} has the unspecified address {ip}: expected the address at which \
                 the other ranks reach it"
            )));
        }
        if matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
            return Err(Error::invalid(format!(
                "endpoint {text:?} has the link-local address {ip}, which a list cannot use: expected \
                 another address, or MASTER_ADDR in place of the list"
            )));
        }
        known.insert(host.clone(), ip);
        Ok(Self { host, address: SocketAddr::new(ip, port) })
    }

    /// Whether this is a host's own name, which often resolves to loopback on that host alone.
    pub(crate) fn hides_its_address(&self) -> bool {
        let literal = self.host == Host::localhost() || self.host.is_address();
        self.address.ip().is_loopback() && !literal
    }

    /// Whether two ranks mean the same by these, though their resolvers may differ.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self.address.port() == other.address.port()
            && (self.address == other.address || self.host == other.host)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.address.port())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strategy(list: &str, current: &str) -> Result<ParallelStrategy> {
        ParallelStrategy::new(
            &list.split_terminator(',').map(String::from).collect::<Vec<_>>(),
            current,
        )
    }

    #[test]
    fn spellings_of_one_address_are_one_node() {
        let list = "LocalHost:1,[::1]:1, 127.0.0.1:2\r\n,[::ffff:127.0.0.1]:3,[0::1]:2";
        let found = strategy(list, "localhost:3").unwrap();
        assert_eq!((found.rank(), found.local_rank(), found.node_count()), (3, 2, 2));
    }

    #[test]
    fn a_bad_list_is_refused_by_name() {
        for (list, current, expected) in [
            ("", "127.0.0.1:1", "has 0 endpoints"),
            ("127.0.0.1", "127.0.0.1:1", "\"127.0.0.1\": expected host:port"),
            ("127.0.0.1:0", "127.0.0.1:0", "\"127.0.0.1:0\": expected"),
            ("127.0.0.1:65536", "127.0.0.1:1", "\"127.0.0.1:65536\": expected"),
            ("127.0.0.256:1", "127.0.0.1:1", "\"127.0.0.256:1\": expected"),
            ("::1:5", "[::1]:5", "\"::1:5\": expected"),
            ("a\nb:5", "127.0.0.1:1", "\"a\\nb:5\": expected"),
            ("0.0.0.0:1", "0.0.0.0:1", "\"0.0.0.0:1\" has the unspecified address"),
            ("[::]:1", "[::]:1", "\"[::]:1\" has the unspecified address"),
            ("[::ffff:0.0.0.0]:1", "127.0.0.1:1", "has the unspecified address 0.0.0.0"),
            ("localhost:1,127.0.0.1:1", "localhost:1", "127.0.0.1:1 is listed twice"),
            ("127.0.0.1:1", "127.0.0.1:2", "\"127.0.0.1:2\" is not in the list"),
        ] {
            let message = strategy(list, current).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
