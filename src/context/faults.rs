//! Ways to end a wait: an abort, the timeout, and a hook.

use super::{HeterParallelContext, environment::FOR_EVER};
use crate::error::Result;
use std::{sync::Arc, time::Duration};

impl HeterParallelContext {
    /// Fails this context on every member, with `reason`, unless it has failed already. Any thread
    /// may call it. Groups made from the context go on.
    pub fn abort(&self, reason: &str) {
        self.membership.abort(reason);
        let _ = self.check("abort");
    }

    /// Tells without waiting whether this context has failed.
    ///
    /// # Errors
    /// Its failure, worded as one during `activity`, such as `the evaluation`.
    pub fn check(&self, activity: &str) -> Result<()> {
        self.report(self.membership.check_usable(activity))
    }

    /// For a binding whose program is about to end without dropping this context. As a drop would,
    /// it ends the process if a stream waits behind a failure that the program has not been given.
    #[doc(hidden)]
    pub fn exit_if_unacknowledged(&self) {
        self.fittings.gate.shut_down();
    }

    /// For an outcome on its way to the program. Its error lets go of any stream that waits.
    pub(super) fn report<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| self.fittings.gate.acknowledge(error))
    }

    /// How long this rank's calls wait for live ranks.
    pub fn timeout(&self) -> Duration {
        self.membership.timeout()
    }

    /// Changes how long this rank's calls wait for live ranks, those in progress too. Contexts
    /// derived from now on start with the same.
    pub fn set_timeout(&self, timeout: Duration) {
        self.membership.set_timeout(timeout.min(FOR_EVER));
    }

    /// Has every long wait in this job call `hook` several times a second, on the waiting thread,
    /// but never on one of the library's. An `Err` aborts the waiting context with that reason.
    pub fn on_long_wait(&self, hook: impl Fn() -> Result<(), String> + Send + Sync + 'static) {
        self.membership.job.set_hook(Arc::new(hook));
    }
}
