//! Messages that are queued on the device when they are issued, so that a stream can follow them.
//!
//! Those with one peer, direction and tag match in their order. They make a pipe: they share a stream
//! and two slots of pinned memory, and no message waits behind another pipe's.

use super::{context::DeviceContext, issue::InFlight};
use crate::{
    cuda::{Flight, HealthCheck, Region, Stream},
    engine::{communicator::Communicator, messages::Posted, poll::retry},
    error::Result,
    op::{Buffers, Fault, Kind, Trouble},
    sync::lock,
    transport::Pace,
};
use std::{
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Poll,
};

const SLOT_BYTES: usize = 1 << 20;
/// Each holds a kernel while it waits, and a GPU runs only so many at once.
const MAX_PIPES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
struct Address {
    peer: usize,
    tag: u64,
    is_send: bool,
}

pub(super) struct Pipe {
    address: Address,
    stream: Stream,
    /// The pipe is idle once this is gone.
    latest: Weak<Flight>,
}

#[derive(Default)]
pub(super) struct Pipes {
    all: Mutex<Vec<Pipe>>,
    /// Whether the device has been told to give up the messages that no stream follows.
    are_withdrawn: AtomicBool,
}

impl Pipes {
    pub fn streams(&self) -> Vec<Stream> {
        lock(&self.all).iter().map(|pipe| pipe.stream.clone()).collect()
    }
}

/// A message that has its place in a pipe. No other gets one until it has been queued.
pub(crate) struct Reservation<'a> {
    context: &'a Arc<DeviceContext>,
    flight: Arc<Flight>,
    is_send: bool,
    _order: MutexGuard<'a, Vec<Pipe>>,
}

/// Each stretch of a message, and the slot that it passes through.
fn stretches(bytes: usize) -> impl ExactSizeIterator<Item = (Range<usize>, Range<usize>)> {
    (0..bytes).step_by(SLOT_BYTES).map(move |start| {
        let len = SLOT_BYTES.min(bytes - start);
        let slot = start % (2 * SLOT_BYTES);
        (start..start + len, slot..slot + len)
    })
}

impl Communicator {
    /// Returns `None` if the message must go through a bounce buffer instead. That way also meets any
    /// failure of the driver again.
    pub fn reserve_pipe(&self, kind: &Kind, buffers: &Buffers) -> Option<Reservation<'_>> {
        let address = match *kind {
            Kind::Send { to, tag } => Address { peer: to, tag, is_send: true },
            Kind::Recv { from, tag } => Address { peer: from?, tag, is_send: false },
            _ => return None,
        };
        let region = buffers.regions().next()?;
        let stream = self.binding.stream(Some(region.stream.device())).ok()?;
        let is_own = stream.device().ordinal() == region.stream.device().ordinal();
        self.device_context(stream).ok().filter(|_| is_own)?.reserve(address, region)
    }
}

impl DeviceContext {
    fn reserve(self: &Arc<Self>, address: Address, region: &Region) -> Option<Reservation<'_>> {
        let mut pipes = lock(&self.pipes.all);
        let is_idle = |pipe: &Pipe| pipe.latest.strong_count() == 0;
        let found = pipes.iter().position(|pipe| pipe.address == address);
        let place = found.or_else(|| pipes.iter().position(is_idle)).unwrap_or(pipes.len());
        if !self.gpu.can_wait || place == MAX_PIPES || self.pipes.are_withdrawn.load(SeqCst) {
            return None;
        }
        if place == pipes.len() {
            let stream = Stream::urgent(self.stream.device()).ok()?;
            pipes.push(Pipe { address, stream, latest: Weak::new() });
        }
        let flight = Flight::try_new(&self.gpu, &pipes[place].stream)?;
        flight.try_take_pinned(region.bytes.min(2 * SLOT_BYTES)).then_some(())?;
        flight.borrow(vec![region.share()]).and_then(|()| self.gate.admit(&flight)).ok()?;
        pipes[place].address = address;
        pipes[place].latest = Arc::downgrade(&flight);
        Some(Reservation { context: self, flight, is_send: address.is_send, _order: pipes })
    }

    /// For a program that leaves with messages open, which would keep the device from ever being idle.
    /// Any that is matched after this fails.
    pub(crate) fn withdraw_messages(&self) {
        self.pipes.are_withdrawn.store(true, SeqCst);
        self.gate.let_go_unfollowed(|flight| flight.stream.as_raw() != self.stream.as_raw());
    }
}

impl Reservation<'_> {
    pub fn in_flight(&self) -> InFlight {
        InFlight { context: self.context.clone(), flight: self.flight.clone() }
    }

    /// The device's half. It works on one slot while the host is at the other.
    pub fn queue(self) {
        let flight = &self.flight;
        flight.queue(|buffers| {
            let stretches = stretches(buffers[0].bytes);
            let count = stretches.len();
            for (number, (stretch, slot)) in stretches.enumerate() {
                let data = buffers[0].slice(stretch);
                let slot = flight.pinned_span().slice(slot);
                if !self.is_send {
                    flight.signal_and_wait()?;
                    flight.stream.copy(data, slot)?;
                    continue;
                }
                flight.stream.copy(slot, data)?;
                // The next copy overwrites the stretch before this one.
                if (1..count - 1).contains(&number) {
                    flight.signal_and_wait()
                } else {
                    flight.signal()
                }?;
            }
            Ok(())
        });
    }
}

/// The host's half of a message that has been queued. `buffers` give only its size and direction.
#[allow(unsafe_code)]
pub(crate) async fn carry_queued(
    posted: &Posted<'_>,
    buffers: &Buffers<'_>,
    InFlight { context, flight }: &InFlight,
    pace: &Pace,
) -> Result<(), Fault> {
    let is_send = buffers.input.is_some();
    let mut health = HealthCheck::new(&flight.stream);
    let mut await_signals = async |signals: usize| {
        retry(|| {
            let have_come = flight.signals() >= signals as u64;
            flight.check()?;
            health.poll()?;
            if context.pipes.are_withdrawn.load(SeqCst) {
                let reason = "it left without waiting for a message".into();
                return Poll::Ready(Err(Trouble::Aborted(reason).into()));
            }
            if have_come {
                pace.note_activity();
                return Poll::Ready(Ok(()));
            }
            pace.retry_soon();
            Poll::Pending
        })
        .await
    };
    if is_send {
        posted.cleared().await
    } else {
        posted.matched().await
    }
    let stretches = stretches(buffers.each().map(|buffer| buffer.bytes).sum());
    let count = stretches.len();
    for (number, (stretch, slot)) in stretches.enumerate() {
        await_signals(if is_send { number + 1 } else { number.max(1) }).await?;
        // SAFETY: after that signal, the device leaves this slot alone until the release below.
        let slot = &mut unsafe { flight.pinned_bytes() }[slot];
        if is_send {
            posted.send(stretch.start, slot).await;
        } else {
            posted.receive(stretch.start, slot).await;
        }
        if !is_send || number + 2 < count {
            flight.release(number as u64 + 1);
        }
    }
    await_signals(count + 1).await
}
