//! How survivors agree on a last collective that may have ended well on some ranks, and not on others.
//!
//! Two such collectives decide something: the vote that ends `grow`, and the commit of an elastic step.

use super::shrink::{Fate, Shrink, ShrinkStep};

/// Whether the members go on in the larger job that they have formed, or in their old one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Grow = 1,
    Stay = 2,
}

impl Verdict {
    /// Reads what a member has announced. One that leaves without a verdict announces 0.
    pub(crate) fn of(word: u64) -> Option<Self> {
        [Self::Grow, Self::Stay].into_iter().find(|&verdict| verdict as u64 == word)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum DoubtStep {
    /// Announce this verdict, and follow it.
    Adopt(Verdict),
    /// Act as a shrink would. If the meeting ends well, the verdict is to grow.
    Shrink(ShrinkStep),
}

/// The course of a member that has voted to grow, and has then not heard the result.
///
/// Members that know the verdict announce it, and never come to a meeting. So a meeting that ends well
/// consists of members that have the larger job, and that would have the quorum to go on in the old one.
/// Nobody can then stay there.
#[derive(Debug, Default)]
pub(crate) struct Doubt(Shrink);

impl Doubt {
    /// A member that this one has tried to meet without no longer counts: that meeting may have ended well
    /// for others, whatever it has announced.
    pub(crate) fn heard(&self, announced: &[Option<Verdict>]) -> Option<Verdict> {
        let counted = announced.iter().enumerate().filter(|&(rank, _)| !self.0.has_excluded(rank));
        counted.filter_map(|(_, verdict)| *verdict).next()
    }

    /// The lists are by rank in the old context.
    pub(crate) fn step(
        &mut self,
        me: usize,
        fates: &[Fate],
        announced: &[Option<Verdict>],
    ) -> DoubtStep {
        self.heard(announced)
            .map_or_else(|| DoubtStep::Shrink(self.0.step(me, fates)), DoubtStep::Adopt)
    }
}

/// Whether a rank applies `step`, after a loss during its commit. It had the step's whole result. `roll` gives
/// each survivor's next step, and whether it is in the same state.
///
/// A commit can have ended well somewhere only if every rank had entered it. So unless some survivor has not,
/// all apply the step, and none repeats what a lost rank may have applied.
pub fn applies_step(step: u64, roll: &[(u64, bool)]) -> bool {
    roll.iter().any(|&(next, _)| next > step) || roll.iter().all(|&own| own == (step, true))
}
