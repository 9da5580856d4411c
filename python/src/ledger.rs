//! A context's started calls: how many are open, and which have ended with a future to complete.

use crate::request::Request;
use std::{
    collections::VecDeque,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// How often a wait looks for Ctrl-C.
pub const TICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub enum Kind {
    Collective,
    Send,
    Recv,
}

impl Kind {
    pub fn of(request: &Request) -> Self {
        match request {
            Request::Send { .. } => Self::Send,
            Request::Recv { .. } => Self::Recv,
            _ => Self::Collective,
        }
    }
}

#[derive(Default)]
pub struct Entries {
    /// By kind.
    open: [usize; 3],
    /// The open calls whose end someone wants to hear of.
    pub watched: usize,
    /// How often Ctrl-C had been pressed when the first of those came to be watched.
    pub presses: usize,
    /// The tokens of watched calls that have ended.
    pub ended: VecDeque<u64>,
    /// Whether a call has ended whose tensors are freed only once a thread takes the interpreter's
    /// lock, and whose handle is gone, so that the program's own threads may never do so.
    pub has_garbage: bool,
    /// Whether nobody is to hear of further ones.
    pub is_silent: bool,
}

impl Entries {
    pub fn is_idle(&self) -> bool {
        self.open == [0; 3]
    }

    pub fn open(&mut self, kind: Kind) -> &mut usize {
        &mut self.open[kind as usize]
    }
}

#[derive(Default)]
pub struct Ledger {
    entries: Mutex<Entries>,
    changed: Condvar,
}

impl Ledger {
    pub fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a change that a wait may be waiting for.
    pub fn announce(&self, change: impl FnOnce(&mut Entries)) {
        change(&mut self.entries());
        self.changed.notify_all();
    }

    /// Waits for `done`, but no longer than `limit`.
    pub fn wait(
        &self,
        limit: Duration,
        mut done: impl FnMut(&mut Entries) -> bool,
    ) -> MutexGuard<'_, Entries> {
        let waited = self.changed.wait_timeout_while(self.entries(), limit, |e| !done(e));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
