//! Messages between two ranks, on sockets of their own: one for each sender and receiver.
//!
//! A sender offers a message, and the receiver answers once a receive has matched it. A small one
//! travels with its offer, as a letter. A large one follows the answer in chunks, straight from and
//! to the callers' memory. So nothing on a socket ever waits for a receive that has not been made,
//! and a waiting send holds up no other.
//!
//! Any number of threads may each poll their own messages. Whichever runs moves everyone's offers.

mod inbox;
mod matching;
mod outbox;
mod waiting;

pub(crate) use matching::{Label, Offer};
pub(crate) use waiting::check_soon;

use super::Descriptor;
use crate::{
    collectives::{Step, Trouble},
    topology::Rank,
};
use bytemuck::{Pod, Zeroable};
use inbox::Inbox;
use matching::Matching;
use outbox::Outbox;
use rustix::{event::epoll, io::Errno};
use std::{
    collections::HashMap,
    io,
    os::fd::{BorrowedFd, OwnedFd},
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    task::Poll,
};

/// The most that travels with its offer.
pub(crate) const LETTER_BYTES: usize = 16 << 10;

const OFFER: u32 = 0;
const LETTER: u32 = 1;
const CHUNK: u32 = 2;

/// From the sender. The receiver answers with the `id` alone.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    id: u64,
    tag: u64,
    /// Of the message, or of the chunk.
    bytes: u64,
    kind: u32,
    dtype: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Outgoing,
    Incoming,
}

/// What the mail needs to know of the job.
pub(crate) trait Correspondents {
    /// Asks for an outgoing socket.
    fn dial(&self, peer: Rank);

    /// Hands over the proven, non-blocking sockets that have come since the last time.
    fn collect(&self, each: impl FnMut(Rank, Direction, Descriptor));

    /// An eventfd that is signalled when a socket comes, or something has failed.
    fn mail_news(&self) -> BorrowedFd<'_>;
}

/// How many bytes a system call moved, or `None` if the socket has closed.
fn moved(result: Result<usize, Errno>) -> Option<usize> {
    match result {
        Err(Errno::AGAIN) => Some(0),
        Ok(0) | Err(_) => None,
        Ok(bytes) => Some(bytes),
    }
}

fn step<T>(peer: Rank, ready: Option<T>, closed: bool) -> Step<T> {
    match ready {
        Some(value) => Poll::Ready(Ok(value)),
        None if closed => Poll::Ready(Err(Trouble::Closed(peer).into())),
        None => Poll::Pending,
    }
}

pub(crate) struct Post<P> {
    pub peers: P,
    crowded: bool,
    /// Edge-triggered, over every socket.
    epoll: OwnedFd,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    outboxes: HashMap<Rank, Outbox>,
    inboxes: HashMap<Rank, Inbox>,
    matching: Matching,
    last_id: u64,
    sleep: waiting::Sleep,
}

impl State {
    fn serve(&mut self, peer: Rank, direction: Direction) {
        match direction {
            Direction::Outgoing => self.outboxes.entry(peer).or_default().serve(),
            Direction::Incoming => {
                self.inboxes.entry(peer).or_default().serve(peer, &mut self.matching)
            }
        }
    }
}

impl<P: Correspondents> Post<P> {
    pub(crate) fn new(peers: P, crowded: bool) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { peers, crowded, epoll, state: Mutex::default(), changed: Condvar::new() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Offers go out in the order of these calls. Gives the message's id.
    pub(crate) fn offer(&self, to: Rank, label: Label, letter: Option<&[u8]>) -> u64 {
        let state = &mut *self.state();
        state.last_id += 1;
        let kind = if letter.is_some() { LETTER } else { OFFER };
        let (tag, bytes, dtype) = (label.tag, label.bytes as u64, label.dtype as u32);
        let outbox = state.outboxes.entry(to).or_insert_with(|| {
            self.peers.dial(to);
            Outbox::default()
        });
        outbox.queue(
            Header { id: state.last_id, tag, bytes, kind, dtype },
            letter.unwrap_or_default(),
        );
        let id = state.last_id;
        self.note_change(state);
        id
    }

    pub(crate) fn answered(&self, to: Rank, id: u64) -> Step {
        let mut state = self.state();
        let outbox = state.outboxes.entry(to).or_default();
        step(to, outbox.answered.remove(&id).then_some(()), outbox.closed)
    }

    /// Writes some of an answered message. The next call must go on from there.
    pub(crate) fn write(&self, to: Rank, id: u64, bytes: &[u8]) -> Step<usize> {
        let state = &mut *self.state();
        let outbox = state.outboxes.entry(to).or_default();
        let (written, closed) = (outbox.write(id, bytes), outbox.closed);
        if written > 0 || closed {
            self.note_change(state);
        }
        step(to, Some(written).filter(|&written| written > 0), closed)
    }

    /// Receives match in the order of these calls. Gives a ticket.
    pub(crate) fn expect(&self, from: Option<Rank>, tag: u64) -> u64 {
        let state = &mut *self.state();
        state.last_id += 1;
        state.matching.expect(state.last_id, from, tag);
        state.last_id
    }

    /// Lends `open` the offer that has matched the ticket, with its letter if it has one.
    pub(crate) fn matched<T>(
        &self,
        ticket: u64,
        from: Option<Rank>,
        open: impl FnOnce(Offer, Option<&[u8]>) -> T,
    ) -> Step<T> {
        let state = &mut *self.state();
        let closed = from.filter(|from| state.inboxes.get(from).is_some_and(|inbox| inbox.closed));
        step(closed.unwrap_or(Rank(0)), state.matching.take(ticket, open), closed.is_some())
    }

    /// The first offer that no receive has matched.
    pub(crate) fn peek(&self, from: Option<Rank>, tag: Option<u64>) -> Option<Offer> {
        self.state().matching.peek(from, tag)
    }

    pub(crate) fn answer(&self, offer: Offer) {
        let state = &mut *self.state();
        state.inboxes.entry(offer.from).or_default().answers.extend(offer.id.to_le_bytes());
        state.serve(offer.from, Direction::Incoming);
        self.note_change(state);
    }

    /// Whether the answers have left, so that this rank may exit.
    pub(crate) fn has_answered(&self, from: Rank) -> bool {
        self.state().inboxes.get(&from).is_none_or(|inbox| inbox.answers.is_empty() || inbox.closed)
    }

    /// Reads some of an answered message, at most the rest of it.
    pub(crate) fn read(&self, offer: Offer, bytes: &mut [u8]) -> Step<usize> {
        let state = &mut *self.state();
        let inbox = state.inboxes.entry(offer.from).or_default();
        let read = inbox.read(offer.id, bytes);
        if read > 0 {
            inbox.serve(offer.from, &mut state.matching);
        }
        let closed = inbox.closed;
        if read > 0 || closed {
            self.note_change(state);
        }
        step(offer.from, Some(read).filter(|&read| read > 0), closed)
    }

    /// Whether a socket would tell if the peer had gone, after all that it had sent.
    pub(crate) fn is_connected(&self, peer: Rank, direction: Direction) -> bool {
        let state = self.state();
        match direction {
            Direction::Outgoing => state.outboxes.get(&peer).is_some_and(|b| b.socket.is_some()),
            Direction::Incoming => state.inboxes.get(&peer).is_some_and(|b| b.socket.is_some()),
        }
    }
}
