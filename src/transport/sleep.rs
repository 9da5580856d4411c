//! Puts threads to sleep until a link may have news.
//!
//! One sleeper watches the sockets and the doorbell, and the others wait for it. Any news wakes all.

use super::shm::Doorbell;
use crate::sync::{lock, wait_until};
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Condvar, Mutex,
        atomic::{AtomicBool, Ordering, fence},
    },
    time::Duration,
};

/// The key of the doorbell's events. The others need no answer.
const DOORBELL: u64 = 1;

pub(super) struct Sleepers {
    /// It is edge-triggered, so bytes that nobody wants yet wake the sleepers only once.
    epoll: OwnedFd,
    alarm: OwnedFd,
    /// `None` if no other process shares this one's memory.
    pub doorbell: Option<Doorbell>,
    has_any: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    sleepers: usize,
    /// How often they have been woken.
    wakes: u64,
    is_watched: bool,
}

impl Sleepers {
    pub fn new(needs_doorbell: bool) -> io::Result<Self> {
        let sleepers = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            alarm: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            doorbell: needs_doorbell.then(Doorbell::new).transpose()?,
            has_any: AtomicBool::new(false),
            state: Mutex::default(),
            changed: Condvar::new(),
        };
        sleepers.add(&sleepers.alarm, 0, epoll::EventFlags::IN | epoll::EventFlags::ET)?;
        if let Some(doorbell) = &sleepers.doorbell {
            sleepers.add(doorbell, DOORBELL, epoll::EventFlags::IN)?;
        }
        Ok(sleepers)
    }

    pub fn watch(&self, socket: impl AsFd) -> io::Result<()> {
        self.add(socket, 0, epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET)
    }

    fn add(&self, source: impl AsFd, key: u64, flags: epoll::EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, epoll::EventData::new_u64(key), flags)?)
    }

    /// Counts this thread as a sleeper. It must then poll once more, and may [sleep](Self::sleep)
    /// with what this returns. `tell_node` announces the sleep to the other processes.
    pub fn enter(&self, tell_node: impl FnOnce()) -> u64 {
        let mut state = lock(&self.state);
        state.sleepers += 1;
        self.has_any.store(true, Ordering::Relaxed);
        tell_node();
        fence(Ordering::SeqCst);
        state.wakes
    }

    /// `tell_node` is called if this was the last sleeper.
    pub fn leave(&self, tell_node: impl FnOnce()) {
        let mut state = lock(&self.state);
        state.sleepers -= 1;
        if state.sleepers == 0 {
            self.has_any.store(false, Ordering::Relaxed);
            tell_node();
        }
    }

    /// A fence must lie between the news and this call. Of that fence and the one in `enter`, one
    /// comes first, so either the sleeper's last poll sees the news, or this sees the sleeper.
    #[inline]
    pub fn wake(&self) {
        if self.has_any.load(Ordering::Relaxed) {
            self.wake_all();
        }
    }

    #[cold]
    fn wake_all(&self) {
        let mut state = lock(&self.state);
        state.wakes += 1;
        if state.is_watched {
            // The counter cannot fill up, so nobody needs to read it.
            let _ = rustix::io::write(&self.alarm, &1u64.to_ne_bytes());
        }
        self.changed.notify_all();
    }

    pub fn sleep(&self, wakes: u64, limit: Duration) {
        let mut state = lock(&self.state);
        if state.is_watched || state.wakes != wakes {
            drop(wait_until(&self.changed, state, limit, |state| state.wakes != wakes));
            return;
        }
        state.is_watched = true;
        drop(state);
        let limit = Timespec::try_from(limit).unwrap_or_default();
        let mut events = [MaybeUninit::uninit(); 64];
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&limit))
            && let Some(doorbell) = &self.doorbell
            && events.iter().any(|event| event.data.u64() == DOORBELL)
        {
            doorbell.quiet();
        }
        // Even after a timeout the others wake, since one of them must watch in this thread's place.
        let mut state = lock(&self.state);
        state.is_watched = false;
        state.wakes += 1;
        self.changed.notify_all();
    }
}
