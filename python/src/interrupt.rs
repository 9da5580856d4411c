//! Ctrl-C. Python runs its handlers on the main thread, and only when that thread lets it.
#![allow(unsafe_code)]

use libc::{SA_SIGINFO, SIG_DFL, SIG_IGN, SIGINT, c_int, sigaction};
use pyo3::prelude::*;
use std::{
    cell::Cell,
    ptr::{null, null_mut},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

pub const REASON: &str = "it was interrupted";

thread_local!(static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) });

/// The hook of a blocking call. What a handler raises is kept for [`raised`].
pub fn hook() -> Result<(), String> {
    let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) else { return Ok(()) };
    RAISED.set(Some(error));
    Err(REASON.into())
}

pub fn raised() -> Option<PyErr> {
    RAISED.take()
}

static PRESSES: AtomicUsize = AtomicUsize::new(0);
static WRAPPED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count(signal: c_int) {
    PRESSES.fetch_add(1, SeqCst);
    // SAFETY: this is installed only after a handler of this type has been stored there.
    let wrapped: extern "C" fn(c_int) = unsafe { std::mem::transmute(WRAPPED.load(SeqCst)) };
    wrapped(signal);
}

/// Wraps Python's handler, so that other threads can see Ctrl-C while DDP waits for a future in
/// C++. Each `signal.signal` undoes it. Only one handler is ever wrapped: another may call ours.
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
