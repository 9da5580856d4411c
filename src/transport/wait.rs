//! Polls a call on the caller's thread: spin briefly, then yield, then sleep.

use super::{
    SharedBoard,
    traffic::{MAX_STALLS, Peers, Stall, Traffic},
};
use crate::{
    collectives::{Fault, Trouble},
    topology::Rank,
};
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::Errno,
};
use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

/// Idle polls before the first look at the clock, which would be much of a small call.
const SPINS: u32 = 200;
/// Bounds the harm of a doorbell that the kernel had no room to deliver, and paces the hook.
pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(200);

/// A sleeper takes tens of microseconds to wake, so shorter waits are sat out.
pub(super) fn yield_for(crowded: bool) -> Duration {
    Duration::from_micros(if crowded { 500 } else { 2000 })
}

/// The time between looks at something that wakes nobody: a small share of the wait so far.
pub(crate) fn nap(waited: Duration) -> Duration {
    (waited / 32).min(Duration::from_millis(10))
}

pub(crate) struct Waiter<'a, P> {
    pub traffic: &'a Traffic<P>,
    pub board: &'a SharedBoard,
    /// Whether ranks outnumber cores here, so that spinning holds up the rank that it waits for.
    pub crowded: bool,
}

impl<P: Peers> Waiter<'_, P> {
    #[inline]
    pub(crate) fn block_on(
        &self,
        mut call: Pin<&mut impl Future<Output = Result<(), Fault>>>,
    ) -> Result<(), Fault> {
        let mut idle = Idle::default();
        loop {
            self.traffic.stalls.borrow_mut().clear();
            self.traffic.unheralded.set(false);
            let polled = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let moved = self.traffic.moved.take();
            if moved {
                self.board.wake_sleepers();
                if idle.announced {
                    self.board.withdraw_sleep();
                }
                idle = Idle::default();
            }
            match polled {
                Poll::Ready(result) => return result,
                Poll::Pending if moved => {}
                Poll::Pending if !self.crowded && idle.spins < SPINS => idle.spins += 1,
                Poll::Pending => self.rest(&mut idle)?,
            }
        }
    }

    #[inline(never)]
    fn rest(&self, idle: &mut Idle) -> Result<(), Fault> {
        let waited = idle.since.get_or_insert_with(Instant::now).elapsed();
        self.charge(idle, waited);
        if waited < yield_for(self.crowded) {
            std::thread::yield_now();
            return Ok(());
        }
        if idle.announced {
            let stalls = self.traffic.stalls.borrow();
            let sockets = stalls.iter().filter_map(|&stall| match stall {
                Stall::Socket(peer, _) => Some(peer),
                _ => None,
            });
            let limit = self.traffic.peers.may_sleep(self.traffic.call.get(), waited, sockets)?;
            // A rank may post its last frame and exit between a poll and this look, so it takes
            // one more poll to be sure.
            let gone = stalls.iter().find_map(|&stall| match stall {
                Stall::On(peer) => self.traffic.peers.is_gone(peer).then_some(peer),
                Stall::Node => {
                    self.board.ranks.iter().copied().find(|&peer| self.traffic.peers.is_gone(peer))
                }
                Stall::Socket(..) => None,
            });
            match (std::mem::replace(&mut idle.gone, gone), gone) {
                (Some(before), Some(peer)) if before == peer => {
                    return Err(Trouble::Closed(peer).into());
                }
                (_, Some(_)) => {}
                (_, None) if self.traffic.unheralded.get() => self.sleep(&stalls, nap(waited))?,
                (_, None) => self.sleep(&stalls, limit.min(LONGEST_SLEEP))?,
            }
            let waited = idle.since.map_or(waited, |since| since.elapsed());
            self.charge(idle, waited);
        }
        // Whatever is posted before this is seen by the next poll; whatever comes after rings.
        self.board.announce_sleep();
        idle.announced = true;
        Ok(())
    }

    /// Counts the time since the last charge against each rank that the call waits for.
    fn charge(&self, idle: &mut Idle, waited: Duration) {
        let time = waited - std::mem::replace(&mut idle.charged, waited);
        let stalls = self.traffic.stalls.borrow();
        let peers = stalls.iter().filter_map(|&stall| match stall {
            Stall::On(peer) | Stall::Socket(peer, _) => Some(peer),
            Stall::Node => None,
        });
        for (i, peer) in peers.clone().enumerate() {
            if !peers.clone().take(i).any(|earlier| earlier == peer) {
                self.traffic.peers.meters(peer).waited_nanos.add(time.as_nanos() as usize);
            }
        }
    }

    fn sleep(&self, stalls: &[Stall], limit: Duration) -> Result<(), Fault> {
        let news = self.traffic.peers.news();
        let mut watched: [_; MAX_STALLS + 2] =
            std::array::from_fn(|_| PollFd::new(&news, PollFlags::IN));
        let sockets = stalls.iter().filter_map(|&stall| match stall {
            Stall::Socket(peer, readiness) => {
                Some(PollFd::new(self.traffic.socket(peer)?, readiness))
            }
            Stall::On(_) | Stall::Node => None,
        });
        let doorbell =
            self.board.doorbell().map(|bell| PollFd::from_borrowed_fd(bell, PollFlags::IN));
        let mut count = 1;
        for (slot, socket) in watched[1..].iter_mut().zip(sockets.chain(doorbell)) {
            *slot = socket;
            count += 1;
        }
        let limit = Timespec::try_from(limit).unwrap_or_default();
        match rustix::event::poll(&mut watched[..count], Some(&limit)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(cause) => return Err(Trouble::Local(format!("poll failed: {cause}")).into()),
        }
        if !watched[0].revents().is_empty() {
            // Only this thread reads it, so it cannot have been emptied.
            let _ = rustix::io::read(news, &mut [0; 8]);
        }
        if watched[1..count].last().is_some_and(|bell| !bell.revents().is_empty()) {
            self.board.quiet_doorbell();
        }
        Ok(())
    }
}

/// How far a wait has gone since a frame last moved.
#[derive(Default)]
struct Idle {
    spins: u32,
    since: Option<Instant>,
    /// How much of the wait is in the counters.
    charged: Duration,
    announced: bool,
    gone: Option<Rank>,
}
