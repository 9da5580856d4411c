//! Departures and losses, gathered so that each follower gets one directive for all of them.
//!
//! When a job ends, every process leaves. Telling each of every other would be quadratic work.

use crate::{
    control::{
        message::{Batch, Fact, Loss},
        process_set::ProcessSet,
    },
    topology::{ContextId, ProcessId},
};
use std::collections::{BTreeMap, HashMap};

pub(super) struct Batches {
    common: Batch,
    /// The part that concerns one follower alone.
    frames: HashMap<ProcessId, Vec<(ContextId, ProcessId, u64)>>,
}

impl Batches {
    pub fn of(facts: Vec<Fact>) -> Self {
        let mut departures = BTreeMap::<_, Vec<_>>::new();
        let mut losses = BTreeMap::<Loss, Vec<_>>::new();
        let mut by_receiver = HashMap::<_, Vec<_>>::new();
        for fact in facts {
            match fact {
                Fact::Left { context, process, members, entered, frames } => {
                    departures.entry((context, members, entered)).or_default().push(process);
                    for (receiver, count) in frames {
                        by_receiver.entry(receiver).or_default().push((context, process, count));
                    }
                }
                Fact::Gone(process, loss) => losses.entry(loss).or_default().push(process),
                Fact::Failed(_) => unreachable!("a failure is announced at once"),
            }
        }
        let common = Batch {
            departures: departures
                .into_iter()
                .map(|(key, all)| (key, ProcessSet::from_iter(all)))
                .collect(),
            losses: losses
                .into_iter()
                .map(|(loss, all)| (loss, ProcessSet::from_iter(all)))
                .collect(),
            frames: Vec::new(),
        };
        Self { common, frames: by_receiver }
    }

    pub fn for_follower(&mut self, follower: ProcessId) -> Batch {
        Batch { frames: self.frames.remove(&follower).unwrap_or_default(), ..self.common.clone() }
    }
}

/// The facts in a batch that `me` has been sent. Departures come first, since a process that has
/// left its contexts is no loss to them.
pub(super) fn unpack(batch: &Batch, me: ProcessId) -> Vec<Fact> {
    let counts: HashMap<_, _> =
        batch.frames.iter().map(|&(context, from, count)| ((context, from), count)).collect();
    let mut facts = Vec::new();
    for &((context, members, entered), ref processes) in &batch.departures {
        facts.extend(processes.iter().map(|process| {
            let frames =
                counts.get(&(context, process)).map(|&count| (me, count)).into_iter().collect();
            Fact::Left { context, process, members, entered, frames }
        }));
    }
    for (loss, processes) in &batch.losses {
        facts.extend(processes.iter().map(|process| Fact::Gone(process, *loss)));
    }
    facts
}
