//! Opens a rank's listeners, and decides which addresses it advertises.

use super::invitation::{Invitation, RootAddress};
use crate::{
    error::{Error, Result},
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
        let (known, guess, port, anywhere) = match &self.root_address {
            RootAddress::Listed(list) => {
                let own = &list[self.rank.0];
                // A list may give the public address itself.
                let is_foreign = own.hides_its_address() || self.public_address.is_some();
                let known = if is_foreign { self.interface } else { Some(own.address.ip()) };
                (known, own.address.ip(), own.address.port(), own.hides_its_address())
            }
            RootAddress::Master(..) | RootAddress::Published(..) if self.rank.0 != 0 => {
                (self.interface, Ipv4Addr::UNSPECIFIED.into(), 0, false)
            }
            RootAddress::Published(..) => (self.interface, Ipv4Addr::UNSPECIFIED.into(), 0, false),
            RootAddress::Master(host, port) => {
                let private = self
                    .interface
                    .is_some_and(|ip| ip.is_loopback() && host.resolve().ok() == Some(ip));
                (self.interface, Ipv4Addr::UNSPECIFIED.into(), *port, !private)
            }
        };
        let is_bound = !anywhere && known.is_some();
        let advertised = self.public_address.or(known);
        let listener = self.listen_at(SocketAddr::new(known.unwrap_or(guess), port), is_bound)?;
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
        self.listen_at(SocketAddr::new(card, 0), true)
    }

    /// On every address of the machine, unless it `is_bound`. Port 0 stands for any that is allowed.
    fn listen_at(&self, mut address: SocketAddr, is_bound: bool) -> Result<Listener> {
        let listen = |port| {
            if is_bound {
                Socket::listen(&SocketAddr::new(address.ip(), port).into())
            } else {
                Socket::listen_anywhere(port)
            }
        };
        let socket = match self.ports.clone().filter(|_| address.port() == 0) {
            None => listen(address.port()).map_err(|cause| self.cannot_listen(address, &cause))?,
            Some(ports) => {
                // Ranks that start together would otherwise all try the same ports.
                let count = ports.clone().count();
                let mut tries: Vec<_> =
                    ports.clone().cycle().skip(random() as usize % count).take(count).collect();
                // Rank 0 may be about to listen on this node.
                if let RootAddress::Master(_, root_port) = self.root_address {
                    tries.sort_by_key(|&port| port == root_port);
                }
                let is_busy = |cause: &io::Error| cause.kind() == io::ErrorKind::AddrInUse;
                let Some(socket) =
                    tries.into_iter().map(listen).find(|s| !s.as_ref().is_err_and(is_busy))
                else {
                    return Err(Error::join(format!(
                        "{} cannot listen: every port from {} to {} (TIERCE_PORTS) is busy: a node needs \
                         one for each card of each rank",
                        self.rank,
                        ports.start(),
                        ports.end()
                    )));
                };
                socket.map_err(|cause| self.cannot_listen(address, &cause))?
            }
        };
        address.set_port(socket.local_address().map_or(address.port(), |bound| bound.port()));
        Ok(Listener { socket, address, is_provisional: false, inner_address: None })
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
            _ => "",
        };
        Error::join(format!("{} cannot listen on {address}: {cause}{advice}", self.rank))
    }
}
