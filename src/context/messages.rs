//! A send or a receive as a future, on host or device memory.

use super::buffer::{Input, Output};
use crate::{
    collectives::{Fault, Step, Trouble, retry},
    control::Membership,
    cuda::{CAPTURING, Event, Region, Shuttle, Span},
    error::{Error, Result},
    observe::Meter,
    topology::Rank,
    transport::{Direction, LETTER_BYTES, Label, Offer, Post, check_soon, nap},
};
use std::{
    sync::{Arc, Mutex, PoisonError},
    task::Poll,
    time::Instant,
};

pub(super) struct Mail {
    pub post: Post<Arc<Membership>>,
    me: Rank,
    /// Those that no message is using.
    shuttles: Mutex<Vec<Shuttle>>,
}

/// A message that has its place in the order.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    id: u64,
    /// `None` for a receive from any rank.
    peer: Option<Rank>,
    direction: Direction,
    label: Label,
}

impl Ticket {
    fn title(&self) -> &'static str {
        if self.direction == Direction::Outgoing { "send" } else { "recv" }
    }
}

fn stretches(span: Span) -> impl Iterator<Item = Span> {
    (0..span.bytes)
        .step_by(Shuttle::BYTES)
        .map(move |at| span.slice(at..span.bytes.min(at + Shuttle::BYTES)))
}

fn as_letter<'a>(data: &Input<'a>) -> Option<&'a [u8]> {
    (data.device.is_none() && data.bytes <= LETTER_BYTES).then_some(data.host)
}

/// A failure of the driver is left for the message to meet, so that its peer hears of it too.
pub(super) fn refuse_capture(title: &str, data: &Input) -> Result<()> {
    if data.device.is_some_and(|region| region.stream.is_capturing().unwrap_or(false)) {
        return Err(Error::invalid(format!("{title} has {CAPTURING}")));
    }
    Ok(())
}

impl Mail {
    pub fn new(post: Post<Arc<Membership>>, me: Rank) -> Self {
        Self { post, me, shuttles: Mutex::default() }
    }

    /// Checks that a call may name this peer.
    pub fn peer(&self, title: &str, peer: Option<usize>) -> Result<Option<Rank>> {
        self.post.peers.check_usable(title)?;
        let last = self.post.peers.members().len() - 1;
        let problem = match peer {
            None if last == 0 => "no other rank to hear from".into(),
            Some(peer) if peer == self.me.0 => {
                format!("peer {peer}, which is this rank: expected another")
            }
            Some(peer) if peer > last => format!("peer {peer}: expected a rank from 0 to {last}"),
            _ => return Ok(peer.map(Rank)),
        };
        Err(Error::invalid(format!("{title} has {problem}")))
    }

    pub fn offer(&self, data: &Input, to: usize, tag: u64) -> Result<Ticket> {
        refuse_capture("send", data)?;
        let (peer, label) =
            (self.peer("send", Some(to))?, Label { tag, dtype: data.dtype, bytes: data.bytes });
        let id = self.post.offer(Rank(to), label, as_letter(data));
        Ok(Ticket { id, peer, direction: Direction::Outgoing, label })
    }

    pub fn expect(&self, data: &Input, from: Option<usize>, tag: u64) -> Result<Ticket> {
        refuse_capture("recv", data)?;
        let (peer, label) =
            (self.peer("recv", from)?, Label { tag, dtype: data.dtype, bytes: data.bytes });
        Ok(Ticket { id: self.post.expect(peer, tag), peer, direction: Direction::Incoming, label })
    }

    pub fn settle(&self, title: &str, trouble: Trouble) -> Error {
        self.post.peers.settle_other(title, trouble)
    }

    pub async fn send(&self, ticket: Ticket, data: Input<'_>) -> Result<()> {
        let start = Instant::now();
        self.try_send(ticket, data).await.map_err(|fault| self.settle(ticket.title(), *fault))?;
        self.record(ticket, ticket.peer.unwrap_or(self.me), start);
        Ok(())
    }

    /// Gives the sender.
    pub async fn receive(&self, ticket: Ticket, data: Output<'_>) -> Result<usize> {
        let start = Instant::now();
        let from = self
            .try_receive(ticket, data)
            .await
            .map_err(|fault| self.settle(ticket.title(), *fault))?;
        self.record(ticket, Rank(from), start);
        Ok(from)
    }

    /// All of a message's time counts as a wait for its peer.
    fn record(&self, ticket: Ticket, peer: Rank, start: Instant) {
        let (membership, Label { tag, bytes, .. }) = (&self.post.peers, ticket.label);
        let meters = &membership.meters[peer.0];
        let meter: &Meter =
            if ticket.direction == Direction::Outgoing { &meters.sent } else { &meters.received };
        meter.add_from_any_thread(bytes);
        meters.waited_nanos.add_from_any_thread(start.elapsed().as_nanos() as usize);
        if membership.span_start().is_some() {
            membership.span(
                "messages",
                ticket.title(),
                &format!("{bytes} bytes, tag {tag}, {peer}"),
                start,
            );
        }
    }

