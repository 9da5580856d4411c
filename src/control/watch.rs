//! Where a context's calls and the control thread meet. A call that never sleeps takes no lock.

use super::{
    Job,
    diagnosis::diagnose,
    driver::Command,
    message::{Cause, ContextId, Loss, Status, Verdict},
};
use crate::{
    collectives::{Fault, Signature, Trouble},
    error::{Error, Result},
    topology::Rank,
    transport::Peers,
};
use rustix::event::{EventfdFlags, eventfd};
use std::{
    collections::HashSet,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

/// Far longer than the protocol takes to settle a fault, with or without a hub.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(10);

/// The control thread's side.
pub(super) struct Watch {
    pub context: ContextId,
    /// The job's rank for each of the context's.
    pub members: Arc<[Rank]>,
    entered: AtomicU64,
    fails_from: AtomicU64,
    slept: AtomicBool,
    state: Mutex<State>,
    decided: Condvar,
    news: OwnedFd,
}

#[derive(Default)]
struct State {
    slept_in: Option<Signature>,
    cause: Option<Cause>,
    dialled: HashSet<Rank>,
}

impl Watch {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> Status {
        Status { entered: self.entered.load(Relaxed), slept_in: self.state().slept_in }
    }

    pub fn has_slept(&self) -> bool {
        self.slept.swap(false, Relaxed)
    }

    pub fn fail(&self, verdict: &Verdict) {
        let mut state = self.state();
        state.cause = Some(verdict.cause.clone());
        self.fails_from.store(verdict.from_call, Relaxed);
        self.decided.notify_all();
        self.notify();
    }

    pub fn notify(&self) {
        // The counter cannot fill up.
        let _ = rustix::io::write(&self.news, &1u64.to_ne_bytes());
    }
}

/// The context's side. The ranks that it takes and gives are the context's own.
pub(crate) struct Membership {
    job: Arc<Job>,
    watch: Arc<Watch>,
    timeout: Duration,
}

impl Membership {
    pub(crate) fn open(
        job: Arc<Job>,
        context: ContextId,
        members: Arc<[Rank]>,
        timeout: Duration,
    ) -> Result<Self> {
        let news = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let watch = Arc::new(Watch {
            context,
            members,
            entered: AtomicU64::new(0),
            fails_from: AtomicU64::new(u64::MAX),
            slept: AtomicBool::new(false),
            state: Mutex::default(),
            decided: Condvar::new(),
            news: news.map_err(|cause| Error::system("make an eventfd", cause))?,
        });
        job.tell(Command::Open(watch.clone()));
        Ok(Self { job, watch, timeout })
    }

    /// Numbers the next call. Calls on one context are made one at a time.
    #[inline]
    pub(crate) fn enter(&self) -> u64 {
        let number = self.watch.entered.load(Relaxed);
        self.watch.entered.store(number + 1, Relaxed);
        number
    }

    #[inline]
    pub(crate) fn check(&self, call: u64) -> Result<(), Fault> {
        if self.watch.fails_from.load(Relaxed) <= call {
            Err(Trouble::Cancelled.into())
        } else {
            Ok(())
        }
    }

    /// Reports a fault, and waits to hear the first cause, of which it may be only an echo.
    #[cold]
    pub(crate) fn settle(&self, call: Signature, trouble: Trouble) -> Error {
        let (me, members) = (self.job.rank, &self.watch.members);
        let seen = match trouble {
            Trouble::Closed(peer) => Cause::Lost(members[peer.0], Loss::Closed),
            Trouble::Mismatch(peer, theirs) => {
                Cause::Mismatch(vec![(me, call), (members[peer.0], theirs)])
            }
            Trouble::Disagreement(peer, sides) => Cause::Disagreement(members[peer.0], sides),
            Trouble::Local(reason) => Cause::Broken { rank: me, reason },
            Trouble::TimedOut => Cause::Stalled { present: vec![me], waited: self.timeout },
            Trouble::Cancelled => {
                Cause::Broken { rank: me, reason: "its call was cancelled".into() }
            }
        };
        self.watch.state().slept_in = Some(call);
        if self.check(call.number).is_ok() {
            let verdict = Verdict {
                context: self.watch.context,
                from_call: call.number,
                cause: seen.clone(),
            };
            self.job.tell(Command::Propose(verdict));
        }
        let undecided = |_: &mut State| self.check(call.number).is_ok();
        let waited =
            self.watch.decided.wait_timeout_while(self.watch.state(), VERDICT_TIMEOUT, undecided);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let settled = state.cause.as_ref().filter(|_| self.check(call.number).is_err());
        diagnose(settled.unwrap_or(&seen), call, members, &self.job.shared.roster)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.job.tell(Command::Close(self.watch.context));
    }
}

impl Peers for Membership {
    fn connect(&self, peer: Rank) -> Poll<OwnedFd> {
        let (context, peer) = (self.watch.context, self.watch.members[peer.0]);
        if peer < self.job.rank && self.watch.state().dialled.insert(peer) {
            self.job.tell(Command::Connect(context, peer));
        }
        self.job.shared.links().remove(&(context, peer)).map_or(Poll::Pending, Poll::Ready)
    }

    fn is_gone(&self, peer: Rank) -> bool {
        self.job.shared.is_gone(self.watch.members[peer.0])
    }

    fn news(&self) -> BorrowedFd<'_> {
        self.watch.news.as_fd()
    }

    fn may_sleep(&self, call: Signature, idle: Duration) -> Result<Duration, Fault> {
        self.watch.state().slept_in = Some(call);
        self.watch.slept.store(true, Relaxed);
        self.check(call.number)?;
        self.timeout.checked_sub(idle).ok_or_else(|| Trouble::TimedOut.into())
    }
}
