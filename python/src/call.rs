//! A started call. It lets go of its tensors when it ends, whether or not Python still holds it.

use crate::{
    context::Shared,
    interrupt,
    ledger::{Kind, TICK},
    request::{Outcome, Started},
};
use pyo3::prelude::*;
use std::{
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    task::{Poll, Wake, Waker},
    time::{Duration, Instant},
};

#[pyclass(frozen, module = "tierce._native")]
pub struct Call(Arc<Tracker>);

struct Tracker {
    shared: Arc<Shared>,
    kind: Kind,
    state: Mutex<State>,
    ended: Condvar,
}

enum State {
    Running(Running),
    Ended(Outcome),
}

struct Running {
    call: Started,
    /// What keeps its buffers alive.
    owners: Vec<Py<PyAny>>,
    /// Its end is to be reported under this.
    token: Option<u64>,
    /// Whether Python has dropped its handle.
    is_orphan: bool,
}

impl Tracker {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn outcome_within(&self, limit: Duration) -> Option<Outcome> {
        let is_running = |state: &mut State| matches!(state, State::Running(..));
        let waited = self.ended.wait_timeout_while(self.state(), limit, is_running);
        match &*waited.unwrap_or_else(PoisonError::into_inner).0 {
            State::Running(..) => None,
            State::Ended(outcome) => Some(outcome.clone()),
        }
    }
}

/// This runs on the library's threads, so it must never need the interpreter's lock.
impl Wake for Tracker {
    fn wake(self: Arc<Self>) {
        let (waker, mut state) = (Waker::from(self.clone()), self.state());
        let State::Running(running) = &mut *state else { return };
        let mut context = std::task::Context::from_waker(&waker);
        let Poll::Ready(outcome) = running.call.as_mut().poll(&mut context) else { return };
        let token = running.token;
        let leaves_garbage = running.is_orphan && !running.owners.is_empty();
        *state = State::Ended(outcome);
        self.ended.notify_all();
        self.shared.ledger.announce(|entries| {
            *entries.open(self.kind) -= 1;
            entries.watched -= usize::from(token.is_some());
            entries.ended.extend(token);
            entries.has_garbage |= leaves_garbage;
        });
    }
}

impl Call {
    pub fn new(shared: Arc<Shared>, kind: Kind, call: Started, owners: Vec<Py<PyAny>>) -> Self {
        *shared.ledger.entries().open(kind) += 1;
        let state =
            Mutex::new(State::Running(Running { call, owners, token: None, is_orphan: false }));
        let tracker = Arc::new(Tracker { shared, kind, state, ended: Condvar::new() });
        tracker.wake_by_ref();
        Self(tracker)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let State::Running(running) = &mut *self.0.state() {
            running.is_orphan = true;
        }
    }
}

#[pymethods]
impl Call {
    /// Waits up to `limit`, or without one until the call has ended. Says whether it has.
    fn ends_within(&self, py: Python, limit: Option<Duration>) -> PyResult<bool> {
        let (start, limit) = (Instant::now(), limit.unwrap_or(Duration::MAX));
        self.0.shared.check_origin()?;
        let mut has_ended = self.0.outcome_within(Duration::ZERO).is_some();
        while !has_ended && let Some(left) = limit.checked_sub(start.elapsed()) {
            has_ended = py.detach(|| self.0.outcome_within(left.min(TICK)).is_some());
            if !has_ended {
                self.0.shared.check_signals(py)?;
            }
        }
        Ok(has_ended)
    }

    /// Raises the error of a call that has failed. Gives the sender of a receive that has ended.
    fn check(&self, py: Python) -> PyResult<Option<usize>> {
        let outcome = self.0.outcome_within(Duration::ZERO).unwrap_or(Ok(None));
        outcome.map_err(|error| self.0.shared.exception(py, &error))
    }

    /// Hands over those owners of its buffers that `accepts`. The caller must then keep their memory
    /// from being reused.
    fn take_owners(&self, py: Python, accepts: &Bound<PyAny>) -> PyResult<Vec<Py<PyAny>>> {
        let owners: Vec<_> = match &*self.0.state() {
            State::Running(running) => running.owners.iter().map(|o| o.clone_ref(py)).collect(),
            State::Ended(_) => Vec::new(),
        };
        // Python code runs without the call's lock, which the library's threads take.
        let mut taken = Vec::new();
        for owner in owners {
            if accepts.call1((&owner,))?.is_truthy()? {
                taken.push(owner);
            }
        }
        if let State::Running(running) = &mut *self.0.state() {
            running.owners.retain(|owner| !taken.iter().any(|other| other.is(owner)));
        }
        Ok(taken)
    }

    /// Has `Context.next_ended` give this token once the call has ended. Call it at most once.
    fn watch(&self, token: u64) {
        interrupt::count_presses();
        match &mut *self.0.state() {
            State::Running(running) => self.0.shared.ledger.announce(|entries| {
                if entries.watched == 0 {
                    entries.presses = interrupt::presses();
                }
                entries.watched += usize::from(running.token.replace(token).is_none());
            }),
            State::Ended(_) => self.0.shared.ledger.announce(|e| e.ended.push_back(token)),
        }
    }
}
