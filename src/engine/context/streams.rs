//! Calls that a program's streams follow, or capture.

use super::Context;
use crate::{
    control::HOOK_PERIOD,
    cuda::{Device, Region, Stream},
    element::{Bytes, DType},
    engine::{
        collective::Turn,
        request::Request,
        started::{OwnedOp, Started},
    },
    error::Result,
    op::{Buffers, Kind, Op, Operand},
    sync::lock,
    transport::Pace,
};
use std::sync::atomic::Ordering::SeqCst;

/// A send or a receive that keeps its buffer on the device alive.
struct DeviceMessage {
    kind: Kind<'static>,
    dtype: DType,
    region: Region,
}

impl OwnedOp for DeviceMessage {
    fn op(&mut self) -> Op<'_, '_> {
        let Self { kind, dtype, region } = self;
        let dtype = *dtype;
        let bytes = region.bytes;
        let device = Some(&*region);
        let buffers = match kind {
            Kind::Send { .. } => Buffers::input(Operand { dtype, bytes, host: &[], device }),
            _ => Buffers::output(Operand { dtype, bytes, host: Bytes::of(dtype, &mut []), device }),
        };
        Op { kind, buffers, timeout: None }
    }
}

impl Context {
    /// Starts a collective on a device without owning its buffers, or captures it if their stream is
    /// capturing. Returns `None` if there is nothing left to wait for.
    pub(crate) fn queue_collective(&self, mut op: Op) -> Result<Option<Request>> {
        self.membership().job.check_origin()?;
        // The call meets any failure of the driver again.
        if op.buffers.is_capturing().unwrap_or(false) {
            return self.capture(op).map(|()| None);
        }
        match self.communicator.prepare_on_device(&mut op) {
            Some(work) => Ok(Some(self.start_on_device(work, None))),
            None => self.run(op).map(|_| None),
        }
    }

    pub(crate) fn check_message(&self, kind: &Kind, buffers: &Buffers) -> Result<()> {
        self.report(self.communicator.check_message(kind, buffers).map(drop))
    }

    /// Starts a send or a receive on a device, without owning its buffer.
    pub(crate) fn queue_message(
        &self,
        kind: Kind<'static>,
        dtype: DType,
        region: &Region,
    ) -> Request {
        let op = Box::new(DeviceMessage { kind, dtype, region: region.share() });
        self.start(Started { op, guard: None, is_queued: true })
    }

    /// Puts a collective into the graph that its buffers' stream is capturing, once all ranks agree.
    pub(crate) fn capture(&self, op: Op) -> Result<()> {
        self.membership().job.check_origin()?;
        let guard = self.take_turn();
        let pace = Pace::default();
        let turn = Turn { number: guard.1, sends_done: 0, pace: &pace };
        let outcome = self.block_on(&pace, self.communicator.capture(op, turn));
        let outcome = self.communicator.conclude(guard.1, outcome);
        drop(guard);
        self.report(outcome)
    }

    /// Makes `stream` wait for every collective started so far. Fails if one has failed.
    pub(crate) fn order_before(&self, stream: &Stream) -> Result<()> {
        let communicator = &self.communicator;
        self.membership().job.check_origin()?;
        communicator.turns.wait_for_unfollowable(|| communicator.consult_hook());
        let latest = lock(&communicator.latest_flight).upgrade();
        if latest.as_ref().is_some_and(|flight| !communicator.prepare_to_follow(flight)) {
            communicator.turns.wait_for_all(|| communicator.consult_hook());
        }
        self.report(communicator.failure.get().cloned().map_or(Ok(()), Err))?;
        let own = self.binding().stream(Some(stream.device()))?;
        if self.binding().is_exposed.load(SeqCst) {
            return stream.follow(&own);
        }
        latest.map_or(Ok(()), |flight| flight.precede(stream))
    }

    /// The communication stream, for a program that may add work to it. Later collectives all run there.
    /// `offered` is the GPU of whatever first needs it.
    pub(crate) fn expose_stream(&self, offered: Option<&Device>) -> Result<Stream> {
        let stream = self.binding().stream(offered)?;
        let was_exposed = self.binding().is_exposed.swap(true, SeqCst);
        let device = self.communicator.opened_device();
        let Some(device) = device.filter(|_| !was_exposed && self.memory_domains() > 1) else {
            return Ok(stream);
        };
        // A call that has yet to be queued may have the other track.
        let latest = lock(&self.communicator.latest_flight).upgrade();
        while latest.as_ref().is_some_and(|flight| !flight.is_queued_within(HOOK_PERIOD)) {
            self.communicator.consult_hook();
        }
        device.merge_tracks().map(|()| stream)
    }

    /// Whether a stream of the program's waits for a call that is in progress.
    pub(crate) fn is_followed(&self) -> bool {
        self.communicator.gate.is_followed()
    }

    /// For a program that is about to end, or to leave the context to a thread.
    pub(crate) fn leave_device(&self) {
        if let Some(device) = self.communicator.opened_device() {
            device.withdraw_messages("it left without waiting for a message");
        }
        self.communicator.gate.shut_down();
    }
}
