//! Finds this machine's address for an interface's name, an address or a CIDR block.

use crate::{error::listed, topology::is_own_address};
use if_addrs::Interface;
use ipnet::IpNet;
use std::net::{IpAddr, SocketAddr, UdpSocket};

const MAX_CARDS: usize = 32;

/// This machine's addresses: loopback, the one that routes outwards, the others, and link-local ones last.
pub(crate) fn all() -> Vec<IpAddr> {
    // This address is one kept for documentation.
    let outward = source_for(([192, 0, 2, 1], 9).into());
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|interface| !interface.is_loopback() && !needs_zone(interface));
    interfaces.sort_by_key(|interface| {
        (outward != Some(interface.ip()), interface.is_link_local(), interface.ip().is_ipv6())
    });
    let loopback = IpAddr::from([127, 0, 0, 1]);
    [loopback].into_iter().chain(interfaces.iter().map(Interface::ip)).collect()
}

/// The address from which this machine would call `target`.
pub(super) fn source_for(target: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if target.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    // Connecting a datagram socket sends nothing.
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

fn needs_zone(interface: &Interface) -> bool {
    interface.ip().is_ipv6() && interface.is_link_local()
}

/// The address of each card in a list with commas. Fails with what would have been understood.
pub(crate) fn find_each(list: &str) -> Result<Vec<IpAddr>, String> {
    let entries: Vec<_> = list.split(',').map(str::trim).collect();
    if entries.len() > MAX_CARDS {
        return Err(format!("at most {MAX_CARDS} cards, and not {}", entries.len()));
    }
    let mut addresses = Vec::new();
    for entry in &entries {
        let in_list = |expected| {
            if entries.len() > 1 { format!("{entry:?} to be {expected}") } else { expected }
        };
        let address = find(entry).map_err(in_list)?;
        if let Some(first) = addresses.iter().position(|&earlier| earlier == address) {
            return Err(format!(
                "each card once, but {:?} and {entry:?} are both {address}",
                entries[first]
            ));
        }
        addresses.push(address);
    }
    Ok(addresses)
}

fn find(text: &str) -> Result<IpAddr, String> {
    let literal = text.trim_matches(['[', ']']).parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    if let Some(ip) = literal.filter(|&ip| is_own_address(ip)) {
        return Ok(ip);
    }
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|interface| !needs_zone(interface));
    interfaces.sort_by_key(|interface| interface.ip().is_ipv6());
    let block = text.parse::<IpNet>().ok();
    let found = interfaces
        .iter()
        .find(|i| i.name == text || block.is_some_and(|block| block.contains(&i.ip())));
    found.map(|interface| interface.ip()).ok_or_else(|| {
        let known =
            interfaces.iter().map(|interface| format!("{} ({})", interface.name, interface.ip()));
        format!("an interface, address or CIDR block of this machine, which has {}", listed(known))
    })
}
