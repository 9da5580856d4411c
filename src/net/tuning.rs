//! What the kernel knows of a TCP connection, and the options that suit a connection to its path.
//!
//! An option that the system refuses costs only speed, so no refusal is an error.
#![allow(unsafe_code)]

use socket2::Socket;
use std::{os::fd::AsRawFd, time::Duration};

/// From `linux/tcp.h`, since Linux 6.15.
const TCP_RTO_MIN_US: libc::c_int = 45;
/// With the usual floor, a small call that loses its last packet waits 200 ms.
const RETRANSMIT_FLOOR: Duration = Duration::from_millis(5);
/// A new connection's receive window suits this many bytes a second, up to this size.
const OPENING_RATE: f64 = 250e6;
const MAX_OPENING_WINDOW: libc::c_int = 8 << 20;

/// Totals since a connection was made.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Statistics {
    pub acknowledged_bytes: u64,
    /// How long it has had bytes on their way, with room for more at the receiver.
    pub busy: Duration,
    /// The system makes it larger as needed, up to a limit that only root can raise.
    pub buffer_bytes: usize,
    pub has_unsent: bool,
    pub has_unacknowledged: bool,
    pub retransmissions: u32,
    /// It is `None` until there has been a round trip that the kernel could time.
    pub least_round_trip: Option<Duration>,
}

impl Statistics {
    /// Returns `None` unless it is a TCP socket.
    pub(super) fn of(socket: &Socket) -> Option<Self> {
        // SAFETY: the structure holds only integers.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let mut len = size_of_val(&info) as libc::socklen_t;
        let place = (&raw mut info).cast();
        // SAFETY: the kernel writes at most `len` bytes. An older one leaves the last fields zero.
        let status = unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len)
        };
        let is_timed = info.tcpi_min_rtt != u32::MAX;
        (status == 0).then(|| Self {
            acknowledged_bytes: info.tcpi_bytes_acked,
            busy: Duration::from_micros(info.tcpi_busy_time.saturating_sub(info.tcpi_rwnd_limited)),
            buffer_bytes: socket.send_buffer_size().unwrap_or(usize::MAX),
            has_unsent: info.tcpi_notsent_bytes > 0,
            has_unacknowledged: info.tcpi_unacked > 0,
            retransmissions: info.tcpi_total_retrans,
            least_round_trip: is_timed.then(|| Duration::from_micros(info.tcpi_min_rtt.into())),
        })
    }
}

/// The same as [`Statistics::has_unsent`], at a lower cost.
pub(super) fn has_unsent(socket: &Socket) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the kernel writes one integer, or nothing.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut bytes) };
    bytes > 0
}

/// Prepares a new connection that crosses a network.
pub(super) fn suit_path(socket: &Socket) {
    let floor = RETRANSMIT_FLOOR.as_micros() as libc::c_int;
    set_option(socket, libc::IPPROTO_TCP, TCP_RTO_MIN_US, floor);
    let round_trip = Statistics::of(socket).and_then(|statistics| statistics.least_round_trip);
    let in_flight = (round_trip.unwrap_or_default().as_secs_f64() * OPENING_RATE) as libc::c_int;
    // A receive window grows only as fast as it is read, and a sender that meets it takes that for the
    // path's limit. A low-water mark widens it at once. Unlike `SO_RCVBUF`, that lets it grow further.
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, in_flight.min(MAX_OPENING_WINDOW));
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, 1);
}

pub(super) fn set_option(
    socket: &Socket,
    level: libc::c_int,
    name: libc::c_int,
    value: libc::c_int,
) {
    let len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the kernel reads `len` bytes.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), len) };
}

/// Asks for BBR in place of a congestion control that takes every loss for congestion. Any other is
/// somebody's choice, and stays.
pub(super) fn withstand_loss(socket: &Socket) {
    let current = socket.tcp_congestion().unwrap_or_default();
    if current.starts_with(b"cubic") || current.starts_with(b"reno") {
        let _ = socket.set_tcp_congestion(b"bbr");
    }
}
