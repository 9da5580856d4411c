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
    pub(crate) fn write(&self, parts: &[IoSlice]) -> Result<usize, LinkError> {
        moved(rustix::net::sendmsg(&self.0, parts, &mut Default::default(), SendFlags::NOSIGNAL))
    }

    /// Fills `first` and then `second` with what has come, and returns how much that was.
    pub(crate) fn read(&self, first: &mut [u8], second: &mut [u8]) -> Result<usize, LinkError> {
        if first.is_empty() {
            return moved(
                rustix::net::recv(&self.0, second, RecvFlags::empty()).map(|read| read.0),
            );
        }
        let parts = &mut [IoSliceMut::new(first), IoSliceMut::new(second)];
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
