//! Decides, between the polls of a call, whether waiting still makes sense.

use crate::{
    control::{Awaited, HOOK_PERIOD, Membership},
    op::{Fault, Trouble},
    topology::{ContextId, ProcessId, Rank},
    transport::{JobChannel, Pace, Stall},
};
use std::time::{Duration, Instant};

/// While frames move, or a wait is brief, its calls read the clock only once in so many polls.
const POLLS_PER_LOOK: u32 = 64;
/// From here on a wait counts as long, and is worth the locks that looking into it takes.
const LONG: Duration = Duration::from_millis(2);
/// A rank may send its last frame and exit between a poll and a look, and another channel's frame
/// may lie in the way. So it is lost only after this many looks, each this long after the one before.
const LOOKS_FOR_LOSS: u32 = 3;
const LOSS_PERIOD: Duration = Duration::from_millis(1);
/// A member that has heard of a loss may never come to a derived context, and would hide that loss
/// from those who wait for it. So once one is gone, a join has only this long to end.
const JOIN_GRACE: Duration = Duration::from_millis(400);

/// One call's wait so far.
#[derive(Default)]
pub(super) struct Supervisor {
    polls: u32,
    idle_since: Option<Instant>,
    last_look: Option<Instant>,
    next_hook: Option<Instant>,
    warnings: u32,
    /// Whether every look is a thorough one, however short the wait.
    is_thorough: bool,
    /// A rank that seems to be lost, at how many looks it has, and when the last of those was.
    suspected: Option<(Rank, u32, Instant)>,
    /// When a join first saw that a member was gone.
    first_missed: Option<Instant>,
    sleep: Option<Sleep>,
}

/// A collective's long wait since its last look. If progress ends it, no further look would count it.
struct Sleep {
    since: Instant,
    /// The first rank that held the call up.
    awaited: Option<Rank>,
}

struct Look {
    now: Instant,
    idle: Duration,
    /// How much of that has passed since the last look.
    newly_idle: Duration,
}

/// How long a call may wait for live ranks.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    /// The context's timeout stands in for a missing one.
    pub timeout: Option<Duration>,
    /// Waiting before this does not count.
    pub since: Option<Instant>,
}

impl Limit {
    pub const NONE: Self = Self { timeout: Some(Duration::MAX), since: None };
}

impl Supervisor {
    #[inline]
    pub fn attend_collective(
        &mut self,
        membership: &Membership,
        channel: &JobChannel,
        limit: Limit,
        pace: &Pace,
    ) -> Result<(), Fault> {
        let has_moved = channel.moved.take();
        if has_moved {
            self.count_sleep(membership, channel);
        }
        if self.is_due(has_moved, pace) {
            self.look_into_collective(membership, channel, limit, pace)?;
        }
        channel.stalls.borrow_mut().clear();
        Ok(())
    }

    /// Counts the wait that a collective's progress or its end has just cut short.
    #[inline]
    pub fn count_sleep(&mut self, membership: &Membership, channel: &JobChannel) {
        if let Some(Sleep { since, awaited }) = self.sleep.take() {
            count_wait(membership, channel, awaited.into_iter(), since.elapsed());
        }
    }

    /// For a call that overlaps an earlier one, whose wait already covers this time.
    #[inline]
    pub fn forget_sleep(&mut self) {
        self.sleep = None;
    }

    /// Counts a poll, and returns whether it is time for a look.
    #[inline]
    pub fn is_due(&mut self, has_moved: bool, pace: &Pace) -> bool {
        if has_moved {
            self.idle_since = None;
            self.suspected = None;
        }
        self.polls = self.polls.wrapping_add(1);
        !pace.is_brief() || self.polls.is_multiple_of(POLLS_PER_LOOK)
    }

    pub fn be_thorough(&mut self) {
        self.is_thorough = true;
    }

    fn is_long(&self, look: &Look, pace: &Pace) -> bool {
        self.is_thorough || look.idle >= LONG || pace.is_sleepy()
    }

    fn look(&mut self, membership: &Membership) -> Result<Look, Fault> {
        let now = Instant::now();
        let since = *self.idle_since.get_or_insert(now);
        let newly_idle = now - self.last_look.replace(now).map_or(now, |last| last.max(since));
        if now >= *self.next_hook.get_or_insert(now + HOOK_PERIOD) {
            self.next_hook = Some(now + HOOK_PERIOD);
            membership.job.hook.consult().map_err(Trouble::Aborted)?;
        }
        Ok(Look { now, idle: now - since, newly_idle })
    }

    #[cold]
    fn look_into_collective(
        &mut self,
        membership: &Membership,
        channel: &JobChannel,
        limit: Limit,
        pace: &Pace,
    ) -> Result<(), Fault> {
        let look = self.look(membership)?;
        let stalls = channel.stalls.borrow();
        let peers = stalls.iter().filter_map(|stall| match *stall {
            Stall::On(peer) => Some(peer),
            Stall::Node => None,
        });
        count_wait(membership, channel, peers.clone(), look.newly_idle);
        self.sleep = None;
        if !self.is_long(&look, pace) {
            return Ok(());
        }
        self.sleep = Some(Sleep { since: look.now, awaited: peers.clone().next() });

        let call = channel.signature;
        membership.note_waiting_call(call);
        if call.number == 0 && membership.id() != ContextId::WORLD {
            self.check_joiners(membership, &look)?;
        }
        if self.is_warning_due(membership, &look) {
            membership.warn_of_call(call.number, look.idle);
        }
        let links = membership.job.links();
        let unheard = peers.filter(|peer| !links.will_report_exit(membership.members()[peer.0]));
        let node = membership.group.neighbours().filter(|_| stalls.contains(&Stall::Node));
        self.check_loss(
            unheard.chain(node).find(|&peer| membership.has_departed(peer)),
            &look,
            pace,
        )?;
        check_time(membership, limit, &look, pace)
            .map_err(|waited| Trouble::TimedOut(waited).into())
    }

