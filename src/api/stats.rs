//! Which ranks have kept the others waiting, and how fast the links have been.

use super::context::HeterParallelContext;
use crate::{error::Result, observe::Figures, topology::ProcessId};
use std::{collections::HashMap, time::Duration};

/// The figures of a context's ranks, over all their open contexts.
pub struct Stats {
    /// By rank, how long it has kept others waiting in collectives.
    pub delays: Vec<Duration>,
    /// Each direction of each TCP link whose sender has answered.
    pub links: Vec<LinkStats>,
    /// The ranks that did not answer.
    pub silent: Vec<usize>,
}

/// One direction of a TCP link.
#[allow(missing_docs)]
pub struct LinkStats {
    pub sender: usize,
    pub receiver: usize,
    pub bytes: u64,
    /// How long those bytes were on their way. It is never zero.
    pub busy: Duration,
}

/// Asks the other ranks' control threads for their figures. Any one rank may call it, at any time.
///
/// # Errors
/// In a forked child.
pub fn stats(context: &HeterParallelContext) -> Result<Stats> {
    let membership = context.inner.membership();
    membership.job.check_origin()?;
    let members = membership.members();
    let mut answers = membership.take_census();
    let figures: Vec<_> = members.iter().map(|process| answers.remove(process)).collect();

    let ranks: HashMap<_, _> = members.iter().copied().zip(0..).collect();
    let mut links = Vec::new();
    for (sender, figures) in figures.iter().enumerate() {
        for &(process, traffic) in figures.iter().flat_map(|figures| &figures.links) {
            if let Some(&receiver) = ranks.get(&ProcessId(process))
                && !traffic.busy.is_zero()
            {
                links.push(LinkStats {
                    sender,
                    receiver,
                    bytes: traffic.bytes,
                    busy: traffic.busy,
                });
            }
        }
    }

    // A rank that has left the context may still answer, but no longer knows its wait there.
    let id = membership.id().0;
    let is_member = |figures: &Figures| figures.waits.iter().any(|wait| wait.0 == id);
    let is_silent =
        |rank: &usize| members.len() > 1 && !figures[*rank].as_ref().is_some_and(is_member);
    let silent: Vec<_> = (0..members.len()).filter(is_silent).collect();
    let mut delays = delays(&figures);
    let counters = context.counters();
    // For a silent rank, only this one's own wait for it is known.
    for &rank in &silent {
        delays[rank] = delays[rank].max(counters[rank].waited);
    }
    Ok(Stats { delays, links, silent })
}

/// The members of a context end each collective together, so one that comes late waits that much less.
/// Its delay is the longest wait of any member less its own, summed over its contexts.
fn delays(figures: &[Option<Figures>]) -> Vec<Duration> {
    let mut longest = HashMap::<u64, Duration>::new();
    for &(context, waited) in figures.iter().flatten().flat_map(|figures| &figures.waits) {
        let known = longest.entry(context).or_default();
        *known = waited.max(*known);
    }
    let delay = |figures: &Option<Figures>| {
        let waits = figures.iter().flat_map(|figures| &figures.waits);
        let each = waits.map(|(context, waited)| longest[context] - *waited);
        each.fold(Duration::ZERO, Duration::saturating_add)
    };
    figures.iter().map(delay).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waited(waits: &[(u64, u64)]) -> Option<Figures> {
        let waits = waits.iter().map(|&(context, seconds)| (context, Duration::from_secs(seconds)));
        Some(Figures { waits: waits.collect(), links: Vec::new() })
    }

    #[test]
    fn a_rank_is_compared_only_with_the_members_of_its_own_contexts() {
        let figures =
            [waited(&[(0, 1)]), waited(&[(0, 1), (7, 9)]), waited(&[(0, 0), (7, 2)]), None];
        assert_eq!(delays(&figures), [0, 0, 8, 0].map(Duration::from_secs));
    }
}
