//! Where the outcome of a started call goes.

use super::supervision::Limit;
use crate::{
    error::Result,
    sync::{lock, wait_until},
};
use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, OnceLock},
    task::{Wake, Waker},
    time::{Duration, Instant},
};

/// How a call has ended: for a receive, with its sender.
pub(crate) type Outcome = Result<Option<usize>>;

#[derive(Default)]
pub(super) struct Completion {
    outcome: OnceLock<Outcome>,
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    waker: Option<Waker>,
    has_waiter: bool,
    /// A timeout that was given after the call had started, and when.
    late_timeout: Option<(Duration, Instant)>,
}

impl Completion {
    #[inline]
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.get()
    }

    /// Returns the waker that must then be woken. That is the program's code, and may panic.
    pub fn complete(&self, outcome: Outcome) -> Option<Waker> {
        self.outcome.get_or_init(|| outcome);
        let mut state = lock(&self.state);
        if state.has_waiter {
            self.ended.notify_all();
        }
        state.waker.take()
    }

    /// Has `waker` woken at the end, in place of any earlier one. The caller must then look again.
    pub fn register(&self, waker: &Waker) {
        lock(&self.state).waker = Some(waker.clone());
    }

    pub fn wait(&self, limit: Duration) {
        let mut state = lock(&self.state);
        state.has_waiter = true;
        drop(wait_until(&self.ended, state, limit, |_| self.outcome().is_some()));
    }

    pub fn set_late_timeout(&self, timeout: Duration) {
        lock(&self.state).late_timeout.get_or_insert_with(|| (timeout, Instant::now()));
    }

    /// How long a message that was started with `timeout` may now wait.
    pub fn limit(&self, timeout: Option<Duration>) -> Limit {
        match lock(&self.state).late_timeout {
            Some((timeout, since)) => Limit { timeout: Some(timeout), since: Some(since) },
            None => Limit { timeout, since: None },
        }
    }
}

/// Collects the ends of any number of calls, for threads that act on them in the order they come.
#[derive(Default)]
pub struct CompletionQueue {
    tokens: Mutex<VecDeque<u64>>,
    changed: Condvar,
}

impl CompletionQueue {
    /// Adds a token, as the end of a call does.
    pub fn push(&self, token: u64) {
        lock(&self.tokens).push_back(token);
        self.changed.notify_one();
    }

    /// Takes the oldest token, or returns `None` if none has come within `limit`.
    pub fn pop(&self, limit: Duration) -> Option<u64> {
        wait_until(&self.changed, lock(&self.tokens), limit, |tokens| !tokens.is_empty())
            .pop_front()
    }

    /// A waker that adds `token`.
    pub fn waker(self: &Arc<Self>, token: u64) -> Waker {
        Arc::new(Entry { queue: self.clone(), token }).into()
    }
}

struct Entry {
    queue: Arc<CompletionQueue>,
    token: u64,
}

impl Wake for Entry {
    fn wake(self: Arc<Self>) {
        self.queue.push(self.token);
    }
}
