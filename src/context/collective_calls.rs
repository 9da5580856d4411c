//! The collectives that a context offers.

use super::{BufferMut, HeterParallelContext, engine::Engine};
use crate::{
    element::{Element, ReduceOp, with_bytes_mut},
    error::Result,
};
use std::sync::{MutexGuard, PoisonError};

impl HeterParallelContext {
    #[inline]
    fn engine(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until every rank has called it.
    ///
    /// # Errors
    /// As for every collective: if the ranks disagree about the call, one is lost, or one has not
    /// entered it within the timeout.
    pub fn barrier(&self) -> Result<()> {
        self.engine().barrier()
    }

    /// Replaces `data` with its element-wise reduction over all ranks.
    ///
    /// Every rank gets the same bits, and so does every run with the same inputs and layout.
    ///
    /// # Errors
    /// If the type lacks the operation, and as for [`barrier`](Self::barrier).
    pub fn all_reduce<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        with_bytes_mut(data.elements_mut(), |bytes| self.engine().all_reduce(bytes, T::DTYPE, op))
    }

    /// Replaces `data` with that of rank `root`.
    ///
    /// # Errors
    /// If `root` is no rank, and as for [`barrier`](Self::barrier).
    pub fn broadcast<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        with_bytes_mut(data.elements_mut(), |bytes| self.engine().broadcast(bytes, T::DTYPE, root))
    }
}
