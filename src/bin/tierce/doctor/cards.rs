//! A node's network cards, and those that a job could use as well.

use if_addrs::{IfAddr, Interface};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt, net::IpAddr};

#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    name: String,
    /// Its address, with the length of its network's prefix.
    address: IpNet,
    mtu: Option<u32>,
    rated_mbit: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Cards {
    pub used: Vec<Card>,
    /// Those that are up, and carry none of the job's data.
    pub idle: Vec<Card>,
}

impl Card {
    fn of(interface: &Interface) -> Self {
        let prefix = match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let number = |file| {
            let path = format!("/sys/class/net/{}/{file}", interface.name);
            std::fs::read_to_string(path).ok()?.trim().parse().ok()
        };
        Self {
            name: interface.name.clone(),
            address: IpNet::new(interface.ip(), prefix).unwrap_or(interface.ip().into()),
            mtu: number("mtu"),
            rated_mbit: number("speed"),
        }
    }

    fn network(&self) -> IpNet {
        self.address.trunc()
    }
}

impl Cards {
    /// Of this machine, where the job uses these addresses.
    pub fn here(addresses: &[IpAddr]) -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let card_at = |&address: &IpAddr| {
            let holds = |interface: &&Interface| {
                interface.ip() == address || interface.is_loopback() && address.is_loopback()
            };
            interfaces.iter().find(holds).map(Card::of)
        };
        let used: Vec<_> = addresses.iter().filter_map(card_at).collect();
        let is_idle = |interface: &&Interface| {
            let is_used = used.iter().any(|card| card.name == interface.name);
            interface.is_oper_up()
                && !(is_used || interface.is_loopback() || interface.is_link_local())
        };
        let idle = interfaces.iter().filter(is_idle).map(Card::of).collect();
        Self { used, idle }
    }
}

/// A value of `TIERCE_IFACE` that adds the networks on which every node has an idle card, if there are
/// any. Nodes that have one address there, as on a container bridge, share no network.
pub fn better_list(nodes: &[&Cards]) -> Option<String> {
    let first = nodes.first().filter(|_| nodes.len() > 1)?;
    let used =
        (0..first.used.len()).map(|index| nodes.iter().map(|node| node.used.get(index)).collect());
    let mut columns: Vec<Vec<&Card>> = used.collect::<Option<_>>()?;
    let used_count = columns.len();
    for card in &first.idle {
        let on_network = nodes
            .iter()
            .filter_map(|node| node.idle.iter().find(|other| other.network() == card.network()));
        let column: Vec<_> = on_network.collect();
        let addresses: BTreeSet<_> = column.iter().map(|card| card.address).collect();
        let is_new = columns.iter().all(|listed| listed[0].name != card.name);
        if is_new && addresses.len() == nodes.len() {
            columns.push(column);
        }
    }
    let entry = |column: &Vec<&Card>| {
        let has_one_name = column.iter().all(|card| card.name == column[0].name);
        if has_one_name { column[0].name.clone() } else { column[0].network().to_string() }
    };
    (columns.len() > used_count).then(|| columns.iter().map(entry).collect::<Vec<_>>().join(","))
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.name.escape_debug(), self.address)?;
        if let Some(mtu) = self.mtu {
            write!(f, ", MTU {mtu}")?;
        }
        self.rated_mbit.map_or(Ok(()), |speed| write!(f, ", rated {speed} Mbit/s"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first card is in use.
    fn node(cards: &[(&str, &str)]) -> Cards {
        let card = |&(name, address): &(&str, &str)| Card {
            name: name.into(),
            address: address.parse().unwrap(),
            mtu: None,
            rated_mbit: None,
        };
        Cards { used: vec![card(&cards[0])], idle: cards[1..].iter().map(card).collect() }
    }

    #[test]
    fn only_a_network_that_all_nodes_share_is_suggested() {
        let bridge = ("docker0", "172.17.0.1/16");
        let a = node(&[
            ("eth0", "10.0.0.1/24"),
            bridge,
            ("eth1", "10.0.1.1/24"),
            ("eth2", "10.0.2.1/24"),
        ]);
        let b = node(&[("eth0", "10.0.0.2/24"), bridge, ("eth1", "10.0.1.2/24")]);
        let c = node(&[("eth0", "10.0.0.3/24"), ("ens5", "10.0.1.3/24")]);
        let d = node(&[("eth0", "10.0.0.4/24"), bridge]);
        assert_eq!(better_list(&[&a, &b]).unwrap(), "eth0,eth1");
        assert_eq!(better_list(&[&a, &b, &c]).unwrap(), "eth0,10.0.1.0/24");
        assert_eq!(better_list(&[&a, &b, &d]), None);
        assert_eq!(better_list(&[&a]), None);
    }
}
