//! The context of one process group. Nothing here waits while it holds the interpreter's lock.

use crate::{
    DistBackendError,
    call::Call,
    interrupt,
    join::join,
    ledger::{Entries, Kind, Ledger, TICK},
    memory::{Memory, RawStream},
    request::{Request, with_type},
};
use pyo3::prelude::*;
use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};
use tierce::{Error, HeterParallelContext, Options, Result};

/// How long closing waits for sends that no receive has matched.
const SEND_GRACE: Duration = Duration::from_secs(10);

#[pyclass(frozen, module = "tierce._native")]
pub struct Context(Arc<Shared>);

/// Messages have a context of their own, with no timeout: PyTorch times one only while it is waited
/// for, and programs leave a receive open for hours.
struct Pair {
    collectives: HeterParallelContext,
    messages: HeterParallelContext,
}

impl Pair {
    fn new(collectives: HeterParallelContext) -> Result<Self> {
        collectives.on_long_wait(interrupt::hook);
        let messages = collectives.group(&(0..collectives.world_size()).collect::<Vec<_>>())?;
        messages.set_timeout(Duration::MAX);
        Ok(Self { collectives, messages })
    }

    fn of(&self, is_message: bool) -> &HeterParallelContext {
        if is_message { &self.messages } else { &self.collectives }
    }
}

pub struct Shared {
    /// `None` once it is closed.
    context: Mutex<Option<Arc<Pair>>>,
    pub ledger: Ledger,
    /// Ends each error's text, to say which group's ranks it names.
    postscript: String,
    process: u32,
}

fn exception(py: Python, error: &Error, postscript: &str) -> PyErr {
    let text = error.to_string().replace("(TIERCE_TIMEOUT)", "(the timeout of the group or call)");
    let exception = DistBackendError::new_err(text + postscript);
    exception.value(py).setattr("ranks", error.ranks()).err().unwrap_or(exception)
}

