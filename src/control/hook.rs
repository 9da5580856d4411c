//! The program's hook for long waits, which runs only on the program's own threads.

use crate::sync::lock;
use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

/// A call that has lasted this long calls the hook, and then again at this interval.
pub(crate) const HOOK_PERIOD: Duration = Duration::from_millis(100);

type Function = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// Starts one of the library's own threads.
pub(crate) fn spawn_background(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(|| {
        IS_BACKGROUND.set(true);
        work();
    })
}

#[derive(Default)]
pub(crate) struct Hook(Mutex<Option<Function>>);

impl Hook {
    pub(crate) fn set(&self, function: Function) {
        *lock(&self.0) = Some(function);
    }

    pub(crate) fn copy(&self, other: &Self) {
        let function = lock(&other.0).clone();
        *lock(&self.0) = function;
    }

    /// Fails with the hook's reason to stop.
    pub(crate) fn consult(&self) -> Result<(), String> {
        let function = lock(&self.0).clone().filter(|_| !IS_BACKGROUND.get());
        let Some(function) = function else { return Ok(()) };
        // A wait must not unwind: a scope's calls would keep buffers that are no longer lent.
        catch_unwind(AssertUnwindSafe(&*function))
            .unwrap_or_else(|_| Err("its hook panicked".into()))
    }
}
