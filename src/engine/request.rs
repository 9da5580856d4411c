//! The handle of a started call, whatever its buffers are.

use super::{
    communicator::Communicator,
    completion::{Completion, Outcome},
    started_messages::StartedMessages,
    worker::Worker,
};
use crate::{
    control::{HOOK_PERIOD, Settlement},
    cuda::{Flight, Stream},
    error::{Error, Result},
    net::Origin,
    transport::{Pace, Waiter},
};
use std::{
    sync::{Arc, Weak},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

/// A started call. It keeps neither its context nor its job alive.
pub struct Request {
    pub(super) completion: Arc<Completion>,
    pub(super) communicator: Weak<Communicator>,
    pub(super) origin: Origin,
    pub(super) place: Place,
    /// While a call is in flight on a device, a stream can follow it.
    pub(super) flight: Weak<Flight>,
}

/// Where a call runs.
pub(super) enum Place {
    /// On a worker, with this number.
    Collective(u64),
    /// Wherever a thread moves the job's messages, or else on this worker.
    HostMessage(Weak<StartedMessages>, Weak<Worker>),
    Other,
}

impl Request {
    /// How the call has ended, if it has: for a receive, with its sender.
    ///
    /// In a forked child a call that had not ended never will, so there this is an error.
    pub fn outcome(&self) -> Option<Result<Option<usize>>> {
        self.completion.outcome().cloned().or_else(|| self.origin.check().err().map(Err))
    }

    /// Blocks for at most `limit`, and returns whether there is an outcome.
    pub fn ends_within(&self, limit: Duration) -> bool {
        let has_ended = || self.completion.outcome().is_some() || !self.origin.is_here();
        if has_ended() {
            return true;
        }
        match &self.place {
            Place::HostMessage(messages, _) => {
                if let Some(messages) = messages.upgrade() {
                    self.move_messages(&messages, limit);
                }
            }
            _ if limit.is_zero() => {}
            _ => self.completion.wait(limit),
        }
        has_ended()
    }

    /// Doing the work here is much quicker than being woken by the thread that does it.
    fn move_messages(&self, messages: &StartedMessages, limit: Duration) {
        let pace = Pace::default();
        let start = Instant::now();
        Waiter::new(messages.resources.job.links(), &pace).block_on(|| {
            messages.progress(&pace);
            if self.completion.outcome().is_some() {
                return Poll::Ready(());
            }
            let Some(left) = limit.checked_sub(start.elapsed()) else { return Poll::Ready(()) };
            pace.retry_within(left);
            Poll::Pending
        });
    }

    /// Blocks until the call has ended. The program's hook may abort the context meanwhile.
    pub(crate) fn wait(&self) -> Outcome {
        loop {
            if self.ends_within(HOOK_PERIOD)
                && let Some(outcome) = self.outcome()
            {
                return outcome;
            }
            if let Some(communicator) = self.communicator.upgrade() {
                communicator.consult_hook();
            }
        }
    }

    /// Makes `stream` wait for the call, on the device. For one that no stream can follow, or that has
    /// failed, this blocks until it has ended.
    pub fn order_before(&self, stream: &Stream) -> Result<()> {
        self.origin.check()?;
        if let (Some(flight), Some(communicator)) =
            (self.flight.upgrade(), self.communicator.upgrade())
            && communicator.prepare_to_follow(&flight)
        {
            return flight.precede(stream);
        }
        self.wait().map(drop)
    }

    /// Whether the call is in flight and has been queued, so that a stream can follow it at once.
    pub fn is_queued(&self) -> bool {
        let flight = self.origin.is_here().then(|| self.flight.upgrade()).flatten();
        flight.is_some_and(|flight| flight.is_queued_within(Duration::ZERO))
    }

    /// Has `waker` woken when the call ends, in place of any earlier one, and returns the outcome
    /// if it has ended already. It may then be woken or not.
    pub fn notify(&self, waker: &Waker) -> Option<Result<Option<usize>>> {
        if let Some(outcome) = self.outcome() {
            return Some(outcome);
        }
        self.completion.register(waker);
        self.outcome()
    }

    /// Says that someone is waiting for the end, though not in `ends_within`.
    pub fn hurry(&self) {
        if let Place::HostMessage(_, worker) = &self.place
            && let Some(worker) = worker.upgrade().filter(|_| self.origin.is_here())
        {
            worker.hurry();
        }
    }

    /// Gives a message a timeout that counts from now, unless it has been given one in this way.
    pub fn time_out_after(&self, timeout: Duration) {
        if self.origin.is_here() {
            self.completion.set_late_timeout(timeout);
        }
    }

    /// Calls the call off, unless it has ended. The ranks are then out of step, so that fails the
    /// context on every member. Collectives that were issued before this one may still succeed.
    pub fn cancel(&self, reason: &str) {
        let Some(communicator) = self.communicator.upgrade().filter(|_| self.outcome().is_none())
        else {
            return;
        };
        let membership = &communicator.membership;
        match self.place {
            Place::Collective(number) => {
                Settlement::of_cancellation(membership, number, reason).wait(membership);
            }
            Place::HostMessage(..) | Place::Other => communicator.abort(reason),
        }
    }

    /// The program is being given `error`, so a stream that waits behind the call may go on.
    pub(crate) fn acknowledge(&self, error: &Error) {
        if let Some(communicator) = self.communicator.upgrade().filter(|_| self.origin.is_here()) {
            communicator.acknowledge(error);
        }
    }
}
