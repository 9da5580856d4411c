//! Chooses how a message reaches a device or leaves one, and carries it that way.

use super::{
    bounce::Bouncer,
    context::DeviceContext,
    info::SharedNccl,
    issue::InFlight,
    lines::{Address, Pipe, Standing},
    pairs::{self, may_take_nccl},
    pipes,
};
use crate::{
    cuda::{DeviceSlice, Region, Stream},
    engine::{
        communicator::Communicator,
        messages::{Counterpart, Half, NcclUse, Posted},
        poll::both,
        summary::Summary,
    },
    op::{Buffers, Fault, Trouble},
    sync::lock,
    topology::Rank,
    transport::Pace,
};
use std::sync::{Arc, MutexGuard};

/// For a message whose transfer is lent its bytes, and does not simply have them.
pub(crate) enum Carrier {
    /// Its buffers on a device go through bounce buffers.
    Bounce,
    /// The same, and those on the host go as they are, unless the other end turns out to be on NCCL.
    Undecided(Undecided),
    /// It has been queued in a pipe, or with a communicator on NCCL.
    Queued(InFlight, Half, Option<SharedNccl>),
}

/// While it lives, no later message with those peers launches ahead of it.
pub(crate) struct Undecided {
    context: Arc<DeviceContext>,
    halves: Vec<(Option<Rank>, Half)>,
}

impl Drop for Undecided {
    fn drop(&mut self) {
        let undecided = &mut lock(&self.context.pairs).undecided;
        for half in &self.halves {
            if let Some(place) = undecided.iter().position(|other| other == half) {
                undecided.swap_remove(place);
            }
        }
    }
}

/// A message that has been admitted. No other is until it has been queued.
pub(crate) struct Reservation<'a> {
    pub in_flight: InFlight,
    half: Half,
    nccl: Option<SharedNccl>,
    _order: MutexGuard<'a, Vec<Pipe>>,
}

impl Reservation<'_> {
    pub fn carrier(&self) -> Carrier {
        Carrier::Queued(self.in_flight.clone(), self.half, self.nccl.clone())
    }

    pub fn queue(self) {
        match &self.nccl {
            Some(nccl) => pairs::queue(&self.in_flight.flight, nccl, self.half),
            None => pipes::queue(&self.in_flight.flight, self.half),
        }
    }
}

impl Communicator {
    /// Admits a send or a receive on a device to be queued, and notes in its label what it does about
    /// NCCL. Returns `None` if it must wait for its other end first. It then meets any failure of the
    /// driver again.
    pub fn reserve(&self, summary: &mut Summary, buffers: &Buffers) -> Option<Reservation<'_>> {
        let (peer, half, label) = match (&mut summary.sent, &mut summary.received) {
            (Some((to, label)), None) => (*to, Half::Send, label),
            (None, Some((from, label))) => ((*from)?, Half::Receive, label),
            _ => return None,
        };
        let region = buffers.regions().next().filter(|_| pipes::may_queue())?;
        let stream = self.binding.stream(Some(region.stream.device())).ok()?;
        let is_own = stream.device().ordinal() == region.stream.device().ordinal();
        let context =
            self.device_context(stream).ok().filter(|open| is_own && open.gpu.can_wait)?;

