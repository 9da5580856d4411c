//! How a context's work on its GPU ends: call by call, after a failure, and when the context is closed.
//!
//! Aborting NCCL waits for the whole device, so none of that may be left waiting for another rank.

use super::{context::DeviceContext, graphs::SETTLING_TIME, info::SharedNccl, lines::Pair};
use crate::{control::spawn_background, cuda::Flight, error::Error, sync::lock};
use std::{
    sync::{Arc, atomic::Ordering::SeqCst, mpsc::channel},
    thread::JoinHandle,
};

impl DeviceContext {
    /// Lets the stream go on, or after a failure has the gate decide when it may.
    pub(super) fn conclude(self: &Arc<Self>, flight: &Arc<Flight>, failure: Option<&Error>) {
        let Some(error) = failure else { return self.gate.confirm(flight) };
        let context = self.clone();
        let stop = move |doubtful_from: Option<u64>, announce: &dyn Fn()| {
            if let Some(number) = doubtful_from {
                context.spoil_others(number);
            }
            context.abort_nccl(announce);
        };
        self.gate.fail(flight, error, Box::new(stop));
    }

    /// Calls that a stream has queued behind a failed one would pass its output on to healthy ranks.
    fn spoil_others(&self, from_number: u64) {
        for flight in self.others().iter().flat_map(|other| other.gate.issued_from(from_number)) {
            flight.spoil("it was queued behind a call that has failed in another context");
        }
    }

    /// The node's communicator, and those of its pairs.
    fn communicators(&self) -> Vec<SharedNccl> {
        let pairs = lock(&self.pairs);
        let of_pairs = pairs.joined().map(|pair| pair.nccl.clone());
        of_pairs.chain(self.nccl.get().cloned().flatten()).collect()
    }

    fn abort_nccl(&self, announce: &dyn Fn()) {
        let communicators = self.communicators();
        if communicators.is_empty() {
            return;
        }
        (self.announce_abort)();
        for other in self.others() {
            other
                .withdraw_messages("its message was waiting on a GPU where another context failed");
        }
        let has_graphs = self.graphs.get().is_some();
        if has_graphs {
            std::thread::sleep(SETTLING_TIME);
        }
        let aborts = begin_aborts(communicators);
        announce();
        // With a graph, the abort ends only once the program has destroyed that.
        if !has_graphs {
            aborts.into_iter().for_each(|abort| drop(abort.join()));
        }
    }

    /// The messages that may wait on the device for hours, since no stream follows them.
    fn idle_messages(&self) -> Vec<Arc<Flight>> {
        let is_message = |flight: &Arc<Flight>| !self.tracks.has(&flight.stream);
        let is_waiting = |flight: &Arc<Flight>| flight.check().is_ok();
        self.gate.unfollowed().into_iter().filter(is_message).filter(is_waiting).collect()
    }

    /// Has the device give those up. Each then fails with `reason`, once it is matched.
    pub(crate) fn withdraw_messages(&self, reason: &'static str) {
        let messages = self.idle_messages();
        messages.iter().for_each(|flight| flight.spoil(reason));
        let is_stuck = |pair: &&Pair| {
            messages.iter().any(|flight| flight.stream.as_raw() == pair.stream.as_raw())
        };
        let stuck =
            lock(&self.pairs).joined().filter(is_stuck).map(|pair| pair.nccl.clone()).collect();
        begin_aborts(stuck);
        messages.iter().for_each(|flight| flight.let_go());
    }

    /// Its calls must have ended, and the gate must have been shut down.
    pub(crate) fn close(self: &Arc<Self>) {
        self.is_closing.store(true, SeqCst);
        let helpers = std::mem::take(&mut *lock(&self.helpers));
        helpers.into_iter().for_each(|helper| drop(helper.join()));
        self.gate.shut_down();
        if self.graphs.get().is_some() {
            // A graph may outlive the context, and NCCL would wait for it to be destroyed.
            return std::mem::forget(self.clone());
        }
        if let Some(guardian) = self.others().iter().find(|other| !other.idle_messages().is_empty())
        {
            return lock(&guardian.wards).push(self.clone());
        }
        let wards = std::mem::take(&mut *lock(&self.wards));
        wards.iter().for_each(Self::close);
        for communicator in self.communicators() {
            communicator.abort(&|| {});
        }
        // The last kernel of a call may still be looking at its counters.
        let mut streams = self.tracks.streams.clone();
        streams.extend(lock(&self.pipes).iter().map(|pipe| pipe.stream.clone()));
        streams.extend(lock(&self.pairs).joined().map(|pair| pair.stream.clone()));
        for stream in streams {
            let _ = stream.synchronize();
        }
        self.gate.forget_abandoned();
    }
}

/// Returns once each abort has begun. One waits for the others' kernels, so each has a thread.
fn begin_aborts(communicators: Vec<SharedNccl>) -> Vec<JoinHandle<()>> {
    let (begun, have_begun) = channel();
    let begin = |communicator: SharedNccl| {
        let begun = begun.clone();
        spawn_background("tierce-abort", move || communicator.abort(&|| _ = begun.send(()))).ok()
    };
    let threads: Vec<_> = communicators.into_iter().filter_map(begin).collect();
    have_begun.iter().take(threads.len()).for_each(drop);
    threads
}