    async fn try_send(&self, ticket: Ticket, data: Input<'_>) -> Result<(), Fault> {
        let to = ticket.peer.unwrap_or(self.me);
        let write = async |mut bytes: &[u8]| {
            while !bytes.is_empty() {
                bytes =
                    &bytes[self.wait(ticket, || self.post.write(to, ticket.id, bytes)).await?..];
            }
            Ok::<_, Fault>(())
        };
        let ready = data.device.map(Region::readiness).transpose()?;
        self.wait(ticket, || self.post.answered(to, ticket.id)).await?;
        let (Some(region), Some(ready)) = (data.device, ready) else {
            return if as_letter(&data).is_some() { Ok(()) } else { write(data.host).await };
        };
        self.wait_for_device(ticket, ready).await?;
        let mut shuttle = self.shuttle(region)?;
        for stretch in stretches(region.span) {
            write(
                shuttle
                    .download(stretch, async |done| self.wait_for_device(ticket, done).await)
                    .await?,
            )
            .await?;
        }
        self.park(shuttle);
        Ok(())
    }

    async fn try_receive(&self, ticket: Ticket, data: Output<'_>) -> Result<usize, Fault> {
        // Once a message is answered its chunks hold up the socket, so the memory must be ready.
        if let Some(region) = data.device {
            self.wait_for_device(ticket, region.readiness()?).await?;
        }
        let mut for_device = Vec::new();
        let mut open = |offer: Offer, letter: Option<&[u8]>| {
            match letter.filter(|_| offer.label == ticket.label) {
                Some(letter) if data.device.is_some() => letter.clone_into(&mut for_device),
                Some(letter) => data.host.0.copy_from_slice(letter),
                None => {}
            }
            (offer, letter.is_some())
        };
        let (offer, is_letter) =
            self.wait(ticket, || self.post.matched(ticket.id, ticket.peer, &mut open)).await?;
        if offer.label != ticket.label {
            let [sent, expected] = [offer.label, ticket.label]
                .map(|l| format!("{} × {}", l.bytes / l.dtype.size(), l.dtype));
            let sides = format!(
                "sent {sent} with tag {} to {}, which expects {expected}",
                offer.label.tag, self.me
            );
            return Err(Trouble::Disagreement(offer.from, sides).into());
        }
        self.post.answer(offer);
        let ticket = Ticket { peer: Some(offer.from), ..ticket };
        let read = async |mut bytes: &mut [u8]| {
            while !bytes.is_empty() && !is_letter {
                let read = self.wait(ticket, || self.post.read(offer, bytes)).await?;
                bytes = &mut bytes[read..];
            }
            Ok::<_, Fault>(())
        };
        read(data.host.0).await?;
        if let Some(region) = data.device {
            let mut shuttle = self.shuttle(region)?;
            for stretch in stretches(region.span) {
                let fill = async |bytes: &mut [u8]| {
                    bytes[..for_device.len()].copy_from_slice(&for_device);
                    read(bytes).await
                };
                shuttle
                    .upload(stretch, fill, async |done| self.wait_for_device(ticket, done).await)
                    .await?;
            }
            self.park(shuttle);
        }
        let has_answered =
            || if self.post.has_answered(offer.from) { Poll::Ready(Ok(())) } else { Poll::Pending };
        self.wait(ticket, has_answered).await?;
        Ok(offer.from.0)
    }

    /// Repeats `attempt` for as long as waiting makes sense.
    async fn wait<T>(
        &self,
        ticket: Ticket,
        mut attempt: impl FnMut() -> Step<T>,
    ) -> Result<T, Fault> {
        let (membership, mut since, mut times_logged) = (&self.post.peers, None, 0);
        retry(|| {
            if let ready @ Poll::Ready(_) = attempt() {
                return ready;
            }
            let idle = since.get_or_insert_with(Instant::now).elapsed();
            let connected =
                ticket.peer.is_some_and(|peer| self.post.is_connected(peer, ticket.direction));
            membership.attend_mail(ticket.peer, connected, idle)?;
            membership.log_wait(ticket.title(), ticket.peer, idle, &mut times_logged);
            match idle > membership.timeout() {
                true => Poll::Ready(Err(Trouble::Unanswered(ticket.peer).into())),
                false => Poll::Pending,
            }
        })
        .await
    }

    async fn wait_for_device(&self, ticket: Ticket, event: Event) -> Result<(), Fault> {
        let since = Instant::now();
        self.wait(ticket, || {
            if event.is_complete()? {
                return Poll::Ready(Ok(()));
            }
            check_soon(nap(since.elapsed()));
            Poll::Pending
        })
        .await
    }

    fn shuttle(&self, region: &Region) -> Result<Shuttle> {
        let (device, mut idle) =
            (region.stream.device(), self.shuttles.lock().unwrap_or_else(PoisonError::into_inner));
        let found = idle.iter().position(|shuttle| shuttle.serves(device));
        found.map_or_else(|| Shuttle::new(device), |place| Ok(idle.swap_remove(place)))
    }

    fn park(&self, shuttle: Shuttle) {
        self.shuttles.lock().unwrap_or_else(PoisonError::into_inner).push(shuttle);
    }
}
