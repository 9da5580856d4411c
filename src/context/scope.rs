//! Started calls on borrowed buffers.
#![allow(unsafe_code)]

use super::{HeterParallelContext, courier::Errand, queue::Work};
use crate::control::{HOOK_PERIOD, Membership};
use std::{fmt, marker::PhantomData, sync::mpsc};

/// Starts calls on buffers that are borrowed for `'env`. See [`HeterParallelContext::scope`].
pub struct Scope<'env> {
    context: &'env HeterParallelContext,
    /// Each call holds a clone until it has let go of its buffers.
    alive: mpsc::Sender<()>,
    invariant: PhantomData<&'env mut &'env ()>,
}

/// Waits for every sender to be dropped, also while a panic unwinds.
struct End<'a>(mpsc::Receiver<()>, &'a Membership);

impl Drop for End<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.1.report_panic();
        }
        while self.0.recv_timeout(HOOK_PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
            self.1.consult_hook();
        }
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
        let (alive, end) = mpsc::channel();
        let _end = End(end, &self.membership);
        let scope = Scope { context: self, alive, invariant: PhantomData };
        body(&scope)
    }
}

impl<'env> Scope<'env> {
    pub(super) fn context(&self) -> &HeterParallelContext {
        self.context
    }

    pub(super) fn dispatch(&self, errand: Errand<'env>) {
        // SAFETY: as in `enqueue`.
        let errand: Errand<'static> = unsafe { std::mem::transmute(errand) };
        let held = (errand, self.alive.clone());
        self.context.dispatch(Box::new(move || {
            Box::pin(async move {
                let held = held;
                held.0().await;
            })
        }));
    }

    pub(super) fn enqueue(&self, work: Work<'env>) {
        // SAFETY: `scope` does not return, so `'env` does not end, while the sender below lives,
        // and that is dropped only after the work has been.
        let work: Work<'static> = unsafe { std::mem::transmute(work) };
        let held = (work, self.alive.clone());
        self.context.enqueue(Box::new(move |engine| {
            let held = held;
            held.0(engine)
        }));
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(self.context).finish()
    }
}
