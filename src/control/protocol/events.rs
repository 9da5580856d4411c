//! What goes into the protocol, and what comes out.

use crate::{
    control::{
        message::{AbortRecord, CallBack, Directive, Loss, Report, Status},
        shrink::Fate,
    },
    topology::{ContextId, ProcessId},
};
use std::{sync::Arc, time::Duration};

pub(in crate::control) const TICK: Duration = Duration::from_millis(100);
/// Ticks for a new connection to be made, after a cut that lasted nearly the peer timeout.
const MENDING: u32 = 3;
const LONGEST_LEASE: u32 = 50;

#[derive(Debug)]
pub(in crate::control) enum Input {
    Tick,
    /// So many ticks were missed, as they are while a process is stopped.
    Suspended(u32),
    /// This process is a member of the context, with these others.
    Open(ContextId, Arc<[ProcessId]>),
    /// It has left the context. The list is for [`Fact::Left`](crate::control::message::Fact::Left).
    Close(ContextId, Vec<(ProcessId, u64)>),
    /// A call on this process has met a fault.
    Propose(AbortRecord),
    /// A call on this process has waited long.
    Inquire(AbortRecord),
    /// This process's link to that one has not worked for the whole peer timeout.
    Accuse(ProcessId, Loss),
    /// For that process.
    CallBack(ProcessId, CallBack),
    /// From the leader on this process.
    Directive(ProcessId, Directive),
    /// From this follower.
    Report(ProcessId, Report),
    /// There is a new connection from this follower. What was sent on an earlier one may be lost.
    Followed(ProcessId),
    /// The same, to this leader.
    Following(ProcessId),
    /// This follower's connection has ended, which does not show that it has.
    Disconnected(ProcessId),
    /// This process's leader has said farewell, or its port refuses calls.
    LeaderEnded(ProcessId),
    /// The same of a follower.
    FollowerEnded(ProcessId),
    /// This follower has given this process up, or seems to have ended where that cannot be checked.
    FollowerVanished(ProcessId),
    /// The latter, of this process's leader.
    LeaderVanished(ProcessId),
}

#[derive(Debug)]
pub(in crate::control) enum Output {
    /// Leave the current leader, and connect to this one. Reports are dropped until then.
    Follow(ProcessId),
    /// The leader is silent, so try a new connection to it.
    Reconnect,
    Report(Report),
    Directive(ProcessId, Directive),
    /// Close this follower's connection.
    Dismiss(ProcessId),
    /// See whether this absent or silent follower still listens.
    Probe(ProcessId),
    /// From this process.
    CallBack(ProcessId, CallBack),
    /// The rest are for this process's calls.
    Failed(AbortRecord),
    /// A member will enter no call from this one on. Calls that do not need it go on.
    Departed {
        context: ContextId,
        process: ProcessId,
        from_call: u64,
        loss: Loss,
        /// How many frames of its messages may still be on their way here.
        frames: u64,
    },
    /// It comes again when the process's fate changes.
    Gone(ProcessId, Fate),
    Roll(AbortRecord),
}

/// What the protocol needs to know of this process's calls.
pub(in crate::control) trait Calls {
    fn status(&self, context: ContextId) -> Status;

    /// Whether a call has slept since this was last asked.
    fn has_slept(&self, context: ContextId) -> bool;
}

/// Periods, in ticks.
#[derive(Clone, Copy)]
pub(in crate::control) struct Periods {
    pub beat: u32,
    pub peer_timeout: u32,
    /// The silence after which a connection is tried anew.
    pub doubt: u32,
    /// The silence after which a process is lost.
    pub patience: u32,
    /// For so long after a process has heard a beat, it cannot have gone on without that beat's sender.
    pub lease: u32,
}

impl Periods {
    pub fn of(peer_timeout: Duration) -> Self {
        let peer_timeout = (peer_timeout.div_duration_f64(TICK).ceil() as u32).max(2);
        let beat = (peer_timeout / 4).clamp(1, 5);
        // Silence is counted from the last beat, which may be a period before the silence began.
        let patience = peer_timeout.saturating_add(beat + MENDING);
        let lease = LONGEST_LEASE.min(patience - 1);
        Self { beat, peer_timeout, doubt: 2 * beat + 2, patience, lease }
    }

    /// What it means that a process has ended, if it last heard this one's beat of so many ticks ago.
    /// It `has_reported` if it would have been heard to leave its contexts.
    pub(super) fn loss(&self, age: u64, has_reported: bool) -> Loss {
        if age >= self.lease.into() {
            Loss::Vanished
        } else if has_reported {
            Loss::Died
        } else {
            Loss::Closed
        }
    }
}
