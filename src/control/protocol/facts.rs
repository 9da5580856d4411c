//! What a member or a leader holds to be settled.

use crate::{
    control::message::{AbortRecord, Fact, Loss},
    topology::{ContextId, ProcessId},
};
use std::collections::BTreeMap;

pub(super) struct Facts {
    world_size: usize,
    gone: BTreeMap<ProcessId, Loss>,
    aborts: BTreeMap<ContextId, AbortRecord>,
    /// In the order of learning, which is how a first cause stays first.
    losses: Vec<ProcessId>,
    /// The [`Fact::Left`] of each process. A context is forgotten once all its members have one.
    departures: BTreeMap<ContextId, BTreeMap<ProcessId, Fact>>,
}

impl Facts {
    pub fn new(world_size: usize) -> Self {
        Self {
            world_size,
            gone: BTreeMap::new(),
            aborts: BTreeMap::new(),
            losses: Vec::new(),
            departures: BTreeMap::new(),
        }
    }

    /// Says whether the fact is news.
    pub fn add(&mut self, fact: &Fact) -> bool {
        match fact {
            &Fact::Gone(process, loss) if process.0 < self.world_size && !self.is_gone(process) => {
                self.gone.insert(process, loss);
                self.losses.push(process);
                true
            }
            &Fact::Left { context, process, members, .. } if !self.has_left(context, process) => {
                let departures = self.departures.entry(context).or_default();
                departures.insert(process, fact.clone());
                if departures.len() >= members {
                    self.departures.remove(&context);
                    self.aborts.remove(&context);
                }
                true
            }
            Fact::Failed(record) if !self.covers(record) => {
                self.aborts.insert(record.context, record.clone());
                true
            }
            _ => false,
        }
    }

    /// Whether the calls that `abort record` would fail have failed already. An echo is always covered:
    /// a process that exits on an error has finished every call before the one that failed.
    pub fn covers(&self, record: &AbortRecord) -> bool {
        self.aborts.get(&record.context).is_some_and(|known| known.from_call <= record.from_call)
    }

    pub fn is_gone(&self, process: ProcessId) -> bool {
        self.gone.contains_key(&process)
    }

    pub fn has_left(&self, context: ContextId, process: ProcessId) -> bool {
        self.departures.get(&context).is_some_and(|ranks| ranks.contains_key(&process))
    }

    pub fn departures(&self, context: ContextId) -> impl Iterator<Item = &Fact> {
        self.departures.get(&context).into_iter().flat_map(BTreeMap::values)
    }

    pub fn loss(&self, process: ProcessId) -> Option<Loss> {
        self.gone.get(&process).copied()
    }

    pub fn losses(&self) -> impl Iterator<Item = (ProcessId, Loss)> {
        self.losses.iter().map(|process| (*process, self.gone[process]))
    }

    pub fn record(&self, context: ContextId) -> Option<&AbortRecord> {
        self.aborts.get(&context)
    }

    /// Losses last, so that they suggest no abort record that is covered or needless.
    pub fn all(&self) -> impl Iterator<Item = Fact> {
        let losses = self.losses().map(|(process, loss)| Fact::Gone(process, loss));
        let departures = self.departures.values().flat_map(BTreeMap::values).cloned();
        self.aborts.values().cloned().map(Fact::Failed).chain(departures).chain(losses)
    }
}
