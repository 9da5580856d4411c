//! Where a context's calls and the control thread meet. A call that never waits long takes no lock.

use super::message::{AbortRecord, Loss, Status};
use crate::{
    op::Signature,
    sync::lock,
    topology::{ContextId, ProcessId},
};
use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

pub(super) struct Watch {
    pub context: ContextId,
    /// By rank.
    pub members: Arc<[ProcessId]>,
    /// How many collectives have begun, and how many have succeeded.
    pub entered: AtomicU64,
    pub finished: AtomicU64,
    /// The first call that an abort or a departure dooms.
    pub fails_from: AtomicU64,
    pub is_aborted: AtomicBool,
    pub slept: AtomicBool,
    /// How long its collectives have waited for other ranks, the join left out.
    pub waited_nanos: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub slept_in: Option<Signature>,
    pub waiting_message: Option<WaitingMessage>,
    pub record: Option<AbortRecord>,
    /// The first call that some member will never enter, and why.
    pub bound: Option<(u64, ProcessId, Loss)>,
    pub departed: HashMap<ProcessId, Departure>,
}

/// The message that was last seen in a long wait.
#[derive(Clone, Copy)]
pub(super) struct WaitingMessage {
    pub title: &'static str,
    pub peer: Option<ProcessId>,
    pub seen: Instant,
}

#[derive(Clone, Copy)]
pub(super) struct Departure {
    pub loss: Loss,
    /// How many collectives it had entered.
    pub entered: u64,
    /// How many frames its messages had sent to this process, if some may still be on their way.
    pub frames: u64,
}

impl Watch {
    pub fn new(context: ContextId, members: Arc<[ProcessId]>) -> Self {
        Self {
            context,
            members,
            entered: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            fails_from: AtomicU64::new(u64::MAX),
            is_aborted: AtomicBool::new(false),
            slept: AtomicBool::new(false),
            waited_nanos: AtomicU64::new(0),
            state: Mutex::default(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn status(&self) -> Status {
        Status { entered: self.entered.load(Relaxed), slept_in: self.state().slept_in }
    }

    /// The collective that has had to sleep, if it has not ended since.
    pub fn waiting_call(&self) -> Option<Signature> {
        let open = self.finished.load(Relaxed)..self.fails_from.load(Relaxed);
        self.state().slept_in.filter(|call| open.contains(&call.number))
    }

    /// Whether it was aborted, or is left with a collective that has not ended well.
    pub fn has_failed(&self) -> bool {
        self.is_aborted.load(Relaxed) || self.finished.load(Relaxed) < self.entered.load(Relaxed)
    }

    pub fn fail(&self, record: &AbortRecord) {
        let mut state = self.state();
        if state.record.as_ref().is_none_or(|known| record.from_call < known.from_call) {
            state.record = Some(record.clone());
        }
        self.fails_from.fetch_min(record.from_call, Relaxed);
        self.is_aborted.store(true, Relaxed);
    }

    /// `process` has left. That is a fault only for a call that needs it.
    pub fn depart(&self, process: ProcessId, from_call: u64, departure: Departure) {
        let mut state = self.state();
        state.departed.insert(process, departure);
        if state.bound.is_none_or(|(known, ..)| from_call < known) {
            state.bound = Some((from_call, process, departure.loss));
        }
        self.fails_from.fetch_min(from_call, Relaxed);
    }
}
