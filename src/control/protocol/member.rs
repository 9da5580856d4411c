//! The side of the protocol that every rank plays.

use super::{Calls, Output, Pace, facts::Facts};
use crate::{
    control::message::{Cause, ContextId, Fact, Loss, Order, Report, Verdict},
    topology::Rank,
};
use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

/// Ticks that a rank waits for the hub's word on a fault, before it trusts its own.
const HUB_PATIENCE: u32 = 12;
/// Ticks that a silent hub's successor has to answer. Often its whole node has gone with it.
const SUCCESSOR_PATIENCE: u32 = 30;

type Said = VecDeque<Output>;

pub(super) struct Member {
    me: Rank,
    hub: Rank,
    pace: Pace,
    ticks: u32,
    silence: u32,
    /// Whether the hub has told all that it knew, so that its farewell could not be missed.
    is_briefed: bool,
    facts: Facts,
    contexts: BTreeMap<ContextId, Arc<[Rank]>>,
    /// Contexts that this rank has left, until the hub has settled that.
    leaving: BTreeMap<ContextId, Fact>,
    /// Not yet settled, each with its age.
    proposals: Vec<(Verdict, u32)>,
}

impl Member {
    pub fn new(me: Rank, world_size: usize, pace: Pace) -> Self {
        let (facts, contexts, proposals) = (Facts::new(world_size), BTreeMap::new(), Vec::new());
        Self {
            me,
            hub: Rank(0),
            pace,
            ticks: 0,
            silence: 0,
            is_briefed: false,
            facts,
            contexts,
            leaving: BTreeMap::new(),
            proposals,
        }
    }

