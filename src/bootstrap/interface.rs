//! Finds this machine's address for an interface's name, an address or a CIDR block.

use crate::error::listed;
use ipnet::IpNet;
use std::net::{IpAddr, UdpSocket};

const MAX_CARDS: usize = 32;

/// This machine's addresses: loopback, the one that routes outwards, and then the others.
pub(crate) fn all() -> Vec<IpAddr> {
    // Connecting a datagram socket sends nothing. The address is one kept for documentation.
    let outward = UdpSocket::bind("0.0.0.0:0").and_then(|socket| {
        socket.connect("192.0.2.1:9")?;
        Ok(socket.local_addr()?.ip())
    });
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|interface| !interface.is_loopback() && !interface.is_link_local());
    let mut addresses: Vec<_> = interfaces.iter().map(if_addrs::Interface::ip).collect();
    addresses.sort_by_key(|ip| (outward.as_ref().ok() != Some(ip), ip.is_ipv6()));
    addresses.insert(0, [127, 0, 0, 1].into());
    addresses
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
    // All of 127.0.0.0/8 is local though no interface lists it, so the kernel is asked.
    let literal = text.trim_matches(['[', ']']).parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    if let Some(ip) = literal.filter(|&ip| !ip.is_unspecified() && UdpSocket::bind((ip, 0)).is_ok())
    {
        return Ok(ip);
    }
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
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
