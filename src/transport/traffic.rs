//! What the transports of a context share with each other, and with the loop that polls them.

use super::Descriptor;
use crate::{
    collectives::{Fault, Signature, Trouble},
    observe::Meters,
    topology::Rank,
};
use bytemuck::Zeroable;
use rustix::event::PollFlags;
use std::{
    cell::{Cell, OnceCell, RefCell},
    os::fd::BorrowedFd,
    task::Poll,
    time::{Duration, Instant},
};

/// What a transport needs to know of the job.
pub(crate) trait Peers {
    /// A proven, non-blocking stream to `peer`, which asks for it too: a Unix socket if the two
    /// share memory, and TCP if not. It is handed out once.
    fn connect(&self, peer: Rank) -> Poll<Descriptor>;

    fn is_gone(&self, peer: Rank) -> bool;

    fn meters(&self, peer: Rank) -> &Meters;

    /// Now, if there is a timeline.
    fn stage_start(&self) -> Option<Instant> {
        None
    }

    fn stage_end(&self, _stage: &'static str, _start: Instant) {}

    /// An eventfd that is signalled when any other method may have a new answer.
    fn news(&self) -> BorrowedFd<'_>;

    /// Hears that `call` has not moved for `idle`, and on whose sockets it waits. Says how long it
    /// may sleep, or that it failed.
    fn may_sleep(
        &self,
        call: Signature,
        idle: Duration,
        sockets: impl Iterator<Item = Rank>,
    ) -> Result<Duration, Fault>;
}

/// Why a frame did not move.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stall {
    /// Only this rank can help, and no socket would tell if it died.
    On(Rank),
    /// It takes every rank of the node to help.
    Node,
    /// The socket to this rank is not ready.
    Socket(Rank, PollFlags),
}

/// A connection to one rank.
pub(super) struct Stream {
    pub socket: Descriptor,
    /// How much of the current frame, header included, has gone or come.
    pub sent: Cell<usize>,
    pub received: Cell<usize>,
    pub header: Cell<Signature>,
}

/// A rank's connections, the call in progress, and what came of its latest poll.
pub(crate) struct Traffic<P> {
    pub peers: P,
    streams: Vec<OnceCell<Box<Stream>>>,
    pub call: Cell<Signature>,
    pub(super) moved: Cell<bool>,
    /// Whether the call waits for something that wakes nobody, such as a device.
    pub(super) unheralded: Cell<bool>,
    pub(super) stalls: RefCell<Vec<Stall>>,
}

/// A call waits for one frame in each of its four loops at most.
pub(super) const MAX_STALLS: usize = 4;

impl<P: Peers> Traffic<P> {
    pub(crate) fn new(peers: P, world_size: usize) -> Self {
        Self {
            peers,
            streams: (0..world_size).map(|_| OnceCell::new()).collect(),
            call: Cell::new(Signature::zeroed()),
            moved: Cell::new(false),
            unheralded: Cell::new(false),
            stalls: RefCell::new(Vec::with_capacity(MAX_STALLS)),
        }
    }

    /// The connection to `peer`, which is made when first needed.
    pub(super) fn stream(&self, peer: Rank) -> Poll<&Stream> {
        if let Some(stream) = self.streams[peer.0].get() {
            return Poll::Ready(stream);
        }
        let Poll::Ready(socket) = self.peers.connect(peer) else {
            return self.stall(Stall::On(peer));
        };
        self.moved.set(true);
        let (sent, received, header) = (Cell::new(0), Cell::new(0), Cell::new(Signature::zeroed()));
        let stream = Box::new(Stream { socket, sent, received, header });
        Poll::Ready(self.streams[peer.0].get_or_init(|| stream))
    }

    pub(super) fn socket(&self, peer: Rank) -> Option<&Descriptor> {
        self.streams[peer.0].get().map(|stream| &stream.socket)
    }

    /// Closes the connection to `peer`, which must have no more use.
    pub(crate) fn hang_up(&mut self, peer: Rank) {
        self.streams[peer.0].take();
    }

    pub(super) fn stall<T>(&self, stall: Stall) -> Poll<T> {
        self.stalls.borrow_mut().push(stall);
        Poll::Pending
    }

    #[inline]
    pub(super) fn check(&self, from: Rank, theirs: Signature) -> Result<(), Fault> {
        if theirs == self.call.get() { Ok(()) } else { Err(Trouble::Mismatch(from, theirs).into()) }
    }
}
