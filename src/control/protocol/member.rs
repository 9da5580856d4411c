//! The side of the protocol that every process plays.

use super::{
    batch::unpack,
    case::LATECOMER_PATIENCE,
    events::{Calls, Output, Periods},
    facts::Facts,
};
use crate::{
    control::{
        message::{AbortRecord, Cause, Directive, Fact, Loss, Pulse, Report},
        shrink::Fate,
    },
    topology::{ContextId, ProcessId},
};
use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

/// Ticks that a process waits for the leader's word on a fault, before it trusts its own.
const LEADER_PATIENCE: u32 = 12;
/// Ticks that a silent leader's successor has to answer. Often its whole node has gone with it.
const SUCCESSOR_PATIENCE: u32 = 30;

type Said = VecDeque<Output>;

pub(super) struct Member {
    me: ProcessId,
    leader: ProcessId,
    periods: Periods,
    ticks: u32,
    /// In ticks, with those that were missed.
    pub now: u64,
    silence: u32,
    /// The time in the leader's latest beat.
    echo: Option<u64>,
    /// When this process sent the latest beat that the leader is known to have heard.
    heard_at: u64,
    /// A time at which no process can yet have been about to go on without this one.
    assured_at: u64,
    /// Processes that were given up while they held a lease, and when that ends.
    leases: VecDeque<(ProcessId, u64)>,
    /// Whether the leader has told all that it knew, so that its departure could not be missed.
    is_briefed: bool,
    /// Whether no leader has been heard since one fell silent. Every lease from this process has then ended.
    follows_silence: bool,
    facts: Facts,
    contexts: BTreeMap<ContextId, Arc<[ProcessId]>>,
    /// Contexts that this process has left, until the leader has settled that.
    leaving: BTreeMap<ContextId, Fact>,
    /// Not yet settled, each with the tick at which this process stops waiting for the leader.
    proposals: Vec<(AbortRecord, u32)>,
}

impl Member {
    pub fn new(me: ProcessId, world_size: usize, periods: Periods) -> Self {
        let facts = Facts::new(world_size);
        let contexts = BTreeMap::new();
        let proposals = Vec::new();
        Self {
            me,
            leader: ProcessId(0),
            periods,
            ticks: 0,
            now: 0,
            silence: 0,
            echo: None,
            heard_at: 0,
            assured_at: 0,
            leases: VecDeque::new(),
            is_briefed: false,
            follows_silence: false,
            facts,
            contexts,
            leaving: BTreeMap::new(),
            proposals,
        }
    }

