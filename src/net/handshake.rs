//! Both ends of a connection state their version, and prove the job's token without showing it.
//!
//! Each greets with a challenge. The caller gives its proof first, so a stranger learns nothing to
//! guess from. The listener then gives its proof, or zeros to refuse.

use super::{Socket, random};
use crate::observe::log_aside;
use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use hmac::{Hmac, Mac};
use rustix::process::{Resource, getrlimit};
use serde::{Serialize, de::DeserializeOwned};
use sha2::Sha256;
use socket2::SockAddr;
use std::{collections::VecDeque, io, net::IpAddr, sync::Arc, time::Duration};
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};

const MAGIC: [u8; 6] = *b"tierce";
/// Covers the control messages, the frames, the shared memory and the rule that cuts chunks.
const VERSION: u16 = 3;
/// Past this many connections that have proved nothing, the oldest is dropped. Ranks call again.
const MAX_UNPROVEN: usize = 256;
const PROOF_TIMEOUT: Duration = Duration::from_secs(20);

type Proof = [u8; 32];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 6],
    version: [u8; 2],
    challenge: [u64; 2],
}

impl Greeting {
    fn new() -> Self {
        Self { magic: MAGIC, version: VERSION.to_le_bytes(), challenge: [random(), random()] }
    }

    async fn read(socket: &Socket) -> Result<Self, Failure> {
        let mut greeting = Self::zeroed();
        socket.read_exact(bytes_of_mut(&mut greeting)).await?;
        if greeting.magic == MAGIC { Ok(greeting) } else { Err(Failure::NotTierce) }
    }

    fn check_version(&self) -> Result<(), Failure> {
        let version = u16::from_le_bytes(self.version);
        if version == VERSION { Ok(()) } else { Err(Failure::Version(version)) }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a tierce rank: another program holds that port")]
    NotTierce,
    #[error(
        "it speaks protocol version {0} and this rank {VERSION}: use one release of tierce everywhere"
    )]
    Version(u16),
    #[error("the tokens differ: it belongs to another job, or TIERCE_TOKEN is wrong on one side")]
    Token,
    #[error("it runs as another user")]
    User,
}

/// The job's secret, which may be empty.
#[derive(Clone)]
pub(crate) struct Token(Arc<str>);

impl Token {
    pub(crate) fn new(secret: &str) -> Self {
        Self(secret.into())
    }

