//! A proven connection that carries data. Its reads and writes never wait.

use super::{Descriptor, Statistics, tuning};
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
    net::{RecvFlags, SendFlags},
};
use std::{
    io::{IoSlice, IoSliceMut},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

/// Why nothing more can pass to or from a process.
#[derive(Clone, Debug)]
pub(crate) enum LinkError {
    /// It has closed the connection, or has sent nonsense.
    Closed,
    /// It could not be called, for this reason.
    Unreachable(Box<str>),
    /// The fault is this process's own.
    Local(Box<str>),
}

pub(crate) struct DataStream(pub Descriptor);

#[inline]
fn moved(result: Result<usize, Errno>) -> Result<usize, LinkError> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(cause @ (Errno::NOMEM | Errno::NOBUFS)) => {
            Err(LinkError::Local(format!("a socket failed: {cause}").into()))
        }
        Ok(0) | Err(_) => Err(LinkError::Closed),
        Ok(bytes) => Ok(bytes),
    }
}

impl DataStream {
    /// Returns how many bytes the socket had room for. There must be some to write.
    #[inline]
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<usize, LinkError> {
        moved(rustix::net::send(&self.0, bytes, SendFlags::NOSIGNAL))
    }

    /// The same for several parts, at a slightly higher cost. If they `end_record`, the kernel adds
    /// no later write to their packets, which it would do whatever the limit on unsent bytes.
    #[inline]
    pub(crate) fn write_vectored(
        &self,
        parts: &[IoSlice],
        end_record: bool,
    ) -> Result<usize, LinkError> {
        let flags =
            SendFlags::NOSIGNAL | if end_record { SendFlags::EOR } else { SendFlags::empty() };
        moved(rustix::net::sendmsg(&self.0, parts, &mut Default::default(), flags))
    }

    /// Returns how many bytes have come. There must be room for some.
    #[inline]
    pub(crate) fn read(&self, room: &mut [u8]) -> Result<usize, LinkError> {
        moved(rustix::net::recv(&self.0, room, RecvFlags::empty()).map(|read| read.0))
    }

    /// The same for several parts, which are filled in order.
    #[inline]
    pub(crate) fn read_vectored(&self, parts: &mut [IoSliceMut]) -> Result<usize, LinkError> {
        let read =
            rustix::net::recvmsg(&self.0, parts, &mut Default::default(), RecvFlags::empty());
        moved(read.map(|message| message.bytes))
    }

    /// How many bytes a read would give now.
    pub(crate) fn available(&self) -> usize {
        rustix::io::ioctl_fionread(&self.0).unwrap_or(0) as usize
    }

    /// Whether the bytes cross a network, so that its delay, loss and rate are worth measuring.
    pub(crate) fn is_remote(&self) -> bool {
        let peer = self.0.peer_addr().ok().and_then(|address| address.as_socket());
        peer.is_some_and(|address| !address.ip().to_canonical().is_loopback())
    }

    pub(crate) fn statistics(&self) -> Statistics {
        Statistics::of(&self.0).unwrap_or_default()
    }

    /// Has writes wait while this much is unsent. With `None`, only the socket's buffer limits that.
    pub(crate) fn limit_unsent(&self, bytes: Option<usize>) {
        let _ = self.0.set_tcp_notsent_lowat(bytes.unwrap_or(0) as u32);
    }

    /// Both ends must call it, since it also keeps acknowledgements from being delayed for longer.
    pub(crate) fn suit_path(&self) {
        tuning::suit_path(&self.0);
    }

    pub(crate) fn withstand_loss(&self) {
        tuning::withstand_loss(&self.0);
    }

    /// Has the kernel try again to send what the socket holds. Returns false if that is nothing.
    ///
    /// If this machine's own queue refuses a packet while no other is on its way, no acknowledgement
    /// comes to prompt another try. The kernel then waits 200 ms or more, whatever the round trip.
    pub(crate) fn nudge(&self) -> bool {
        let Statistics { has_unsent, has_unacknowledged, .. } = self.statistics();
        if has_unsent && !has_unacknowledged {
            // Setting this option sends what is pending, although it is set already.
            let _ = self.0.set_tcp_nodelay(true);
        }
        has_unsent
    }

    /// Gets ready to close. Closing a socket with unread bytes resets it, and so does a byte that
    /// comes later. A reset drops whatever is unsent, so this waits up to `limit` for that to leave.
    pub(crate) fn linger(&self, limit: Duration) {
        self.limit_unsent(Some(1));
        let limit = Timespec::try_from(limit).unwrap_or_default();
        let _ = rustix::event::poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], Some(&limit));
        let _ = rustix::net::recv(&self.0, &mut [0; 64 << 10], RecvFlags::empty());
    }
}

impl AsFd for DataStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
