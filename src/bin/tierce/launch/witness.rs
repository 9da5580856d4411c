//! The socket on which an agent hears its ranks' notes.

use super::notes::{AGENT_VARIABLE, Address, Datagram, Note};
use std::{
    io,
    os::{linux::net::SocketAddrExt, unix::net},
};
use tokio::net::UnixDatagram;

const MAX_NOTE_BYTES: usize = 4096;

pub(super) struct Witness {
    socket: UnixDatagram,
    /// The same socket. It can be read before the runtime has noticed a datagram.
    direct: net::UnixDatagram,
    name: String,
    secret: u64,
}

impl Witness {
    pub fn open() -> io::Result<Self> {
        let random = || getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()));
        let name = format!("tierce.agent.{:016x}", random()?);
        let direct = net::UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(&name)?)?;
        direct.set_nonblocking(true)?;
        Ok(Self {
            socket: UnixDatagram::from_std(direct.try_clone()?)?,
            direct,
            name,
            secret: random()?,
        })
    }

    /// The variable that lets this rank speak.
    pub fn variable(&self, rank: usize, world_size: usize) -> (&'static str, String) {
        let address = Address { socket: self.name.clone(), secret: self.secret, rank, world_size };
        (AGENT_VARIABLE, serde_json::to_string(&address).expect("an address can be encoded"))
    }

    /// Returns a rank and its note.
    pub async fn next(&self) -> io::Result<(usize, Note)> {
        let mut bytes = [0; MAX_NOTE_BYTES];
        loop {
            let len = self.socket.recv(&mut bytes).await?;
            if let Some(note) = self.check(&bytes[..len]) {
                return Ok(note);
            }
        }
    }

    /// The next note that has already come.
    pub fn next_now(&self) -> Option<(usize, Note)> {
        let mut bytes = [0; MAX_NOTE_BYTES];
        let len = self.direct.recv(&mut bytes).ok()?;
        self.check(&bytes[..len])
    }

    fn check(&self, bytes: &[u8]) -> Option<(usize, Note)> {
        let Datagram { secret, from, note } = serde_json::from_slice(bytes).ok()?;
        (secret == self.secret).then_some((from, note))
    }
}
