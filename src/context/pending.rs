//! The handle of a started call.

use crate::{
    control::{HOOK_PERIOD, Membership},
    error::{Error, Result},
};
use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

/// A call that runs in the background. It owns the buffers `B`, and gives them back in `T`.
///
/// [Wait](Self::wait) for it, or `.await` it on any runtime. If it is dropped, the call still runs.
///
/// ```
/// # let ctx = tierce::HeterParallelContext::from_env()?;
/// let pending = ctx.start_all_reduce(vec![0.5f32; 1000], tierce::ReduceOp::Avg);
/// // Compute something else.
/// let gradients = pending.wait()?;
/// # Ok::<(), tierce::Error>(())
/// ```
#[must_use = "only the handle can tell whether the call failed"]
pub struct Pending<B, T = B>(Arc<Slot<Result<T, Failed<B>>>>, Weak<Membership>);

/// The error of a started call, with its buffers. `?` turns it into an [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Failed<B> {
    /// Why the call failed.
    pub error: Error,
    /// The call's buffers. What an output holds is unspecified.
    pub buffers: B,
}

struct Slot<R> {
    state: Mutex<(Option<R>, Option<Waker>)>,
    filled: Condvar,
}

impl<R> Slot<R> {
    fn state(&self) -> MutexGuard<'_, (Option<R>, Option<Waker>)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<B, T> Pending<B, T> {
    /// Also gives the function that completes it.
    pub(super) fn new(
        membership: &Arc<Membership>,
    ) -> (Self, impl FnOnce(Result<T, Failed<B>>) + use<B, T>) {
        let slot = Arc::new(Slot { state: Mutex::new((None, None)), filled: Condvar::new() });
        let handle = Self(slot.clone(), Arc::downgrade(membership));
        let complete = move |outcome| {
            let (_, waker) = std::mem::replace(&mut *slot.state(), (Some(outcome), None));
            slot.filled.notify_all();
            waker.into_iter().for_each(Waker::wake);
        };
        (handle, complete)
    }

    /// Blocks until the call has ended, on a device too.
    ///
    /// # Errors
    /// Those of the blocking form.
    pub fn wait(self) -> Result<T, Failed<B>> {
        loop {
            if self.ends_within(HOOK_PERIOD)
                && let Some(outcome) = self.0.state().0.take()
            {
                return outcome;
            }
            self.1.upgrade().into_iter().for_each(|membership| membership.consult_hook());
        }
    }

    /// Blocks for at most `limit`, which may be zero, and says whether the call has ended.
    pub fn ends_within(&self, limit: Duration) -> bool {
        let waited =
            self.0.filled.wait_timeout_while(self.0.state(), limit, |state| state.0.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.0.is_some()
    }
}

impl<B, T> Future for Pending<B, T> {
    type Output = Result<T, Failed<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.0.state();
        state.1 = Some(context.waker().clone());
        state.0.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B, T> fmt::Debug for Pending<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("ended", &self.0.state().0.is_some()).finish()
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
