//! Keeps a failed call from being seen as a result, once a caller's stream has been made to follow it.
//!
//! A kernel of NCCL's also ends when it is aborted, here or on another rank, and its output is then
//! wrong. So the stream waits further, until the host confirms that every rank of the node has
//! finished. After a failure it goes on only once the program has been given an error. A program
//! that waits for the stream can be given none, so its process is ended.
//!
//! Aborting NCCL waits for the whole device with the driver's lock held, and so for every closed
//! gate in the process. So no abort comes before the first error has been given, and that error
//! counts for all the calls that are then in flight, on any context.

use super::{counters::Completion, nccl::Communicator};
use crate::{
    error::{Error, ErrorKind, Result},
    sync::{lock, wait_until},
};
use std::{
    io::Write,
    sync::{Arc, Condvar, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

/// How long a program has to come for the error.
const GRACE: Duration = Duration::from_secs(5);

/// How many contexts have given their failure to the program. Its lock comes before a gate's.
static ACKNOWLEDGED: Mutex<u64> = Mutex::new(0);
static CHANGED: Condvar = Condvar::new();

/// A context has one. Its calls end in order, so at most one is launched and not yet confirmed.
#[derive(Default)]
pub(crate) struct Gate(Mutex<State>);

#[derive(Default)]
struct State {
    /// What [`ACKNOWLEDGED`] was when the latest call began.
    acknowledged_before: u64,
    unconfirmed: Option<Completion>,
    /// Whether the stream waits for that call's confirmation.
    is_closed: bool,
    failure: Option<Error>,
    /// Whether this context has given its failure to the program.
    is_acknowledged: bool,
    is_shutting_down: bool,
    watchdog: Option<JoinHandle<()>>,
}

impl State {
    fn may_open(&self, acknowledged: u64) -> bool {
        self.is_acknowledged || acknowledged > self.acknowledged_before
    }
}

impl Gate {
    /// A call on the device begins.
    pub(crate) fn begin(&self) {
        let acknowledged = *lock(&ACKNOWLEDGED);
        let mut state = lock(&self.0);
        if state.failure.is_none() {
            state.acknowledged_before = acknowledged;
        }
    }

    /// A started call has queued its last stage.
    pub(crate) fn expect(&self, completion: Option<Completion>) {
        lock(&self.0).unconfirmed = completion;
    }

    /// Makes the communication stream wait until the call that was launched last is confirmed.
    pub(crate) fn close(&self) -> Result<()> {
        let mut state = lock(&self.0);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let Some(completion) = state.unconfirmed.clone() else { return Ok(()) };
        state.is_closed = true;
        // The driver may block, and `open` must not.
        drop(state);
        completion.await_confirmation()
    }

    /// Lets the stream go on. A call does so once it has succeeded on every rank of the node.
    pub(crate) fn open(&self) {
        let mut state = lock(&self.0);
        state.is_closed = false;
        if let Some(completion) = state.unconfirmed.take() {
            completion.confirm();
        }
    }

    /// The call has failed. A thread of its own aborts the communicator, once the gate may open.
    pub(crate) fn fail(self: &Arc<Self>, error: &Error, communicator: Communicator) {
        let mut state = lock(&self.0);
        state.failure = Some(error.clone());
        let gate = self.clone();
        let watch = move || {
            gate.await_program();
            gate.open();
            drop(communicator);
        };
        match thread::Builder::new().name("tierce-watchdog".into()).spawn(watch) {
            Ok(watchdog) => state.watchdog = Some(watchdog),
            Err(_) if state.is_closed => end_process(error),
            Err(_) => {}
        }
    }

    /// Returns once the gate may open, or else ends the process.
    fn await_program(&self) {
        let acknowledged = wait_until(&CHANGED, lock(&ACKNOWLEDGED), GRACE, |acknowledged| {
            let state = lock(&self.0);
            state.may_open(*acknowledged) || state.is_shutting_down
        });
        let state = lock(&self.0);
        if let Some(failure) = &state.failure
            && state.is_closed
            && !state.may_open(*acknowledged)
        {
            end_process(failure);
        }
    }

    /// The program is being given `error`. This returns once NCCL has been aborted.
    #[cold]
    pub(crate) fn acknowledge(&self, error: &Error) {
        if error.kind() != ErrorKind::InvalidInput {
            self.tell_watchdog(|state, acknowledged| {
                *acknowledged += u64::from(!state.is_acknowledged);
                state.is_acknowledged = true;
            });
        }
    }

    /// The program will make no further call, so it can be given no error, unless as this panic.
    pub(crate) fn shut_down(&self) {
        self.tell_watchdog(|state, _| {
            state.is_acknowledged |= thread::panicking();
            state.is_shutting_down = state.failure.is_some();
        });
    }

    fn tell_watchdog(&self, change: impl FnOnce(&mut State, &mut u64)) {
        let watchdog = {
            let mut acknowledged = lock(&ACKNOWLEDGED);
            let mut state = lock(&self.0);
            change(&mut state, &mut acknowledged);
            state.watchdog.take()
        };
        CHANGED.notify_all();
        if let Some(watchdog) = watchdog {
            let _ = watchdog.join();
        }
    }
}

fn end_process(error: &Error) -> ! {
    let _ = writeln!(
        std::io::stderr(),
        "tierce: {error}\ntierce: ending this process, since a stream was waiting for that call \
         and would have used its output; to survive, ask for a call's outcome first"
    );
    // SAFETY: it takes one integer. The exit handlers are skipped, since CUDA's wait for the device.
    unsafe { libc::_exit(1) }
}
