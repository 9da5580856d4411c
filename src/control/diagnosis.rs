//! Puts a cause into words.

use super::{
    message::{Cause, Loss},
    process_set::ProcessSet,
};
use crate::{
    bootstrap::{AddressTable, Charge},
    error::{Error, ErrorKind, listed},
    op::Signature,
    topology::ProcessId,
};
use std::collections::{HashMap, HashSet};

/// The error of the call with this title, in a context of these members.
pub(super) fn diagnose(
    cause: &Cause,
    title: &str,
    members: &[ProcessId],
    table: &AddressTable,
) -> Error {
    let names = Names::new(members, table);
    let limit = table.peer_timeout;
    let (kind, blamed, mut message) = match cause {
        &Cause::Lost(process, loss) => {
            let how = match loss {
                Loss::Left => "it dropped its context, or exited".into(),
                Loss::Closed | Loss::Died => "its connection closed".into(),
                Loss::Vanished => "its connection closed while it was out of reach".into(),
                Loss::Panicked => "it panicked".into(),
                Loss::Silent => format!("it was silent for {limit:?} (TIERCE_PEER_TIMEOUT)"),
                Loss::CutOff(from) => {
                    format!(
                        "{} could not reach it for {limit:?} (TIERCE_PEER_TIMEOUT)",
                        names.one(from)
                    )
                }
                Loss::Blocked(from) => format!(
                    "its link to {} connects, but has moved nothing for {limit:?} (TIERCE_PEER_TIMEOUT): \
                     large packets may be dropped, so check the MTU along that path",
                    names.one(from)
                ),
            };
            (
                ErrorKind::RankLost,
                vec![process],
                format!("{} was lost during {title}: {how}", names.one(process)),
            )
        }
        Cause::Unreachable { process, from, reason } => {
            let lost = names.one(*process);
            let from = names.one(*from);
            let message =
                format!("{lost} was lost during {title}: {from} cannot connect to it: {reason}");
            (ErrorKind::RankLost, vec![*process], message)
        }
        Cause::Broken { process, reason } => (
            ErrorKind::System,
            vec![*process],
            format!("{} failed during {title}: {reason}", names.one(*process)),
        ),
        Cause::Mismatch(calls) => {
            let (blamed, sides) = names.sides(calls, title);
            (ErrorKind::Mismatch, blamed, format!("{title} does not match: {sides}"))
        }
        Cause::Disagreement(process, sides) => {
            let message = format!("{title} does not match: {} {sides}", names.one(*process));
            (ErrorKind::Mismatch, vec![*process], message)
        }
        Cause::Aborted { process, reason } => {
            let printable =
                |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
            let reason: String = reason.chars().map(printable).collect();
            (
                ErrorKind::Aborted,
                vec![*process],
                format!("{title} was aborted by {}: {reason}", names.one(*process)),
            )
        }
        Cause::Unanswered { process, by, waited } => {
            let who = names.one(*process);
            let whom = by.map_or("any rank".into(), |by| names.one(by));
            let message = format!(
                "{title} timed out after {waited:?} (TIERCE_TIMEOUT): a send or receive of {who} was never matched by {whom}"
            );
            (ErrorKind::Timeout, by.iter().copied().collect(), message)
        }
        Cause::Stalled { present, waited } => {
            let (missing, why) = absentees(present, members, table);
            (
                ErrorKind::Timeout,
                missing,
                format!("{title} timed out after {waited:?} (TIERCE_TIMEOUT): {why}"),
            )
        }
    };
    message += &names.first_numbers(&blamed);
    let mut blamed: Vec<_> = blamed.into_iter().map(|process| names.place(process)).collect();
    blamed.sort_unstable();
    Error::new(kind, blamed, message)
}

