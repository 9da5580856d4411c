//! The buffers of a started call, which the engine and the call's handle both hold.
#![allow(unsafe_code)]

use crate::{
    engine::OwnedOp,
    op::{Buffers, Kind, Op},
};
use std::{cell::UnsafeCell, sync::Arc};

/// The engine uses the buffers until the call has an outcome, and only then does the handle. A
/// forked child can so take them back, though the thread that held them is not there.
pub(super) struct SharedBuffers<B>(UnsafeCell<Option<B>>);

// SAFETY: only one thread at a time touches the buffers, as above.
unsafe impl<B: Send> Sync for SharedBuffers<B> {}

impl<B> std::panic::RefUnwindSafe for SharedBuffers<B> {}

impl<B> SharedBuffers<B> {
    pub fn new(buffers: B) -> Arc<Self> {
        Arc::new(Self(UnsafeCell::new(Some(buffers))))
    }

    /// # Safety
    /// The call must have an outcome, and no other thread may be taking them.
    pub unsafe fn take(&self) -> Option<B> {
        // SAFETY: the caller's promise.
        unsafe { (*self.0.get()).take() }
    }
}

pub(super) struct Owned<B, L> {
    pub kind: Kind<'static>,
    pub buffers: Arc<SharedBuffers<B>>,
    pub lend: L,
}

impl<B: Send, L: Fn(&mut B) -> Buffers<'_> + Send> OwnedOp for Owned<B, L> {
    fn op(&mut self) -> Op<'_, '_> {
        // SAFETY: the engine drops this before it gives the call an outcome.
        let buffers = unsafe { &mut *self.buffers.0.get() };
        let buffers = buffers.as_mut().map(&self.lend).unwrap_or_default();
        Op { kind: &self.kind, buffers, timeout: None }
    }
}
