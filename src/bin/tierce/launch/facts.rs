//! What an agent tells the launcher of its host.

use super::{host::own_name, protocol::Facts};
use socket2::{Domain, Socket, Type};
use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::unix::fs::MetadataExt,
};

/// While the socket is bound the kernel lends its port to nobody, yet rank 0 can listen on it.
pub(super) fn gather(count_gpus: bool) -> io::Result<(Socket, Facts)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());

    // It holds the client's address and port, and then the server's.
    let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let address_at = |place| {
        let ip = connection.split(' ').nth(place)?.parse::<IpAddr>().ok()?;
        (!ip.to_canonical().is_loopback()).then(|| ip.to_string())
    };
    let facts = Facts {
        machine: machine(),
        caller: address_at(0),
        address: address_at(2).unwrap_or_else(own_name),
        port,
        gpus: if count_gpus { tierce::Device::count().unwrap_or(0) } else { 0 },
    };
    Ok((socket, facts))
}

/// Containers share a kernel, but each has namespaces and GPUs of its own.
fn machine() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace =
        |kind| fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |file| file.ino());
    format!("{} {} {} {}", own_name(), boot.trim(), namespace("net"), namespace("pid"))
}
