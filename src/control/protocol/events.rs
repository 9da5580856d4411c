//! What goes into the protocol, and what comes out.

use crate::{
    control::message::{AbortRecord, Directive, Loss, Report, Status},
    topology::{ContextId, ProcessId},
};
use std::sync::Arc;

#[derive(Debug)]
pub(in crate::control) enum Input {
    Tick,
    /// This process is a member of the context, with these others.
    Open(ContextId, Arc<[ProcessId]>),
    /// It has left the context. The list is for [`Fact::Left`](crate::control::message::Fact::Left).
    Close(ContextId, Vec<(ProcessId, u64)>),
    /// A call on this process has met a fault.
    Propose(AbortRecord),
    /// A call on this process has waited long.
    Inquire(AbortRecord),
    /// This process has not reached that one for the whole peer timeout.
    Accuse(ProcessId),
    /// From the leader on this process.
    Directive(ProcessId, Directive),
    /// From this follower.
    Report(ProcessId, Report),
    Followed(ProcessId),
    /// The connection to this process's leader closed, or could not be made.
    LeaderClosed(ProcessId),
    /// This follower's connection closed, or a probe found nobody listening.
    FollowerClosed(ProcessId),
}

#[derive(Debug)]
pub(in crate::control) enum Output {
    /// Leave the current leader, and connect to this one. Reports from here on are for it.
    Follow(ProcessId),
    Report(Report),
    Directive(ProcessId, Directive),
    /// Close this follower's connection.
    Dismiss(ProcessId),
    /// See whether this process still listens.
    Probe(ProcessId),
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
    Gone(ProcessId),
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
pub(super) struct Periods {
    pub beat: u32,
    /// The silence after which a process is lost.
    pub patience: u32,
}
