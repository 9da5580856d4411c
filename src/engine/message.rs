//! The course of one message or probe, from its checks to its counters.
#![allow(unsafe_code)]

use super::{
    communicator::Communicator,
    completion::Outcome,
    device::Carrier,
    messages::{
        Exchange, Failure, Label, Posted, Reached, Receive, Send, Table, Transfer, TransferId,
    },
    poll::{poll, retry},
    summary::Summary,
    supervision::{Limit, Supervisor},
};
use crate::{
    control::{Awaited, Settlement},
    cuda::CAPTURING,
    error::{Error, Result},
    op::{Buffers, Fault, Input, Kind, Op, Output, Trouble},
    topology::{ProcessId, Rank},
    transport::{Pace, Waiter},
};
use smallvec::SmallVec;
use std::{
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

impl Communicator {
    /// Checks a message's arguments. A send and a receive together are both valid, or neither is made.
    #[inline(always)]
    pub fn check_message(&self, kind: &Kind, buffers: &Buffers) -> Result<Summary> {
        let (title, send, receive) = match *kind {
            Kind::Send { to, tag } => ("send", Some((to, tag)), None),
            Kind::Recv { from, tag } => ("recv", None, Some((from, tag))),
            Kind::SendRecv { to, from } => ("send_recv", Some((to, 0)), Some((Some(from), 0))),
            _ => unreachable!("a collective is no message"),
        };
        self.membership.check_usable(title)?;
        // A failure of the driver is left for the message to meet, so that its peer hears of it too.
        if buffers.is_on_device() && buffers.is_capturing().unwrap_or(false) {
            return Err(Error::invalid(format!("{title} has {CAPTURING}")));
        }
        let mut summary = Summary {
            title,
            is_started: false,
            sent: None,
            received: None,
            start: self.membership.span_start(),
        };
        if let (Some((to, tag)), Some(input)) = (send, &buffers.input) {
            summary.sent = Some((self.peer(title, to)?, Label::new(tag, input)));
        }
        if let (Some((from, tag)), Some(output)) = (receive, &buffers.output) {
            let from = from.map(|from| self.peer(title, from)).transpose()?;
            summary.received = Some((from, Label::new(tag, output)));
        }
        Ok(summary)
    }

    #[inline]
    fn peer(&self, title: &str, peer: usize) -> Result<Rank> {
        self.rank(peer).ok_or_else(|| {
            let last = self.topology.world_size() - 1;
            Error::invalid(format!("{title} has peer {peer}: expected a rank from 0 to {last}"))
        })
    }

    /// Gives a message its place in the order, after whatever the direct path has `reached`, and moves
    /// what can be moved at once. Without a carrier it takes the buffers. With one they stay, for
    /// `Posted` to be lent their bytes.
    ///
    /// # Safety
    /// The buffers must stay borrowed until the transfer has been removed from the table.
    unsafe fn post(
        &self,
        table: &mut Table,
        summary: &Summary,
        buffers: &mut Buffers,
        carrier: Option<&Carrier>,
        reached: Reached,
        pace: &Pace,
    ) -> TransferId {
        let members = self.membership.members();
        let is_reported = summary.is_started && carrier.is_none();
        let input = buffers.input.take_if(|_| carrier.is_none());
        let output = buffers.output.take_if(|_| carrier.is_none());
        // SAFETY: the caller's promise.
        let (input, output): (Option<Input<'static>>, Option<Output<'static>>) =
            unsafe { std::mem::transmute((input, output)) };
        let send =
            |(to, label): (Rank, _)| Send::new(members[to.0], label, input.map(|input| input.host));
        let receive = |(from, label): (Option<Rank>, _)| {
            Receive::new(from.map(|from| members[from.0]), label, output.map(|output| output.host))
        };
        let send = summary.sent.map(send);
        let receive = summary.received.map(receive);
        let id =
            table.resume(Transfer::new(self.membership.id(), send, receive, is_reported), reached);
        table.progress(pace);
        id
    }

    /// The same for a message that is started.
    ///
    /// # Safety
    /// As above.
    pub unsafe fn post_started(
        &self,
        summary: &Summary,
        buffers: &mut Buffers,
        carrier: Option<&Carrier>,
        pace: &Pace,
    ) -> TransferId {
        let summary = Summary { is_started: true, ..*summary };
        // SAFETY: the caller's promise.
        unsafe {
            self.post(
                &mut self.resources.messages(),
                &summary,
                buffers,
                carrier,
                Reached::default(),
                pace,
            )
        }
    }

    /// Runs a message on this thread.
    #[inline]
    pub fn run_message(self: &Arc<Self>, op: Op) -> Outcome {
        let Op { kind, mut buffers, timeout } = op;
        let summary = self.check_message(kind, &buffers)?;
        let pace = Pace::default();
        let mut waiter = Waiter::new(self.membership.job.links(), &pace);
        let carrier = self.carrier(&summary, &buffers);
        let mut table = self.resources.messages();
        let mut reached = Reached::default();
        if carrier.is_none()
            && let Some(mut exchange) = self.as_exchange(&summary, &mut buffers)
        {
            if table.exchange_directly(&mut exchange, &pace) {
                drop(table);
                waiter.publish();
                return Ok(self.record(&summary, None));
            }
            reached = exchange.reached;
        }
        // SAFETY: `Posted` removes the transfer when it is dropped, which is before the op's borrow ends.
        let id = unsafe {
            self.post(&mut table, &summary, &mut buffers, carrier.as_ref(), reached, &pace)
        };
        drop(table);
        let posted = Posted::new(self.resources.table(), id);
        let limit = || Limit { timeout, since: None };
        let mut message =
            pin!(self.finish_message(posted, &summary, buffers, carrier, limit, &pace));
        waiter.block_on(|| poll(message.as_mut()))
    }

    /// Returns `None` for a receive from any rank.
    #[inline(always)]
    fn as_exchange<'a>(&self, summary: &Summary, buffers: &'a mut Buffers) -> Option<Exchange<'a>> {
        let members = self.membership.members();
        let (input, output) = buffers.on_host();
        let receive = match summary.received {
            Some((from, label)) => Some((members[from?.0], label, output)),
            None => None,
        };
        let send = summary.sent.map(|(to, label)| (members[to.0], label, input));
        Some(Exchange { context: self.membership.id(), send, receive, reached: Reached::default() })
    }

    /// Polls a message that has been posted, and has any carrier lend it the bytes of `buffers`.
    pub async fn finish_message(
        self: &Arc<Self>,
        posted: Posted<'_>,
        summary: &Summary,
        buffers: Buffers<'_>,
        carrier: Option<Carrier>,
        limit: impl Fn() -> Limit,
        pace: &Pace,
    ) -> Outcome {
        let mut carrier =
            carrier.map(|how| Box::pin(self.carry(how, &posted, summary, buffers, pace)));
        let mut supervisor = Supervisor::default();
        let supervised = retry(|| {
            if let Some(future) = &mut carrier
                && poll(future.as_mut())?.is_ready()
            {
                carrier = None;
            }
            let mut table = self.resources.messages();
            if !table.transfer(posted.id).is_done() {
                table.progress(pace);
            }
            let transfer = table.transfer(posted.id);
            if transfer.is_done() && carrier.is_none() {
                return Poll::Ready(Ok(posted.remove_from(&mut table)));
            }
            let is_troubled = transfer.failure.is_some() || self.membership.is_aborted();
            let has_moved = std::mem::take(&mut transfer.has_moved);
            drop(table);
            if supervisor.is_due(has_moved, pace) || is_troubled {
                self.look_into(posted.id, &mut supervisor, limit(), pace)?;
            }
            Poll::Pending
        });
        match pin!(supervised).await {
            Ok(transfer) => Ok(self.record(summary, transfer.sender())),
            Err(fault) => {
                let settlement = self.settle_message(summary, posted.id, *fault);
                Err(poll_fn(|_| settlement.poll(&self.membership)).await)
            }
        }
    }

    /// Fails if the transfer has failed, or waits in vain.
    #[cold]
    pub fn look_into(
        &self,
        id: TransferId,
        supervisor: &mut Supervisor,
        limit: Limit,
        pace: &Pace,
    ) -> Result<(), Fault> {
        let awaited = {
            let mut table = self.resources.messages();
            let transfer = table.transfer(id);
            if let Some(failure) = &transfer.failure {
                return Err(self.trouble(failure).into());
            }
            self.awaited(transfer)
        };
        let frames_read = |process| self.resources.messages().frames_read(process);
        supervisor.look_into_message(&self.membership, &awaited, frames_read, limit, pace)
    }

    fn awaited(&self, transfer: &Transfer) -> SmallVec<[Awaited; 2]> {
        let awaited = transfer.awaited().map(|(title, peer)| {
            let peer = peer.and_then(|peer| self.membership.group.rank_of(peer));
            Awaited { title, peer }
        });
        awaited.collect()
    }

    fn trouble(&self, failure: &Failure) -> Trouble {
        let rank = |process| self.membership.group.rank_of(process).unwrap_or(self.topology.me);
        match failure {
            Failure::Link(peer, error) => error.clone().trouble(rank(*peer)),
            Failure::Mismatch { from, sent, expected } => {
                let me = self.topology.me;
                let sides =
                    format!("sent {sent} with tag {} to {me}, which expects {expected}", sent.tag);
                Trouble::Disagreement(rank(*from), sides)
            }
        }
    }

    /// The error names the half of the call that was still waiting.
    #[cold]
    pub fn settle_message(
        &self,
        summary: &Summary,
        id: TransferId,
        trouble: Trouble,
    ) -> Settlement {
        let title = self.resources.messages().transfer(id).awaited().next().map(|half| half.0);
        Settlement::of_other(&self.membership, title.unwrap_or(summary.title), trouble)
    }

    /// Counts a message that has succeeded, and returns its sender if it was a receive.
    #[inline(always)]
    pub fn record(&self, summary: &Summary, sender: Option<ProcessId>) -> Option<usize> {
        let meters = &self.membership.group.meters;
        let span = |title, peer: Rank, Label { tag, bytes, .. }| {
            if let Some(start) = summary.start {
                // All contexts share the timeline, so it has the job's numbers for ranks.
                let process = self.membership.members()[peer.0].0;
                self.membership.span(
                    "messages",
                    title,
                    &format!("{bytes} bytes, tag {tag}, rank {process}"),
                    start,
                );
            }
        };
        if let Some((to, label)) = summary.sent {
            meters[to.0].sent.add_from_any_thread(label.bytes);
            span("send", to, label);
        }
        let (from, label) = summary.received?;
        let from = from.or_else(|| self.membership.group.rank_of(sender?))?;
        meters[from.0].received.add_from_any_thread(label.bytes);
        span("recv", from, label);
        Some(from.0)
    }

    /// Waits up to `limit` for a message that no receive has taken.
    pub async fn probe(
        &self,
        from: Option<usize>,
        tag: Option<u64>,
        limit: Duration,
        pace: &Pace,
    ) -> Result<Option<(Rank, Label)>> {
        let membership = &self.membership;
        membership.check_usable("probe")?;
        let peer = from.map(|from| self.peer("probe", from)).transpose()?;
        let process = peer.map(|peer| membership.members()[peer.0]);
        let start = Instant::now();
        let mut supervisor = Supervisor::default();
        let found = retry(|| {
            let found = self.resources.messages().probe(membership.id(), process, tag, pace);
            let found = found.map_err(|failure| self.trouble(&failure))?;
            let found =
                found.and_then(|(from, label)| Some((membership.group.rank_of(from)?, label)));
            let left = limit.checked_sub(start.elapsed()).filter(|_| found.is_none());
            if found.is_none() && (supervisor.is_due(false, pace) || left.is_none()) {
                let awaited = [Awaited { title: "probe", peer }];
                let frames_read = |process| self.resources.messages().frames_read(process);
                // However short the limit, the caller must hear of a sender that has left.
                if left.is_none() {
                    supervisor.be_thorough();
                }
                supervisor.look_into_message(
                    membership,
                    &awaited,
                    frames_read,
                    Limit::NONE,
                    pace,
                )?;
            }
            match left {
                Some(left) => pace.retry_within(left),
                None if found.is_none() && supervisor.suspects_a_loss() => {}
                None => return Poll::Ready(Ok(found)),
            }
            Poll::Pending
        });
        match found.await {
            Ok(found) => Ok(found),
            Err(fault) => {
                let settlement = Settlement::of_other(membership, "probe", *fault);
                Err(poll_fn(|_| settlement.poll(membership)).await)
            }
        }
    }
}
