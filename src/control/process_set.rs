//! A set of processes that is small on the wire when it holds nearly all of a job, or nearly none.

use crate::topology::{MAX_RANKS, ProcessId};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, ops::Range};

/// Runs of neighbouring processes, in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ProcessSet(Vec<Range<usize>>);

impl ProcessSet {
    /// Whatever a peer has sent, this yields no more than the largest job has.
    pub fn iter(&self) -> impl Iterator<Item = ProcessId> {
        self.0.iter().cloned().flatten().take(MAX_RANKS).map(ProcessId)
    }
}

impl FromIterator<ProcessId> for ProcessSet {
    fn from_iter<I: IntoIterator<Item = ProcessId>>(processes: I) -> Self {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for ProcessId(process) in BTreeSet::from_iter(processes) {
            match runs.last_mut() {
                Some(run) if run.end == process => run.end = process.saturating_add(1),
                _ => runs.push(process..process.saturating_add(1)),
            }
        }
        Self(runs)
    }
}
