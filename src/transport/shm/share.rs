//! Hands a node's memory from its first rank to the others, over their Unix sockets.

use super::{
    ActiveBoard,
    doorbell::Doorbell,
    segment::{Segment, Shape},
};
use crate::{
    collectives::{Fault, Step, Trouble},
    topology::{LocalRank, Rank},
    transport::traffic::{Peers, Stall, Traffic},
};
use rustix::{
    event::PollFlags,
    io::Errno,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
};
use std::{
    future::poll_fn,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    task::{Poll, ready},
};

/// Whether this process may make shared memory and doorbells at all. Some sandboxes forbid them.
pub(crate) fn can_share_memory() -> bool {
    Shape { ranks: 1, lane_bytes: 0 }.create().is_ok() && Doorbell::new().is_ok()
}

fn failed(cause: impl Into<io::Error>) -> Fault {
    Trouble::Local(format!("it cannot share memory with its node: {}", cause.into())).into()
}

impl<P: Peers> ActiveBoard<'_, P> {
    /// Joins the node's memory. Every rank of the node does so before its first frame.
    pub(crate) async fn attach(&self) -> Result<(), Fault> {
        let Self { board, traffic } = *self;
        let [first, others @ ..] = &board.ranks[..] else { return Ok(()) };
        if others.is_empty() {
            return Ok(());
        }
        let memory = if board.me == LocalRank(0) {
            let memory = board.shape.create().map_err(failed)?;
            for &peer in others {
                poll_fn(|_| traffic.stream(peer).map(|stream| give(&stream.socket, peer, &memory)))
                    .await?;
            }
            memory
        } else {
            poll_fn(|_| take(*first, traffic)).await?
        };
        let segment = Segment::map(&memory, board.shape).map_err(failed)?;
        let doorbell = Doorbell::new().map_err(failed)?;
        board.attached.get_or_init(|| (segment, doorbell));
        Ok(())
    }
}

/// The socket is new, so it has room.
fn give(socket: impl AsFd, peer: Rank, memory: &OwnedFd) -> Result<(), Fault> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let rights = [memory.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&rights));
    match rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL) {
        Ok(_) => Ok(()),
        Err(Errno::PIPE | Errno::CONNRESET) => Err(Trouble::Closed(peer).into()),
        Err(cause) => Err(failed(cause)),
    }
}

fn take(peer: Rank, traffic: &Traffic<impl Peers>) -> Step<OwnedFd> {
    let socket = &ready!(traffic.stream(peer)).socket;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    match rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags) {
        Err(Errno::AGAIN | Errno::INTR) => traffic.stall(Stall::Socket(peer, PollFlags::IN)),
        Ok(message) if message.bytes > 0 => {
            traffic.moved.set(true);
            let memory = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
                _ => None,
            });
            // The kernel drops a descriptor that the receiver has no room for.
            Poll::Ready(memory.ok_or_else(|| failed(Errno::MFILE)))
        }
        _ => Poll::Ready(Err(Trouble::Closed(peer).into())),
    }
}
