//! Tells a firewall's rejection of a call from a port that nobody listens on.
//!
//! Both fail as `ECONNREFUSED`. But a closed port answers with a TCP reset, and a firewall usually with
//! ICMP, which the kernel can also put on the socket's error queue.

use super::tuning::set_option;
use socket2::Socket;
use std::{io, mem::MaybeUninit};

/// It must be off once the socket has connected, or any stray ICMP message would end the connection.
pub(super) fn queue_icmp_errors(socket: &Socket, is_on: bool) {
    set_option(socket, libc::IPPROTO_IP, libc::IP_RECVERR, is_on.into());
    set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, is_on.into());
}

/// The error of a call that has failed with `cause`.
pub(super) fn explain(socket: &Socket, cause: io::Error) -> io::Error {
    let has_icmp = || socket.recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_ERRQUEUE);
    if cause.kind() == io::ErrorKind::ConnectionRefused && has_icmp().is_ok() {
        return io::Error::new(io::ErrorKind::HostUnreachable, "a firewall rejects the connection");
    }
    cause
}
