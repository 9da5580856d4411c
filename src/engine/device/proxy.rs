//! The network thread's side of the points at which a call's stream meets the host.

use super::node::{Suspicion, node_barrier};
use crate::{
    cuda::{Communicator, Flight, HealthCheck},
    engine::poll::retry,
    error::Result,
    op::{Attempt, Fault},
    transport::{Pace, Votes},
};
use std::task::Poll;

/// Reads a stream's signals, together with all that could make them meaningless.
struct SignalReader<'a> {
    flight: &'a Flight,
    nccl: Option<&'a Communicator>,
    health: HealthCheck<'a>,
    suspicion: Option<Suspicion>,
}

impl<'a> SignalReader<'a> {
    fn new(flight: &'a Flight, nccl: Option<&'a Communicator>) -> Self {
        Self { flight, nccl, health: HealthCheck::new(&flight.stream), suspicion: None }
    }

    /// Whether so many signals have come. After an error of NCCL's, none counts.
    fn have_come(&mut self, signals: u64) -> Result<bool> {
        // An error or an abort comes before the end of a kernel that it stops, so it is read second.
        let have_come = self.flight.signals() >= signals;
        self.flight.check()?;
        self.health.poll()?;
        if self.suspicion.is_none() {
            self.suspicion = self.nccl.and_then(|nccl| nccl.check().err()).map(Suspicion::new);
        }
        match &self.suspicion {
            Some(suspicion) => suspicion.check().map(|()| false),
            None => Ok(have_come),
        }
    }
}

pub(super) struct Proxy<'a, C> {
    pub flight: &'a Flight,
    channel: &'a C,
    /// It is there if the call has work on the device that needs the node's other ranks.
    nccl: Option<&'a Communicator>,
    /// It hears when the stream has come to the call.
    on_arrival: &'a dyn Fn(),
    signals: u64,
    releases: u64,
    reader: SignalReader<'a>,
}

impl<'a, C: Votes> Proxy<'a, C> {
    pub fn new(
        flight: &'a Flight,
        channel: &'a C,
        nccl: Option<&'a Communicator>,
        on_arrival: &'a dyn Fn(),
    ) -> Self {
        let reader = SignalReader::new(flight, nccl);
        Self { flight, channel, nccl, on_arrival, signals: 0, releases: 0, reader }
    }

    /// Takes the device's next signal. What it has done until then can be trusted.
    pub fn poll_signal(&mut self) -> Attempt {
        if !self.reader.have_come(self.signals + 1)? {
            return self.channel.await_device(self.nccl.is_some());
        }
        if self.nccl.is_some() {
            self.channel.check_no_abort()?;
        }
        if self.signals == 0 {
            (self.on_arrival)();
        }
        self.signals += 1;
        self.channel.note_progress();
        Poll::Ready(Ok(()))
    }

    /// Ends the device's next wait.
    pub fn release(&mut self) {
        self.releases += 1;
        self.flight.release(self.releases);
    }

    /// Waits until the device is done. No rank leaves before the others' devices are done with it, so
    /// one that is gone by then is known to be lost.
    pub async fn finish(mut self) -> Result<(), Fault> {
        retry(|| self.poll_signal()).await?;
        if self.nccl.is_some() { node_barrier(self.channel).await } else { Ok(()) }
    }
}

/// Waits until a message's stream has given so many signals.
pub(super) async fn await_signals(
    flight: &Flight,
    signals: usize,
    nccl: Option<&Communicator>,
    pace: &Pace,
) -> Result<(), Fault> {
    let mut reader = SignalReader::new(flight, nccl);
    retry(|| {
        if reader.have_come(signals as u64)? {
            pace.note_activity();
            return Poll::Ready(Ok(()));
        }
        pace.retry_soon();
        Poll::Pending
    })
    .await
}
