//! This rank's way to the agent of `tierce run`.

use super::{
    Environment,
    notes::{AGENT_VARIABLE, Accusation, Address, Charge, Datagram, MAX_ACCUSED, Note},
};
use crate::topology::{ProcessId, Rank};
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
    /// Returns `None` unless an agent has started this process.
    pub fn find(environment: &Environment) -> Option<Self> {
        serde_json::from_str(&environment.text(AGENT_VARIABLE)?).ok().map(Self)
    }

    /// Whether the launcher has given this process this very place.
    pub fn has_given(&self, rank: Rank, world_size: usize) -> bool {
        self.0.rank == rank.0 && self.0.world_size == world_size
    }

    pub fn accuse(
        &self,
        charge: Charge,
        job: Option<u64>,
        accused: impl IntoIterator<Item = usize>,
    ) {
        let accused = accused.into_iter().take(MAX_ACCUSED).collect();
        self.tell(Note::Accusation(Accusation { charge, job, accused }));
    }

    pub fn go_on(&self, job: u64, without: &[ProcessId]) {
        for some in without.chunks(MAX_ACCUSED) {
            self.tell(Note::WentOn {
                job,
                without: some.iter().map(|process| process.0).collect(),
            });
        }
    }

    /// It never waits. If a note is lost, the launcher goes by what else it knows.
    pub fn tell(&self, note: Note) {
        let _ = self.send(&Datagram { secret: self.0.secret, from: self.0.rank, note });
    }

    fn send(&self, datagram: &Datagram) -> io::Result<usize> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        let agent = SocketAddr::from_abstract_name(&self.0.socket)?;
        socket.send_to_addr(&serde_json::to_vec(datagram)?, &agent)
    }
}
