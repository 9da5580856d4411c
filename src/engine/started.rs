//! A call that runs while its program goes on.

use super::{
    callbacks::shielded,
    communicator::Communicator,
    completion::{Completion, Outcome},
    device::InFlight,
};
use crate::op::{Class, Op};
use std::{any::Any, sync::Arc};

/// An [`Op`] with all that it borrows.
pub(crate) trait OwnedOp: Send {
    /// Each time, it must be the same call on the same memory.
    fn op(&mut self) -> Op<'_, '_>;
}

pub(crate) struct Started {
    pub op: Box<dyn OwnedOp>,
    /// It is dropped after the call has ended and has let go of its buffers.
    pub guard: Option<Box<dyn Any + Send>>,
    /// Whether a message on a device may wait there for its peer, so that a stream can follow it.
    pub is_queued: bool,
}

/// Whom to tell of a started call's end.
pub(super) struct Ending {
    pub communicator: Arc<Communicator>,
    pub completion: Arc<Completion>,
    pub guard: Option<Box<dyn Any + Send>>,
    pub class: Class,
    /// For a collective.
    pub number: Option<u64>,
    pub in_flight: Option<InFlight>,
}

/// Drops a call that has run, or will not.
pub(super) fn release(mut op: Box<dyn OwnedOp>) {
    // A mark on a stream is for one call only, even if that call never looked at it.
    op.op().buffers.regions().for_each(|region| drop(region.take_mark()));
    shielded(|| drop(op));
}

impl Ending {
    /// The call must have been released.
    pub fn end(self, outcome: Outcome) {
        let Self { communicator, completion, guard, class, number, in_flight } = self;
        let outcome = match number {
            Some(number) => communicator.conclude(number, outcome.map(drop)).map(|()| None),
            None => outcome,
        };
        let waker = match in_flight {
            Some(in_flight) => {
                in_flight.conclude(&communicator, outcome, |outcome| completion.complete(outcome))
            }
            None => completion.complete(outcome),
        };
        if let Some(number) = number {
            communicator.end_turn(number);
        }
        drop(guard);
        communicator.turns.close(class);
        // A waker may drop the context, which waits for all of the above.
        drop(communicator);
        if let Some(waker) = waker {
            shielded(|| waker.wake());
        }
    }
}
