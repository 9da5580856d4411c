//! Ctrl-C. Python runs its handlers on the main thread, and only when that thread lets it.
#![allow(unsafe_code)]

use libc::{SA_SIGINFO, SIG_DFL, SIG_IGN, SIGINT, c_int, sigaction};
use pyo3::prelude::*;
use std::{
    cell::Cell,
    ptr::{null, null_mut},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

/// How often a wait looks for Ctrl-C.
pub const TICK: Duration = Duration::from_millis(100);
pub const REASON: &str = "it was interrupted";

thread_local! {
    /// The presses that this thread's blocking call has dealt with.
    static SEEN: Cell<usize> = const { Cell::new(0) };
    static IS_HANDLING: Cell<bool> = const { Cell::new(false) };
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs a blocking call. Fails with what a signal's handler has raised during it.
pub fn during<R>(call: impl FnOnce() -> R) -> PyResult<R> {
    SEEN.set(presses());
    let result = call();
    RAISED.take().map_or(Ok(result), Err)
}

/// The hook of a blocking call. Only Ctrl-C has handlers run inside one: others may make calls of
/// their own, to save a checkpoint, so they wait for its end.
pub fn hook() -> Result<(), String> {
    count_presses();
    let presses = presses();
    if SEEN.replace(presses) == presses {
        return Ok(());
    }
    IS_HANDLING.set(true);
    let raised = Python::try_attach(|py| py.check_signals()).and_then(Result::err);
    IS_HANDLING.set(false);
    let outcome = if raised.is_some() { Err(REASON.into()) } else { Ok(()) };
    RAISED.set(raised);
    outcome
}

/// Whether this thread runs a handler inside a call, which a further call would wait for.
pub fn is_handling() -> bool {
    IS_HANDLING.get()
}

static PRESSES: AtomicUsize = AtomicUsize::new(0);
static WRAPPED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count(signal: c_int) {
    PRESSES.fetch_add(1, SeqCst);
    // SAFETY: this is installed only after a handler of this type has been stored there.
    let wrapped: extern "C" fn(c_int) = unsafe { std::mem::transmute(WRAPPED.load(SeqCst)) };
    wrapped(signal);
}

/// Wraps Python's handler, so that Ctrl-C can be told from other signals, and seen from any thread.
/// Each `signal.signal` undoes it. Only one handler is ever wrapped: another may call ours.
pub fn count_presses() {
    // SAFETY: zeros are a valid action, and the one installed differs only in calling `count`,
    // which is async-signal-safe.
    unsafe {
        let mut action: sigaction = std::mem::zeroed();
        sigaction(SIGINT, null(), &mut action);
        let handler = action.sa_sigaction;
        if handler == SIG_DFL || handler == SIG_IGN || action.sa_flags & SA_SIGINFO != 0 {
            return;
        }
        if WRAPPED.compare_exchange(0, handler, SeqCst, SeqCst).err().is_none_or(|h| h == handler) {
            action.sa_sigaction = count as *const () as usize;
            sigaction(SIGINT, &action, null_mut());
        }
    }
}

pub fn presses() -> usize {
    PRESSES.load(SeqCst)
}

/// Whether Ctrl-C raises `KeyboardInterrupt`. A program with its own handler may mean to go on.
pub fn ends_the_program(py: Python) -> PyResult<bool> {
    let signal = py.import("signal")?;
    Ok(signal.call_method1("getsignal", (SIGINT,))?.is(signal.getattr("default_int_handler")?))
}