/// What the launcher is told of a cause: what was done, and by whom.
pub(super) fn charge(cause: &Cause, members: &[ProcessId]) -> Option<(Charge, Vec<ProcessId>)> {
    match *cause {
        Cause::Lost(process, Loss::Silent | Loss::CutOff(_) | Loss::Blocked(_)) => {
            Some((Charge::Silent, vec![process]))
        }
        Cause::Lost(process, _) => Some((Charge::Ended, vec![process])),
        Cause::Broken { process, .. } | Cause::Aborted { process, .. } => {
            Some((Charge::Failed, vec![process]))
        }
        Cause::Unanswered { by, .. } => Some((Charge::Absent, vec![by?])),
        Cause::Stalled { ref present, .. } => Some((Charge::Absent, missing(present, members))),
        Cause::Unreachable { .. } | Cause::Mismatch(_) | Cause::Disagreement(..) => None,
    }
}

fn missing(present: &ProcessSet, members: &[ProcessId]) -> Vec<ProcessId> {
    let present: HashSet<_> = present.iter().collect();
    members.iter().filter(|process| !present.contains(process)).copied().collect()
}

/// The members that are not in a stalled call, and the same in words.
pub(super) fn absentees(
    present: &ProcessSet,
    members: &[ProcessId],
    table: &AddressTable,
) -> (Vec<ProcessId>, String) {
    let missing = missing(present, members);
    let words = if missing.is_empty() {
        "every rank entered it, but no data moved: check the links and the GPUs".into()
    } else {
        format!("{} never entered it", Names::new(members, table).each(&missing))
    };
    (missing, words)
}

pub(super) struct Names<'a> {
    ranks: HashMap<ProcessId, usize>,
    table: &'a AddressTable,
}

impl<'a> Names<'a> {
    pub fn new(members: &[ProcessId], table: &'a AddressTable) -> Self {
        Self { ranks: members.iter().copied().zip(0..).collect(), table }
    }

    /// A process's rank in the context.
    fn place(&self, process: ProcessId) -> usize {
        self.ranks.get(&process).copied().unwrap_or(process.0)
    }

    /// `rank 5 (10.0.0.9:40112)`
    pub fn one(&self, process: ProcessId) -> String {
        match self.table.peers.get(process.0) {
            Some(peer) => format!("rank {} ({})", self.place(process), peer.address),
            None => format!("rank {}", process.0),
        }
    }

    /// In a group or after a shrink, ranks differ from those in the launcher's output and logs.
    fn first_numbers(&self, processes: &[ProcessId]) -> String {
        let renumbered = processes.iter().filter(|&&process| self.place(process) != process.0);
        let notes = renumbered.map(|&process| {
            format!("rank {} here joined the job as rank {}", self.place(process), process.0)
        });
        match listed(notes) {
            notes if notes.is_empty() => notes,
            notes => format!("; {notes}"),
        }
    }

    fn each(&self, ranks: &[ProcessId]) -> String {
        listed(ranks.iter().map(|&process| self.one(process)))
    }

    /// Who made which call, the fewest first. All but the largest side are blamed.
    fn sides(&self, calls: &[(Signature, ProcessSet)], title: &str) -> (Vec<ProcessId>, String) {
        let sides = calls.iter().map(|(call, processes)| (*call, Vec::from_iter(processes.iter())));
        let mut sides: Vec<_> = sides.filter(|(_, ranks)| !ranks.is_empty()).collect();
        sides.iter_mut().for_each(|(_, ranks)| ranks.sort_by_key(|&process| self.place(process)));
        sides.sort_by_key(|(_, ranks)| (ranks.len(), std::cmp::Reverse(self.place(ranks[0]))));
        let alike = sides.iter().all(|(call, _)| call.title() == title);
        let told = sides.iter().enumerate().map(|(side, (call, ranks))| {
            let who = if side + 1 == sides.len() && ranks.len() > 1 {
                format!("ranks {}", listed(ranks.iter().map(|&process| self.place(process))))
            } else {
                self.each(ranks)
            };
            format!("{who} {}", call.describe(!alike))
        });
        let text = told.collect::<Vec<_>>().join(", ");
        (sides.iter().rev().skip(1).flat_map(|(_, ranks)| ranks.clone()).collect(), text)
    }
}
