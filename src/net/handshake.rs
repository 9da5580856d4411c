//! Both ends of a connection state their version, and prove the job's token without showing it.
//!
//! Each greets with a challenge, and says whether it encrypts. The caller gives its proof first, so a
//! stranger learns nothing to guess from. The listener then gives its proof, or zeros to refuse. In
//! plain text a proof is an HMAC of both greetings, and otherwise it is a message of [`noise`].

use super::{Socket, noise, random};
use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use hmac::{Hmac, Mac};
use serde::{Serialize, de::DeserializeOwned};
use sha2::Sha256;
use snow::HandshakeState;
use socket2::SockAddr;
use std::{io, sync::Arc};

const MAGIC: [u8; 6] = *b"tierce";
/// Covers the control messages, the frames, the shared memory and the rule that cuts chunks.
const VERSION: u16 = 7;
/// Every version's greeting starts with so many bytes, laid out alike.
const COMMON_BYTES: usize = 24;
/// The listener's Noise message holds its greeting, which nothing else would vouch for.
const NOISE_ANSWER_BYTES: usize = noise::MESSAGE_BYTES + size_of::<Greeting>();

type Proof = [u8; 32];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 6],
    version: [u8; 2],
    challenge: [u8; 16],
    encrypts: u8,
}

impl Greeting {
    fn new(encrypts: bool) -> Self {
        let challenge = bytemuck::cast([random(), random()]);
        Self { magic: MAGIC, version: VERSION.to_le_bytes(), challenge, encrypts: encrypts.into() }
    }

    /// The other end's greeting, if it agrees with this one.
    async fn read_other(&self, socket: &Socket) -> Result<Self, Failure> {
        let mut other = Self::zeroed();
        socket.read_exact(&mut bytes_of_mut(&mut other)[..COMMON_BYTES]).await?;
        if other.magic != MAGIC {
            return Err(Failure::NotTierce);
        }
        if other.version != self.version {
            return Err(Failure::Version(u16::from_le_bytes(other.version)));
        }
        socket.read_exact(&mut bytes_of_mut(&mut other)[COMMON_BYTES..]).await?;
        match self.encrypts {
            own if own == other.encrypts => Ok(other),
            0 => Err(Failure::Encrypts),
            _ => Err(Failure::PlainText),
        }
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
    #[error("it encrypts and this rank does not: set TIERCE_ENCRYPT alike on every rank")]
    Encrypts,
    #[error("this rank encrypts and it does not: set TIERCE_ENCRYPT alike on every rank")]
    PlainText,
    #[error("the tokens differ: it belongs to another job, or TIERCE_TOKEN is wrong on one side")]
    Token,
    #[error("it runs as another user")]
    User,
}

/// The job's secret, which may be empty.
#[derive(Clone)]
pub(crate) struct Token {
    secret: Arc<str>,
    encrypts: bool,
}

/// A caller that has given its proof. It may speak at once, which saves a round trip.
pub(crate) struct Greeted {
    socket: Socket,
    /// What the listener has yet to prove. One that encrypts has already done so.
    awaited: Option<Hmac<Sha256>>,
}

impl Greeted {
    /// Says what the call is for, and waits for the reply.
    pub(crate) async fn ask<R: DeserializeOwned>(
        self,
        hello: &impl Serialize,
    ) -> Result<(Socket, R), Failure> {
        self.socket.send(hello).await?;
        let socket = self.check_listener().await?;
        let reply = socket.receive(&mut Vec::new()).await?;
        Ok((socket, reply))
    }

    async fn check_listener(self) -> Result<Socket, Failure> {
        if let Some(awaited) = self.awaited {
            let mut proof = Proof::default();
            self.socket.read_exact(&mut proof).await?;
            awaited.verify_slice(&proof).map_err(|_| Failure::Token)?;
        }
        Ok(self.socket)
    }
}

impl Token {
    /// If it `encrypts`, so does every TCP connection that it makes or answers.
    pub(crate) fn new(secret: &str, encrypts: bool) -> Self {
        Self { secret: secret.into(), encrypts }
    }

    pub(crate) fn encrypts(&self) -> bool {
        self.encrypts
    }

    /// The caller's part of a whole handshake, on a new connection.
    pub(crate) async fn shake_hands(&self, socket: Socket) -> Result<Socket, Failure> {
        self.greet(socket).await?.check_listener().await
    }

    /// Calls, says what for, and waits for the reply.
    pub(crate) async fn ask<R: DeserializeOwned>(
        &self,
        address: &SockAddr,
        hello: &impl Serialize,
    ) -> Result<(Socket, R), Failure> {
        self.greet(Socket::connect(address).await?).await?.ask(hello).await
    }

    /// The caller's part, on a new connection.
    pub(crate) async fn greet(&self, socket: Socket) -> Result<Greeted, Failure> {
        // A listener that closes may forget a new connection in silence. Only a write finds that out.
        let caller = self.send_greeting(&socket).await?;
        if caller.encrypts != 0 {
            self.agree_on_keys_as_caller(&socket, &caller).await?;
            return Ok(Greeted { socket, awaited: None });
        }
        let listener = caller.read_other(&socket).await?;
        socket.write_all(&self.proof("caller", &listener, &caller).finalize().into_bytes()).await?;
        Ok(Greeted { socket, awaited: Some(self.proof("listener", &listener, &caller)) })
    }

