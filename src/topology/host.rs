//! A host's name or address, and what it resolves to.

use serde::{Deserialize, Serialize};
use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
};

/// It is well-formed, and in lower case. An IPv6 address may have an interface, as in `fe80::1%eth0`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Host(String);

/// All of 127.0.0.0/8 is local though no interface lists it, so the kernel is asked.
pub(crate) fn is_own_address(ip: IpAddr) -> bool {
    !ip.is_unspecified() && UdpSocket::bind((ip, 0)).is_ok()
}

fn is_name(text: &str) -> bool {
    (1..=253).contains(&text.len())
        && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
}

impl Host {
    pub(crate) fn localhost() -> Self {
        Self("localhost".into())
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Some((address, interface)) = bare.split_once('%') {
            let address = address.parse::<Ipv6Addr>().ok().filter(|_| is_name(interface))?;
            return Some(Self(format!("{address}%{interface}")));
        }
        let is_name = is_name(text) && text.bytes().any(|c| c.is_ascii_alphabetic());
        (is_name || bare.parse::<IpAddr>().is_ok()).then(|| Self(bare.to_ascii_lowercase()))
    }

    /// Reads `host` or `host:port`.
    pub(crate) fn parse_with_port(text: &str) -> Option<(Self, Option<u16>)> {
        if let Some(host) = Self::parse(text) {
            return Some((host, None));
        }
        let (host, port) = text.rsplit_once(':')?;
        Some((Self::parse(host)?, Some(port.parse().ok().filter(|&port| port != 0)?)))
    }

    /// Whether it is written as an IP address, and so needs no resolver.
    pub(crate) fn is_address(&self) -> bool {
        self.0.contains(':') || self.0.parse::<IpAddr>().is_ok()
    }

    /// At least one, each with the port 0. IPv4 comes first, and `localhost` is only 127.0.0.1, so that
    /// the ranks of a machine are one node.
    pub(crate) fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let own_name = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        let found = match (self.0.as_str(), 0).to_socket_addrs() {
            Err(_) if own_name == self.0 => return Ok(vec![(Ipv4Addr::LOCALHOST, 0).into()]),
            found => found?,
        };
        let mut found: Vec<_> = found.collect();
        for address in &mut found {
            address.set_ip(address.ip().to_canonical());
        }
        found.sort_by_key(SocketAddr::is_ipv6);
        let mut addresses = Vec::<SocketAddr>::new();
        for address in found {
            let is_same = |known: &SocketAddr| {
                *known == address || known.ip().is_loopback() && address.ip().is_loopback()
            };
            if !addresses.iter().any(is_same) {
                addresses.push(address);
            }
        }
        if addresses.is_empty() {
            return Err(io::Error::other("it has no address"));
        }
        Ok(addresses)
    }

    /// Of several addresses, one of this machine's comes first: a rank can listen at no other.
    pub(crate) fn resolve(&self) -> io::Result<IpAddr> {
        let addresses: Vec<_> = self.addresses()?.iter().map(SocketAddr::ip).collect();
        let own = addresses.iter().find(|&&ip| addresses.len() > 1 && is_own_address(ip));
        Ok(*own.unwrap_or(&addresses[0]))
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self(ip.to_string())
    }
}

/// As it is written before a port.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.0.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{open}{}{close}", self.0.escape_debug())
    }
}
