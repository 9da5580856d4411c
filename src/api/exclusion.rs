//! A shrink in which the program names the ranks to leave out, as PyTorch's `shrink_group` does.

use super::context::HeterParallelContext;
use crate::{
    control::{Fate, Shrink, ShrinkStep},
    error::{Error, ErrorKind, Result, listed},
};
use std::time::Duration;

/// As [`shrink`](HeterParallelContext::shrink), but the new context has exactly the ranks that are not
/// `excluded`. An excluded rank may be alive, and does not call this.
///
/// # Errors
/// Those of `shrink`, and also if a rank is lost that is not excluded. The error's ranks are those of
/// `parent`.
pub fn shrink_without(
    parent: &HeterParallelContext,
    excluded: &[usize],
) -> Result<HeterParallelContext> {
    parent.inner.membership().job.check_origin()?;
    let size = parent.world_size();
    if let Some(rank) = excluded.iter().find(|&&rank| rank >= size || rank == parent.rank()) {
        return Err(Error::invalid(format!(
            "shrink cannot exclude rank {rank}: expected a rank below {size} other than the caller"
        )));
    }
    // The program knows of the failure, so no stream needs to stay behind it.
    let _ = parent.check("shrink");
    let kept: Vec<_> = (0..size).filter(|rank| !excluded.contains(rank)).collect();
    await_quorum(parent, &kept)?;
    parent.inner.spread_loss();

    let lineage = parent.lineage.survivors(&parent.processes(&kept));
    parent.derive(kept.clone(), lineage, parent.timeout()).map_err(|error| {
        let ranks = error.ranks().iter().filter_map(|&rank| kept.get(rank).copied()).collect();
        let message = format!("ranks [{}], numbered anew, cannot meet: {error}", listed(&kept));
        Error::new(error.kind(), ranks, message)
    })
}

/// Returns once no rank that was given up can go on elsewhere. Excluded ranks that are in reach count
/// towards the majority, since they are on this side of any partition.
fn await_quorum(parent: &HeterParallelContext, kept: &[usize]) -> Result<()> {
    loop {
        let fates = parent.fates();
        let is_lost = |rank: &usize| fates[*rank] != Fate::Live;
        let problem = match Shrink::default().step(parent.rank(), &fates) {
            ShrinkStep::AwaitLease | ShrinkStep::AwaitNews => {
                std::thread::sleep(Duration::from_millis(2));
                continue;
            }
            ShrinkStep::Meet(_) if !kept.iter().any(is_lost) => return Ok(()),
            ShrinkStep::Meet(_) => {
                let lost = listed(kept.iter().copied().filter(is_lost));
                format!("ranks [{lost}] are lost, and must be excluded too")
            }
            ShrinkStep::GivenUp => "the others have given this rank up".into(),
            ShrinkStep::Outnumbered(live) => format!(
                "only ranks [{}] are in reach, and the others may have gone on without them",
                listed(live)
            ),
        };
        let lost = (0..fates.len()).filter(is_lost).collect();
        return Err(Error::new(ErrorKind::RankLost, lost, format!("shrink is refused: {problem}")));
    }
}
