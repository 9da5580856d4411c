//! Gives a call its place in the order, and hands it to the thread that will run it.
#![allow(unsafe_code)]

use super::Context;
use crate::{
    cuda::Region,
    engine::{
        completion::{Completion, Outcome},
        device::DeviceWork,
        request::{Place, Request},
        schedule::{Submission, Work},
        started::{Ending, OwnedOp, Started, release},
        summary::Summary,
    },
    net::Origin,
    op::{Class, Op},
    sync::lock,
    transport::{Pace, Waiter},
};
use std::{
    any::Any,
    sync::{Arc, Weak},
};

/// From this size on, a started message is worth waking the progress thread for.
const URGENT_BYTES: usize = 1 << 20;

type Guard = Option<Box<dyn Any + Send>>;

impl Context {
    /// Returns at once.
    pub(crate) fn start(&self, Started { mut op, guard, is_queued }: Started) -> Request {
        let mut lent = op.op();
        let summary = self.membership().job.check_origin().and_then(|()| {
            let check = || self.communicator.check_message(lent.kind, &lent.buffers);
            lent.kind.is_message().then(check).transpose()
        });
        let is_on_device = matches!(summary, Ok(None)) && lent.buffers.is_on_device();
        let work = is_on_device.then(|| self.communicator.prepare_on_device(&mut lent)).flatten();
        drop(lent);
        match (summary, work) {
            (Ok(Some(summary)), _) => self.start_message(op, summary, guard, is_queued),
            (Ok(None), None) => self.start_on_host(op, guard),
            (Ok(None), Some(work)) => {
                release(op);
                self.start_on_device(work, guard)
            }
            (Err(error), _) => {
                release(op);
                let request = self.new_request();
                request.completion.complete(Err(error));
                request
            }
        }
    }

    fn new_request(&self) -> Request {
        Request {
            completion: Arc::new(Completion::default()),
            communicator: Arc::downgrade(&self.communicator),
            origin: Origin::here(),
            place: Place::Other,
            flight: Weak::new(),
        }
    }

    fn open(&self, class: Class, guard: Guard) -> (Request, Ending) {
        let request = self.new_request();
        let communicator = self.communicator.clone();
        let completion = request.completion.clone();
        communicator.turns.open(class);
        (request, Ending { communicator, completion, guard, class, number: None, in_flight: None })
    }

    fn start_on_host(&self, mut op: Box<dyn OwnedOp>, guard: Guard) -> Request {
        let communicator = &self.communicator;
        let (mut request, mut ending) = self.open(Class::Collective, guard);
        let may_launch = communicator.opened_device().is_some_and(|device| device.may_use_nccl())
            && op.op().buffers.each().next().is_some();
        self.engine.progress.submit(|| {
            let number = communicator.turns.issue();
            communicator.turns.note_unfollowable(number);
            if may_launch {
                communicator.turns.note_may_launch(number);
            }
            ending.number = Some(number);
            request.place = Place::Collective(number);
            Submission { work: Work::OnHost(op), ending }
        });
        request
    }

    /// The proxy goes first, since a launch may block until the device has moved.
    pub(super) fn start_on_device(&self, work: DeviceWork, guard: Guard) -> Request {
        let communicator = &self.communicator;
        let (mut request, mut ending) = self.open(Class::Collective, guard);
        ending.in_flight = work.in_flight();
        self.engine.progress.submit(|| {
            let number = communicator.turns.issue();
            if let Some(in_flight) = &ending.in_flight {
                request.flight = Arc::downgrade(&in_flight.flight);
                *lock(&communicator.latest_flight) = request.flight.clone();
            } else {
                communicator.turns.note_unfollowable(number);
            }
            work.enter_backlog(communicator, number);
            ending.number = Some(number);
            request.place = Place::Collective(number);
            Submission { work: Work::OnDevice(work), ending }
        });
        communicator.resources.backlog.drain();
        request
    }

    /// The blocking form. Returns `None` for a call that is to run on the host after all.
    #[inline(never)]
    pub(super) fn run_on_device(&self, op: &mut Op) -> Option<Outcome> {
        Some(self.start_on_device(self.communicator.prepare_on_device(op)?, None).wait())
    }

    fn start_message(
        &self,
        mut op: Box<dyn OwnedOp>,
        mut summary: Summary,
        guard: Guard,
        is_queued: bool,
    ) -> Request {
        let Self { communicator, engine } = self;
        let Op { kind, mut buffers, .. } = op.op();
        let (mut request, mut ending) = self.open(kind.class(), guard);
        let pace = Pace::default();
        let reservation = is_queued.then(|| communicator.reserve(&mut summary, &buffers)).flatten();
        let queued = reservation.as_ref().map(|reservation| reservation.carrier());
        if let Some(carrier) = queued.or_else(|| communicator.carrier(&summary, &buffers)) {
            let worker = if let Some(reservation) = &reservation {
                request.flight = Arc::downgrade(&reservation.in_flight.flight);
                ending.in_flight = Some(reservation.in_flight.clone());
                &engine.progress
            } else {
                buffers.regions().for_each(Region::mark);
                engine.bounce_worker()
            };
            // SAFETY: the worker keeps the op until it has removed the transfer.
            let id =
                unsafe { communicator.post_started(&summary, &mut buffers, Some(&carrier), &pace) };
            drop(buffers);
            worker.submit(|| Submission { work: Work::Message(op, id, summary, carrier), ending });
            if let Some(reservation) = reservation {
                reservation.queue();
            }
        } else {
            let is_large = buffers.each().any(|buffer| buffer.bytes >= URGENT_BYTES);
            drop(buffers);
            let messages = Arc::downgrade(&engine.messages);
            request.place = Place::HostMessage(messages, Arc::downgrade(&engine.progress));
            engine.messages.start(op, summary, ending, &pace);
            if is_large { engine.progress.hurry() } else { engine.progress.note_message() }
        }
        Waiter::new(self.membership().job.links(), &pace).publish();
        request
    }
}
