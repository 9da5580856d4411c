//! A started call. It lets go of its tensors when it ends, whether or not Python still holds it.

use crate::{
    errors::Front,
    group::{Group, Orphans},
    interrupt::{self, TICK},
    memory::RawStream,
    queue::NUDGE,
};
use pyo3::prelude::*;
use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Wake, Waker},
    time::{Duration, Instant},
};
use tierce::binding::{CompletionQueue, Request};

#[pyclass(frozen, module = "tierce._native")]
pub struct Call {
    request: Arc<Request>,
    group: Arc<Group>,
    tracker: Arc<Tracker>,
}

struct Tracker {
    queue: Arc<CompletionQueue>,
    /// `None` once the call has ended.
    running: Mutex<Option<Running>>,
}

#[derive(Default)]
struct Running {
    /// What keeps its buffers alive.
    owners: Vec<Py<PyAny>>,
    /// What goes into the queue at its end.
    token: Option<u64>,
    /// How often Ctrl-C had been pressed when it came to be watched.
    presses: usize,
    /// For a call on a GPU, the call itself, and where its owners go if it fails.
    on_gpu: Option<(Arc<Request>, Orphans)>,
}

impl Tracker {
    fn running(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// This runs on the library's threads, so it must never need the interpreter's lock.
impl Wake for Tracker {
    fn wake(self: Arc<Self>) {
        let Some(Running { owners, token, on_gpu, .. }) = self.running().take() else { return };
        match on_gpu {
            Some((request, orphans)) if matches!(request.outcome(), Some(Err(_))) => {
                orphans.lock().unwrap_or_else(PoisonError::into_inner).extend(owners);
            }
            _ => drop(owners),
        }
        if let Some(token) = token {
            self.queue.push(token);
        }
    }
}

impl Call {
    pub fn new(
        request: Request,
        group: Arc<Group>,
        owners: Vec<Py<PyAny>>,
        is_on_gpu: bool,
    ) -> Self {
        let request = Arc::new(request);
        let on_gpu = is_on_gpu.then(|| (request.clone(), group.orphans.clone()));
        let running = Mutex::new(Some(Running { owners, on_gpu, ..Running::default() }));
        let tracker = Arc::new(Tracker { queue: group.queue.clone(), running });
        let waker = Waker::from(tracker.clone());
        if request.notify(&waker).is_some() {
            waker.wake();
        }
        Self { request, group, tracker }
    }
}

/// Tensors that another thread drops are freed only once some thread takes the interpreter's lock.
/// With the handle gone, the program's own threads may never do so.
impl Drop for Call {
    fn drop(&mut self) {
        if self.group.front == Front::PyTorch
            && self.request.outcome().is_none()
            && let Some(running) = self.tracker.running().as_mut().filter(|r| !r.owners.is_empty())
        {
            running.token.get_or_insert(NUDGE);
        }
    }
}

#[pymethods]
impl Call {
    /// Waits up to `limit`, or without one until the call has ended. Returns whether it has.
    fn ends_within(&self, py: Python, limit: Option<Duration>) -> PyResult<bool> {
        let start = Instant::now();
        let limit = limit.unwrap_or(Duration::MAX);
        let mut has_ended = self.request.ends_within(Duration::ZERO);
        while !has_ended && let Some(left) = limit.checked_sub(start.elapsed()) {
            has_ended = py.detach(|| self.request.ends_within(left.min(TICK)));
            if !has_ended {
                self.group.check_signals(py)?;
            }
        }
        if has_ended {
            // The library wakes the tracker only after it has given the outcome.
            self.tracker.wake_by_ref();
        }
        Ok(has_ended)
    }

    /// Waits for a message, which is timed only from here on. Returns whether it has succeeded.
    fn wait_for_message(&self, py: Python) -> PyResult<bool> {
        if self.request.outcome().is_none() {
            self.request.time_out_after(self.group.open()?.timeout());
        }
        self.ends_within(py, None)?;
        Ok(matches!(self.request.outcome(), Some(Ok(_))))
    }

    /// Makes `stream` wait for the call, on the device. For one that no stream can follow, this waits
    /// for its end instead. A message is timed from here on.
    fn order_before(&self, py: Python, stream: RawStream) -> PyResult<()> {
        if self.request.outcome().is_some() {
            return self.check(py).map(drop);
        }
        self.group.detached(py, |context| {
            self.request.time_out_after(context.timeout());
            self.request.order_before(&stream.open()?)
        })
    }

    /// Whether it is in flight, and a stream can follow it at once.
    fn is_queued(&self) -> bool {
        self.request.is_queued()
    }

    /// Raises the error of a call that has failed. Returns the sender of a receive that has ended.
    fn check(&self, py: Python) -> PyResult<Option<usize>> {
        self.request.outcome().unwrap_or(Ok(None)).map_err(|error| self.group.exception(py, &error))
    }

    /// Hands over those owners of its buffers that `accepts`. The caller must then keep their memory
    /// from being reused.
    fn take_owners(&self, py: Python, accepts: &Bound<PyAny>) -> PyResult<Vec<Py<PyAny>>> {
        let owners: Vec<_> = match &*self.tracker.running() {
            Some(running) => running.owners.iter().map(|owner| owner.clone_ref(py)).collect(),
            None => Vec::new(),
        };
        // Python code runs without the call's lock, which the library's threads take.
        let mut taken = Vec::new();
        for owner in owners {
            if accepts.call1((&owner,))?.is_truthy()? {
                taken.push(owner);
            }
        }
        if let Some(running) = &mut *self.tracker.running() {
            running.owners.retain(|owner| !taken.iter().any(|other| other.is(owner)));
        }
        Ok(taken)
    }

    /// Has the queue give this token once the call has ended. Call it at most once.
    fn watch(&self, token: u64) {
        interrupt::count_presses();
        match &mut *self.tracker.running() {
            Some(running) => {
                running.token = Some(token);
                running.presses = interrupt::presses();
            }
            None => self.tracker.queue.push(token),
        }
        self.request.hurry();
    }

    /// Calls it off if Ctrl-C has been pressed since it came to be watched, and is to end the program.
    fn cancel_if_interrupted(&self, py: Python) -> PyResult<()> {
        let presses = self.tracker.running().as_ref().map(|running| running.presses);
        if presses.is_some_and(|presses| presses != interrupt::presses())
            && interrupt::ends_the_program(py)?
        {
            py.detach(|| self.request.cancel(interrupt::REASON));
        }
        Ok(())
    }
}
