//! Ways to end a wait: an abort, the timeout, and a hook.

use super::context::HeterParallelContext;
use crate::{bootstrap::FOR_EVER, error::Result};
use std::{sync::Arc, time::Duration};

impl HeterParallelContext {
    /// Fails this context on every member, with `reason`, unless it has failed already. Any thread
    /// may call it. Groups made from the context go on.
    pub fn abort(&self, reason: &str) {
        self.inner.abort(reason);
        let _ = self.check("abort");
    }

    /// Tells without waiting whether this context has failed.
    ///
    /// # Errors
    /// Its failure, worded as one during `activity`, such as `the evaluation`.
    pub fn check(&self, activity: &str) -> Result<()> {
        self.inner.report(self.inner.membership().check_usable(activity))
    }

    /// How long this rank's calls wait for live ranks.
    pub fn timeout(&self) -> Duration {
        self.inner.membership().timeout()
    }

    /// Changes how long this rank's calls wait for live ranks, those in progress too. Contexts
    /// derived from now on start with the same.
    pub fn set_timeout(&self, timeout: Duration) {
        self.inner.membership().set_timeout(timeout.min(FOR_EVER));
    }

    /// Has every long call or wait in this job call `hook` several times a second, on its own thread,
    /// but never on one of the library's. An `Err` aborts the waiting context with that reason.
    pub fn on_long_wait(&self, hook: impl Fn() -> Result<(), String> + Send + Sync + 'static) {
        self.inner.membership().job.hook.set(Arc::new(hook));
    }
}
