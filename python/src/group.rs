//! What a process group's context and its calls share.

use crate::{errors::Front, interrupt};
use pyo3::prelude::*;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use tierce::{
    Error, HeterParallelContext, Result, Wire,
    binding::{self, Class, CompletionQueue},
};

/// The tensors of calls that have failed on a GPU. It may use them until the error is acknowledged.
pub type Orphans = Arc<Mutex<Vec<Py<PyAny>>>>;

pub struct Group {
    /// `None` once it is closed.
    pub context: Mutex<Option<Arc<HeterParallelContext>>>,
    pub front: Front,
    pub queue: Arc<CompletionQueue>,
    /// Its ranks in the world, or none for the world itself.
    pub members: Vec<usize>,
    /// The format of its sums, if not that of the variables.
    pub wire: OnceLock<Wire>,
    /// The error of a call that finds no context.
    pub absence: &'static str,
    pub orphans: Orphans,
}

impl Group {
    pub fn slot(&self) -> MutexGuard<'_, Option<Arc<HeterParallelContext>>> {
        self.context.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self) -> PyResult<Arc<HeterParallelContext>> {
        if interrupt::is_handling() {
            let problem = "a handler of Ctrl-C cannot make a call while another one waits";
            return Err(self.front.refusal(problem));
        }
        let context = self.slot().clone();
        context.ok_or_else(|| self.front.refusal(self.absence))
    }

    /// Runs `work` without the interpreter's lock.
    pub fn detached<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&HeterParallelContext) -> Result<R> + Send,
    ) -> PyResult<R> {
        let context = self.open()?;
        let outcome = interrupt::during(|| py.detach(move || work(&context)))?;
        outcome.map_err(|error| self.exception(py, &error))
    }

    /// The same, unless the group is closed.
    pub fn if_open(&self, py: Python, work: impl FnOnce(&HeterParallelContext) + Send) {
        let context = self.slot().clone();
        py.detach(move || context.map(|context| work(&context)));
    }

    /// Dropping a context waits for its calls, so one with open calls is left to a thread.
    pub fn close(&self) {
        let context = self.slot().take();
        if let Some(context) = context.filter(|open| binding::has_open_calls(open, &Class::ALL)) {
            drop(std::thread::Builder::new().spawn(move || drop(context)));
        }
    }

    pub fn exception(&self, py: Python, error: &Error) -> PyErr {
        self.front.exception(py, error, &self.members)
    }

    /// A wait that a signal's handler ends leaves the ranks out of step, so it ends the group too.
    pub fn check_signals(&self, py: Python) -> PyResult<()> {
        py.check_signals()
            .inspect_err(|_| self.if_open(py, |context| context.abort(interrupt::REASON)))
    }
}

/// The interpreter frees groups as it shuts down, when a receive may be open that nobody will match.
impl Drop for Group {
    fn drop(&mut self) {
        self.close();
    }
}
