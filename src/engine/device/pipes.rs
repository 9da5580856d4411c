//! Messages that are queued on the device when they are issued, and pass through pinned memory.
//!
//! Those with one peer, direction and tag match in their order. They make a pipe: they share a stream
//! and two slots of pinned memory, and no message waits behind another pipe's.

use super::{
    context::DeviceContext,
    lines::{Address, FIXED_OPERATIONS, Load, Pipe},
    proxy::await_signals,
};
use crate::{
    cuda::{Flight, Region, Stream},
    engine::messages::{Half, Posted},
    op::Fault,
    transport::Pace,
};
use std::{
    ops::Range,
    sync::{Arc, LazyLock},
};

const SLOT_BYTES: usize = 1 << 20;
/// The driver has so many queues, and a stream that waits holds up the others in its queue. Two are
/// left for the compute and the collectives.
static MAX_PIPES: LazyLock<usize> = LazyLock::new(|| {
    let queues =
        std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|text| text.parse().ok());
    queues.unwrap_or(8usize).min(32).saturating_sub(2)
});

/// Whether the driver has a queue to spare for any message.
pub(super) fn may_queue() -> bool {
    *MAX_PIPES > 0
}

/// Each stretch of a message, and the slot that it passes through.
fn stretches(bytes: usize) -> impl ExactSizeIterator<Item = (Range<usize>, Range<usize>)> {
    (0..bytes).step_by(SLOT_BYTES).map(move |start| {
        let len = SLOT_BYTES.min(bytes - start);
        let slot = start % (2 * SLOT_BYTES);
        (start..start + len, slot..slot + len)
    })
}

impl DeviceContext {
    /// Admits a message to its pipe. Returns `None` if there is no room, or if the driver fails.
    pub(super) fn enter_pipe(
        &self,
        pipes: &mut Vec<Pipe>,
        address: Address,
        region: &Region,
    ) -> Option<Arc<Flight>> {
        let is_idle = |pipe: &Pipe| pipe.load.operations() == 0;
        let found = pipes.iter().position(|pipe| pipe.address == address);
        let place = found.or_else(|| pipes.iter().position(is_idle)).unwrap_or(pipes.len());
        if place == *MAX_PIPES {
            return None;
        }
        if place == pipes.len() {
            let stream = Stream::urgent(self.stream.device()).ok()?;
            pipes.push(Pipe { address, stream, load: Load::default() });
        }
        let operations = FIXED_OPERATIONS + 2 * stretches(region.bytes).len();
        pipes[place].load.has_room_for(operations).then_some(())?;
        let flight = Flight::try_new(&self.gpu, &pipes[place].stream)?;
        flight.try_take_pinned(region.bytes.min(2 * SLOT_BYTES)).then_some(())?;
        self.admit(&flight, vec![region.share()]).ok()?;
        pipes[place].address = address;
        pipes[place].load.add(&flight, operations);
        Some(flight)
    }
}

/// The device's half. It works on one slot while the host is at the other.
pub(super) fn queue(flight: &Flight, half: Half) {
    flight.queue(|buffers| {
        let stretches = stretches(buffers[0].bytes);
        let count = stretches.len();
        for (number, (stretch, slot)) in stretches.enumerate() {
            let data = buffers[0].slice(stretch);
            let slot = flight.pinned_span().slice(slot);
            if half == Half::Receive {
                flight.signal_and_wait()?;
                flight.stream.copy(data, slot)?;
                continue;
            }
            flight.stream.copy(slot, data)?;
            // The next copy overwrites the stretch before this one.
            if (1..count - 1).contains(&number) {
                flight.signal_and_wait()?;
            } else {
                flight.signal()?;
            }
        }
        Ok(())
    });
}

/// The host's half.
#[allow(unsafe_code)]
pub(super) async fn serve(
    posted: &Posted<'_>,
    flight: &Flight,
    half: Half,
    bytes: usize,
    pace: &Pace,
) -> Result<(), Fault> {
    posted.matched(half).await;
    let is_send = half == Half::Send;
    let count = stretches(bytes).len();
    for (number, (stretch, slot)) in stretches(bytes).enumerate() {
        await_signals(flight, if is_send { number + 1 } else { number.max(1) }, None, pace).await?;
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
    await_signals(flight, count + 1, None, pace).await
}
