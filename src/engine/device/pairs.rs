//! Large messages inside a node, which go through NCCL.
//!
//! NCCL matches messages by their order, so only tag 0 takes it, with a communicator for each pair and
//! direction. That is made during the first such message that both ends queue. From then on an end
//! launches as soon as it is issued, before it knows what the other end is. So an end that has not
//! launched, such as one with a host buffer, must be ready to follow it.

use super::{
    context::DeviceContext,
    info::{DeviceInfo, obstacle},
    issue::{InFlight, Unfinished},
    lines::{FIXED_OPERATIONS, Load, Pair, Standing},
    node::Abandonment,
    proxy::await_signals,
};
use crate::{
    cuda::{self, Disposable, Flight, Nccl, Region, Stream, UniqueId},
    engine::{
        communicator::Communicator,
        messages::{Half, Label, Posted},
        poll::until,
    },
    error::Result,
    op::{Buffers, Fault, Kind, Op, Readable, Writable},
    sync::lock,
    topology::{LocalRank, Rank, Topology},
    transport::Pace,
};
use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use std::sync::{Arc, atomic::AtomicBool};

/// A smaller message passes through pinned memory, which needs no communicator.
const LEAST_BYTES: usize = 256 << 10;
/// The two ends greet each other with this tag, or for the other direction with the next.
const GREETING_TAG: u64 = u64::MAX - 1;

/// Whether a message with this peer, or with any, may meet an end that has launched.
pub(super) fn may_take_nccl(topology: &Topology, peer: Option<Rank>, label: Label) -> bool {
    let is_neighbour = |peer| peer != topology.me && topology.is_near(peer);
    label.bytes >= LEAST_BYTES
        && label.tag == 0
        && peer.map_or(topology.ranks_here().len() > 1, is_neighbour)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    info: DeviceInfo,
    /// From the sender.
    id: UniqueId,
}

/// The sender is rank 0 of a pair's communicator.
fn place(half: Half) -> LocalRank {
    LocalRank((half == Half::Receive).into())
}

/// The device's half. Its first gate opens once the two ends have matched.
pub(super) fn queue(flight: &Flight, nccl: &cuda::Communicator, half: Half) {
    flight.queue(|buffers| {
        flight.wait()?;
        nccl.launch(&flight.stream, 0, |group| match half {
            Half::Send => group.send(buffers[0], place(Half::Receive)),
            Half::Receive => group.recv(buffers[0], place(Half::Send)),
        })
    });
}

/// The host's half. An end whose kernel was aborted never confirms, so the other trusts no wrong bytes.
pub(super) async fn serve(
    posted: &Posted<'_>,
    flight: &Flight,
    nccl: &cuda::Communicator,
    (half, bytes): (Half, usize),
    pace: &Pace,
) -> Result<(), Fault> {
    posted.matched(half).await;
    flight.release(1);
    await_signals(flight, 1, Some(nccl), pace).await?;
    posted.confirm(half, bytes).await;
    Ok(())
}

impl Pair {
    pub fn admit(&mut self, context: &DeviceContext, region: &Region) -> Result<Arc<Flight>> {
        let flight = Flight::new(&context.gpu, &self.stream);
        context.admit(&flight, vec![region.share()])?;
        self.load.add(&flight, FIXED_OPERATIONS);
        Ok(flight)
    }
}

impl Communicator {
    /// Makes the pair's communicator, unless an earlier message has begun to. Both ends have offered.
    pub(super) async fn join_pair(
        self: &Arc<Self>,
        context: &Arc<DeviceContext>,
        peer: Rank,
        half: Half,
        pace: &Pace,
    ) -> Result<(), Fault> {
        {
            let standings = &mut lock(&context.pairs).standings;
            if standings.contains_key(&(peer, half)) {
                return Ok(());
            }
            standings.insert((peer, half), Standing::Joining);
        }
        let abandonment = Abandonment::default();
        let is_abandoned = abandonment.0.clone();
        let own = self.clone();
        let device = context.clone();
        let join = move || own.make_pair(&device, peer, half, &is_abandoned);
        let standing = context.offload(|| pace.retry_soon(), join).await??;
        lock(&context.pairs).standings.insert((peer, half), standing);
        pace.note_activity();
        Ok(())
    }

    fn make_pair(
        self: &Arc<Self>,
        context: &DeviceContext,
        peer: Rank,
        half: Half,
        is_abandoned: &AtomicBool,
    ) -> Result<Standing> {
        let device = context.stream.device();
        let nccl = Nccl::find();
        let mut own = Greeting { info: context.info, id: [0; _] };
        let mut theirs = Greeting::zeroed();
        let is_sender = half == Half::Send;
        let tag = GREETING_TAG + u64::from(is_sender == (peer < self.topology.me));
        if let Some(nccl) = nccl.filter(|_| is_sender) {
            own.id = device.while_current(|| nccl.unique_id())?;
        }
        for sends in [is_sender, !is_sender] {
            let (kind, buffers) = if sends {
                (Kind::Send { to: peer.0, tag }, Buffers::input(bytes_of(&own).input()))
            } else {
                let from = Some(peer.0);
                (Kind::Recv { from, tag }, Buffers::output(bytes_of_mut(&mut theirs).output()))
            };
            self.run_message(Op { kind: &kind, buffers, timeout: None })?;
        }
        let (Some(nccl), None) = (nccl, obstacle(&[own.info, theirs.info])) else {
            return Ok(Standing::Refused);
        };
        let id = if is_sender { own.id } else { theirs.id };
        let stream = Stream::urgent(device)?;
        let nccl = cuda::Communicator::join(nccl, device, id, (place(half), 2), 1, is_abandoned)?;
        let nccl = Arc::new(Disposable::new(nccl));
        Ok(Standing::Joined(Pair { nccl, stream, load: Load::default(), followed: 0 }))
    }
}

impl DeviceContext {
    /// Launches a message whose other end has, once the `earlier` ones of that kind have ended.
    pub(super) async fn follow_pair(
        self: &Arc<Self>,
        posted: &Posted<'_>,
        (peer, half, earlier): (Rank, Half, u32),
        region: &Region,
        pace: &Pace,
    ) -> Result<(), Fault> {
        until(|| {
            pace.retry_soon();
            lock(&self.pairs).pair(peer, half).is_some_and(|pair| pair.followed == earlier)
        })
        .await;
        // The driver may block, which it must not do while an abort needs the pairs.
        let region = &region.share_marked();
        let (flight, nccl) = {
            let mut pairs = lock(&self.pairs);
            let pair = pairs.pair(peer, half).expect("it has just been seen");
            (pair.admit(self, region)?, pair.nccl.clone())
        };
        let unfinished =
            Unfinished::new(InFlight { context: self.clone(), flight: flight.clone() });
        // This thread may block in the driver, so no gate may need it. No stream follows the message.
        flight.let_go();
        queue(&flight, &nccl, half);
        serve(posted, &flight, &nccl, (half, region.bytes), pace).await?;
        unfinished.confirm();
        if let Some(pair) = lock(&self.pairs).pair(peer, half) {
            pair.followed = earlier.wrapping_add(1);
        }
        Ok(())
    }
}