impl Shared {
    fn slot(&self) -> MutexGuard<'_, Option<Arc<Pair>>> {
        self.context.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` without the interpreter's lock.
    fn detached<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&HeterParallelContext) -> Result<R> + Send,
    ) -> PyResult<R> {
        let context = self.open()?;
        let outcome = interrupt::during(|| py.detach(move || work(&context.collectives)))?;
        outcome.map_err(|error| self.exception(py, &error))
    }

    fn open(&self) -> PyResult<Arc<Pair>> {
        if interrupt::is_handling() {
            let problem = "a handler of Ctrl-C cannot make a call while another one waits";
            return Err(DistBackendError::new_err(problem));
        }
        let context = self.slot().clone();
        context.ok_or_else(|| DistBackendError::new_err("the process group has been destroyed"))
    }

    pub fn exception(&self, py: Python, error: &Error) -> PyErr {
        exception(py, error, &self.postscript)
    }

    pub fn check_origin(&self) -> PyResult<()> {
        let problem = "this call belongs to the process that this one was forked from";
        (self.process == std::process::id())
            .then_some(())
            .ok_or_else(|| DistBackendError::new_err(problem))
    }

    fn abort(&self, py: Python, reason: &str) {
        let context = self.slot().clone();
        py.detach(move || {
            let both = context.iter().flat_map(|pair| [&pair.collectives, &pair.messages]);
            both.for_each(|context| context.abort(reason));
        });
    }

    /// A wait that a signal's handler ends leaves the ranks out of step, so it ends the group too.
    pub fn check_signals(&self, py: Python) -> PyResult<()> {
        py.check_signals().inspect_err(|_| self.abort(py, interrupt::REASON))
    }
}

#[pymethods]
impl Context {
    #[new]
    fn new(
        store: &Bound<PyAny>,
        rank: usize,
        size: usize,
        timeout: Option<Duration>,
        postscript: String,
    ) -> PyResult<Self> {
        let mut options = Options::default();
        options.timeout = timeout;
        let (py, joined) = (store.py(), join(store, rank, size, options)?);
        interrupt::count_presses();
        let context = interrupt::during(|| py.detach(|| joined.and_then(Pair::new)))?
            .map_err(|error| exception(py, &error, &postscript))?;
        let (context, process) = (Mutex::new(Some(Arc::new(context))), std::process::id());
        Ok(Self(Arc::new(Shared { context, ledger: Ledger::default(), postscript, process })))
    }

    fn timeout(&self, of_messages: bool) -> PyResult<Duration> {
        Ok(self.0.open()?.of(of_messages).timeout())
    }

    fn set_timeout(&self, of_messages: bool, timeout: Duration) -> PyResult<()> {
        self.0.open().map(|pair| pair.of(of_messages).set_timeout(timeout))
    }

    /// Makes a call on host memory, on this thread.
    fn run(
        &self,
        py: Python,
        request: &Request,
        dtype: &str,
        input: Memory,
        output: Memory,
    ) -> PyResult<()> {
        with_type!(dtype, T => {
            let (input, mut output) = (input.on_host::<T>(), output.on_host::<T>());
            self.0.detached(py, |context| request.run(context, &input, &mut output))?
        })
    }

    /// Starts a call: on a GPU if there is a stream, after what that has queued.
    fn start(
        &self,
        py: Python,
        request: &Request,
        dtype: &str,
        input: Memory,
        output: Memory,
        stream: Option<RawStream>,
    ) -> PyResult<Call> {
        let (pair, kind) = (self.0.open()?, Kind::of(request));
        let context = pair.of(!matches!(kind, Kind::Collective));
        let stream = stream.map(RawStream::open).transpose();
        let stream = stream.map_err(|error| self.0.exception(py, &error))?;
        let started = with_type!(dtype, T => match &stream {
            Some(s) => request.start::<T, _>(context, input.on_device(s), output.on_device(s)),
            None => request.start::<T, _>(context, input.on_host(), output.on_host()),
        })?;
        let owners = [input, output].into_iter().filter_map(Memory::into_owner).collect();
        Ok(Call::new(self.0.clone(), kind, started, owners))
    }

    /// Makes `stream` wait, on the device, for every collective started so far.
    fn order_before(&self, py: Python, stream: RawStream) -> PyResult<()> {
        self.0.detached(py, |context| context.wait_comm(&stream.open()?))
    }

    /// Tells the library that the program is being given the group's failure, if it has failed. A
    /// stream that follows the failed call may then go on.
    fn acknowledge(&self, py: Python) {
        let pair = self.0.slot().clone();
        py.detach(move || drop(pair.map(|pair| pair.collectives.check("a wait"))));
    }

    /// Ends the process if a stream follows a failed call whose error the program has not been given.
    fn exit_if_unacknowledged(&self, py: Python) {
        let pair = self.0.slot().clone();
        if let Some(pair) = pair {
            py.detach(move || pair.collectives.exit_if_unacknowledged());
        }
    }

    /// Waits for a watched call to end, and gives its token, or `None` after `stop_watching`.
    /// Meanwhile it looks for Ctrl-C, since the main thread may be waiting where it cannot, and
    /// frees the tensors of calls that nobody waits for.
    fn next_ended(&self, py: Python) -> PyResult<Option<u64>> {
        enum News {
            Ended(Option<u64>),
            Garbage,
            Interrupt,
        }
        let has_news = |e: &mut Entries| !e.ended.is_empty() || e.is_silent || e.has_garbage;
        loop {
            let news = py.detach(|| {
                loop {
                    drop(self.0.ledger.wait(Duration::MAX, |e| has_news(e) || e.watched > 0));
                    let (mut entries, presses) =
                        (self.0.ledger.wait(TICK, has_news), interrupt::presses());
                    if std::mem::take(&mut entries.has_garbage) {
                        return News::Garbage;
                    }
                    if has_news(&mut entries) {
                        return News::Ended(entries.ended.pop_front());
                    }
                    if std::mem::replace(&mut entries.presses, presses) != presses {
                        return News::Interrupt;
                    }
                }
            });
            match news {
                News::Ended(token) => return Ok(token),
                News::Interrupt if interrupt::ends_the_program(py)? => {
                    self.0.abort(py, interrupt::REASON)
                }
                // Taking the interpreter's lock again has freed what other threads had dropped.
                News::Interrupt | News::Garbage => {}
            }
        }
    }

    fn abort(&self, py: Python, reason: &str) {
        self.0.abort(py, reason);
    }

    /// Waits for the open collectives, and for a while for the open sends. Collectives that are still
    /// open after `grace` are aborted.
    fn drain(&self, py: Python, grace: Option<Duration>) -> PyResult<()> {
        let (start, grace) = (Instant::now(), grace.unwrap_or(Duration::MAX));
        let is_drained = |entries: &mut Entries| {
            *entries.open(Kind::Collective) == 0
                && (*entries.open(Kind::Send) == 0 || start.elapsed() > SEND_GRACE.min(grace))
        };
        while !py.detach(|| is_drained(&mut self.0.ledger.wait(TICK, is_drained))) {
            self.0.check_signals(py)?;
            if start.elapsed() > grace && *self.0.ledger.entries().open(Kind::Collective) > 0 {
                self.0.abort(py, "it left without waiting for the call");
            }
        }
        Ok(())
    }

    fn stop_watching(&self) {
        self.0.ledger.announce(|entries| entries.is_silent = true);
    }

    /// Leaves the group. Messages that are still open go on in the background, with their tensors.
    fn close(&self, py: Python) {
        let context = self.0.slot().take();
        let is_idle = self.0.ledger.entries().is_idle();
        py.detach(move || match is_idle {
            true => drop(context),
            false => drop(std::thread::Builder::new().spawn(move || drop(context))),
        });
    }
}
