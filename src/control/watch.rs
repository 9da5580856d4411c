//! Where a context's calls and the control thread meet. A call that never sleeps takes no lock.

use super::message::{ContextId, Loss, Status, Verdict};
use crate::{collectives::Signature, topology::Rank};
use rustix::event::{EventfdFlags, eventfd};
use std::{
    collections::{HashMap, HashSet},
    io,
    os::fd::OwnedFd,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

/// Every rank named here is a rank of the job.
pub(super) struct Watch {
    pub context: ContextId,
    /// The job's rank for each of the context's.
    pub members: Arc<[Rank]>,
    pub entered: AtomicU64,
    pub finished: AtomicU64,
    /// The first call that a verdict or a departure dooms.
    pub fails_from: AtomicU64,
    pub slept: AtomicBool,
    pub has_mail: AtomicBool,
    state: Mutex<State>,
    pub decided: Condvar,
    /// An eventfd for the collectives, and one for the mail.
    pub news: [OwnedFd; 2],
}

#[derive(Default)]
pub(super) struct State {
    pub slept_in: Option<Signature>,
    pub verdict: Option<Verdict>,
    /// The first call that some member will never enter, and why.
    pub bound: Option<(u64, Rank, Loss)>,
    pub departed: HashMap<Rank, Loss>,
    pub dialled: HashSet<Rank>,
    /// Ranks whose sockets have kept a call waiting, so that the way to them should be tested.
    pub suspects: Vec<Rank>,
}

impl Watch {
    pub fn new(context: ContextId, members: Arc<[Rank]>) -> io::Result<Self> {
        let news = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self {
            context,
            members,
            entered: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            fails_from: AtomicU64::new(u64::MAX),
            slept: AtomicBool::new(false),
            has_mail: AtomicBool::new(true),
            state: Mutex::new(State { suspects: Vec::with_capacity(8), ..State::default() }),
            decided: Condvar::new(),
            news: [news()?, news()?],
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> Status {
        Status { entered: self.entered.load(Relaxed), slept_in: self.state().slept_in }
    }

    pub fn fail(&self, verdict: &Verdict) {
        let mut state = self.state();
        if state.verdict.as_ref().is_none_or(|known| verdict.from_call < known.from_call) {
            state.verdict = Some(verdict.clone());
        }
        self.fails_from.fetch_min(verdict.from_call, Relaxed);
        self.decided.notify_all();
        self.notify();
    }

    /// `rank` has left. That is a fault only for a call that needs it.
    pub fn depart(&self, rank: Rank, from_call: u64, loss: Loss) {
        let mut state = self.state();
        state.departed.insert(rank, loss);
        if state.bound.is_none_or(|(known, ..)| from_call < known) {
            state.bound = Some((from_call, rank, loss));
        }
        self.fails_from.fetch_min(from_call, Relaxed);
        self.notify();
    }

    pub fn notify(&self) {
        // The counters cannot fill up.
        self.news.iter().for_each(|news| _ = rustix::io::write(news, &1u64.to_ne_bytes()));
    }
}
