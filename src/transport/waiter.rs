//! The one loop in which any thread waits: it spins briefly, then yields, then sleeps.

use super::{Links, Pace, pace::Phase};
use std::{
    ops::Range,
    sync::atomic::Ordering::Relaxed,
    task::Poll,
    time::{Duration, Instant},
};

/// Idle polls before the first look at the clock, which would be much of a small call.
const SPINS: u32 = 200;
/// Up to here, a wait is not worth looking into.
const BRIEF: Duration = Duration::from_micros(200);
/// A sleeper takes tens of microseconds to wake, so a thread first yields for this long.
const YIELDING: Duration = Duration::from_millis(2);
/// The same where processes outnumber cores.
const SHORT_YIELDING: Duration = Duration::from_micros(500);
/// Bounds the harm of a doorbell that the kernel had no room to deliver, and paces the hook.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// While other threads are moving frames, one that waits takes naps of this length. As a sleeper, it
/// would cost them a system call for every frame.
const NAP: Duration = Duration::from_micros(500);

/// A device wakes nobody, and its stream stands still until this thread has looked.
const LONGEST_DEVICE_NAP: Duration = Duration::from_micros(250);

/// Large frames that move at fewer bytes a second than this are waiting for their link. Its buffers
/// hide the time that waking takes, so the thread sleeps at once.
const LINK_BOUND_RATE: f64 = 1e9;
/// That rate is taken over this long, and is forgotten if no such frame moves for the second time.
const RATE_PERIOD: Duration = Duration::from_millis(1);
const RATE_MEMORY: Duration = Duration::from_millis(20);

/// After this long with nothing moving, sockets that hold unsent bytes are nudged. That is repeated
/// ever more seldom.
const FIRST_NUDGE: Duration = Duration::from_millis(4);

/// A yield of this length has let another rank take its turn on this core. In a shorter one nothing
/// else ran, and a longer one went to a thread that computes, beside which spinning still pays.
const RANKS_TURN: Range<Duration> = Duration::from_micros(2)..Duration::from_micros(200);

/// Returns how long that took, from `start`.
fn yield_core(links: &Links, start: Instant) -> Duration {
    std::thread::yield_now();
    let away = start.elapsed();
    links.shares_core.store(RANKS_TURN.contains(&away), Relaxed);
    away
}

/// How long a direct round waits for its frames. Other threads of the process wait for it meanwhile.
pub(super) struct Patience {
    spins: u32,
    yielding: Duration,
}

impl Patience {
    #[inline(always)]
    pub fn new(spins: u32) -> Self {
        Self { spins, yielding: SHORT_YIELDING }
    }

    /// Comes between two looks. Returns `None` once it has run out.
    #[inline(always)]
    pub fn rest(&mut self, links: &Links) -> Option<()> {
        if links.may_spin() {
            self.spins = self.spins.checked_sub(1)?;
        } else {
            self.yielding = self.yielding.checked_sub(yield_core(links, Instant::now()))?;
        }
        Some(())
    }
}

