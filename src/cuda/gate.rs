//! Keeps a failed call from being seen as a result, once a caller's stream has been made to follow it.
//!
//! A kernel of NCCL's also ends when it is aborted, here or on another rank, and its output is then
//! wrong. So every call ends with a wait, until the host confirms that it has succeeded. After a
//! failure, a stream that follows it goes on only once the program has been given an error. A program
//! that waits for the stream can be given none, so its process is ended.
//!
//! Aborting NCCL waits for the whole device with the driver's lock held, and so for every closed
//! gate in the process. So while a stream follows any call, no abort comes before the first error has
//! been given, and that error counts for all the calls that are then in flight, on any context.

use super::Flight;
use crate::{
    error::{Error, ErrorKind, Result},
    sync::{lock, wait_until},
};
use std::{
    collections::VecDeque,
    io::Write,
    sync::{Arc, Condvar, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

/// How long a program has to come for the error.
const GRACE: Duration = Duration::from_secs(5);
/// `ncclCommAbort` sets its flag first of all, but nothing shows when it has.
const ABORT_LEAD: Duration = Duration::from_millis(50);

struct Process {
    /// How many contexts have given their failure to the program.
    acknowledged: u64,
    /// How many calls hold a stream of the program's.
    followed: usize,
    /// How many calls have been issued.
    issued: u64,
}

/// Its lock comes before a gate's.
static PROCESS: Mutex<Process> = Mutex::new(Process { acknowledged: 0, followed: 0, issued: 0 });
static CHANGED: Condvar = Condvar::new();

/// Stops a context's kernels after a failure. Its first argument is the number of the first call in the
/// process that may read a failed call's output. It calls the second once the abort has begun.
type Stop = Box<dyn FnOnce(Option<u64>, &dyn Fn()) + Send>;

/// A context has one, which knows all its calls on the device that have not been confirmed.
#[derive(Default)]
pub(crate) struct Gate(Mutex<State>);

struct Entry {
    flight: Arc<Flight>,
    /// Among the calls of the process.
    number: u64,
    /// If a stream of the program's follows it, the number of the first call that was issued after that.
    followed_from: Option<u64>,
    has_failed: bool,
}

impl Entry {
    fn is_followed(&self) -> bool {
        self.followed_from.is_some()
    }
}

#[derive(Default)]
struct State {
    /// How many failures had been acknowledged when the latest call was issued.
    acknowledged_before: u64,
    entries: VecDeque<Entry>,
    /// Calls that have failed and been let go. They may have left work on the device.
    abandoned: Vec<Arc<Flight>>,
    failure: Option<Error>,
    /// Whether this context has given its failure to the program.
    is_acknowledged: bool,
    is_shutting_down: bool,
    is_watched: bool,
    watchdogs: Vec<JoinHandle<()>>,
}

impl State {
    fn may_open(&self, process: &Process) -> bool {
        self.is_acknowledged
            || process.acknowledged > self.acknowledged_before
            || process.followed == 0
    }

    fn is_followed(&self) -> bool {
        self.entries.iter().any(|entry| entry.is_followed())
    }

    fn find(&self, flight: &Arc<Flight>) -> Option<usize> {
        self.entries.iter().position(|entry| Arc::ptr_eq(&entry.flight, flight))
    }
}

impl Gate {
    /// A call is issued. It must be confirmed or failed, unless this gives the context's failure.
    pub(crate) fn admit(&self, flight: &Arc<Flight>) -> Result<()> {
        let mut process = lock(&PROCESS);
        let mut state = lock(&self.0);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        state.acknowledged_before = process.acknowledged;
        let flight = flight.clone();
        state.entries.push_back(Entry {
            flight,
            number: process.issued,
            followed_from: None,
            has_failed: false,
        });
        process.issued += 1;
        Ok(())
    }

    /// A stream of the program's is about to wait for a call that has been queued. Returns false if it
    /// must not, since the call may have failed.
    pub(crate) fn note_follower(&self, flight: &Arc<Flight>) -> bool {
        let mut process = lock(&PROCESS);
        let mut state = lock(&self.0);
        if state.failure.is_some() || flight.check().is_err() {
            return false;
        }
        if let Some(place) = state.find(flight) {
            let entry = &mut state.entries[place];
            process.followed += usize::from(!entry.is_followed());
            entry.followed_from.get_or_insert(process.issued);
        }
        true
    }

    /// The calls that no stream of the program's waits for.
    pub(crate) fn unfollowed(&self) -> Vec<Arc<Flight>> {
        let state = lock(&self.0);
        let unfollowed = state.entries.iter().filter(|entry| !entry.is_followed());
        unfollowed.map(|entry| entry.flight.clone()).collect()
    }

    /// The calls from the one with this number on.
    pub(crate) fn issued_from(&self, number: u64) -> Vec<Arc<Flight>> {
        let state = lock(&self.0);
        let later = state.entries.iter().filter(|entry| entry.number >= number);
        later.map(|entry| entry.flight.clone()).collect()
    }

    /// Whether a stream waits for a call that is in progress.
    pub(crate) fn is_followed(&self) -> bool {
        let state = lock(&self.0);
        state.entries.iter().any(|entry| entry.is_followed() && !entry.has_failed)
    }

    /// The call has succeeded, so its stream goes on.
    pub(crate) fn confirm(&self, flight: &Arc<Flight>) {
        flight.let_go();
        drop(flight.return_buffers());
        let mut process = lock(&PROCESS);
        let mut state = lock(&self.0);
        let entry = state.find(flight).and_then(|place| state.entries.remove(place));
        process.followed -= usize::from(entry.is_some_and(|entry| entry.is_followed()));
        if state.failure.is_some() || process.followed == 0 {
            CHANGED.notify_all();
        }
    }

    /// The call has failed. A thread of its own stops the context's kernels and lets its streams go
    /// on, once the gate may open. One that was never admitted counts as followed: it is a replay.
    pub(crate) fn fail(self: &Arc<Self>, flight: &Arc<Flight>, error: &Error, stop: Stop) {
        flight.call_off(error);
        let mut process = lock(&PROCESS);
        let mut state = lock(&self.0);
        if let Some(place) = state.find(flight) {
            state.entries[place].has_failed = true;
        } else {
            let flight = flight.clone();
            state.entries.push_back(Entry {
                flight,
                number: 0,
                followed_from: Some(0),
                has_failed: true,
            });
            process.followed += 1;
        }
        state.failure.get_or_insert_with(|| error.clone());
        CHANGED.notify_all();
        if std::mem::replace(&mut state.is_watched, true) {
            return;
        }
        let gate = self.clone();
        match thread::Builder::new().name("tierce-watchdog".into()).spawn(move || gate.watch(stop))
        {
            Ok(watchdog) => state.watchdogs.push(watchdog),
            Err(_) => end_process(error),
        }
    }

    fn watch(&self, stop: Stop) {
        self.await_program();
        let entries = self.take_failed();
        let doubtful_from = entries.iter().filter_map(|entry| entry.followed_from).min();
        // Kernels whose ranks disagreed must know of the abort before they start. And the abort waits
        // for the device, so only another thread can open the gate.
        thread::scope(|scope| {
            let (told, is_told) = std::sync::mpsc::channel();
            let abort = move || stop(doubtful_from, &|| _ = told.send(()));
            let builder = thread::Builder::new().name("tierce-abort".into());
            if builder.spawn_scoped(scope, abort).is_ok() && is_told.recv().is_ok() {
                thread::sleep(ABORT_LEAD);
            }
            entries.iter().for_each(|entry| entry.flight.let_go());
            entries.iter().for_each(|entry| entry.flight.abandon_buffers());
        });
    }

    /// Returns once the gate may open, or else ends the process.
    fn await_program(&self) {
        let process = wait_until(&CHANGED, lock(&PROCESS), GRACE, |process| {
            let state = lock(&self.0);
            state.may_open(process) || state.is_shutting_down
        });
        let state = lock(&self.0);
        if let Some(failure) = &state.failure
            && state.is_followed()
            && !state.may_open(&process)
        {
            end_process(failure);
        }
    }

    /// Waits until the network is done with every call, since their memory may then be reused.
    fn take_failed(&self) -> VecDeque<Entry> {
        let have_ended =
            |_: &mut Process| lock(&self.0).entries.iter().all(|entry| entry.has_failed);
        let mut process = wait_until(&CHANGED, lock(&PROCESS), Duration::MAX, have_ended);
        let mut state = lock(&self.0);
        let entries = std::mem::take(&mut state.entries);
        process.followed -= entries.iter().filter(|entry| entry.is_followed()).count();
        CHANGED.notify_all();
        state.abandoned.extend(entries.iter().map(|entry| entry.flight.clone()));
        state.is_watched = false;
        entries
    }

    /// The program is being given `error`.
    #[cold]
    pub(crate) fn acknowledge(&self, error: &Error) {
        if error.kind() != ErrorKind::InvalidInput {
            let mut process = lock(&PROCESS);
            let was_acknowledged = std::mem::replace(&mut lock(&self.0).is_acknowledged, true);
            process.acknowledged += u64::from(!was_acknowledged);
            CHANGED.notify_all();
        }
    }

    /// The program will make no further call, so it can be given no error, unless as this panic.
    pub(crate) fn shut_down(&self) {
        {
            let _process = lock(&PROCESS);
            let mut state = lock(&self.0);
            state.is_acknowledged |= thread::panicking();
            state.is_shutting_down = state.failure.is_some();
        }
        CHANGED.notify_all();
        self.await_watchdog();
    }

    /// After either of those, waits until NCCL has been aborted and the buffers may be used again.
    pub(crate) fn await_watchdog(&self) {
        let watchdogs = std::mem::take(&mut lock(&self.0).watchdogs);
        for watchdog in watchdogs {
            let _ = watchdog.join();
        }
    }

    /// The device must be done with the calls that have failed.
    pub(crate) fn forget_abandoned(&self) {
        lock(&self.0).abandoned.clear();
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
