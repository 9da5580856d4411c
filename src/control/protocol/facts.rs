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
    /// The [`Fact::Left`] of each rank. A context is forgotten once all its members have one.
    departures: BTreeMap<ContextId, BTreeMap<Rank, Fact>>,
}

impl Facts {
    pub fn new(world_size: usize) -> Self {
        Self {
            world_size,
            gone: BTreeMap::new(),
            verdicts: BTreeMap::new(),
            losses: Vec::new(),
            departures: BTreeMap::new(),
        }
    }

    /// Says whether the fact is news.
    pub fn add(&mut self, fact: &Fact) -> bool {
        match fact {
            &Fact::Gone(rank, loss) if rank.0 < self.world_size && !self.is_gone(rank) => {
                self.gone.insert(rank, loss);
                self.losses.push(rank);
                true
            }
            &Fact::Left { context, rank, members, .. } if !self.has_left(context, rank) => {
                let departures = self.departures.entry(context).or_default();
                departures.insert(rank, fact.clone());
                if departures.len() >= members {
                    self.departures.remove(&context);
                    self.verdicts.remove(&context);
                }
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

    pub fn has_left(&self, context: ContextId, rank: Rank) -> bool {
        self.departures.get(&context).is_some_and(|ranks| ranks.contains_key(&rank))
    }

    pub fn departures(&self, context: ContextId) -> impl Iterator<Item = &Fact> {
        self.departures.get(&context).into_iter().flat_map(BTreeMap::values)
    }

    pub fn loss(&self, rank: Rank) -> Option<Loss> {
        self.gone.get(&rank).copied()
    }

    pub fn losses(&self) -> impl Iterator<Item = (Rank, Loss)> {
        self.losses.iter().map(|rank| (*rank, self.gone[rank]))
    }

    pub fn verdict(&self, context: ContextId) -> Option<&Verdict> {
        self.verdicts.get(&context)
    }

    /// Losses last, so that they suggest no verdict that is covered or needless.
    pub fn all(&self) -> impl Iterator<Item = Fact> {
        let losses = self.losses().map(|(rank, loss)| Fact::Gone(rank, loss));
        let departures = self.departures.values().flat_map(BTreeMap::values).cloned();
        self.verdicts.values().cloned().map(Fact::Failed).chain(departures).chain(losses)
    }
}
