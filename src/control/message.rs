//! What the leader and its followers say to each other. Any change here needs a new version in
//! `net/handshake.rs`.

use super::process_set::ProcessSet;
use crate::{
    op::Signature,
    topology::{ContextId, ProcessId},
};
use serde::{Deserialize, Serialize};
use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

/// From a process to the leader.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Report {
    /// The first one also ends what a follower repeats to a new leader.
    Beat(Pulse),
    Status(ContextId, Status),
    /// Something settled, which a new leader may not have heard.
    Fact(Fact),
    Propose(AbortRecord),
    /// Asks who has entered a stalled call, and fails nothing.
    Inquire(AbortRecord),
    /// The leader passes it on to this process.
    CallBack(ProcessId, CallBack),
}

/// From the leader to a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Directive {
    /// The first one also ends what a leader tells a new follower. With a number, the leader says
    /// that every follower has heard a beat that it sent at most so many ticks ago.
    Beat(Pulse, Option<u64>),
    /// The answer to an inquiry.
    Roll(AbortRecord),
    Fact(Fact),
    Batch(Batch),
    /// Asks the context's members for their status.
    Ask(ContextId),
    /// From this process.
    CallBack(ProcessId, CallBack),
}

/// The times in a heartbeat. Each process counts ticks on a clock of its own.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Pulse {
    pub sent_at: u64,
    /// The `sent_at` of the latest beat that has come the other way.
    pub echo: Option<u64>,
}

/// Asks a process to make a link's connection, since the other end cannot.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct CallBack {
    /// The generation that it is to replace.
    pub generation: u64,
    /// Whether the other end's own call was refused.
    pub is_refused: bool,
}

/// Many departures and losses at once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Batch {
    /// Who has left, by the context, its number of members, and the calls that they had entered.
    pub departures: Vec<((ContextId, usize, u64), ProcessSet)>,
    /// For those of them whose messages have sent the follower frames, how many.
    pub frames: Vec<(ContextId, ProcessId, u64)>,
    pub losses: Vec<(Loss, ProcessSet)>,
}

/// Where a process stands in one context.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Status {
    /// How many calls it has entered.
    pub entered: u64,
    /// The latest call in which it had to sleep.
    pub slept_in: Option<Signature>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Fact {
    Gone(ProcessId, Loss),
    /// The process has dropped a context of so many members, having entered so many calls.
    Left {
        context: ContextId,
        process: ProcessId,
        members: usize,
        entered: u64,
        /// How many frames its messages had then sent to each member over TCP, if any. This fact can
        /// overtake them, and a receive must not give up before it has seen them all.
        frames: Vec<(ProcessId, u64)>,
    },
    Failed(AbortRecord),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Loss {
    /// It dropped the context, or exited, and said so.
    Left,
    /// It has exited, and nobody was there to hear whether it said so.
    Closed,
    /// It ended without a word.
    Died,
    /// It has ended, or has left this job, and may first have gone on without the process that found so.
    Vanished,
    Panicked,
    Silent,
    /// It is alive for all that is known, but this other process cannot reach it.
    CutOff(ProcessId),
    /// This other process can connect to it, but their link then moves nothing.
    Blocked(ProcessId),
}

/// A context's calls fail from one on. Those before it can still end well.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct AbortRecord {
    pub context: ContextId,
    pub from_call: u64,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Cause {
    Lost(ProcessId, Loss),
    Unreachable {
        process: ProcessId,
        from: ProcessId,
        reason: String,
    },
    Broken {
        process: ProcessId,
        reason: String,
    },
    Aborted {
        process: ProcessId,
        reason: String,
    },
    /// A message of `process` waited in vain for one other process, or for any.
    Unanswered {
        process: ProcessId,
        by: Option<ProcessId>,
        waited: Duration,
    },
    /// Each call that was made, and by whom.
    Mismatch(Vec<(Signature, ProcessSet)>),
    /// The text follows the process's name.
    Disagreement(ProcessId, String),
    /// The call made no progress for `waited`, with these processes in it.
    Stalled {
        present: ProcessSet,
        waited: Duration,
    },
}

/// Of more sides than this in a mismatch, only the largest are told.
const MAX_SIDES: usize = 64;

impl Cause {
    pub fn mismatch(calls: impl IntoIterator<Item = (ProcessId, Signature)>) -> Self {
        let mut by_call = BTreeMap::<_, Vec<_>>::new();
        for (process, call) in calls {
            by_call.entry(call).or_default().push(process);
        }
        let mut sides = Vec::from_iter(by_call);
        sides.sort_by_key(|(_, processes)| Reverse(processes.len()));
        sides.truncate(MAX_SIDES);
        Self::Mismatch(
            sides.into_iter().map(|(call, all)| (call, all.into_iter().collect())).collect(),
        )
    }

    pub fn stalled(only: ProcessId, waited: Duration) -> Self {
        Self::Stalled { present: [only].into_iter().collect(), waited }
    }
}
