//! Contexts made from a context: a group of its ranks, or its survivors.

use super::{context::HeterParallelContext, lineage::Lineage};
use crate::{
    control::{Fate, Shrink, ShrinkStep},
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
    /// the ranks not seen to exit, or half of them with the lowest.
    pub fn shrink(&self) -> Result<Self> {
        self.inner.membership().job.check_origin()?;
        // The program knows of the failure, so no stream needs to stay behind it.
        let _ = self.check("shrink");
        self.check_not_outgrown("shrink")?;
        let mut shrink = Shrink::default();
        let mut failure: Option<(Error, Instant)> = None;
        loop {
            let fates = self.fates();
            let survivors = match shrink.step(self.rank(), &fates) {
                ShrinkStep::Meet(survivors) => survivors,
                ShrinkStep::GivenUp => {
                    let me = self.inner.rank();
                    return Err(refusal(
                        &fates,
                        format!("the others have given up {me}, which is this one"),
                    ));
                }
                ShrinkStep::Outnumbered(survivors) => {
                    let problem = format!(
                        "only ranks [{}] of {} are in reach, and the others may have gone on without them",
                        listed(survivors),
                        fates.len()
                    );
                    return Err(refusal(&fates, problem));
                }
                step @ (ShrinkStep::AwaitNews | ShrinkStep::AwaitLease) => {
                    let is_late = |(_, at): &mut (_, Instant)| {
                        step == ShrinkStep::AwaitNews && at.elapsed() > NEWS_DELAY
                    };
                    if let Some((error, _)) = failure.take_if(is_late) {
                        return Err(error);
                    }
                    std::thread::sleep(Duration::from_millis(2));
                    continue;
                }
            };
            self.inner.spread_loss();
            let lineage = self.lineage.survivors(&self.processes(&survivors));
            match self.derive(survivors, lineage, self.timeout()) {
                Ok(smaller) => {
                    let lost = self.processes(&lost_ranks(&fates));
                    self.inner.membership().job.report_going_on(&lost);
                    return Ok(smaller);
                }
                Err(error) if error.kind() == ErrorKind::RankLost => {
                    failure = Some((error, Instant::now()));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// For each rank, its number in the context of which this is a group or the survivors. In any other
    /// context, each rank has its own number.
    pub fn parent_ranks(&self) -> &[usize] {
        &self.parent_ranks
    }

    pub(super) fn processes(&self, ranks: &[usize]) -> Vec<ProcessId> {
        ranks.iter().map(|&rank| self.inner.membership().members()[rank]).collect()
    }

    pub(super) fn fates(&self) -> Vec<Fate> {
        let membership = self.inner.membership();
        membership.members().iter().map(|&process| membership.job.fate(process)).collect()
    }

    pub(super) fn derive(
        &self,
        ranks: Vec<usize>,
        lineage: Lineage,
        timeout: Duration,
    ) -> Result<Self> {
        let inner = self.open(&ranks, &lineage, timeout)?.meet()?;
        Ok(Self::around(inner, ranks, lineage))
    }

    pub(super) fn open(
        &self,
        ranks: &[usize],
        lineage: &Lineage,
        timeout: Duration,
    ) -> Result<Context> {
        let parent = &self.inner;
        let engine = parent.engine().clone();
        let members = self.processes(ranks).into();
        let binding = parent.binding().derive();
        Context::new(engine, lineage.id, members, timeout, binding, parent.wires())
    }
}

fn lost_ranks(fates: &[Fate]) -> Vec<usize> {
    (0..fates.len()).filter(|&rank| fates[rank] != Fate::Live).collect()
}

fn refusal(fates: &[Fate], problem: String) -> Error {
    Error::new(ErrorKind::RankLost, lost_ranks(fates), format!("shrink is refused: {problem}"))
}
