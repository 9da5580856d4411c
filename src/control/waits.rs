//! What a call asks of its membership while it waits: links, and whether waiting still makes sense.

use super::{
    Membership,
    driver::Command,
    job::Role,
    message::{Cause, ContextId, Loss, Purpose},
};
use crate::{
    collectives::{Fault, Signature, Trouble},
    observe::Meters,
    topology::Rank,
    transport::{Correspondents, Descriptor, Direction, Peers},
};
use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed},
    },
    task::Poll,
    time::{Duration, Instant},
};

/// After this long on a socket, the control thread tests the way to its other end.
const SUSPECT_AFTER: Duration = Duration::from_millis(300);
const JOIN_GRACE: Duration = Duration::from_millis(400);

impl Membership {
    fn has_departed(&self, peer: Rank) -> bool {
        let peer = self.members()[peer.0];
        self.job.shared.is_gone(peer) || self.watch.state().departed.contains_key(&peer)
    }

    /// A wait is logged after the peer timeout, and then at twice the interval each time.
    fn is_overdue(&self, idle: Duration, times_logged: u64) -> bool {
        idle >= self.job.shared.roster.peer_timeout.saturating_mul(1 << times_logged.min(20))
    }

    /// A member that has heard of a loss may never come to a derived context, and would hide that loss
    /// from those who wait for it. So once one is gone, a join has only a moment to end.
    fn check_joiners(&self, idle: Duration) -> Result<(), Fault> {
        let never_came = |rank: &Rank| {
            self.job.is_gone(*rank) && self.watch.state().departed.get(rank) != Some(&Loss::Left)
        };
        let Some(place) = self.members().iter().position(never_came) else { return Ok(()) };
        match idle.min(self.first_missed.get_or_init(Instant::now).elapsed()) > JOIN_GRACE {
            true => Err(Trouble::Closed(Rank(place)).into()),
            false => Ok(()),
        }
    }

    fn check_hook(&self, idle: Duration) -> Result<(), Fault> {
        self.job.interruption(idle).map_or(Ok(()), |reason| Err(Trouble::Aborted(reason).into()))
    }

    fn note_suspect(&self, peer: Rank, idle: Duration) {
        let peer = self.members()[peer.0];
        if idle >= SUSPECT_AFTER {
            let suspects = &mut self.watch.state().suspects;
            suspects.extend((!suspects.contains(&peer)).then_some(peer));
        }
    }

    /// Whether a message may go on waiting for `peer`, or for any rank. If it is `connected`, its
    /// socket will tell of an exit, and only after the bytes that were sent before it.
    pub(crate) fn attend_mail(
        &self,
        peer: Option<Rank>,
        connected: bool,
        idle: Duration,
    ) -> Result<(), Fault> {
        let will_tell = |rank| connected && peer.is_some_and(|peer| self.members()[peer.0] == rank);
        match self.watch.state().verdict.as_ref().map(|verdict| &verdict.cause) {
            Some(&Cause::Lost(rank, Loss::Died)) if will_tell(rank) => {}
            Some(_) => return Err(Trouble::Cancelled.into()),
            None => {}
        }
        let others =
            (0..self.members().len()).map(Rank).filter(|r| self.members()[r.0] != self.job.rank);
        let deserter = match peer {
            Some(peer) => (!connected && self.has_departed(peer)).then_some(peer),
            None => {
                others.clone().next().filter(|_| others.clone().all(|rank| self.has_departed(rank)))
            }
        };
        deserter.map_or(Ok(()), |peer| Err(Trouble::Closed(peer)))?;
        peer.into_iter().for_each(|peer| self.note_suspect(peer, idle));
        self.check_hook(idle)
    }

    /// Logs a long wait for a message, if it is time to. Counts that in `times_logged`.
    pub(crate) fn log_wait(
        &self,
        title: &str,
        peer: Option<Rank>,
        idle: Duration,
        times_logged: &mut u64,
    ) {
        if self.is_overdue(idle, *times_logged) {
            *times_logged += 1;
            let whom = peer.map_or("any rank".into(), |peer| peer.to_string());
            self.job.log(|| tracing::warn!("{title} has waited {idle:.0?} for {whom}"));
        }
    }

    /// For a caller that waits for a started call. Its hook may abort the context.
    pub(crate) fn consult_hook(&self) {
        self.job.interruption(Duration::MAX).into_iter().for_each(|reason| self.abort(&reason));
    }
}

impl Peers for Arc<Membership> {
    fn connect(&self, peer: Rank) -> Poll<Descriptor> {
        let (context, peer) = (self.id(), self.members()[peer.0]);
        if peer < self.job.rank && self.watch.state().dialled.insert(peer) {
            self.job.tell(Command::Connect(Purpose::Link(context), peer));
        }
        let link = self.job.shared.links().remove(&(context, peer, Role::Frames));
        link.map_or(Poll::Pending, Poll::Ready)
    }

    fn is_gone(&self, peer: Rank) -> bool {
        self.has_departed(peer)
    }

    #[inline]
    fn meters(&self, peer: Rank) -> &Meters {
        &self.meters[peer.0]
    }

    fn stage_start(&self) -> Option<Instant> {
        self.span_start()
    }

    fn stage_end(&self, stage: &'static str, start: Instant) {
        self.span(stage, stage, "", start);
    }

    fn news(&self) -> BorrowedFd<'_> {
        self.watch.news[0].as_fd()
    }

    fn may_sleep(
        &self,
        call: Signature,
        idle: Duration,
        sockets: impl Iterator<Item = Rank>,
    ) -> Result<Duration, Fault> {
        self.watch.state().slept_in = Some(call);
        self.watch.slept.store(true, Relaxed);
        self.check(call.number)?;
        self.check_hook(idle)?;
        if call.number == 0 && self.id() != ContextId::WORLD {
            self.check_joiners(idle)?;
        }
        sockets.for_each(|peer| self.note_suspect(peer, idle));
        let [logged_call, times_logged] = &self.logged;
        if logged_call.swap(call.number, Relaxed) != call.number {
            times_logged.store(0, Relaxed);
        }
        if self.is_overdue(idle, times_logged.load(Relaxed)) {
            times_logged.fetch_add(1, Relaxed);
            self.job.tell(Command::Inquire(self.id(), call.number, idle));
        }
        self.timeout().checked_sub(idle).ok_or_else(|| Trouble::TimedOut.into())
    }
}

impl Correspondents for Arc<Membership> {
    fn dial(&self, peer: Rank) {
        self.job.tell(Command::Connect(Purpose::Mail(self.id()), self.members()[peer.0]));
    }

    fn collect(&self, mut each: impl FnMut(Rank, Direction, Descriptor)) {
        if !(self.watch.has_mail.load(Relaxed) && self.watch.has_mail.swap(false, Acquire)) {
            return;
        }
        let mut links = self.job.shared.links();
        let own =
            links.extract_if(|&(context, _, role), _| context == self.id() && role != Role::Frames);
        for ((_, peer, role), socket) in own {
            let place = self.members().iter().position(|&member| member == peer);
            if let (Some(place), Role::Mail(direction)) = (place, role) {
                each(Rank(place), direction, socket);
            }
        }
    }

    fn mail_news(&self) -> BorrowedFd<'_> {
        self.watch.news[1].as_fd()
    }
}