    /// The listener's part.
    pub(crate) async fn answer(&self, socket: &Socket) -> Result<(), Failure> {
        let listener = self.send_greeting(socket).await?;
        let caller = listener.read_other(socket).await?;
        if listener.encrypts != 0 {
            return self.agree_on_keys_as_listener(socket, &listener, &caller).await;
        }
        let mut proof = Proof::default();
        socket.read_exact(&mut proof).await?;
        if self.proof("caller", &listener, &caller).verify_slice(&proof).is_err() {
            socket.write_all(&Proof::default()).await?;
            return Err(Failure::Token);
        }
        let proof = self.proof("listener", &listener, &caller).finalize().into_bytes();
        Ok(socket.write_all(&proof).await?)
    }

    async fn send_greeting(&self, socket: &Socket) -> Result<Greeting, Failure> {
        if socket.is_another_users() {
            return Err(Failure::User);
        }
        let greeting = Greeting::new(self.encrypts && !socket.is_unix());
        socket.write_all(bytes_of(&greeting)).await?;
        Ok(greeting)
    }

    fn proof(&self, role: &str, listener: &Greeting, caller: &Greeting) -> Hmac<Sha256> {
        let mac =
            Hmac::<Sha256>::new_from_slice(self.secret.as_bytes()).expect("HMAC takes any key");
        mac.chain_update(role).chain_update(bytes_of(listener)).chain_update(bytes_of(caller))
    }

    async fn agree_on_keys_as_caller(
        &self,
        socket: &Socket,
        caller: &Greeting,
    ) -> Result<(), Failure> {
        let mut handshake = noise::begin(&self.secret, bytes_of(caller), true);
        // A listener that disagrees may have closed already, and its greeting says why.
        let sent = send_noise(socket, &mut handshake, &[]).await;
        let listener = caller.read_other(socket).await?;
        sent?;
        let mut answer = [0; NOISE_ANSWER_BYTES];
        socket.read_exact(&mut answer).await?;
        let mut payload = [0; NOISE_ANSWER_BYTES];
        match handshake.read_message(&answer, &mut payload) {
            Ok(len) if payload[..len] == *bytes_of(&listener) => encrypt(socket, handshake),
            _ => return Err(Failure::Token),
        }
        Ok(socket.write_all(&MAGIC).await?)
    }

    async fn agree_on_keys_as_listener(
        &self,
        socket: &Socket,
        listener: &Greeting,
        caller: &Greeting,
    ) -> Result<(), Failure> {
        let mut message = [0; noise::MESSAGE_BYTES];
        socket.read_exact(&mut message).await?;
        let mut handshake = noise::begin(&self.secret, bytes_of(caller), false);
        if handshake.read_message(&message, &mut []).is_err() {
            socket.write_all(&[0; NOISE_ANSWER_BYTES]).await?;
            return Err(Failure::Token);
        }
        send_noise(socket, &mut handshake, bytes_of(listener)).await?;
        encrypt(socket, handshake);
        // The caller's message could be a recording, but a record under the new keys cannot.
        Ok(socket.read_exact(&mut [0; MAGIC.len()]).await?)
    }
}

async fn send_noise(
    socket: &Socket,
    handshake: &mut HandshakeState,
    payload: &[u8],
) -> io::Result<()> {
    let mut message = [0; NOISE_ANSWER_BYTES];
    let len = handshake
        .write_message(payload, &mut message)
        .map_err(|cause| io::Error::other(format!("cannot make a key: {cause}")))?;
    socket.write_all(&message[..len]).await
}

fn encrypt(socket: &Socket, handshake: HandshakeState) {
    socket.stream().encrypt(handshake.into_transport_mode().expect("both messages have passed"));
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{Ipv4Addr, SocketAddr};

    #[tokio::test]
    async fn each_end_refuses_another_version() {
        let listener = Socket::listen(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let address = listener.local_address().unwrap().into();
        let token = Token::new("", false);
        let newer = Greeting { version: (VERSION + 1).to_le_bytes(), ..Greeting::new(false) };
        // With a proof, so that an end that overlooks the version does not wait for one.
        let opening = [bytes_of(&newer), &Proof::default()].concat();
        let refused = |failure| matches!(failure, Some(Failure::Version(v)) if v == VERSION + 1);

        let caller = Socket::connect(&address).await.unwrap();
        caller.write_all(&opening).await.unwrap();
        assert!(refused(token.answer(&listener.accept().await.unwrap()).await.err()));

        let caller = Socket::connect(&address).await.unwrap();
        let (called, _socket) = tokio::join!(token.shake_hands(caller), async {
            let socket = listener.accept().await.unwrap();
            socket.write_all(&opening).await.unwrap();
            socket
        });
        assert!(refused(called.err()));
    }
}
