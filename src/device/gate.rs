//! Keeps a failed call from being seen as a result, once a caller's stream has been made to follow it.
//!
//! A kernel of NCCL's also ends when it is aborted, here or on another rank, and its output is then
//! wrong. So the stream waits further, until the host confirms that every rank of the node has
//! finished. After a failure it goes on only once the program has been given the error. A program
//! that waits for the stream can be given none, so its process is ended.

use super::{counters::Completion, nccl::Communicator};
use crate::error::{Error, ErrorKind, Result};
use std::{
    io::Write,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

/// How long a program has to come for the error.
const GRACE: Duration = Duration::from_secs(5);

/// A context has one. Its calls end in order, so at most one is launched and not yet confirmed.
#[derive(Default)]
pub(crate) struct Gate {
    state: Mutex<State>,
    acknowledged: Condvar,
}

#[derive(Default)]
struct State {
    unconfirmed: Option<Completion>,
    /// Whether the stream waits for that call's confirmation.
    is_closed: bool,
    failure: Option<Error>,
    /// Whether the program has been given an error that fails the context.
    is_acknowledged: bool,
    /// Aborting it waits for the whole device, so that is put off while the gate is closed.
    communicator: Option<Communicator>,
}

impl Gate {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A started call has queued its last stage.
    pub(crate) fn expect(&self, completion: Option<Completion>) {
        self.state().unconfirmed = completion;
    }

    /// Makes the communication stream wait until the call that was launched last is confirmed.
    pub(crate) fn close(&self) -> Result<()> {
        let mut state = self.state();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let Some(completion) = state.unconfirmed.clone() else { return Ok(()) };
        state.is_closed = true;
        // The driver may block, and `confirm` must not.
        drop(state);
        completion.await_confirmation()
    }

    /// The call has succeeded on every rank of the node.
    pub(crate) fn confirm(&self) {
        open(self.state());
    }

    /// The call has failed. Its communicator is aborted as soon as the gate may open.
    pub(super) fn fail(self: &Arc<Self>, error: &Error, communicator: Communicator) {
        let mut state = self.state();
        state.failure = Some(error.clone());
        state.communicator = Some(communicator);
        if !state.is_closed || state.is_acknowledged {
            return open(state);
        }
        let gate = self.clone();
        let watchdog = thread::Builder::new().name("tierce-watchdog".into());
        if watchdog.spawn(move || gate.end_process_unless_acknowledged(GRACE)).is_err() {
            end_process(error);
        }
    }

    /// The program is being given `error`.
    #[cold]
    pub(crate) fn acknowledge(&self, error: &Error) {
        if error.kind() != ErrorKind::InvalidInput {
            self.release();
        }
    }

    /// The context is being dropped, so no error can be given any more, unless as this panic.
    pub(crate) fn shut_down(&self) {
        if thread::panicking() {
            self.release();
        }
        self.end_process_unless_acknowledged(Duration::ZERO);
    }

    fn release(&self) {
        let mut state = self.state();
        state.is_acknowledged = true;
        self.acknowledged.notify_all();
        if state.failure.is_some() {
            open(state);
        }
    }

    fn end_process_unless_acknowledged(&self, grace: Duration) {
        let waited =
            self.acknowledged.wait_timeout_while(self.state(), grace, |s| !s.is_acknowledged);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if let Some(failure) = &state.failure
            && state.is_closed
        {
            end_process(failure);
        }
    }
}

fn open(mut state: MutexGuard<'_, State>) {
    let completion = state.unconfirmed.take();
    let communicator = state.communicator.take();
    state.is_closed = false;
    if let Some(completion) = &completion {
        completion.confirm();
    }
    drop(state);
    drop(communicator);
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
