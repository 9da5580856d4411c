//! The evidence that the leader gathers before it fails a call.

use crate::{
    control::message::{AbortRecord, Cause, Status},
    topology::ProcessId,
};
use std::collections::{BTreeMap, VecDeque};

/// The age at which a case's processes are asked where they stand. By then, those that were about to
/// enter the call have.
const ASK_AT: u32 = 1;
/// The age at which a case is decided, whoever is still unheard.
const DECIDE_AT: u32 = 4;
/// How much longer a mismatch waits for members that have yet to enter it. Without their calls, the
/// wrong side might be the smaller one, and be blamed.
pub(super) const LATECOMER_PATIENCE: u32 = 12;

/// A proposed abort record, and the evidence so far.
pub(super) struct Case {
    pub record: AbortRecord,
    /// In ticks.
    pub age: u32,
    pub answers: BTreeMap<ProcessId, Status>,
    /// If there are any, they only want to know who is missing.
    pub inquirers: Vec<ProcessId>,
}

impl Case {
    /// There is one case for each call.
    pub fn find_or_open(cases: &mut VecDeque<Self>, record: AbortRecord) -> &mut Self {
        let call = |record: &AbortRecord| (record.context, record.from_call);
        let place = cases.iter().position(|case| call(&case.record) == call(&record));
        let place = place.unwrap_or_else(|| {
            cases.push_back(Self {
                record,
                age: 0,
                answers: BTreeMap::new(),
                inquirers: Vec::new(),
            });
            cases.len() - 1
        });
        &mut cases[place]
    }

    pub fn needs_answers(&self) -> bool {
        matches!(self.record.cause, Cause::Mismatch(_) | Cause::Stalled { .. })
    }

    /// Whether this is a mismatch, and a member has answered that it is not yet waiting in that call.
    fn has_latecomers(&self) -> bool {
        let Cause::Mismatch(sides) = &self.record.cause else { return false };
        let is_late = |status: &Status| {
            status.slept_in.is_none_or(|theirs| theirs.number < self.record.from_call)
        };
        let has_side =
            |process| sides.iter().any(|(_, side)| side.iter().any(|one| one == process));
        self.answers.iter().any(|(&process, status)| is_late(status) && !has_side(process))
    }

    pub fn is_asking(&self) -> bool {
        let is_again =
            (self.age - ASK_AT).is_multiple_of(DECIDE_AT - ASK_AT) && self.has_latecomers();
        self.age == ASK_AT && self.needs_answers() || is_again
    }

    pub fn is_due(&self) -> bool {
        self.age >= DECIDE_AT
    }

    pub fn awaits_latecomers(&self) -> bool {
        self.age < DECIDE_AT + LATECOMER_PATIENCE && self.has_latecomers()
    }

    pub fn decide(self) -> AbortRecord {
        let Self { mut record, answers, .. } = self;
        let call = record.from_call;
        match &mut record.cause {
            Cause::Mismatch(sides) => {
                let answers = answers
                    .iter()
                    .filter_map(|(&process, status)| Some((process, status.slept_in?)));
                let mut calls: BTreeMap<_, _> =
                    answers.filter(|(_, theirs)| theirs.number == call).collect();
                for (theirs, processes) in &*sides {
                    calls.extend(processes.iter().map(|process| (process, *theirs)));
                }
                record.cause = Cause::mismatch(calls);
            }
            Cause::Stalled { present, .. } => {
                let entered = answers.iter().filter(|(_, status)| status.entered > call);
                *present = entered.map(|(&process, _)| process).chain(present.iter()).collect();
            }
            _ => {}
        }
        record
    }
}
