//! A proven connection that carries data. Its reads and writes never wait.

use super::Descriptor;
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

    /// The same for several parts, at a slightly higher cost.
    #[inline]
    pub(crate) fn write_vectored(&self, parts: &[IoSlice]) -> Result<usize, LinkError> {
        moved(rustix::net::sendmsg(&self.0, parts, &mut Default::default(), SendFlags::NOSIGNAL))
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

    /// Gets ready to close. Closing a socket with unread bytes resets it, and so does a byte that
    /// comes later. A reset drops whatever is unsent, so this waits up to `limit` for that to leave.
    pub(crate) fn linger(&self, limit: Duration) {
        let _ = self.0.set_tcp_notsent_lowat(1);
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
