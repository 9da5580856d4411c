//! The collectives that have been issued and not yet queued on their streams.
//!
//! A warm call passes through at once, on its caller's thread. One that must wait, as for its node to
//! make a communicator, keeps all later ones behind it, on every context. All ranks then launch in one
//! order, and the one that has come least far never waits for the others. In any other order they
//! deadlock as soon as the driver waits for the device.

use super::collective::DeviceCall;
use crate::{cuda::Flight, error::Result, sync::lock};
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, atomic::Ordering::SeqCst},
};

struct Entry {
    call: Arc<DeviceCall>,
    /// Whether a thread is queueing it now.
    is_taken: bool,
    /// Whether other contexts have stopped waiting for it.
    is_passed: bool,
}

#[derive(Default)]
pub(crate) struct Backlog(Mutex<VecDeque<Entry>>);

/// The first call that may be queued now.
fn next(entries: &VecDeque<Entry>) -> Option<usize> {
    let mut passed = Vec::new();
    for (place, entry) in entries.iter().enumerate() {
        let context = Arc::as_ptr(&entry.call.context);
        if passed.contains(&context) {
            continue;
        }
        if !entry.is_taken && entry.call.may_be_queued() {
            return Some(place);
        }
        if !entry.is_passed {
            return None;
        }
        passed.push(context);
    }
    None
}

impl Backlog {
    pub(super) fn push(&self, call: Arc<DeviceCall>) {
        lock(&self.0).push_back(Entry { call, is_taken: false, is_passed: false });
    }

    /// For a call that has waited long. Other ranks may come to the calls before it only once it has
    /// ended. A communicator that is being made has all its ranks, and is still waited for.
    pub(super) fn pass_earlier(self: &Arc<Self>, flight: &Arc<Flight>) -> Result<()> {
        let mut entries = lock(&self.0);
        let place = entries.iter().position(|entry| Arc::ptr_eq(&entry.call.flight, flight));
        for entry in entries.range_mut(..place.unwrap_or(0)) {
            entry.is_passed |= !entry.call.context.is_joining.load(SeqCst);
        }
        drop(entries);
        self.drain_elsewhere()
    }

    /// Queues all that may be queued, on this thread.
    pub(crate) fn drain(&self) {
        while let Some(call) = self.take() {
            call.queue();
            lock(&self.0).retain(|entry| !Arc::ptr_eq(&entry.call, &call));
        }
    }

    fn take(&self) -> Option<Arc<DeviceCall>> {
        let mut entries = lock(&self.0);
        let place = next(&entries)?;
        entries[place].is_taken = true;
        Some(entries[place].call.clone())
    }

    /// The same on a thread of its own, for the network's.
    pub(super) fn drain_elsewhere(self: &Arc<Self>) -> Result<()> {
        let entries = lock(&self.0);
        let Some(place) = next(&entries) else { return Ok(()) };
        let backlog = self.clone();
        entries[place].call.context.spawn(move || backlog.drain())
    }

    /// For a call that has failed. If no thread can be had, the next call's proxy tries again.
    pub(super) fn forget(self: &Arc<Self>, flight: &Arc<Flight>) {
        lock(&self.0).retain(|entry| entry.is_taken || !Arc::ptr_eq(&entry.call.flight, flight));
        let _ = self.drain_elsewhere();
    }
}