    fn proof(&self, role: &str, listener: &Greeting, caller: &Greeting) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("HMAC takes any key");
        mac.chain_update(role).chain_update(bytes_of(listener)).chain_update(bytes_of(caller))
    }

    /// Connects, and completes the handshake.
    pub(crate) async fn call(&self, address: &SockAddr) -> Result<Socket, Failure> {
        self.prove(Socket::connect(address).await?).await
    }

    async fn prove(&self, socket: Socket) -> Result<Socket, Failure> {
        if socket.is_another_users() {
            return Err(Failure::User);
        }
        // A listener that closes may forget a new connection in silence. Only a write finds that out.
        let caller = Greeting::new();
        socket.write_all(bytes_of(&caller)).await?;
        let listener = Greeting::read(&socket).await?;
        listener.check_version()?;
        let proof = self.proof("caller", &listener, &caller).finalize().into_bytes();
        socket.write_all(&proof).await?;
        let mut answer = Proof::default();
        socket.read_exact(&mut answer).await?;
        self.proof("listener", &listener, &caller)
            .verify_slice(&answer)
            .map_err(|_| Failure::Token)?;
        Ok(socket)
    }

    /// Calls, says what for, and waits for the reply.
    pub(crate) async fn ask<R: DeserializeOwned>(
        &self,
        address: &SockAddr,
        hello: &impl Serialize,
    ) -> Result<(Socket, R), Failure> {
        self.ask_from(None, address, hello).await
    }

    /// The same, from this address of the machine if one is given.
    pub(crate) async fn ask_from<R: DeserializeOwned>(
        &self,
        source: Option<IpAddr>,
        address: &SockAddr,
        hello: &impl Serialize,
    ) -> Result<(Socket, R), Failure> {
        let socket = self.prove(Socket::connect_from(source, address).await?).await?;
        socket.send(hello).await?;
        let reply = socket.receive(&mut Vec::new()).await?;
        Ok((socket, reply))
    }

    pub(crate) async fn answer(&self, socket: &Socket) -> Result<(), Failure> {
        if socket.is_another_users() {
            return Err(Failure::User);
        }
        let listener = Greeting::new();
        socket.write_all(bytes_of(&listener)).await?;
        let caller = Greeting::read(socket).await?;
        caller.check_version()?;
        let mut proof = Proof::default();
        socket.read_exact(&mut proof).await?;
        if self.proof("caller", &listener, &caller).verify_slice(&proof).is_err() {
            socket.write_all(&Proof::default()).await?;
            return Err(Failure::Token);
        }
        Ok(socket
            .write_all(&self.proof("listener", &listener, &caller).finalize().into_bytes())
            .await?)
    }

    /// Passes on each caller that proves the token, with what it wants. Others hold up nobody.
    pub(crate) async fn admit<H: DeserializeOwned + Send + 'static>(
        self,
        listener: Socket,
        arrivals: mpsc::Sender<(Socket, H)>,
    ) {
        let mut unproven = VecDeque::<JoinHandle<()>>::new();
        // Most descriptors are left for the job's own links and memory.
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = (files / 4).clamp(1, MAX_UNPROVEN as u64) as usize;
        loop {
            let accepted = listener.accept().await;
            unproven.retain(|task| !task.is_finished());
            match accepted {
                Ok(socket) => {
                    unproven
                        .drain(..unproven.len().saturating_sub(room - 1))
                        .for_each(|t| t.abort());
                    unproven.push_back(tokio::spawn(self.clone().vet(socket, arrivals.clone())));
                    tokio::task::yield_now().await;
                }
                Err(cause) => match unproven.pop_front() {
                    // Descriptors have run out, most likely. Its own is free once it has ended.
                    Some(oldest) => {
                        oldest.abort();
                        let _ = oldest.await;
                    }
                    None => {
                        log_aside!(WARN, "cannot accept a connection: {cause}");
                        tokio::time::sleep(Duration::from_millis(500)).await;
                    }
                },
            }
        }
    }

    async fn vet<H: DeserializeOwned + Send + 'static>(
        self,
        socket: Socket,
        arrivals: mpsc::Sender<(Socket, H)>,
    ) {
        let from =
            socket.peer_address().map_or("this machine".into(), |address| address.to_string());
        match timeout(PROOF_TIMEOUT, self.answer(&socket)).await {
            Ok(Ok(())) => drop(tokio::spawn(async move {
                if let Ok(Ok(hello)) = timeout(PROOF_TIMEOUT, socket.receive(&mut Vec::new())).await
                {
                    // This fails only once the job has ended.
                    let _ = arrivals.send((socket, hello)).await;
                }
            })),
            Ok(Err(Failure::Io(_) | Failure::NotTierce)) | Err(_) => {
                log_aside!(DEBUG, "ignored a connection from {from}");
            }
            Ok(Err(failure)) => log_aside!(WARN, "refused a connection from {from}: {failure}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{Ipv4Addr, SocketAddr};

    #[tokio::test]
    async fn each_end_refuses_another_version() {
        let listener = Socket::listen(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let address = listener.local_address().unwrap().into();
        let token = Token::new("");
        let newer = Greeting { version: (VERSION + 1).to_le_bytes(), ..Greeting::new() };
        // With a proof, so that an end that overlooks the version does not wait for one.
        let opening = [bytes_of(&newer), &Proof::default()].concat();
        let refused = |failure| matches!(failure, Some(Failure::Version(v)) if v == VERSION + 1);

        let caller = Socket::connect(&address).await.unwrap();
        caller.write_all(&opening).await.unwrap();
        assert!(refused(token.answer(&listener.accept().await.unwrap()).await.err()));

        let (called, _socket) = tokio::join!(token.call(&address), async {
            let socket = listener.accept().await.unwrap();
            socket.write_all(&opening).await.unwrap();
            socket
        });
        assert!(refused(called.err()));
    }
}
