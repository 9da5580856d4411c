//! Opens a rank's listeners, and decides which addresses it advertises.

use super::invitation::{Invitation, RootAddress};
use crate::{
    error::{Error, Result},
    limits::is_out_of_files,
    net::{Socket, random},
};
use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

pub(super) struct Listener {
    pub socket: Socket,
    /// To advertise.
    pub address: SocketAddr,
    /// Whether that is only a guess.
    pub is_provisional: bool,
    /// Where it really listens, if the first is a public address.
    pub inner_address: Option<SocketAddr>,
}

impl Invitation {
    pub(super) fn listen(&self) -> Result<Listener> {
        let unspecified = Ipv4Addr::UNSPECIFIED.into();
        let (known, guess, ports, anywhere) = match &self.root_address {
            RootAddress::Listed(list) => {
                let own = &list[self.rank.0];
                // A list may give the public address itself.
                let is_foreign = own.hides_its_address() || self.public_address.is_some();
                let known = if is_foreign { self.interface } else { Some(own.address.ip()) };
                (known, own.address.ip(), &[own.address.port()][..], own.hides_its_address())
            }
            RootAddress::Master { hosts, ports } if self.rank.0 == 0 => {
                let private = self
                    .interface
                    .is_some_and(|ip| ip.is_loopback() && hosts[0].resolve().ok() == Some(ip));
                (self.interface, unspecified, &ports[..], !private)
            }
            _ => (self.interface, unspecified, &[][..], false),
        };
        let is_bound = !anywhere && known.is_some();
        let advertised = self.public_address.or(known);
        let listener = self.listen_at(known.unwrap_or(guess), ports, is_bound)?;
        let port = listener.address.port();
        let inner = known.filter(|_| is_bound).unwrap_or(Ipv4Addr::LOCALHOST.into());
        Ok(Listener {
            address: SocketAddr::new(advertised.unwrap_or(guess), port),
            inner_address: self.public_address.map(|_| SocketAddr::new(inner, port)),
            is_provisional: advertised.is_none(),
            ..listener
        })
    }

    pub(super) fn listen_on_card(&self, card: IpAddr) -> Result<Listener> {
        self.listen_at(card, &[], true)
    }

    /// On the first free of `ports`, or without any, on whichever is allowed. On every address of the
    /// machine, unless it `is_bound`.
    fn listen_at(&self, ip: IpAddr, ports: &[u16], is_bound: bool) -> Result<Listener> {
        let tries = if ports.is_empty() { self.allowed_ports() } else { ports.to_vec() };
        let mut address = SocketAddr::new(ip, 0);
        let mut last_cause = io::ErrorKind::AddrInUse.into();
        for port in tries {
            address.set_port(port);
            let listened = if is_bound {
                Socket::listen(&address.into())
            } else {
                Socket::listen_anywhere(port)
            };
            match listened {
                Ok(socket) => {
                    address.set_port(socket.local_address().map_or(port, |bound| bound.port()));
                    return Ok(Listener {
                        socket,
                        address,
                        is_provisional: false,
                        inner_address: None,
                    });
                }
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => last_cause = cause,
                Err(cause) => return Err(self.cannot_listen(address, &cause)),
            }
        }
        match &self.ports {
            Some(range) if ports.is_empty() => Err(Error::join(format!(
                "{} cannot listen: every port from {} to {} (TIERCE_PORTS) is busy: a node needs one \
                 for each card of each rank",
                self.rank,
                range.start(),
                range.end()
            ))),
            _ => Err(self.cannot_listen(address, &last_cause)),
        }
    }

    /// In the order in which to try them. Port 0 lets the kernel choose.
    fn allowed_ports(&self) -> Vec<u16> {
        let Some(range) = self.ports.clone() else { return vec![0] };
        let mut ports = Vec::from_iter(range);
        // Ranks that start together would otherwise all try the same ports.
        let start = random() as usize % ports.len();
        ports.rotate_left(start);
        // Another of the node's ranks may be about to answer newcomers there.
        ports.sort_by_key(|&port| port == self.wait_list.port);
        // Rank 0 may be about to listen on this node.
        if let RootAddress::Master { ports: of_root, .. } = &self.root_address {
            ports.sort_by_key(|port| of_root.iter().rev().position(|other| other == port));
        }
        ports
    }

    fn cannot_listen(&self, address: SocketAddr, cause: &io::Error) -> Error {
        let advice = match cause.kind() {
            io::ErrorKind::AddrInUse => {
                ": the port is busy, with another job, a rank left from an earlier try, or another \
                 live context in this process"
            }
            io::ErrorKind::AddrNotAvailable => {
                ": that is no address of this machine: if others reach it there, set TIERCE_ADDRESS to it"
            }
            _ if is_out_of_files(cause) => ": raise `ulimit -n`",
            _ => "",
        };
        Error::join(format!("{} cannot listen on {address}: {cause}{advice}", self.rank))
    }
}
