//! Contexts made from a context: a group of its ranks, or its survivors.

use super::{HeterParallelContext, engine::Fittings};
use crate::{
    control::{ContextId, Membership, has_quorum},
    error::{Error, ErrorKind, Result, listed},
    topology::Rank,
};
use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

/// How long the news of a loss may trail the failure that it caused.
const NEWS_DELAY: Duration = Duration::from_secs(2);

/// Names derived contexts, by their parent, their list, and how often that list has been used.
struct Namer {
    parent: ContextId,
    uses: Mutex<HashMap<ContextId, usize>>,
}

impl Namer {
    fn new(parent: ContextId) -> Self {
        Self { parent, uses: Mutex::default() }
    }

    fn next(&self, members: &[Rank]) -> ContextId {
        let list = self.parent.derive(members.iter().map(|rank| rank.0));
        let mut uses = self.uses.lock().unwrap_or_else(PoisonError::into_inner);
        list.derive([*uses.entry(list).and_modify(|uses| *uses += 1).or_default()])
    }
}

pub(super) struct Lineage {
    groups: Namer,
    /// Shared by a context and all that it shrinks to. After a second loss, a rank that is still in
    /// its first shrink therefore meets those that have begun another.
    survivors: Arc<Namer>,
}

impl Lineage {
    pub fn new(id: ContextId) -> Self {
        Self { groups: Namer::new(id), survivors: Arc::new(Namer::new(id.derive([usize::MAX]))) }
    }
}

impl HeterParallelContext {
    /// A new context of these ranks, in this order. Only they call it, and it waits for them.
    ///
    /// It has links of its own, so it never holds up another context, and fails only for its own
    /// members. It may outlive this one.
    ///
    /// # Errors
    /// If a rank is listed twice or is no rank, if the caller is not listed, or if a
    /// member is lost or does not come within the timeout.
    pub fn group(&self, ranks: &[usize]) -> Result<Self> {
        self.membership.job.check_origin()?;
        let (last, mut seen) = (self.world_size() - 1, HashSet::new());
        let problem = match ranks.iter().find(|&&rank| rank > last || !seen.insert(rank)) {
            Some(rank) if *rank > last => format!("rank {rank}: expected ranks from 0 to {last}"),
            Some(rank) => format!("rank {rank} twice"),
            None if !ranks.contains(&self.rank()) => {
                format!(
                    "ranks [{}], but {} is not among them: only members call it",
                    listed(ranks),
                    self.rank
                )
            }
            None => {
                let id = self.lineage.groups.next(&self.in_job(ranks));
                return self.derive(id, ranks.to_vec(), Lineage::new(id));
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
        self.membership.job.check_origin()?;
        // The program knows of the failure, so no stream needs to stay behind it.
        let _ = self.check("shrink");
        let mut survivors = self.survivors();
        loop {
            self.check_quorum(&survivors)?;
            let id = self.lineage.survivors.next(&self.in_job(&survivors));
            let lineage =
                Lineage { groups: Namer::new(id), survivors: self.lineage.survivors.clone() };
            let error = match self.derive(id, survivors.clone(), lineage) {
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

    fn in_job(&self, ranks: &[usize]) -> Vec<Rank> {
        ranks.iter().map(|&rank| self.membership.members()[rank]).collect()
    }

    fn survivors(&self) -> Vec<usize> {
        let (job, members) = (&self.membership.job, self.membership.members());
        (0..members.len()).filter(|&rank| !job.is_gone(members[rank])).collect()
    }

    fn check_quorum(&self, survivors: &[usize]) -> Result<()> {
        let (job, members, in_job) =
            (&self.membership.job, self.membership.members(), self.in_job(survivors));
        let lost: Vec<_> =
            (0..members.len()).filter(|rank| survivors.binary_search(rank).is_err()).collect();
        let problem = if lost.contains(&self.rank()) {
            format!("the others have given up {}, which is this one", self.rank)
        } else if has_quorum(members, &in_job, &[])
            || has_quorum(members, &in_job, &job.exited(self.in_job(&lost)))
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

    fn derive(&self, id: ContextId, ranks: Vec<usize>, lineage: Lineage) -> Result<Self> {
        let (job, timeout) = (self.membership.job.clone(), self.membership.timeout());
        let membership = Membership::open(job, id, self.in_job(&ranks).into(), timeout)?;
        let fittings = Fittings::new(self.fittings.attachment.derive(), self.fittings.wire);
        Self::assemble(membership, ranks, lineage, fittings)
    }
}
