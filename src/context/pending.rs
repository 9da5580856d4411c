//! The handle of a started call.

use super::HeterParallelContext;
use crate::{
    control::{HOOK_PERIOD, Membership},
    cuda::Gate,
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
pub struct Pending<B, T = B> {
    slot: Arc<Slot<Result<T, Failed<B>>>>,
    membership: Weak<Membership>,
    gate: Weak<Gate>,
}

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
        context: &HeterParallelContext,
    ) -> (Self, impl FnOnce(Result<T, Failed<B>>) + use<B, T>) {
        let slot = Arc::new(Slot { state: Mutex::new((None, None)), filled: Condvar::new() });
        let handle = Self {
            slot: slot.clone(),
            membership: Arc::downgrade(&context.membership),
            gate: Arc::downgrade(&context.fittings.gate),
        };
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
                && let Some(outcome) = self.take_outcome()
            {
                return outcome;
            }
            if let Some(membership) = self.membership.upgrade() {
                membership.consult_hook();
            }
        }
    }

    /// For a binding, which takes the outcome long before its program does. The error then counts
    /// as given to the program only once [`check`](HeterParallelContext::check) has given it.
    #[doc(hidden)]
    pub fn unacknowledged(self) -> Self {
        Self { gate: Weak::new(), ..self }
    }

    fn take_outcome(&self) -> Option<Result<T, Failed<B>>> {
        let outcome = self.slot.state().0.take();
        if let Some(Err(failed)) = &outcome
            && let Some(gate) = self.gate.upgrade()
        {
            gate.acknowledge(&failed.error);
        }
        outcome
    }

    /// Blocks for at most `limit`, which may be zero, and says whether the call has ended.
    pub fn ends_within(&self, limit: Duration) -> bool {
        let waited = self
            .slot
            .filled
            .wait_timeout_while(self.slot.state(), limit, |state| state.0.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.0.is_some()
    }
}

impl<B, T> Future for Pending<B, T> {
    type Output = Result<T, Failed<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.slot.state().1 = Some(context.waker().clone());
        self.take_outcome().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B, T> fmt::Debug for Pending<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("ended", &self.slot.state().0.is_some()).finish()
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
