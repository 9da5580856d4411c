//! Who may go on after a loss, and with whom. Two sides of a partition never both may.

use super::message::Loss;

/// What has become of a process, as far as this one knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fate {
    Live,
    /// It has ended, and had not gone on without this process.
    Exited,
    /// It was given up, and may be going on elsewhere. That it is later found to have ended changes
    /// nothing, since it may have finished.
    Lost,
    /// The same, while it holds a lease. If the others went on and ended now, it could take them for
    /// having exited.
    Leased,
}

impl Fate {
    pub(super) const ALL: [Self; 4] = [Self::Live, Self::Exited, Self::Lost, Self::Leased];

    pub(super) fn after(loss: Loss) -> Self {
        match loss {
            Loss::Left | Loss::Closed | Loss::Died => Self::Exited,
            Loss::Silent => Self::Lost,
            Loss::Vanished | Loss::Panicked | Loss::CutOff(_) | Loss::Blocked(_) => Self::Leased,
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum ShrinkStep {
    /// Form a context of these ranks. Take another step if that fails for a lost rank.
    Meet(Vec<usize>),
    /// Take another step soon.
    AwaitLease,
    /// The same, but the news of the loss that ended the last meeting may never come.
    AwaitNews,
    /// The others have given this rank up.
    GivenUp,
    /// Only these ranks are in reach.
    Outnumbered(Vec<usize>),
}

/// One rank's course through a `shrink`.
#[derive(Debug, Default)]
pub(crate) struct Shrink {
    /// The survivors that it has last tried to meet.
    tried: Vec<usize>,
}

impl Shrink {
    /// Whether it has tried to meet the others without this rank.
    pub(super) fn has_excluded(&self, rank: usize) -> bool {
        !self.tried.is_empty() && !self.tried.contains(&rank)
    }

    /// `fates` are by rank in the context.
    pub(crate) fn step(&mut self, me: usize, fates: &[Fate]) -> ShrinkStep {
        let survivors: Vec<_> = (0..fates.len()).filter(|&r| fates[r] == Fate::Live).collect();
        if fates[me] != Fate::Live {
            ShrinkStep::GivenUp
        } else if !has_quorum(fates) {
            ShrinkStep::Outnumbered(survivors)
        } else if fates.contains(&Fate::Leased) {
            ShrinkStep::AwaitLease
        } else if survivors == self.tried {
            ShrinkStep::AwaitNews
        } else {
            self.tried.clone_from(&survivors);
            ShrinkStep::Meet(survivors)
        }
    }
}

/// Whether the live are more than half of those that have not exited, or half of them with the first.
fn has_quorum(fates: &[Fate]) -> bool {
    let mut voters = fates.iter().filter(|&&fate| fate != Fate::Exited);
    let live = voters.clone().filter(|&&fate| fate == Fate::Live).count();
    let count = voters.clone().count();
    2 * live > count || 2 * live == count && voters.next() == Some(&Fate::Live)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_one_side_of_any_partition_may_go_on_if_both_know_who_exited() {
        const EXITED: usize = 2;
        for code in 0..3usize.pow(6) - 1 {
            let sides: Vec<_> = (0..6).map(|rank| code / 3usize.pow(rank) % 3).collect();
            let goes_on = |own, exited| {
                let fate = |&side| match side {
                    EXITED => exited,
                    side if side == own => Fate::Live,
                    _ => Fate::Lost,
                };
                has_quorum(&Vec::from_iter(sides.iter().map(fate)))
            };
            assert_ne!(goes_on(0, Fate::Exited), goes_on(1, Fate::Exited), "{sides:?}");
            assert!(!(goes_on(0, Fate::Exited) && goes_on(1, Fate::Lost)), "{sides:?}");
        }
    }
}