        // The driver may block, which it must not do while an abort needs the pairs.
        region.mark();
        let mut order = lock(&context.pipes);
        let mut pairs = lock(&context.pairs);
        let is_refused = matches!(pairs.standings.get(&(peer, half)), Some(Standing::Refused));
        let (flight, nccl) = if may_take_nccl(&self.topology, Some(peer), *label) && !is_refused {
            label.nccl = NcclUse::Offered;
            let pair = pairs.ready(peer, half)?;
            let flight = pair.admit(context, region).ok()?;
            label.nccl = NcclUse::Launched;
            (flight, Some(pair.nccl.clone()))
        } else {
            drop(pairs);
            (context.enter_pipe(&mut order, Address { peer, tag: label.tag, half }, region)?, None)
        };
        Some(Reservation {
            in_flight: InFlight { context: context.clone(), flight },
            half,
            nccl,
            _order: order,
        })
    }

    /// For a message that is not queued. Returns `None` if it is one on the host, with nothing to decide.
    #[inline]
    pub fn carrier(&self, summary: &Summary, buffers: &Buffers) -> Option<Carrier> {
        let undecided = self.opened_device().and_then(|context| self.undecided(context, summary));
        undecided.map(Carrier::Undecided).or(buffers.is_on_device().then_some(Carrier::Bounce))
    }

    fn undecided(&self, context: &Arc<DeviceContext>, summary: &Summary) -> Option<Undecided> {
        let sent = summary.sent.map(|(to, label)| (Some(to), label, Half::Send));
        let received = summary.received.map(|(from, label)| (from, label, Half::Receive));
        let halves = sent.into_iter().chain(received);
        let halves = halves.filter(|&(peer, label, _)| may_take_nccl(&self.topology, peer, label));
        let halves: Vec<_> = halves.map(|(peer, _, half)| (peer, half)).collect();
        if halves.is_empty() {
            return None;
        }
        lock(&context.pairs).undecided.extend(&halves);
        Some(Undecided { context: context.clone(), halves })
    }

    /// `buffers` are those that the transfer has not taken. Each is marked before its match, so it waits
    /// for no compute that is queued meanwhile.
    pub async fn carry(
        self: &Arc<Self>,
        carrier: Carrier,
        posted: &Posted<'_>,
        summary: &Summary,
        Buffers { input, mut output, .. }: Buffers<'_>,
        pace: &Pace,
    ) -> Result<(), Fault> {
        let context = match &carrier {
            Carrier::Bounce => None,
            Carrier::Undecided(undecided) => Some(&undecided.context),
            Carrier::Queued(InFlight { flight, .. }, half, nccl) => {
                let bytes = input.map(|input| input.bytes).or(output.map(|output| output.bytes));
                let bytes = bytes.unwrap_or(0);
                return match nccl {
                    Some(nccl) => pairs::serve(posted, flight, nccl, (*half, bytes), pace).await,
                    None => pipes::serve(posted, flight, *half, bytes, pace).await,
                };
            }
        };
        let bouncer = Bouncer { posted, pool: &self.resources.bounce_buffers, pace };
        let send = async {
            let (Some(input), Some((_, label))) = (input, summary.sent) else { return Ok(()) };
            let region = input.device.map(Region::share_marked);
            let ahead = self.meet(context, posted, Half::Send, label.nccl, pace).await?;
            match (ahead, region.as_ref()) {
                (Some((context, place)), region) => {
                    let copy = context.copy_unless_own(region, input.host)?;
                    let region = copy.as_ref().map(|copy| &copy.region).or(region);
                    context
                        .follow_pair(posted, place, region.expect("it is one or the other"), pace)
                        .await
                }
                (None, Some(region)) => bouncer.send(region).await,
                (None, None) => {
                    posted.send(0, input.host).await;
                    Ok(())
                }
            }
        };
        let receive = async {
            let (Some(output), Some((_, label))) = (&mut output, summary.received) else {
                return Ok(());
            };
            let region = output.device.map(Region::share_marked);
            let ahead = self.meet(context, posted, Half::Receive, label.nccl, pace).await?;
            match (ahead, region.as_ref()) {
                (Some((context, place)), region) => {
                    let copy = context.copy_unless_own(region, output.host.0)?;
                    let target = copy.as_ref().map(|copy| &copy.region).or(region);
                    context
                        .follow_pair(posted, place, target.expect("it is one or the other"), pace)
                        .await?;
                    if let Some(copy) = copy {
                        output.host.0.copy_from_slice(&copy.to_vec()?);
                    }
                    Ok(())
                }
                (None, Some(region)) => bouncer.receive(region).await,
                (None, None) => {
                    posted.receive(0, output.host.0).await;
                    Ok(())
                }
            }
        };
        both(send, receive).await
    }

    /// Waits for the other end of one half. If that has launched, this returns its place among those
    /// that this end must follow.
    async fn meet<'a>(
        self: &Arc<Self>,
        context: Option<&'a Arc<DeviceContext>>,
        posted: &Posted<'_>,
        half: Half,
        own: NcclUse,
        pace: &Pace,
    ) -> Result<Option<(&'a Arc<DeviceContext>, (Rank, Half, u32))>, Fault> {
        let (process, counterpart) = posted.matched(half).await;
        let (Some(context), Some(peer)) = (context, self.membership.group.rank_of(process)) else {
            return Ok(None);
        };
        match counterpart {
            Counterpart::Ahead(earlier) => return Ok(Some((context, (peer, half, earlier)))),
            Counterpart::Offering if own == NcclUse::Offered => {
                self.join_pair(context, peer, half, pace).await?;
            }
            Counterpart::Offering | Counterpart::Plain => {}
        }
        Ok(None)
    }
}

impl DeviceContext {
    /// A copy on this GPU of a buffer on the host. A `region` must be on this GPU already.
    fn copy_unless_own(
        &self,
        region: Option<&Region>,
        host: &[u8],
    ) -> Result<Option<DeviceSlice<u8>>, Fault> {
        let own = self.stream.device();
        match region.map(|region| region.stream.device()) {
            None => Ok(Some(DeviceSlice::from_host(&Stream::new(own)?, host)?)),
            Some(device) if device.ordinal() == own.ordinal() => Ok(None),
            Some(other) => {
                let reason = format!("its buffer is on {other:?}: expected the context's {own:?}");
                Err(Trouble::Local(reason).into())
            }
        }
    }
}