pub(crate) struct Waiter<'a> {
    links: &'a Links,
    pace: &'a Pace,
    spins: u32,
    idle_since: Option<Instant>,
    /// The process's activity when this thread last looked.
    activity: u64,
    /// If this thread counts as a sleeper, how often sleepers had been woken when it began to.
    wakes: Option<u64>,
    /// Since when large frames have been counted.
    counting_since: Option<Instant>,
    is_link_bound: bool,
    /// How long the wait will have lasted at the next nudge, if one is to come.
    next_nudge: Option<Duration>,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub(crate) fn new(links: &'a Links, pace: &'a Pace) -> Self {
        Self {
            links,
            pace,
            spins: 0,
            idle_since: None,
            activity: 0,
            wakes: None,
            counting_since: None,
            is_link_bound: false,
            next_nudge: Some(FIRST_NUDGE),
        }
    }

    /// Calls `poll` whenever it may have something new to see, until it is ready.
    #[inline(always)]
    pub(crate) fn block_on<T>(&mut self, mut poll: impl FnMut() -> Poll<T>) -> T {
        loop {
            let polled = poll();
            let is_active = self.publish();
            match polled {
                Poll::Ready(value) => return value,
                Poll::Pending if is_active => {}
                Poll::Pending => self.rest(),
            }
        }
    }

    /// Ends a poll. If anything has moved, it wakes whoever may be waiting for that, and returns true.
    #[inline]
    pub(crate) fn publish(&mut self) -> bool {
        if !self.pace.is_active.take() {
            return false;
        }
        let links = self.links;
        self.restart();
        self.activity = links.activity.load(Relaxed).wrapping_add(1);
        links.activity.store(self.activity, Relaxed);
        links.wake();
        if let (Some(memory), Some(doorbell)) = (links.memory(), &links.sleepers.doorbell) {
            memory.wake(self.pace.touched.take(), doorbell);
        }
        true
    }

    /// Has the wait begin again, with spinning.
    #[inline]
    pub(crate) fn restart(&mut self) {
        self.withdraw();
        self.spins = 0;
        self.idle_since = None;
        self.next_nudge = Some(FIRST_NUDGE);
        self.pace.phase.set(Phase::Brief);
    }

    /// Has the wait go on with sleeping, for work that is in no hurry.
    pub(crate) fn skip_to_sleep(&mut self) {
        self.spins = SPINS;
        self.pace.phase.set(Phase::Sleeping);
    }

    /// Whether another thread has moved anything since this was last asked.
    pub(crate) fn others_were_active(&mut self) -> bool {
        let activity = self.links.activity.load(Relaxed);
        std::mem::replace(&mut self.activity, activity) != activity
    }

    /// Passes some time after a poll in which nothing moved.
    #[inline]
    pub(crate) fn rest(&mut self) {
        if self.spins < SPINS && !self.is_link_bound && self.links.may_spin() {
            self.spins += 1;
        } else {
            self.yield_or_sleep();
        }
    }

    #[inline(never)]
    fn yield_or_sleep(&mut self) {
        let now = Instant::now();
        let waited = now - *self.idle_since.get_or_insert(now);
        let limit = self.pace.limit.take().map_or(LONGEST_SLEEP, |limit| limit.min(LONGEST_SLEEP));
        let is_unheralded = self.pace.is_unheralded.take();
        self.links.reclaim_journals();
        self.measure_bulk(now);
        if self.is_link_bound {
            self.pace.phase.set(Phase::Sleeping);
        }
        if !self.pace.is_sleepy() {
            let period = if self.links.is_oversubscribed { SHORT_YIELDING } else { YIELDING };
            if waited >= BRIEF {
                self.pace.phase.set(if waited < period {
                    Phase::Yielding
                } else {
                    Phase::Sleeping
                });
            }
            self.others_were_active();
            yield_core(self.links, now);
            return;
        }
        let soon = (waited / 32).min(LONGEST_DEVICE_NAP);
        let limit = if is_unheralded { limit.min(soon) } else { limit };
        let limit = self.nudge_if_due(waited).map_or(limit, |next| limit.min(next));
        let is_busy = self.others_were_active();
        if is_busy || limit < NAP {
            self.withdraw();
            return std::thread::sleep(limit.min(NAP));
        }
        let links = self.links;
        if let Some(wakes) = self.wakes {
            links.sleepers.sleep(wakes, limit);
            self.withdraw();
        }
        // Whatever is sent before this is seen by the next poll, and whatever comes after wakes.
        self.wakes = Some(links.sleepers.enter(|| {
            if let (Some(memory), Some(doorbell)) = (links.memory(), &links.sleepers.doorbell) {
                memory.announce_sleep(doorbell);
            }
        }));
    }

    /// Returns the time until the next nudge.
    fn nudge_if_due(&mut self, waited: Duration) -> Option<Duration> {
        if self.next_nudge.filter(|_| self.links.has_remote_link())? <= waited {
            self.next_nudge = self.links.nudge().then(|| waited + FIRST_NUDGE.max(waited / 4));
        }
        Some((self.next_nudge? - waited).max(NAP))
    }

    fn measure_bulk(&mut self, now: Instant) {
        let bytes = self.pace.bulk_bytes.get();
        let Some(since) = self.counting_since else {
            self.counting_since = (self.pace.bulk_bytes.take() > 0).then_some(now);
            return;
        };
        let period = now - since;
        if bytes > 0 && period >= RATE_PERIOD {
            self.is_link_bound = (bytes as f64) < LINK_BOUND_RATE * period.as_secs_f64();
            self.pace.bulk_bytes.set(0);
            self.counting_since = Some(now);
        } else if period >= RATE_MEMORY {
            self.is_link_bound = false;
            self.counting_since = None;
        }
    }

    #[inline]
    fn withdraw(&mut self) {
        if self.wakes.take().is_some() {
            self.links.sleepers.leave(|| {
                if let Some(memory) = self.links.memory() {
                    memory.withdraw_sleep();
                }
            });
        }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.withdraw();
    }
}
