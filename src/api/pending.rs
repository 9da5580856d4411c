//! The handle of a started call.
#![allow(unsafe_code)]

use super::owned::SharedBuffers;
use crate::{
    engine::Request,
    error::{Error, Result},
};
use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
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
    request: Request,
    buffers: Arc<SharedBuffers<B>>,
    /// Makes the result from the buffers, and from the sender of a receive.
    finish: fn(B, Option<usize>) -> T,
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

impl<B, T> Pending<B, T> {
    pub(super) fn new(
        request: Request,
        buffers: Arc<SharedBuffers<B>>,
        finish: fn(B, Option<usize>) -> T,
    ) -> Self {
        Self { request, buffers, finish }
    }

    /// Blocks until the call has ended, on a device too.
    ///
    /// # Errors
    /// Those of the blocking form. In a forked child, a call that had not ended is an error.
    pub fn wait(mut self) -> Result<T, Failed<B>> {
        let outcome = self.request.wait();
        self.conclude(outcome).expect("a handle that has been awaited is not waited for again")
    }

    /// Blocks for at most `limit`, which may be zero, and says whether the call has ended.
    pub fn ends_within(&self, limit: Duration) -> bool {
        self.request.ends_within(limit)
    }

    /// Returns `None` if the result has been taken before.
    fn conclude(&mut self, outcome: Result<Option<usize>>) -> Option<Result<T, Failed<B>>> {
        // SAFETY: the call has an outcome, and only this handle takes its buffers.
        let buffers = unsafe { self.buffers.take() }?;
        Some(match outcome {
            Ok(sender) => Ok((self.finish)(buffers, sender)),
            Err(error) => {
                self.request.acknowledge(&error);
                Err(Failed { error, buffers })
            }
        })
    }
}

impl<B, T> Future for Pending<B, T> {
    type Output = Result<T, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(outcome) = self.request.notify(context.waker()) else {
            self.request.hurry();
            return Poll::Pending;
        };
        self.conclude(outcome).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<B, T> fmt::Debug for Pending<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("ended", &self.request.outcome().is_some()).finish()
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
