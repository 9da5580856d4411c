//! What a process group's context and its calls share.

use crate::{DistBackendError, interrupt};
use pyo3::prelude::*;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tierce::{
    Error, HeterParallelContext, Result,
    binding::{self, Class, CompletionQueue},
};

/// The tensors of calls that have failed on a GPU. It may use them until the error is acknowledged.
pub type Orphans = Arc<Mutex<Vec<Py<PyAny>>>>;

pub struct Group {
    /// `None` once it is closed.
    pub context: Mutex<Option<Arc<HeterParallelContext>>>,
    pub queue: Arc<CompletionQueue>,
    /// Ends each error's text, to say which group's ranks it names.
    pub postscript: String,
    pub orphans: Orphans,
}

pub fn exception(py: Python, error: &Error, postscript: &str) -> PyErr {
    let text = error.to_string().replace("(TIERCE_TIMEOUT)", "(the timeout of the group or call)");
    let exception = DistBackendError::new_err(text + postscript);
    exception.value(py).setattr("ranks", error.ranks()).err().unwrap_or(exception)
}

impl Group {
    pub fn slot(&self) -> MutexGuard<'_, Option<Arc<HeterParallelContext>>> {
        self.context.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self) -> PyResult<Arc<HeterParallelContext>> {
        if interrupt::is_handling() {
            let problem = "a handler of Ctrl-C cannot make a call while another one waits";
            return Err(DistBackendError::new_err(problem));
        }
        let context = self.slot().clone();
        context.ok_or_else(|| DistBackendError::new_err("the process group has been destroyed"))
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
        exception(py, error, &self.postscript)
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