    pub fn leader(&self) -> ProcessId {
        self.leader
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    pub fn assured_at(&self) -> u64 {
        self.assured_at
    }

    pub fn ticks_to_spare(&self) -> u32 {
        let is_calm = self.proposals.is_empty() && self.silence <= 2 * self.periods.beat;
        if is_calm { self.periods.beat - self.ticks % self.periods.beat } else { 1 }
    }

    pub fn open(
        &mut self,
        context: ContextId,
        members: Arc<[ProcessId]>,
        calls: &impl Calls,
        said: &mut Said,
    ) {
        said.extend(self.facts.record(context).cloned().map(Output::Failed));
        said.extend(self.facts.departures(context).filter_map(|fact| departure(fact, self.me)));
        let lost: Vec<_> =
            self.facts.losses().filter(|(process, _)| members.contains(process)).collect();
        self.contexts.insert(context, members);
        lost.into_iter()
            .for_each(|(process, loss)| self.on_peer_lost(context, process, loss, calls, said));
    }

    pub fn close(
        &mut self,
        context: ContextId,
        frames: Vec<(ProcessId, u64)>,
        calls: &impl Calls,
        said: &mut Said,
    ) {
        let Some(members) = self.contexts.remove(&context) else { return };
        let members = members.len();
        let entered = calls.status(context).entered;
        let fact = Fact::Left { context, process: self.me, members, entered, frames };
        self.proposals.retain(|(record, _)| record.context != context);
        self.leaving.insert(context, fact.clone());
        said.push_back(Output::Report(Report::Fact(fact)));
    }

    pub fn propose(&mut self, record: AbortRecord, said: &mut Said) {
        let covers = |(earlier, _): &(AbortRecord, u32)| {
            earlier.context == record.context && earlier.from_call <= record.from_call
        };
        if !self.facts.covers(&record) && !self.proposals.iter().any(covers) {
            said.push_back(Output::Report(Report::Propose(record.clone())));
            let patience = match record.cause {
                // After a silence the leader may be out of reach too, and much time has gone already.
                Cause::Lost(_, Loss::Silent) => LEADER_PATIENCE / 2,
                Cause::Mismatch(_) => LEADER_PATIENCE + LATECOMER_PATIENCE,
                _ => LEADER_PATIENCE,
            };
            self.proposals.push((record, self.ticks.wrapping_add(patience + 1)));
        }
    }

    pub fn obey(
        &mut self,
        from: ProcessId,
        directive: Directive,
        calls: &impl Calls,
        said: &mut Said,
    ) {
        if from != self.leader {
            return;
        }
        self.silence = 0;
        match directive {
            Directive::Fact(fact) => self.learn(fact, calls, said),
            Directive::Batch(batch) => {
                for fact in unpack(&batch, self.me) {
                    self.learn(fact, calls, said);
                }
            }
            Directive::Ask(context) if self.contexts.contains_key(&context) => {
                said.push_back(Output::Report(Report::Status(context, calls.status(context))));
            }
            Directive::Ask(_) => {}
            Directive::Roll(roll) => said.push_back(Output::Roll(roll)),
            Directive::CallBack(from, call) => said.push_back(Output::CallBack(from, call)),
            Directive::Beat(pulse, lag) => {
                self.is_briefed = true;
                self.follows_silence = false;
                self.echo = Some(pulse.sent_at);
                if let Some(echo) = pulse.echo.filter(|&echo| echo <= self.now) {
                    self.heard_at = echo;
                    self.assured_at = self.assured_at.max(echo.saturating_sub(lag.unwrap_or(echo)));
                }
            }
        }
    }

    /// What it would mean if the leader had ended.
    pub fn loss_of_leader(&self) -> Loss {
        self.periods.loss(self.now - self.heard_at.max(self.assured_at), self.is_briefed)
    }

    pub fn lose_leader(
        &mut self,
        leader: ProcessId,
        loss: Loss,
        calls: &impl Calls,
        said: &mut Said,
    ) {
        if leader == self.leader {
            self.learn(Fact::Gone(leader, loss), calls, said);
        }
    }

    /// Tells the leader all that it may have missed.
    pub fn repeat_all(&self, said: &mut Said) {
        let facts = self.facts.all().chain(self.leaving.values().cloned()).map(Report::Fact);
        let proposals = self.proposals.iter().map(|(record, _)| Report::Propose(record.clone()));
        said.extend(facts.chain(proposals).chain([self.beat()]).map(Output::Report));
    }

    fn beat(&self) -> Report {
        Report::Beat(Pulse { sent_at: self.now, echo: self.echo })
    }

    pub fn tick(&mut self, calls: &impl Calls, said: &mut Said) {
        self.ticks = self.ticks.wrapping_add(1);
        self.now += 1;
        while let Some(&(process, _)) = self.leases.front().filter(|(_, end)| *end < self.now) {
            self.leases.pop_front();
            said.push_back(Output::Gone(process, Fate::Lost));
        }
        if self.ticks.is_multiple_of(self.periods.beat) {
            said.push_back(Output::Report(self.beat()));
            for &context in self.contexts.keys().filter(|&&context| calls.has_slept(context)) {
                said.push_back(Output::Report(Report::Status(context, calls.status(context))));
            }
        }
        while let Some(due) = self.proposals.iter().position(|(_, end)| *end == self.ticks) {
            let (mut record, _) = self.proposals.remove(due);
            // Only the leader can tell who is missing, and its silence shows that it is.
            if let (Cause::Stalled { present, .. }, Some(all)) =
                (&mut record.cause, self.contexts.get(&record.context))
            {
                *present = all.iter().copied().filter(|&process| process != self.leader).collect();
            }
            self.learn(Fact::Failed(record), calls, said);
        }
        self.silence = self.silence.saturating_add(1);
        if self.leader != self.me && self.silence > self.periods.doubt {
            said.push_back(Output::Reconnect);
        }
        let patience = self.periods.patience.min(if self.follows_silence {
            SUCCESSOR_PATIENCE
        } else {
            u32::MAX
        });
        if self.leader != self.me && self.silence > patience {
            self.follows_silence = true;
            self.learn(Fact::Gone(self.leader, Loss::Silent), calls, said);
        }
    }

    fn learn(&mut self, fact: Fact, calls: &impl Calls, said: &mut Said) {
        // A process that the others have given up keeps its own counsel, and accuses none of them.
        let shunned = self.facts.is_gone(self.me) && matches!(fact, Fact::Gone(..));
        if shunned || !self.facts.add(&fact) {
            return;
        }
        self.proposals.retain(|(record, _)| !self.facts.covers(record));
        match fact {
            Fact::Gone(process, loss) => {
                if process == self.leader || process == self.me {
                    self.follow_next(said);
                }
                let fate = Fate::after(loss);
                if fate == Fate::Leased {
                    self.leases.push_back((process, self.now + u64::from(self.periods.lease)));
                }
                said.push_back(Output::Gone(process, fate));
                let shared = self.contexts.iter().filter(|(_, members)| members.contains(&process));
                for context in shared.map(|(&context, _)| context).collect::<Vec<_>>() {
                    self.on_peer_lost(context, process, loss, calls, said);
                }
            }
            Fact::Left { context, process, .. } if process == self.me => {
                drop(self.leaving.remove(&context))
            }
            Fact::Left { .. } => said.extend(departure(&fact, self.me)),
            Fact::Failed(record) => said.push_back(Output::Failed(record)),
        }
    }

    /// A process that exited may have finished any call that this one has entered, but no later one.
    /// If it did not, someone will find itself waiting for that process's frames, and say so.
    fn on_peer_lost(
        &mut self,
        context: ContextId,
        process: ProcessId,
        loss: Loss,
        calls: &impl Calls,
        said: &mut Said,
    ) {
        let entered = calls.status(context).entered;
        let cause = Cause::Lost(process, loss);
        match loss {
            _ if self.facts.has_left(context, process) => {}
            Loss::Closed if process != self.me => {
                said.push_back(Output::Departed {
                    context,
                    process,
                    from_call: entered,
                    loss,
                    frames: 0,
                });
            }
            Loss::Died | Loss::Vanished if process != self.me => {
                self.propose(AbortRecord { context, from_call: entered, cause }, said)
            }
            _ => self.propose(AbortRecord { context, from_call: 0, cause }, said),
        }
    }

    fn follow_next(&mut self, said: &mut Said) {
        let live = (0..self.me.0).map(ProcessId).find(|&process| !self.facts.is_gone(process));
        self.leader = live.filter(|_| !self.facts.is_gone(self.me)).unwrap_or(self.me);
        self.silence = 0;
        self.is_briefed = false;
        self.echo = None;
        self.heard_at = 0;
        said.push_back(Output::Follow(self.leader));
    }
}

fn departure(fact: &Fact, me: ProcessId) -> Option<Output> {
    let &Fact::Left { context, process, entered, ref frames, .. } = fact else { return None };
    let frames = frames.iter().find(|(to, _)| *to == me).map_or(0, |(_, frames)| *frames);
    Some(Output::Departed { context, process, from_call: entered, loss: Loss::Left, frames })
}
