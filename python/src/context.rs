//! The context of one process group. Nothing here waits while it holds the interpreter's lock.

use crate::{
    call::Call,
    group::{Group, exception},
    interrupt::{self, TICK},
    join::join,
    memory::RawStream,
    queue::Queue,
    request::Request,
    step::Step,
};
use pyo3::prelude::*;
use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};
use tierce::{
    HeterParallelContext, Options,
    binding::{self, Class, CompletionQueue},
};

/// How long closing waits for sends that no receive has matched.
const SEND_GRACE: Duration = Duration::from_secs(10);

#[pyclass(frozen, module = "tierce._native")]
pub struct Context(pub Arc<Group>);

impl Context {
    pub fn around(
        context: HeterParallelContext,
        queue: Arc<CompletionQueue>,
        postscript: String,
    ) -> Self {
        let context = Mutex::new(Some(Arc::new(context)));
        Self(Arc::new(Group { context, queue, postscript, orphans: Arc::default() }))
    }
}

#[pymethods]
impl Context {
    /// Forms a job.
    #[new]
    fn new(
        store: &Bound<PyAny>,
        rank: usize,
        size: usize,
        timeout: Option<Duration>,
        queue: &Queue,
        postscript: String,
    ) -> PyResult<Self> {
        let mut options = Options::default();
        options.timeout = timeout;
        let joined = join(store, rank, size, options)?;
        let context = joined.map_err(|error| exception(store.py(), &error, &postscript))?;
        interrupt::count_presses();
        context.on_long_wait(interrupt::hook);
        Ok(Self::around(context, queue.0.clone(), postscript))
    }

    /// A context of these ranks of this one, on the same links and threads. Only they call it.
    /// Without a timeout, it has that of `TIERCE_TIMEOUT`.
    fn group(
        &self,
        py: Python,
        ranks: Vec<usize>,
        timeout: Option<Duration>,
        postscript: String,
    ) -> PyResult<Self> {
        let joined = self.0.detached(py, |parent| Ok(binding::group(parent, &ranks, timeout)))?;
        let context = joined.map_err(|error| exception(py, &error, &postscript))?;
        Ok(Self::around(context, self.0.queue.clone(), postscript))
    }

    fn set_timeout(&self, timeout: Duration) -> PyResult<()> {
        self.0.open().map(|context| context.set_timeout(timeout))
    }

    /// Makes a call on host memory, on this thread.
    #[pyo3(signature = (step, timeout=None))]
    fn run(&self, py: Python, step: Step, timeout: Option<Duration>) -> PyResult<()> {
        let op = step.op(timeout, None);
        self.0.detached(py, |context| op.run(context)).map(drop)
    }

    /// Starts a call: on a GPU if there is a stream, after what that has queued.
    #[pyo3(signature = (step, timeout=None, stream=None))]
    fn start(
        &self,
        py: Python,
        step: Step,
        timeout: Option<Duration>,
        stream: Option<RawStream>,
    ) -> PyResult<Call> {
        let context = self.0.open()?;
        let stream = stream.map(RawStream::open).transpose();
        let stream = stream.map_err(|error| self.0.exception(py, &error))?;
        let op = step.op(timeout, stream.as_ref());
        let is_on_gpu = stream.is_some();
        // A launch can wait for the driver's lock.
        let request = if is_on_gpu { py.detach(|| op.start(&context)) } else { op.start(&context) };
        Ok(Call::new(request, self.0.clone(), step.into_owners(), is_on_gpu))
    }

    /// Puts a collective into the CUDA graph that the stream is capturing.
    fn capture(
        &self,
        py: Python,
        step: Step,
        timeout: Option<Duration>,
        stream: RawStream,
    ) -> PyResult<()> {
        let stream = stream.open().map_err(|error| self.0.exception(py, &error))?;
        let op = step.op(timeout, Some(&stream));
        self.0.detached(py, |context| op.capture(context))
    }

    /// As `run`, if the tensors are plain ones on the host. Returns whether they are.
    fn run_plain(
        &self,
        request: PyRef<Request>,
        input: Option<&Bound<PyAny>>,
        output: Option<&Bound<PyAny>>,
    ) -> PyResult<bool> {
        let py = request.py();
        let Some(step) = Step::plain(request, input, output)? else { return Ok(false) };
        self.run(py, step, None).map(|()| true)
    }

    /// The same for `start`.
    fn start_plain(
        &self,
        request: PyRef<Request>,
        input: Option<&Bound<PyAny>>,
        output: Option<&Bound<PyAny>>,
    ) -> PyResult<Option<Call>> {
        let py = request.py();
        Step::plain(request, input, output)?
            .map(|step| self.start(py, step, None, None))
            .transpose()
    }

    /// Tells the library that the program is being given the group's failure, if it has failed. A
    /// stream that follows the failed call may then go on.
    fn acknowledge(&self, py: Python) {
        let orphans =
            std::mem::take(&mut *self.0.orphans.lock().unwrap_or_else(PoisonError::into_inner));
        self.0.if_open(py, |context| drop(context.check("a wait")));
        drop(orphans);
    }

    /// Ends the process if a stream follows a failed call whose error the program has not been given.
    fn exit_if_unacknowledged(&self, py: Python) {
        self.0.if_open(py, binding::exit_if_unacknowledged);
    }

    fn abort(&self, py: Python, reason: &str) {
        self.0.if_open(py, |context| context.abort(reason));
    }

    /// Waits for the open collectives, and for a while for the open sends. Collectives that are still
    /// open after `grace` are aborted. Unless the program is failing, a call that a stream follows has
    /// all the time that it would have had on the host.
    fn drain(&self, py: Python, grace: Option<Duration>, is_failing: bool) -> PyResult<()> {
        let Some(context) = self.0.slot().clone() else { return Ok(()) };
        let pause = |since: Instant| {
            py.detach(|| std::thread::sleep(TICK.min(since.elapsed() / 8)));
            self.0.check_signals(py)
        };
        let start = Instant::now();
        while !is_failing && binding::has_followed_calls(&context) {
            pause(start)?;
        }
        let start = Instant::now();
        let grace = grace.unwrap_or(Duration::MAX);
        let has_open = |class| binding::has_open_calls(&context, &[class]);
        while has_open(Class::Collective)
            || has_open(Class::Send) && start.elapsed() < SEND_GRACE.min(grace)
        {
            pause(start)?;
            if start.elapsed() > grace && has_open(Class::Collective) {
                self.abort(py, "it left without waiting for the call");
            }
        }
        Ok(())
    }

    /// Leaves the group. Messages that are still open go on in the background, with their tensors.
    fn close(&self, py: Python) {
        py.detach(|| self.0.close());
    }
}