    pub fn hub(&self) -> Rank {
        self.hub
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn ticks_to_spare(&self) -> u32 {
        let is_calm = self.proposals.is_empty() && self.silence <= 2 * self.pace.beat;
        if is_calm { self.pace.beat - self.ticks % self.pace.beat } else { 1 }
    }

    pub fn has_left(&self, context: ContextId) -> bool {
        self.leaving.contains_key(&context) || self.facts.has_left(context, self.me)
    }

    pub fn open(
        &mut self,
        context: ContextId,
        members: Arc<[Rank]>,
        calls: &impl Calls,
        said: &mut Said,
    ) {
        said.extend(self.facts.verdict(context).cloned().map(Output::Failed));
        said.extend(self.facts.departures(context).filter_map(departure));
        let lost: Vec<_> = self.facts.losses().filter(|(rank, _)| members.contains(rank)).collect();
        self.contexts.insert(context, members);
        lost.into_iter().for_each(|(rank, loss)| self.mourn(context, rank, loss, calls, said));
    }

    pub fn close(&mut self, context: ContextId, calls: &impl Calls, said: &mut Said) {
        let Some(members) = self.contexts.remove(&context) else { return };
        let (members, entered) = (members.len(), calls.status(context).entered);
        let fact = Fact::Left { context, rank: self.me, members, entered };
        self.proposals.retain(|(verdict, _)| verdict.context != context);
        self.leaving.insert(context, fact.clone());
        said.push_back(Output::Report(Report::Fact(fact)));
    }

    pub fn propose(&mut self, verdict: Verdict, said: &mut Said) {
        let covers = |(earlier, _): &(Verdict, u32)| {
            earlier.context == verdict.context && earlier.from_call <= verdict.from_call
        };
        if !self.facts.covers(&verdict) && !self.proposals.iter().any(covers) {
            said.push_back(Output::Report(Report::Propose(verdict.clone())));
            // After a silence the hub may be out of reach too, and much time has gone already.
            let is_late = matches!(verdict.cause, Cause::Lost(_, Loss::Silent));
            self.proposals.push((verdict, if is_late { HUB_PATIENCE / 2 } else { 0 }));
        }
    }

    pub fn obey(&mut self, from: Rank, order: Order, calls: &impl Calls, said: &mut Said) {
        if from != self.hub {
            return;
        }
        self.silence = 0;
        match order {
            Order::Fact(fact) => self.learn(fact, calls, said),
            Order::Ask(context) if self.contexts.contains_key(&context) => {
                said.push_back(Output::Report(Report::Status(context, calls.status(context))));
            }
            Order::Ask(_) => {}
            Order::Roll(roll) => said.push_back(Output::Roll(roll)),
            Order::Beat => self.is_briefed = true,
        }
    }

    pub fn hub_closed(&mut self, hub: Rank, calls: &impl Calls, said: &mut Said) {
        if hub == self.hub {
            let loss = if self.is_briefed { Loss::Died } else { Loss::Closed };
            self.learn(Fact::Gone(hub, loss), calls, said);
        }
    }

    pub fn tick(&mut self, calls: &impl Calls, said: &mut Said) {
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(self.pace.beat) {
            said.push_back(Output::Report(Report::Beat));
            for &context in self.contexts.keys().filter(|&&context| calls.has_slept(context)) {
                said.push_back(Output::Report(Report::Status(context, calls.status(context))));
            }
        }
        self.proposals.iter_mut().for_each(|(_, age)| *age += 1);
        while let Some(due) = self.proposals.iter().position(|(_, age)| *age > HUB_PATIENCE) {
            let (mut verdict, _) = self.proposals.remove(due);
            // Only the hub can tell who is missing, and its silence shows that it is.
            if let (Cause::Stalled { present, .. }, Some(all)) =
                (&mut verdict.cause, self.contexts.get(&verdict.context))
            {
                *present = all.iter().copied().filter(|&rank| rank != self.hub).collect();
            }
            self.learn(Fact::Failed(verdict), calls, said);
        }
        self.silence = self.silence.saturating_add(1);
        let follows_silence =
            !self.is_briefed && self.facts.losses().any(|(_, loss)| loss == Loss::Silent);
        let patience =
            self.pace.patience.min(if follows_silence { SUCCESSOR_PATIENCE } else { u32::MAX });
        if self.hub != self.me && self.silence > patience {
            self.learn(Fact::Gone(self.hub, Loss::Silent), calls, said);
        }
    }

    fn learn(&mut self, fact: Fact, calls: &impl Calls, said: &mut Said) {
        // A rank that the others have given up keeps its own counsel, and accuses none of them.
        let shunned = self.facts.is_gone(self.me) && matches!(fact, Fact::Gone(..));
        if shunned || !self.facts.add(&fact) {
            return;
        }
        self.proposals.retain(|(verdict, _)| !self.facts.covers(verdict));
        match fact {
            Fact::Gone(rank, loss) => {
                if rank == self.hub || rank == self.me {
                    self.follow_next(said);
                }
                said.push_back(Output::Gone(rank));
                let shared = self.contexts.iter().filter(|(_, members)| members.contains(&rank));
                for context in shared.map(|(&context, _)| context).collect::<Vec<_>>() {
                    self.mourn(context, rank, loss, calls, said);
                }
            }
            Fact::Left { context, rank, .. } if rank == self.me => {
                drop(self.leaving.remove(&context))
            }
            Fact::Left { .. } => said.extend(departure(&fact)),
            Fact::Failed(verdict) => said.push_back(Output::Failed(verdict)),
        }
    }

    /// A rank that exited may have finished any call that this one has entered, but no later one.
    /// If it did not, someone will find itself waiting for that rank's frames, and say so.
    fn mourn(
        &mut self,
        context: ContextId,
        rank: Rank,
        loss: Loss,
        calls: &impl Calls,
        said: &mut Said,
    ) {
        let (entered, cause) = (calls.status(context).entered, Cause::Lost(rank, loss));
        match loss {
            _ if self.facts.has_left(context, rank) => {}
            Loss::Closed if rank != self.me => {
                said.push_back(Output::Departed { context, rank, from_call: entered, loss });
            }
            Loss::Died if rank != self.me => {
                self.propose(Verdict { context, from_call: entered, cause }, said)
            }
            _ => self.propose(Verdict { context, from_call: 0, cause }, said),
        }
    }

    fn follow_next(&mut self, said: &mut Said) {
        let live = (0..self.me.0).map(Rank).find(|&rank| !self.facts.is_gone(rank));
        self.hub = live.filter(|_| !self.facts.is_gone(self.me)).unwrap_or(self.me);
        (self.silence, self.is_briefed) = (0, false);
        said.push_back(Output::Follow(self.hub));
        let proposals = self.proposals.iter().map(|(verdict, _)| Report::Propose(verdict.clone()));
        said.extend(
            self.facts
                .all()
                .chain(self.leaving.values().cloned())
                .map(Report::Fact)
                .chain(proposals)
                .map(Output::Report),
        );
        said.push_back(Output::Report(Report::Beat));
    }
}

fn departure(fact: &Fact) -> Option<Output> {
    let &Fact::Left { context, rank, entered, .. } = fact else { return None };
    Some(Output::Departed { context, rank, from_call: entered, loss: Loss::Left })
}
