//! Polls messages on any thread: yield for a while, then sleep.
//!
//! One sleeper watches the sockets, and the others wait for it. Whoever changes anything wakes all.

use super::{Correspondents, Direction, Post, State};
use crate::{
    topology::Rank,
    transport::wait::{LONGEST_SLEEP, yield_for},
};
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use std::{
    cell::Cell,
    mem::MaybeUninit,
    sync::PoisonError,
    task::Poll,
    time::{Duration, Instant},
};

#[derive(Default)]
pub(super) struct Sleep {
    changes: u64,
    is_watched: bool,
    others: usize,
}

thread_local!(static LIMIT: Cell<Option<Duration>> = const { Cell::new(None) });

/// Says that the current poll waits for something that wakes nobody, so the next is due in `limit`.
pub(crate) fn check_soon(limit: Duration) {
    LIMIT.set(Some(LIMIT.get().map_or(limit, |other| other.min(limit))));
}

impl<P: Correspondents> Post<P> {
    /// Calls `poll` whenever it may have something new to see, until it is ready.
    pub(crate) fn block_on<T>(&self, mut poll: impl FnMut() -> Poll<T>) -> T {
        let mut idle: Option<(u64, Instant)> = None;
        loop {
            let seen = self.serve_sockets();
            let polled = poll();
            let limit = LIMIT.take().map_or(LONGEST_SLEEP, |limit| limit.min(LONGEST_SLEEP));
            if let Poll::Ready(value) = polled {
                return value;
            }
            match idle.filter(|idle| idle.0 == seen).map(|idle| idle.1.elapsed()) {
                None => idle = Some((seen, Instant::now())),
                Some(waited) if waited < yield_for(self.crowded) => std::thread::yield_now(),
                Some(_) => self.sleep(seen, limit),
            }
        }
    }

    /// Has every thread poll again.
    pub(crate) fn wake(&self) {
        self.note_change(&mut self.state());
    }

    pub(super) fn note_change(&self, state: &mut State) {
        state.sleep.changes += 1;
        if state.sleep.is_watched {
            let _ = rustix::io::write(self.peers.mail_news(), &1u64.to_ne_bytes());
        }
        if state.sleep.others > 0 {
            self.changed.notify_all();
        }
    }

    /// Gives the number of changes so far.
    fn serve_sockets(&self) -> u64 {
        let state = &mut *self.state();
        self.peers.collect(|peer, direction, socket| {
            let key = epoll::EventData::new_u64((2 * peer.0 + direction as usize) as u64);
            let flags = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
            // A new socket is writable, so its first event comes at once.
            let (closed, socket) =
                (epoll::add(&self.epoll, &socket, key, flags).is_err(), Some(socket));
            match direction {
                Direction::Outgoing => {
                    let outbox = state.outboxes.entry(peer).or_default();
                    (outbox.socket, outbox.closed) = (socket, closed);
                }
                Direction::Incoming => {
                    let inbox = state.inboxes.entry(peer).or_default();
                    (inbox.socket, inbox.closed) = (socket, closed);
                }
            }
        });
        let mut events = [MaybeUninit::uninit(); 64];
        if let Ok((events @ [_, ..], _)) =
            epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        {
            for key in events.iter().map(|event| event.data.u64() as usize) {
                state.serve(Rank(key / 2), [Direction::Outgoing, Direction::Incoming][key % 2]);
            }
            self.note_change(state);
        }
        state.sleep.changes
    }

    fn sleep(&self, seen: u64, limit: Duration) {
        let mut state = self.state();
        if state.sleep.changes != seen {
            return;
        }
        if state.sleep.is_watched {
            state.sleep.others += 1;
            let woken = self.changed.wait_timeout(state, limit);
            return woken.unwrap_or_else(PoisonError::into_inner).0.sleep.others -= 1;
        }
        state.sleep.is_watched = true;
        drop(state);
        let news = self.peers.mail_news();
        let watched =
            &mut [PollFd::new(&news, PollFlags::IN), PollFd::new(&self.epoll, PollFlags::IN)];
        let _ = rustix::event::poll(watched, Some(&Timespec::try_from(limit).unwrap_or_default()));
        let state = &mut *self.state();
        state.sleep.is_watched = false;
        if rustix::io::read(news, &mut [0; 8]).is_ok() {
            self.note_change(state);
        } else if state.sleep.others > 0 {
            // One of them must watch in this thread's place.
            self.changed.notify_all();
        }
    }
}
