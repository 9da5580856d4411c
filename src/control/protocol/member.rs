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
const HUB_PATIENCE: u32 = 15;

type Said = VecDeque<Output>;

pub(super) struct Member {
    me: Rank,
    hub: Rank,
    pace: Pace,
    ticks: u32,
    silence: u32,
    facts: Facts,
    contexts: BTreeMap<ContextId, Arc<[Rank]>>,
    /// Not yet settled, each with its age.
    proposals: Vec<(Verdict, u32)>,
}

impl Member {
    pub fn new(me: Rank, world_size: usize, pace: Pace) -> Self {
        let (facts, contexts, proposals) = (Facts::new(world_size), BTreeMap::new(), Vec::new());
        Self { me, hub: Rank(0), pace, ticks: 0, silence: 0, facts, contexts, proposals }
    }

    pub fn hub(&self) -> Rank {
        self.hub
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn open(
        &mut self,
        context: ContextId,
        members: Arc<[Rank]>,
        calls: &impl Calls,
        said: &mut Said,
    ) {
        said.extend(
            self.facts.verdict(context).map(|known| Output::Learn(Fact::Failed(known.clone()))),
        );
        let lost: Vec<_> = self.facts.losses().filter(|(rank, _)| members.contains(rank)).collect();
        self.contexts.insert(context, members);
        lost.into_iter().for_each(|(rank, loss)| self.mourn(context, rank, loss, calls, said));
    }

    pub fn close(&mut self, context: ContextId) {
        self.contexts.remove(&context);
    }

    pub fn propose(&mut self, verdict: Verdict, said: &mut Said) {
        let covers = |(earlier, _): &(Verdict, u32)| {
            earlier.context == verdict.context && earlier.from_call <= verdict.from_call
        };
        if !self.facts.covers(&verdict) && !self.proposals.iter().any(covers) {
            said.push_back(Output::Report(Report::Propose(verdict.clone())));
            self.proposals.push((verdict, 0));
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
            Order::Ask(_) | Order::Beat => {}
        }
    }

    pub fn hub_closed(&mut self, hub: Rank, calls: &impl Calls, said: &mut Said) {
        if hub == self.hub {
            self.learn(Fact::Gone(hub, Loss::Closed), calls, said);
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
        while self.proposals.first().is_some_and(|(_, age)| *age > HUB_PATIENCE) {
            let (mut verdict, _) = self.proposals.remove(0);
            // Only the hub can tell who is missing, and its silence shows that it is.
            if let (Cause::Stalled { present, .. }, Some(all)) =
                (&mut verdict.cause, self.contexts.get(&verdict.context))
            {
                *present = all.iter().copied().filter(|&rank| rank != self.hub).collect();
            }
            self.learn(Fact::Failed(verdict), calls, said);
        }
        self.silence = self.silence.saturating_add(1);
        if self.hub != self.me && self.silence > self.pace.patience {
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
        if let Fact::Gone(rank, loss) = fact {
            if rank == self.hub || rank == self.me {
                self.follow_next(said);
            }
            let shared = self.contexts.iter().filter(|(_, members)| members.contains(&rank));
            for context in shared.map(|(&context, _)| context).collect::<Vec<_>>() {
                self.mourn(context, rank, loss, calls, said);
            }
        }
        said.push_back(Output::Learn(fact));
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
        let from_call =
            if loss == Loss::Closed && rank != self.me { calls.status(context).entered } else { 0 };
        self.propose(Verdict { context, from_call, cause: Cause::Lost(rank, loss) }, said);
    }

    fn follow_next(&mut self, said: &mut Said) {
        let live = (0..self.me.0).map(Rank).find(|&rank| !self.facts.is_gone(rank));
        self.hub = live.filter(|_| !self.facts.is_gone(self.me)).unwrap_or(self.me);
        self.silence = 0;
        said.push_back(Output::Follow(self.hub));
        let proposals = self.proposals.iter().map(|(verdict, _)| Report::Propose(verdict.clone()));
        said.extend(self.facts.all().map(Report::Fact).chain(proposals).map(Output::Report));
    }
}
