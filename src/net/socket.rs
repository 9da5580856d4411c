//! Stream sockets on tokio, TCP and Unix alike, and the messages that travel on them.

use super::{ByteStream, DataStream, Descriptor, Statistics, rejection};
use crate::limits::is_out_of_files;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use socket2::{Domain, SockAddr, TcpKeepalive, Type};
use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};
use tokio::io::{Interest, unix::AsyncFd};

/// Holds the address table or the endpoint list of the largest job.
const MAX_MESSAGE_BYTES: usize = 8 << 20;
const BACKLOG: i32 = 4096;
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(4);

pub(crate) struct Socket(AsyncFd<DataStream>);

/// A name in the abstract namespace, which goes away with its socket.
pub(crate) fn unix_address(name: u64) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0tierce.{name:016x}"))
}

fn canonical(address: SockAddr) -> Option<SocketAddr> {
    address.as_socket().map(|address| SocketAddr::new(address.ip().to_canonical(), address.port()))
}

/// An IPv6 link-local address needs the number of an interface, which each machine has to add for
/// itself. Other addresses are left alone.
pub(crate) fn set_zone(address: &mut SocketAddr, zone: u32) {
    if let SocketAddr::V6(address) = address
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(zone);
    }
}

fn open(address: &SockAddr) -> io::Result<Descriptor> {
    let socket = Descriptor::new(|| {
        socket2::Socket::new(address.domain(), Type::STREAM.nonblocking(), None)
    })?;
    if !address.is_unix() {
        // Accepted sockets inherit both. The second lets a rank listen on a port that an earlier
        // job has just left, or that the kernel lent to one of this job's connections.
        socket.set_tcp_nodelay(true)?;
        socket.set_reuse_address(true)?;
    }
    Ok(socket)
}

impl Socket {
    #[allow(unsafe_code)]
    fn register(socket: Descriptor) -> io::Result<Self> {
        // SAFETY: a `Descriptor` owns one open descriptor for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register(DataStream::new(socket)) }?))
    }

    fn socket(&self) -> &Descriptor {
        &self.stream().socket
    }

    pub(super) fn stream(&self) -> &DataStream {
        self.0.get_ref()
    }

    pub fn listen(address: &SockAddr) -> io::Result<Self> {
        let socket = open(address)?;
        if address.domain() == Domain::IPV6 {
            socket.set_only_v6(false)?;
        }
        socket.bind(address)?;
        socket.listen(BACKLOG)?;
        Self::register(socket)
    }

    /// On every address, IPv6 ones too if the machine has them.
    pub fn listen_anywhere(port: u16) -> io::Result<Self> {
        match Self::listen(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into()) {
            Err(cause) if cause.kind() != io::ErrorKind::AddrInUse => {
                Self::listen(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())
            }
            result => result,
        }
    }

    pub async fn accept(&self) -> io::Result<Self> {
        let accept = |_: &DataStream| match Descriptor::new(|| Ok(self.socket().accept()?.0)) {
            // The kernel reports this even when nobody is calling.
            Err(cause) if is_out_of_files(&cause) && !self.has_caller() => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            accepted => accepted,
        };
        let socket = self.0.async_io(Interest::READABLE, accept).await?;
        socket.set_nonblocking(true)?;
        Self::register(socket)
    }

    fn has_caller(&self) -> bool {
        let mut listener = [PollFd::new(self.socket(), PollFlags::IN)];
        poll(&mut listener, Some(&Timespec::default())) != Ok(0)
    }

    pub async fn connect(address: &SockAddr) -> io::Result<Self> {
        Self::connect_from(None, address).await
    }