    /// Looks into a message or a probe. `frames_read` counts what has come from a process.
    #[cold]
    pub fn look_into_message(
        &mut self,
        membership: &Membership,
        awaited: &[Awaited],
        frames_read: impl Fn(ProcessId) -> u64,
        limit: Limit,
        pace: &Pace,
    ) -> Result<(), Fault> {
        let died =
            |one: &Awaited| one.peer.is_some_and(|peer| membership.was_aborted_by_death_of(peer));
        if membership.is_aborted() && (awaited.is_empty() || !awaited.iter().all(died)) {
            return Err(Trouble::Cancelled.into());
        }
        let look = self.look(membership)?;
        let Some(&first) = awaited.first() else { return Ok(()) };
        if let Some(peer) = first.peer {
            let waited = &membership.group.meters[peer.0].waited_nanos;
            waited.add_from_any_thread(look.newly_idle.as_nanos() as usize);
        }
        if !self.is_long(&look, pace) {
            return Ok(());
        }

        let deserter = awaited.iter().find_map(|one| deserter(membership, one.peer, &frames_read));
        self.check_loss(deserter, &look, pace)?;
        membership.note_waiting_message(first, look.now);
        // A probe waits for as long as its caller likes, and a server may do so all day.
        if first.title == "probe" {
            return Ok(());
        }
        if self.is_warning_due(membership, &look) {
            membership.warn_of_message(first, look.idle);
        }
        check_time(membership, limit, &look, pace)
            .map_err(|waited| Trouble::Unanswered(first.peer, waited).into())
    }

    fn check_loss(&mut self, gone: Option<Rank>, look: &Look, pace: &Pace) -> Result<(), Fault> {
        let Some(peer) = gone else {
            self.suspected = None;
            return Ok(());
        };
        self.suspected = match self.suspected.filter(|suspected| suspected.0 == peer) {
            Some((_, _, last)) if look.now - last < LOSS_PERIOD => self.suspected,
            Some((_, LOOKS_FOR_LOSS, _)) => return Err(Trouble::Closed(peer).into()),
            Some((_, looks, _)) => Some((peer, looks + 1, look.now)),
            None => Some((peer, 1, look.now)),
        };
        pace.retry_within(LOSS_PERIOD);
        Ok(())
    }

    /// Whether a look is wanted again soon, to be sure of a loss.
    pub fn suspects_a_loss(&self) -> bool {
        self.suspected.is_some()
    }

    fn check_joiners(&mut self, membership: &Membership, look: &Look) -> Result<(), Fault> {
        let Some(lost) = membership.lost_member() else { return Ok(()) };
        let missed = look.now - *self.first_missed.get_or_insert(look.now);
        if look.idle.min(missed) > JOIN_GRACE { Err(Trouble::Closed(lost).into()) } else { Ok(()) }
    }

    /// A wait is logged after the peer timeout, and then at twice the interval each time.
    fn is_warning_due(&mut self, membership: &Membership, look: &Look) -> bool {
        let is_due =
            look.idle >= membership.job.peer_timeout().saturating_mul(1 << self.warnings.min(20));
        self.warnings += u32::from(is_due);
        is_due
    }
}

#[cold]
fn count_wait(
    membership: &Membership,
    channel: &JobChannel,
    awaited: impl Iterator<Item = Rank>,
    idle: Duration,
) {
    for peer in awaited {
        membership.group.meters[peer.0].waited_nanos.add(idle.as_nanos() as usize);
    }
    // A late start says nothing about a rank's speed, so the join is left out.
    if channel.signature.number > 0 {
        membership.note_wait(idle);
    }
}

/// Fails with the timeout, if that has run out.
fn check_time(
    membership: &Membership,
    limit: Limit,
    look: &Look,
    pace: &Pace,
) -> Result<(), Duration> {
    let timeout = limit.timeout.unwrap_or_else(|| membership.timeout());
    let waited = limit.since.map_or(look.idle, |since| look.idle.min(look.now - since));
    pace.retry_within(timeout.checked_sub(waited).ok_or(timeout)?);
    Ok(())
}

/// A rank to blame, if nothing more will come from `peer`, or with `None` from any other rank.
fn deserter(
    membership: &Membership,
    peer: Option<Rank>,
    frames_read: impl Fn(ProcessId) -> u64,
) -> Option<Rank> {
    let members = membership.members();
    let is_silent = |rank: Rank| match membership.frames_before_departure(rank) {
        Some(frames) => frames_read(members[rank.0]) >= frames,
        None => {
            let will_tell =
                peer.is_some() && membership.job.links().will_report_exit(members[rank.0]);
            membership.has_departed(rank) && !will_tell
        }
    };
    if peer.is_some() {
        return peer.filter(|&peer| is_silent(peer));
    }
    let mut others =
        (0..members.len()).map(Rank).filter(|rank| members[rank.0] != membership.job.me());
    others.clone().next().filter(|_| others.all(is_silent))
}
