//! Wakes a sleeping rank with an empty datagram.
//!
//! With eventfds, every rank would hold a descriptor for each rank of its node. This takes one, and
//! a stranger who finds its name can only cause a needless look at the FIFOs.

use crate::net::random;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use std::{
    io::{self, Write},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

pub(crate) struct Doorbell {
    socket: OwnedFd,
    /// Never zero.
    pub name: u64,
}

fn address(name: u64) -> io::Result<SocketAddrUnix> {
    let mut text = *b"tierce.bell.0123456789abcdef";
    write!(&mut text[12..], "{name:016x}")?;
    Ok(SocketAddrUnix::new_abstract_name(&text)?)
}

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        let name = random() | 1;
        rustix::net::bind(&socket, &address(name)?)?;
        Ok(Self { socket, name })
    }

    #[cold]
    pub fn ring(&self, name: u64) {
        if let Ok(address) = address(name) {
            // If this fails, the sleeper is gone, has rings waiting, or will soon wake by itself.
            let _ = rustix::net::sendto(&self.socket, &[], SendFlags::NOSIGNAL, &address);
        }
    }

    /// Takes one ring, if there is any. Another would only end the next sleep early.
    pub fn quiet(&self) {
        let _ = rustix::net::recv(&self.socket, &mut [0; 1], RecvFlags::empty());
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