    /// With a `source`, the connection has that address of this machine.
    pub async fn connect_from(source: Option<IpAddr>, address: &SockAddr) -> io::Result<Self> {
        let socket = open(address)?;
        if let Some(source) = source {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        rejection::queue_icmp_errors(&socket, true);
        match socket.connect(address) {
            Err(cause) if Errno::from_io_error(&cause) != Some(Errno::INPROGRESS) => {
                return Err(cause);
            }
            _ => {}
        }
        let socket = Self::register(socket)?;
        socket.0.writable().await?.retain_ready();
        if let Some(cause) = socket.socket().take_error()? {
            return Err(rejection::explain(socket.socket(), cause));
        }
        rejection::queue_icmp_errors(socket.socket(), false);
        // With nobody listening, the kernel may pick that very port to call from.
        if socket.local_address().is_some_and(|local| Some(local) == socket.peer_address()) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(socket)
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        canonical(self.socket().local_addr().ok()?)
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        canonical(self.socket().peer_addr().ok()?)
    }

    /// The interface of a connection between IPv6 link-local addresses. See [`set_zone`].
    pub fn zone(&self) -> Option<u32> {
        let address = self.socket().peer_addr().ok()?.as_socket_ipv6()?;
        Some(address.scope_id()).filter(|&zone| zone != 0)
    }

    /// The shortest that the kernel has timed, which no delay of either process lengthens.
    pub fn least_round_trip(&self) -> Option<Duration> {
        Statistics::of(self.socket())?.least_round_trip
    }

    /// Has the kernel keep a connection alive that has no heartbeats, and notice if it dies.
    pub fn keep_alive(&self) {
        let probes =
            TcpKeepalive::new().with_time(KEEPALIVE_PERIOD).with_interval(KEEPALIVE_PERIOD);
        let _ = self.socket().set_tcp_keepalive(&probes);
    }

    pub(super) fn is_unix(&self) -> bool {
        self.socket().local_addr().is_ok_and(|address| address.is_unix())
    }

    /// Abstract sockets have no permissions, so the peer's user must be checked.
    pub fn is_another_users(&self) -> bool {
        let peer = rustix::net::sockopt::socket_peercred(self.socket());
        self.is_unix() && !peer.is_ok_and(|peer| peer.uid == rustix::process::geteuid())
    }

    /// Whether a peer that should be waiting in silence has hung up.
    pub fn is_closed(&self) -> bool {
        let peeked = self.socket().peek(&mut [MaybeUninit::uninit()]);
        !peeked.is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
    }

    pub fn close(&self) {
        self.stream().close();
    }

    pub fn into_stream(self) -> DataStream {
        self.0.into_inner()
    }

    pub async fn read_exact(&self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            // A stream that decrypts may hold bytes already.
            let mut read = |stream: &DataStream| stream.try_read(&mut [IoSliceMut::new(bytes)]);
            let read = match read(self.stream()) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    self.0.async_io(Interest::READABLE, read).await
                }
                outcome => outcome,
            };
            match read? {
                0 => {
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "the connection closed",
                    ));
                }
                read => bytes = &mut bytes[read..],
            }
        }
        Ok(())
    }

    /// Writes what the socket has room for.
    pub fn write_now(&self, bytes: &[u8]) -> io::Result<usize> {
        self.stream().try_write(&[IoSlice::new(bytes)], false)
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let written = match self.write_now(bytes) {
                Ok(written) => written,
                Err(_) => self.0.async_io(Interest::WRITABLE, |_| self.write_now(bytes)).await?,
            };
            bytes = &bytes[written..];
        }
        if self.stream().try_flush().is_err() {
            self.0.async_io(Interest::WRITABLE, DataStream::try_flush).await?;
        }
        Ok(())
    }

    /// For a short answer on a new connection, which has room for it.
    pub fn send_now(&self, message: &impl Serialize) {
        let mut bytes = Vec::new();
        encode(message, &mut bytes);
        let _ = self.write_now(&bytes);
    }

    pub async fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let mut bytes = Vec::new();
        encode(message, &mut bytes);
        self.write_all(&bytes).await
    }

    /// Passes a file over a Unix socket that is new, and so has room.
    pub fn send_file(&self, file: BorrowedFd) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let files = [file];
        control.push(SendAncillaryMessage::ScmRights(&files));
        let byte = [IoSlice::new(&[0])];
        rustix::net::sendmsg(self.socket(), &byte, &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub async fn receive_file(&self) -> io::Result<OwnedFd> {
        let receive = |socket: &DataStream| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let mut byte = [0];
            let parts = &mut [IoSliceMut::new(&mut byte)];
            let read = rustix::net::recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            if read.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            // The kernel drops a descriptor that the receiver has no room for.
            file.ok_or_else(|| Errno::MFILE.into())
        };
        self.0.async_io(Interest::READABLE, receive).await
    }

    /// Reads one message, and not a byte more. `buffer` is only there to be reused.
    pub async fn receive<T: DeserializeOwned>(&self, buffer: &mut Vec<u8>) -> io::Result<T> {
        let mut len = [0; 4];
        self.read_exact(&mut len).await?;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_MESSAGE_BYTES {
            let text = format!("a message of {len} bytes is over the limit of {MAX_MESSAGE_BYTES}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, text));
        }
        buffer.resize(len, 0);
        self.read_exact(buffer).await?;
        postcard::from_bytes(buffer)
            .map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
    }
}

/// Appends a message: its length in four bytes, then itself in postcard's format.
pub(crate) fn encode(message: &impl Serialize, bytes: &mut Vec<u8>) {
    let start = bytes.len();
    bytes.extend([0; 4]);
    postcard::to_io(message, &mut *bytes).expect("every message can be encoded");
    let len = (bytes.len() - start - 4) as u32;
    bytes[start..][..4].copy_from_slice(&len.to_le_bytes());
}
