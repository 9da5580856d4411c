//! What a member or a hub holds to be settled.

use crate::{
    control::message::{ContextId, Fact, Loss, Verdict},
    topology::Rank,
};
use std::collections::BTreeMap;

pub(super) struct Facts {
    world_size: usize,
    gone: BTreeMap<Rank, Loss>,
    verdicts: BTreeMap<ContextId, Verdict>,
    /// In the order of learning, which is how a first cause stays first.
    losses: Vec<Rank>,
}

impl Facts {
    pub fn new(world_size: usize) -> Self {
        Self { world_size, gone: BTreeMap::new(), verdicts: BTreeMap::new(), losses: Vec::new() }
    }

    /// Says whether the fact is news.
    pub fn add(&mut self, fact: &Fact) -> bool {
        match fact {
            &Fact::Gone(rank, loss) if rank.0 < self.world_size && !self.is_gone(rank) => {
                self.gone.insert(rank, loss);
                self.losses.push(rank);
                true
            }
            Fact::Failed(verdict) if !self.covers(verdict) => {
                self.verdicts.insert(verdict.context, verdict.clone());
                true
            }
            _ => false,
        }
    }

    /// Whether the calls that `verdict` would fail have failed already. An echo is always covered:
    /// a rank that exits on an error has finished every call before the one that failed.
    pub fn covers(&self, verdict: &Verdict) -> bool {
        self.verdicts
            .get(&verdict.context)
            .is_some_and(|known| known.from_call <= verdict.from_call)
    }

    pub fn is_gone(&self, rank: Rank) -> bool {
        self.gone.contains_key(&rank)
    }

    pub fn losses(&self) -> impl Iterator<Item = (Rank, Loss)> {
        self.losses.iter().map(|rank| (*rank, self.gone[rank]))
    }

    pub fn verdict(&self, context: ContextId) -> Option<&Verdict> {
        self.verdicts.get(&context)
    }

    /// Verdicts first, so that the losses suggest none that they cover.
    pub fn all(&self) -> impl Iterator<Item = Fact> {
        let losses = self.losses().map(|(rank, loss)| Fact::Gone(rank, loss));
        self.verdicts.values().cloned().map(Fact::Failed).chain(losses)
    }
}
