//! This rank's way to the agent of `tierce run`.

use super::{
    Environment,
    accusation::{AGENT_VARIABLE, Accusation, Address, Charge, MAX_ACCUSED},
};
use crate::topology::Rank;
use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

#[derive(Clone)]
pub(crate) struct Agent(Address);

impl Agent {
    /// Returns `None` unless an agent has started this process with this very place.
    pub fn find(environment: &Environment, rank: Rank, world_size: usize) -> Option<Self> {
        let address: Address = serde_json::from_str(&environment.text(AGENT_VARIABLE)?).ok()?;
        (address.rank == rank.0 && address.world_size == world_size).then_some(Self(address))
    }

    /// It never waits. If the accusation is lost, the launcher judges by exit codes alone.
    pub fn accuse(&self, charge: Charge, accused: impl IntoIterator<Item = usize>) {
        let accused = accused.into_iter().take(MAX_ACCUSED).collect();
        let _ = self.send(&Accusation { secret: self.0.secret, by: self.0.rank, charge, accused });
    }

    fn send(&self, accusation: &Accusation) -> io::Result<usize> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        let agent = SocketAddr::from_abstract_name(&self.0.socket)?;
        socket.send_to_addr(&serde_json::to_vec(accusation)?, &agent)
    }
}
