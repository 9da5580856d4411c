//! A trainer's queue of gradients, and the thread that sends them.

use super::{
    Gradient,
    batch::Batch,
    protocol::{Cluster, TICK},
};
use crate::{Error, Result, Synchrony};
use std::{
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

/// How many pushes may queue in async mode. It bounds how stale a gradient can get.
const CAPACITY: usize = 20;

pub(super) struct Outbox {
    pub cluster: Cluster,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queued: Batch,
    /// Counts of pushes since the start.
    pushed: u64,
    applied: u64,
    /// How many replicas push, while there are any.
    replicas: Option<usize>,
    /// Whether they are stopping, so that the next round may never be full.
    is_stopping: bool,
    is_closing: bool,
    /// Why nothing more can be sent.
    end: Option<Error>,
}

impl State {
    fn round(&self) -> usize {
        self.replicas.unwrap_or(1)
    }

    /// Whether what is queued will go as part of a round, and so must wait until that is full.
    fn in_round(&self, synchrony: Synchrony) -> bool {
        synchrony != Synchrony::Async && !self.is_stopping
    }
}

pub(super) fn closed() -> Error {
    Error::invalid("the trainer has been closed")
}

impl Outbox {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, state: Mutex::default(), changed: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    /// The sender ends every wait: it times out, and it sees a lost rank.
    fn wait(&self, done: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        let waited = self.changed.wait_while(self.state(), |s| !done(s) && s.end.is_none());
        let state = waited.unwrap_or_else(PoisonError::into_inner);
        state.end.clone().map_or(Ok(state), Err)
    }

    pub fn check(&self) -> Result<()> {
        self.wait(|_| true).map(drop)
    }

    pub fn push(&self, rate: f32, gradients: &[(usize, &Gradient)]) -> Result<()> {
        let is_async = self.cluster.synchrony == Synchrony::Async;
        let mut state = self
            .wait(|state| state.queued.pushes < if is_async { CAPACITY } else { state.round() })?;
        if state.is_closing {
            return Err(closed());
        }
        state.queued.add(rate, gradients);
        state.pushed += 1;
        let own = state.pushed;
        drop(state);
        self.changed.notify_all();
        self.wait(|state| is_async || state.applied >= own).map(drop)
    }

    pub fn applied(&self) -> u64 {
        self.state().applied
    }

    /// Waits until all that has been pushed so far has been applied. Pushes that wait for the rest of
    /// a round have not returned, and do not count: that round may need the caller's own.
    pub fn flush(&self) -> Result<()> {
        let state = self.state();
        let held = if state.in_round(self.cluster.synchrony) { state.queued.pushes } else { 0 };
        let due = state.pushed - held as u64;
        drop(state);
        self.wait(|state| state.applied >= due).map(drop)
    }

    /// Takes no more pushes, and sends all that it has taken.
    pub fn drain(&self) -> Result<()> {
        self.change(|state| {
            state.is_closing = true;
            state.is_stopping |= state.replicas.is_some();
        });
        self.wait(|state| state.applied == state.pushed).map(drop)
    }

    pub fn end(&self, why: Error) {
        self.change(|state| _ = state.end.get_or_insert(why));
    }

    pub fn admit_replicas(&self, count: usize) -> Result<()> {
        let mut state = self.wait(|_| true)?;
        let problem = match self.cluster.synchrony {
            Synchrony::Sync => "in sync mode: expected async or half-async",
            _ if state.replicas.is_some() => "while the trainer has others",
            _ => {
                state.replicas = Some(count);
                return Ok(());
            }
        };
        Err(Error::invalid(format!("replicas cannot start {problem}")))
    }

    /// From now on, what replicas push is sent at once, outside the rounds.
    pub fn release_replicas(&self) {
        self.change(|state| state.is_stopping = true);
    }

    pub fn forget_replicas(&self) {
        self.change(|state| (state.replicas, state.is_stopping) = (None, false));
    }

    /// The sender's life.
    pub fn send(&self) {
        let mut batch = Batch::default();
        let why = loop {
            let sent = self.next(&mut batch).and_then(|in_round| {
                if self.cluster.synchrony != Synchrony::Async {
                    batch.take_mean();
                }
                self.cluster.push(&batch, in_round)
            });
            if let Err(error) = sent {
                break error;
            }
            self.change(|state| state.applied += batch.pushes as u64);
            batch.clear();
        };
        self.end(why);
    }

    /// Swaps the empty `batch` for one that is due. Says whether that is part of a round.
    fn next(&self, batch: &mut Batch) -> Result<bool> {
        let cluster = &self.cluster;
        let mut begun = None;
        loop {
            let in_round = |state: &State| state.in_round(cluster.synchrony);
            let is_due = |s: &State| s.queued.pushes >= if in_round(s) { s.round() } else { 1 };
            let waited = self
                .changed
                .wait_timeout_while(self.state(), TICK, |s| !is_due(s) && s.end.is_none());
            let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.end.clone().map_or(Ok(()), Err)?;
            if is_due(&state) {
                std::mem::swap(batch, &mut state.queued);
                self.changed.notify_all();
                return Ok(in_round(&state));
            }
            let pushes = state.queued.pushes;
            let round = state.round();
            drop(state);
            cluster.check_on(cluster.rank_of(0))?;
            if pushes > 0
                && begun.get_or_insert_with(Instant::now).elapsed() > cluster.ctx.timeout()
            {
                return Err(cluster.fail(&format!(
                    "a round timed out (TIERCE_TIMEOUT): only {pushes} of {round} replicas pushed"
                )));
            }
        }
    }
}
