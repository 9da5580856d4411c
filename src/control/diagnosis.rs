//! Puts a cause into words.

use super::message::{Cause, Loss, Roster};
use crate::{
    collectives::Signature,
    error::{Error, ErrorKind, listed},
    topology::Rank,
};
use std::collections::{BTreeMap, HashSet};

/// The error of the call with this title, in a context whose ranks are the job's `members`.
pub(super) fn diagnose(cause: &Cause, title: &str, members: &[Rank], roster: &Roster) -> Error {
    let (names, limit) = (Names { members, roster }, roster.peer_timeout);
    let (kind, blamed, message) = match cause {
        &Cause::Lost(rank, loss) => {
            let how = match loss {
                Loss::Left => "it dropped its context, or exited".into(),
                Loss::Closed | Loss::Died => "its connection closed".into(),
                Loss::Panicked => "it panicked".into(),
                Loss::Silent => format!("it was silent for {limit:?} (TIERCE_PEER_TIMEOUT)"),
                Loss::CutOff(from) => {
                    format!(
                        "{} could not reach it for {limit:?} (TIERCE_PEER_TIMEOUT)",
                        names.one(from)
                    )
                }
            };
            (
                ErrorKind::RankLost,
                vec![rank],
                format!("{} was lost during {title}: {how}", names.one(rank)),
            )
        }
        Cause::Unreachable { rank, from, reason } => {
            let (lost, from) = (names.one(*rank), names.one(*from));
            let message =
                format!("{lost} was lost during {title}: {from} cannot connect to it: {reason}");
            (ErrorKind::RankLost, vec![*rank], message)
        }
        Cause::Broken { rank, reason } => (
            ErrorKind::System,
            vec![*rank],
            format!("{} failed during {title}: {reason}", names.one(*rank)),
        ),
        Cause::Mismatch(calls) => {
            let (blamed, sides) = names.sides(calls, title);
            (ErrorKind::Mismatch, blamed, format!("{title} does not match: {sides}"))
        }
        Cause::Disagreement(rank, sides) => {
            let message = format!("{title} does not match: {} {sides}", names.one(*rank));
            (ErrorKind::Mismatch, vec![*rank], message)
        }
        Cause::Aborted { rank, reason } => {
            let printable =
                |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
            let reason: String = reason.chars().map(printable).collect();
            (
                ErrorKind::Aborted,
                vec![*rank],
                format!("{title} was aborted by {}: {reason}", names.one(*rank)),
            )
        }
        Cause::Unanswered { rank, by, waited } => {
            let (who, whom) = (names.one(*rank), by.map_or("any rank".into(), |by| names.one(by)));
            let message = format!(
                "{title} timed out after {waited:?} (TIERCE_TIMEOUT): a send or receive of {who} was never matched by {whom}"
            );
            (ErrorKind::Timeout, by.iter().copied().collect(), message)
        }
        Cause::Stalled { present, waited } => {
            let (missing, why) = absentees(present, members, roster);
            (
                ErrorKind::Timeout,
                missing,
                format!("{title} timed out after {waited:?} (TIERCE_TIMEOUT): {why}"),
            )
        }
    };
    let mut blamed: Vec<_> = blamed.into_iter().map(|rank| names.place(rank)).collect();
    blamed.sort_unstable();
    Error::new(kind, blamed, message)
}

/// The members that are not in a stalled call, and the same in words.
pub(super) fn absentees(
    present: &[Rank],
    members: &[Rank],
    roster: &Roster,
) -> (Vec<Rank>, String) {
    let present: HashSet<_> = present.iter().collect();
    let missing: Vec<_> = members.iter().filter(|rank| !present.contains(rank)).copied().collect();
    let words = match missing.is_empty() {
        true => "every rank entered it, but no data moved: check the links and the GPUs".into(),
        false => format!("{} never entered it", Names { members, roster }.each(&missing)),
    };
    (missing, words)
}

struct Names<'a> {
    members: &'a [Rank],
    roster: &'a Roster,
}

impl Names<'_> {
    /// The context's number for a rank of the job.
    fn place(&self, rank: Rank) -> usize {
        self.members.iter().position(|&member| member == rank).unwrap_or(rank.0)
    }

    /// `rank 5 (10.0.0.9:40112)`
    fn one(&self, rank: Rank) -> String {
        match self.roster.seats.get(rank.0) {
            Some(seat) => format!("rank {} ({})", self.place(rank), seat.address),
            None => rank.to_string(),
        }
    }

    fn each(&self, ranks: &[Rank]) -> String {
        listed(ranks.iter().map(|&rank| self.one(rank)))
    }

    /// Who made which call, the fewest first. All but the largest side are blamed.
    fn sides(&self, calls: &[(Rank, Signature)], title: &str) -> (Vec<Rank>, String) {
        let mut by_call = BTreeMap::<Signature, Vec<Rank>>::new();
        calls.iter().for_each(|&(rank, call)| by_call.entry(call).or_default().push(rank));
        let mut sides: Vec<_> = by_call.into_iter().collect();
        sides.iter_mut().for_each(|(_, ranks)| ranks.sort_by_key(|&rank| self.place(rank)));
        sides.sort_by_key(|(_, ranks)| (ranks.len(), std::cmp::Reverse(self.place(ranks[0]))));
        let alike = sides.iter().all(|(call, _)| call.title() == title);
        let told = sides.iter().enumerate().map(|(side, (call, ranks))| {
            let who = match side + 1 == sides.len() && ranks.len() > 1 {
                true => format!("ranks {}", listed(ranks.iter().map(|&rank| self.place(rank)))),
                false => self.each(ranks),
            };
            format!("{who} {}", call.describe(!alike))
        });
        let text = told.collect::<Vec<_>>().join(", ");
        (sides.iter().rev().skip(1).flat_map(|(_, ranks)| ranks.clone()).collect(), text)
    }
}
