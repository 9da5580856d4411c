//! Contexts made from a context: a group of its ranks, or its survivors.

use super::{context::HeterParallelContext, lineage::Lineage};
use crate::{
    control::has_quorum,
    engine::Context,
    error::{Error, ErrorKind, Result, listed},
    topology::ProcessId,
};
use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

/// How long the news of a loss may trail the failure that it caused.
const NEWS_DELAY: Duration = Duration::from_secs(2);

impl HeterParallelContext {
    /// A new context of these ranks, in this order. Only they call it, and it waits for them.
    ///
    /// It shares its job's links and threads, but never holds up another context, and fails only
    /// for its own members. It may outlive this one.
    ///
    /// # Errors
    /// If a rank is listed twice or is no rank, if the caller is not listed, or if a
    /// member is lost or does not come within the timeout.
    pub fn group(&self, ranks: &[usize]) -> Result<Self> {
        self.group_with(ranks, self.timeout())
    }

    pub(super) fn group_with(&self, ranks: &[usize], timeout: Duration) -> Result<Self> {
        self.inner.membership().job.check_origin()?;
        let last = self.world_size() - 1;
        let mut seen = HashSet::new();
        let problem = match ranks.iter().find(|&&rank| rank > last || !seen.insert(rank)) {
            Some(rank) if *rank > last => format!("rank {rank}: expected ranks from 0 to {last}"),
            Some(rank) => format!("rank {rank} twice"),
            None if !ranks.contains(&self.rank()) => {
                format!(
                    "ranks [{}], but {} is not among them: only members call it",
                    listed(ranks),
                    self.inner.rank()
                )
            }
            None => {
                let lineage = self.lineage.group(&self.processes(ranks));
                return self.derive(ranks.to_vec(), lineage, timeout);
            }
        };
        Err(Error::invalid(format!("group has {problem}")))
    }

    /// After a rank is lost: a new context of the survivors, in their old order. Each calls this.
    ///
    /// They may disagree on whether the last call finished, so broadcast the state again. If
    /// another rank is lost meanwhile, it is left out too, or the new context fails in its turn.
    ///
    /// # Errors
    /// If the others have given this rank up, if a survivor does not come within the timeout, or
    /// if the survivors might be the smaller side of a partition. They must be more than half of
    /// the ranks not known to have exited, or half of them with the lowest.
    pub fn shrink(&self) -> Result<Self> {
        self.inner.membership().job.check_origin()?;
        // The program knows of the failure, so no stream needs to stay behind it.
        let _ = self.check("shrink");
        let mut survivors = self.survivors();
        loop {
            self.check_quorum(&survivors)?;
            self.inner.spread_loss();
            let lineage = self.lineage.survivors(&self.processes(&survivors));
            let error = match self.derive(survivors.clone(), lineage, self.timeout()) {
                Err(error) if error.kind() == ErrorKind::RankLost => error,
                outcome => return outcome,
            };
            let start = Instant::now();
            while self.survivors() == survivors {
                if start.elapsed() > NEWS_DELAY {
                    return Err(error);
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            survivors = self.survivors();
        }
    }

    /// For each rank, its number in the context of which this is a group or the survivors.
    pub fn parent_ranks(&self) -> &[usize] {
        &self.parent_ranks
    }

    fn processes(&self, ranks: &[usize]) -> Vec<ProcessId> {
        ranks.iter().map(|&rank| self.inner.membership().members()[rank]).collect()
    }

    fn survivors(&self) -> Vec<usize> {
        let job = &self.inner.membership().job;
        let members = self.inner.membership().members();
        (0..members.len()).filter(|&rank| !job.is_gone(members[rank])).collect()
    }

    fn check_quorum(&self, survivors: &[usize]) -> Result<()> {
        let job = &self.inner.membership().job;
        let members = self.inner.membership().members();
        let processes = self.processes(survivors);
        let lost: Vec<_> =
            (0..members.len()).filter(|rank| survivors.binary_search(rank).is_err()).collect();
        let problem = if lost.contains(&self.rank()) {
            format!("the others have given up {}, which is this one", self.inner.rank())
        } else if has_quorum(members, &processes, &[])
            || has_quorum(members, &processes, &job.exited(self.processes(&lost)))
        {
            return Ok(());
        } else {
            format!(
                "only ranks [{}] of {} are in reach, and the others may be going on without them",
                listed(survivors),
                members.len()
            )
        };
        Err(Error::new(ErrorKind::RankLost, lost, format!("shrink is refused: {problem}")))
    }

    fn derive(&self, ranks: Vec<usize>, lineage: Lineage, timeout: Duration) -> Result<Self> {
        let parent = &self.inner;
        let engine = parent.engine().clone();
        let members = self.processes(&ranks).into();
        let binding = parent.binding().derive();
        let inner = Context::join(engine, lineage.id, members, timeout, binding, parent.wires())?;
        Ok(Self::around(inner, ranks, lineage))
    }
}
