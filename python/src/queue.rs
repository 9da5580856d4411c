//! The process's completion queue, as Python's threads wait on it.

use crate::interrupt::{self, TICK};
use pyo3::prelude::*;
use std::sync::Arc;
use tierce::binding::CompletionQueue;

/// A token that stands for no call. Taking it only makes a thread take the interpreter's lock.
pub const NUDGE: u64 = 0;

#[pyclass(frozen, module = "tierce._native")]
pub struct Queue(pub Arc<CompletionQueue>);

#[pymethods]
impl Queue {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn push(&self, token: u64) {
        self.0.push(token);
    }

    /// Waits for a token above 0. It returns `None` if Ctrl-C is pressed meanwhile, since the main
    /// thread may be waiting where it cannot see that.
    fn pop(&self, py: Python) -> Option<u64> {
        let presses = interrupt::presses();
        loop {
            let token = py.detach(|| {
                loop {
                    let token = self.0.pop(TICK);
                    if token.is_some() || interrupt::presses() != presses {
                        return token;
                    }
                }
            });
            // Taking the interpreter's lock again has freed what other threads had dropped.
            if token != Some(NUDGE) {
                return token;
            }
        }
    }
}
