//! Tells the control thread of connections that end, even while no call is using them.

use crate::topology::ProcessId;
use rustix::event::{Timespec, epoll};
use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
};
use tokio::io::{Interest, unix::AsyncFd};

/// Data that come on the connections do not wake it.
pub(crate) struct Hangups(AsyncFd<OwnedFd>);

impl Hangups {
    #[allow(unsafe_code)]
    pub(crate) fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        // SAFETY: an `OwnedFd` owns one open descriptor for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register_with_interest(epoll, Interest::READABLE) }?))
    }

    pub(crate) fn watch(&self, socket: impl AsFd, peer: ProcessId) -> io::Result<()> {
        let flags = epoll::EventFlags::RDHUP | epoll::EventFlags::ONESHOT;
        Ok(epoll::add(self.0.get_ref(), socket, epoll::EventData::new_u64(peer.0 as u64), flags)?)
    }

    /// Waits for some peers to which a connection has ended. Each connection is told of once.
    pub(crate) async fn next(&self) -> Vec<ProcessId> {
        let take = |epoll: &OwnedFd| {
            let mut events = [MaybeUninit::uninit(); 64];
            let (events, _) = epoll::wait(epoll, &mut events, Some(&Timespec::default()))?;
            if events.is_empty() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            Ok(events.iter().map(|event| ProcessId(event.data.u64() as usize)).collect())
        };
        self.0.async_io(Interest::READABLE, take).await.unwrap_or_default()
    }
}
