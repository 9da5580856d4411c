//! The context of one process group. Nothing here waits while it holds the interpreter's lock.

use crate::{
    call::Call,
    group::{Group, exception},
    interrupt::{self, TICK},
    join::join,
    memory::{Memory, RawStream},
    queue::Queue,
    request::{Request, element_type},
};
use pyo3::prelude::*;
use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tierce::{
    HeterParallelContext, Options, Stream,
    binding::{self, Class, CompletionQueue, RawOp},
};

/// How long closing waits for sends that no receive has matched.
const SEND_GRACE: Duration = Duration::from_secs(10);

#[pyclass(frozen, module = "tierce._native")]
pub struct Context(Arc<Group>);

impl Context {
    fn around(
        context: HeterParallelContext,
        queue: Arc<CompletionQueue>,
        postscript: String,
    ) -> Self {
        Self(Arc::new(Group { context: Mutex::new(Some(Arc::new(context))), queue, postscript }))
    }
}

/// A call as `_plan.py` lays it out: what it does, the type of its elements, its input and its output.
#[derive(FromPyObject)]
struct Step<'py>(
    PyRef<'py, Request>,
    Bound<'py, pyo3::types::PyString>,
    Option<Memory>,
    Option<Memory>,
);

impl Step<'_> {
    fn op(&self, timeout: Option<Duration>, stream: Option<&Stream>) -> PyResult<RawOp> {
        let Self(request, dtype, input, output) = self;
        let dtype = element_type(&dtype.to_cow()?)?;
        Ok(RawOp {
            kind: request.0.clone(),
            input: input.as_ref().map(|input| input.buffer(dtype, stream)),
            output: output.as_ref().map(|output| output.buffer(dtype, stream)),
            // PyTorch times a message only while it is waited for, and programs leave one open for hours.
            timeout: if request.0.is_message() { Some(Duration::MAX) } else { timeout },
        })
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
        let op = step.op(timeout, None)?;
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
        let request = step.op(timeout, stream.as_ref())?.start(&context);
        let owners = [step.2, step.3].into_iter().flatten().map(Memory::into_owner).collect();
        Ok(Call::new(request, self.0.clone(), owners))
    }

    /// Makes `stream` wait, on the device, for every collective started so far.
    fn order_before(&self, py: Python, stream: RawStream) -> PyResult<()> {
        self.0.detached(py, |context| context.wait_comm(&stream.open()?))
    }

    /// Tells the library that the program is being given the group's failure, if it has failed. A
    /// stream that follows the failed call may then go on.
    fn acknowledge(&self, py: Python) {
        self.0.if_open(py, |context| drop(context.check("a wait")));
    }

    /// Ends the process if a stream follows a failed call whose error the program has not been given.
    fn exit_if_unacknowledged(&self, py: Python) {
        self.0.if_open(py, binding::exit_if_unacknowledged);
    }

    fn abort(&self, py: Python, reason: &str) {
        self.0.if_open(py, |context| context.abort(reason));
    }

    /// Waits for the open collectives, and for a while for the open sends. Collectives that are still
    /// open after `grace` are aborted.
    fn drain(&self, py: Python, grace: Option<Duration>) -> PyResult<()> {
        let Some(context) = self.0.slot().clone() else { return Ok(()) };
        let start = Instant::now();
        let grace = grace.unwrap_or(Duration::MAX);
        let has_open = |class| binding::has_open_calls(&context, &[class]);
        while has_open(Class::Collective)
            || has_open(Class::Send) && start.elapsed() < SEND_GRACE.min(grace)
        {
            py.detach(|| std::thread::sleep(TICK.min(start.elapsed() / 8)));
            self.0.check_signals(py)?;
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
