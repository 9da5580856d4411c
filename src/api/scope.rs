//! Started calls on borrowed buffers.
#![allow(unsafe_code)]

use super::context::HeterParallelContext;
use crate::engine::{OwnedOp, Request, Started};
use std::{fmt, marker::PhantomData, sync::Arc};

/// Starts calls on buffers that are borrowed for `'env`. See [`HeterParallelContext::scope`].
pub struct Scope<'env> {
    pub(super) context: &'env HeterParallelContext,
    /// Each call holds a clone until it has let go of its buffers.
    calls: Arc<()>,
    invariant: PhantomData<&'env mut &'env ()>,
}

/// Waits for a scope's calls, also while a panic unwinds.
struct End<'env>(Scope<'env>);

impl Drop for End<'_> {
    fn drop(&mut self) {
        let Scope { context, calls, .. } = &mut self.0;
        context.inner.wait_for_started(|| Arc::strong_count(calls) == 1);
        // What the calls wrote is now visible here.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
    }
}

impl HeterParallelContext {
    /// Lets `body` start calls on borrowed buffers, and waits for all of them before it returns.
    ///
    /// ```
    /// # let ctx = tierce::HeterParallelContext::from_env()?;
    /// let mut arena = vec![0.5f32; 1000];
    /// ctx.scope(|scope| {
    ///     let start = |bucket| scope.start_all_reduce(bucket, tierce::ReduceOp::Avg);
    ///     let pending: Vec<_> = arena.chunks_mut(250).map(start).collect();
    ///     pending.into_iter().try_for_each(|bucket| bucket.wait().map(drop))
    /// })?;
    /// # Ok::<(), tierce::Error>(())
    /// ```
    pub fn scope<'env, R>(&'env self, body: impl FnOnce(&Scope<'env>) -> R) -> R {
        let end = End(Scope { context: self, calls: Arc::new(()), invariant: PhantomData });
        body(&end.0)
    }
}

impl<'env> Scope<'env> {
    pub(super) fn submit(&self, op: Box<dyn OwnedOp + 'env>) -> Request {
        // SAFETY: `scope` does not return, so `'env` does not end, while the guard below lives, and
        // the engine drops that only after the op.
        let op = unsafe { std::mem::transmute::<Box<dyn OwnedOp + 'env>, Box<dyn OwnedOp>>(op) };
        let guard = Box::new(self.calls.clone());
        self.context.inner.start(Started { op, guard: Some(guard), is_queued: false })
    }

    pub(super) fn rank(&self) -> usize {
        self.context.rank()
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(self.context).finish()
    }
}
