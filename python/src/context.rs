//! The context of one process group. Nothing here waits while it holds the interpreter's lock.

use crate::{
    arrays::Op,
    call::Call,
    errors::{Front, exception},
    group::Group,
    interrupt::{self, TICK},
    join::join,
    memory::RawStream,
    queue::Queue,
    request::{Request, wire_format},
    step::Step,
};
use pyo3::prelude::*;
use std::{
    sync::{Arc, Mutex, OnceLock, PoisonError},
    time::{Duration, Instant},
};
use tierce::{
    HeterParallelContext, Options, Stream,
    binding::{self, Class, Collective, CompletionQueue, RawOp},
};

/// How long closing waits for sends that no receive has matched.
const SEND_GRACE: Duration = Duration::from_secs(10);

/// A link's sender, its receiver, its bytes, and the seconds for which they were on their way.
type Link = (usize, usize, u64, f64);

#[pyclass(frozen, module = "tierce._native")]
pub struct Context(pub Arc<Group>);

impl Context {
    pub fn around(
        context: HeterParallelContext,
        front: Front,
        queue: Arc<CompletionQueue>,
        members: Vec<usize>,
    ) -> Self {
        let absence = match front {
            Front::PyTorch => "the process group has been destroyed",
            Front::Arrays => "the context has been closed",
        };
        Self::of(Some(context), front, queue, members, absence)
    }

    /// Wraps a context that has been made from this one.
    pub fn derived(&self, context: HeterParallelContext, members: Vec<usize>) -> Self {
        Self::around(context, self.0.front, self.0.queue.clone(), members)
    }

    fn of(
        context: Option<HeterParallelContext>,
        front: Front,
        queue: Arc<CompletionQueue>,
        members: Vec<usize>,
        absence: &'static str,
    ) -> Self {
        let context = Mutex::new(context.map(Arc::new));
        let wire = OnceLock::new();
        Self(Arc::new(Group {
            context,
            front,
            queue,
            members,
            wire,
            absence,
            orphans: Arc::default(),
        }))
    }

    fn op(&self, step: &Step, timeout: Option<Duration>, stream: Option<&Stream>) -> RawOp {
        let mut op = step.op(timeout, stream);
        if let Some(&wire) = self.0.wire.get() {
            op.set_wire(wire);
        }
        op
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
        members: Vec<usize>,
    ) -> PyResult<Self> {
        let mut options = Options::default();
        options.timeout = timeout;
        let joined = join(store, rank, size, options)?;
        let context = joined.map_err(|error| exception(store.py(), &error, &members))?;
        interrupt::count_presses();
        context.on_long_wait(interrupt::hook);
        Ok(Self::around(context, Front::PyTorch, queue.0.clone(), members))
    }

    /// A context of these ranks of this one, on the same links and threads. Only they call it.
    /// Without a timeout, it has that of `TIERCE_TIMEOUT`.
    fn group(
        &self,
        py: Python,
        ranks: Vec<usize>,
        timeout: Option<Duration>,
        members: Vec<usize>,
    ) -> PyResult<Self> {
        let joined = self.0.detached(py, |parent| Ok(binding::group(parent, &ranks, timeout)))?;
        let context = joined.map_err(|error| self.0.front.exception(py, &error, &members))?;
        Ok(self.derived(context, members))
    }

    /// A context of the ranks that are not `excluded`, on the same links and threads. Only they call it.
    fn shrink(&self, py: Python, excluded: Vec<usize>, members: Vec<usize>) -> PyResult<Self> {
        let context = self.0.detached(py, |parent| binding::shrink_without(parent, &excluded))?;
        Ok(self.derived(context, members))
    }

    /// Stands in for the context of a group that has yet to be reconfigured. It refuses every call.
    #[staticmethod]
    fn unjoined(queue: &Queue) -> Self {
        let absence = "the process group has no members until it is reconfigured";
        Self::of(None, Front::PyTorch, queue.0.clone(), Vec::new(), absence)
    }

    /// Gives all its sums this wire format. Only the first call has an effect.
    fn set_wire(&self, name: &str) -> PyResult<()> {
        let _ = self.0.wire.set(wire_format(name)?);
        Ok(())
    }

    fn sites(&self) -> PyResult<Vec<usize>> {
        self.0.open().map(|context| context.sites())
    }

    /// Returns each rank's delay in seconds, the links, and the ranks that did not answer.
    fn stats(&self, py: Python) -> PyResult<(Vec<f64>, Vec<Link>, Vec<usize>)> {
        let stats = self.0.detached(py, binding::stats)?;
        let delays = stats.delays.iter().map(Duration::as_secs_f64).collect();
        let links = stats.links.iter();
        let links =
            links.map(|link| (link.sender, link.receiver, link.bytes, link.busy.as_secs_f64()));
        Ok((delays, links.collect(), stats.silent))
    }

    /// Raises the group's failure, if it has failed.
    fn check(&self, py: Python) -> PyResult<()> {
        self.0.detached(py, |context| context.check("this step"))
    }

    fn timeout(&self) -> PyResult<Duration> {
        self.0.open().map(|context| context.timeout())
    }

    fn set_timeout(&self, timeout: Duration) -> PyResult<()> {
        self.0.open().map(|context| context.set_timeout(timeout))
    }

    /// Makes a call on host memory, on this thread.
    #[pyo3(signature = (step, timeout=None))]
    fn run(&self, py: Python, step: Step, timeout: Option<Duration>) -> PyResult<()> {
        let mut op = self.op(&step, timeout, None);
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
        let op = self.op(&step, timeout, stream.as_ref());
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
        let op = self.op(&step, timeout, Some(&stream));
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

    /// Makes a call on arrays, on this thread. A receive returns its sender.
    fn run_op(&self, py: Python, op: &Op) -> PyResult<Option<usize>> {
        let mut raw = op.raw();
        self.0.detached(py, |context| raw.run(context))
    }

    fn start_op(&self, py: Python, op: &Op) -> PyResult<Call> {
        let raw = op.raw();
        let request = self.0.detached(py, |context| Ok(raw.start(context)))?;
        Ok(Call::new(request, self.0.clone(), op.owners(py), op.is_on_gpu()))
    }

    /// Gives its turn to the collective of this name, whose arguments have been refused.
    fn refuse(&self, py: Python, name: &str) {
        if let Some(collective) = Collective::named(name) {
            self.0.if_open(py, |context| binding::refuse(context, collective));
        }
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
