//! The side of the protocol that the lowest live process plays.

use super::{
    batch::Batches,
    case::Case,
    events::{Output, Periods},
    facts::Facts,
};
use crate::{
    control::message::{AbortRecord, Cause, Directive, Fact, Loss, Pulse, Report, Status},
    op::Signature,
    topology::{ContextId, ProcessId},
};
use std::collections::{HashMap, VecDeque};

/// In each tick, departures and losses are announced one by one until that has taken this many
/// directives. The rest wait for the next tick. So the first news of a fault is never late.
const DIRECTIVES_PER_TICK: usize = 16_384;

type Said = VecDeque<Output>;

#[derive(Clone, Copy, Default)]
struct Follower {
    attached: bool,
    /// Whether it has repeated all that it knew, so that its departure could not be missed.
    has_reported: bool,
    silence: u32,
    /// The time in its latest beat.
    echo: Option<u64>,
    /// When the leader sent the latest beat that it is known to have heard.
    heard_at: u64,
}

pub(super) struct Leader {
    periods: Periods,
    /// Ticks in office. Followers may come before this process has noticed that it is the leader.
    office: Option<u32>,
    ticks: u32,
    /// In ticks, with those that were missed.
    pub now: u64,
    followers: Vec<Follower>,
    /// Every follower before this one has reported or is gone.
    accounted: usize,
    /// Whether every follower had been heard from lately, at the last tick.
    are_all_well: bool,
    me: ProcessId,
    facts: Facts,
    /// The facts that wait for the next batch.
    unannounced: Vec<Fact>,
    /// What announcing facts one by one has taken in this tick.
    directives: usize,
    cases: VecDeque<Case>,
    inquiries: VecDeque<Case>,
    /// For each context, the latest call that a process was seen to sleep in, and how long ago.
    sightings: HashMap<ContextId, (ProcessId, Signature, u32)>,
}

impl Leader {
    pub fn new(me: ProcessId, world_size: usize, periods: Periods) -> Self {
        Self {
            periods,
            office: None,
            ticks: 0,
            now: 0,
            followers: vec![Follower::default(); world_size],
            accounted: 0,
            are_all_well: false,
            me,
            facts: Facts::new(world_size),
            unannounced: Vec::new(),
            directives: 0,
            cases: VecDeque::new(),
            inquiries: VecDeque::new(),
            sightings: HashMap::with_capacity(1),
        }
    }

    pub fn is_calm(&self) -> bool {
        let is_busy = self.cases.len() + self.inquiries.len() + self.unannounced.len() > 0;
        !is_busy && (self.office.is_none() || self.are_all_well)
    }

    pub fn take_office(&mut self, known: &Facts, said: &mut Said) {
        let me = self.me;
        self.office = Some(0);
        self.followers[me.0].attached = true;
        said.extend(self.facts.all().map(|fact| Output::Directive(me, Directive::Fact(fact))));
        known.all().for_each(|fact| self.settle(fact, said));
        // A process that the others have given up was just dismissed, but must still hear itself.
        self.followers[me.0].attached = true;
        self.announce_batch(said);
        if me.0 > 0 {
            self.probe(said);
        }
    }

    /// `known` is what this process's member knows, which is more while the leader is not in office.
    pub fn attach(&mut self, process: ProcessId, known: &Facts, said: &mut Said) {
        // The newcomer is told all facts here, and must not be told some of them again.
        self.announce_batch(said);
        self.accounted = self.accounted.min(process.0);
        let loss = self.facts.loss(process).or(known.loss(process));
        let facts = self.facts.all().chain(loss.map(|loss| Fact::Gone(process, loss)));
        said.extend(
            facts
                .map(Directive::Fact)
                .chain([Directive::Beat(Pulse { sent_at: self.now, echo: None }, None)])
                .map(|directive| Output::Directive(process, directive)),
        );
        match loss {
            Some(_) => said.push_back(Output::Dismiss(process)),
            None => {
                let earlier = self.followers[process.0];
                self.followers[process.0] =
                    Follower { attached: true, has_reported: false, silence: 0, ..earlier };
            }
        }
    }

    /// A process that was cut off from the real leader may have come here before the news of that did.
    pub fn turn_out(&mut self, process: ProcessId, known: &Facts, said: &mut Said) {
        if let Some(loss) = known.loss(process).filter(|_| self.followers[process.0].attached) {
            self.settle(Fact::Gone(process, loss), said);
        }
    }

    /// It will be told everything again if it comes back.
    pub fn detach(&mut self, process: ProcessId, said: &mut Said) {
        self.followers[process.0].attached = false;
        if !self.facts.is_gone(process) {
            said.push_back(Output::Probe(process));
        }
    }

    /// What it would mean if this follower had ended. `assured_at` is this process's member's.
    pub fn loss_of(&self, process: ProcessId, assured_at: u64) -> Loss {
        let follower = &self.followers[process.0];
        self.periods.loss(self.now - follower.heard_at.max(assured_at), follower.has_reported)
    }

    pub fn lose(&mut self, process: ProcessId, loss: Loss, said: &mut Said) {
        self.settle(Fact::Gone(process, loss), said);
        self.decide_cases(said);
    }

    pub fn hear(&mut self, from: ProcessId, report: Report, said: &mut Said) {
        if !self.followers[from.0].attached {
            return;
        }
        self.followers[from.0].silence = 0;
        match report {
            Report::Beat(Pulse { sent_at, echo }) => {
                let follower = &mut self.followers[from.0];
                follower.has_reported = true;
                follower.echo = Some(sent_at);
                follower.heard_at = follower.heard_at.max(echo.unwrap_or(0).min(self.now));
            }
            Report::CallBack(to, call) => {
                if self.followers.get(to.0).is_some_and(|follower| follower.attached) {
                    said.push_back(Output::Directive(to, Directive::CallBack(from, call)));
                }
            }
            Report::Inquire(stall) => self.open_inquiry(from, stall),
            Report::Fact(fact) => self.settle(fact, said),
            Report::Propose(record) => self.open_case(record),
            Report::Status(context, status) => self.compare(from, context, status),
        }
        self.decide_cases(said);
    }

    pub fn tick(&mut self, said: &mut Said) {
        self.ticks = self.ticks.wrapping_add(1);
        self.now += 1;
        self.directives = 0;
        self.announce_batch(said);
        if self.ticks.is_multiple_of(self.periods.beat) {
            self.beat(said);
        }
        self.sightings.retain(|_, (.., age)| {
            *age += 1;
            *age <= 30
        });
        let mut asked = Vec::new();
        for case in self.cases.iter_mut().chain(&mut self.inquiries) {
            case.age += 1;
            if case.is_asking() {
                asked.push(case.record.context);
            }
        }
        asked.into_iter().for_each(|context| self.broadcast(&Directive::Ask(context), said));
        while self.inquiries.front().is_some_and(Case::is_due)
            && let Some(mut inquiry) = self.inquiries.pop_front()
        {
            let inquirers = std::mem::take(&mut inquiry.inquirers);
            let roll = inquiry.decide();
            said.extend(
                inquirers
                    .into_iter()
                    .map(|to| Output::Directive(to, Directive::Roll(roll.clone()))),
            );
        }
        if let Some(ticks) = &mut self.office {
            *ticks = ticks.wrapping_add(1);
            if ticks.wrapping_sub(1).is_multiple_of(self.periods.beat) {
                self.probe(said);
            }
            self.count_silence(said);
        }
        self.decide_cases(said);
    }

    /// Out of office it vouches for nothing, since the real leader may have given its followers up.
    fn beat(&self, said: &mut Said) {
        let lag = self.live().map(|(_, follower)| self.now - follower.heard_at).max();
        for to in self.attached() {
            let echo = self.followers[to.0].echo.filter(|_| self.office.is_some());
            said.push_back(Output::Directive(
                to,
                Directive::Beat(Pulse { sent_at: self.now, echo }, lag),
            ));
        }
    }

    /// Processes that have exited will never come to this leader, and would otherwise only fall silent.
    fn probe(&self, said: &mut Said) {
        for (process, follower) in self.live().filter(|&(process, _)| process != self.me) {
            if !follower.attached || follower.silence > self.periods.doubt {
                said.push_back(Output::Probe(process));
            }
        }
    }

    fn live(&self) -> impl Iterator<Item = (ProcessId, &Follower)> {
        let followers = (0..).map(ProcessId).zip(&self.followers);
        followers.filter(|&(process, _)| !self.facts.is_gone(process))
    }

    fn count_silence(&mut self, said: &mut Said) {
        self.are_all_well = true;
        for process in (0..self.followers.len()).map(ProcessId) {
            let follower = &mut self.followers[process.0];
            follower.silence = follower.silence.saturating_add(1);
            let is_well = follower.attached && follower.silence <= 2 * self.periods.beat;
            self.are_all_well &= is_well || self.facts.is_gone(process);
            if follower.silence > self.periods.patience {
                self.settle(Fact::Gone(process, Loss::Silent), said);
            }
        }
    }

    /// Processes in different calls may never meet each other's frames, but their heartbeats meet here.
    fn compare(&mut self, from: ProcessId, context: ContextId, status: Status) {
        for case in self
            .cases
            .iter_mut()
            .chain(&mut self.inquiries)
            .filter(|case| case.record.context == context)
        {
            case.answers.insert(from, status);
        }
        let Some(theirs) = status.slept_in else { return };
        match self.sightings.get(&context) {
            Some(&(process, seen, _)) if seen.number == theirs.number && seen != theirs => {
                let cause = Cause::mismatch([(process, seen), (from, theirs)]);
                self.open_case(AbortRecord { context, from_call: seen.number, cause });
            }
            Some((_, seen, _)) if seen.number > theirs.number => {}
            _ => drop(self.sightings.insert(context, (from, theirs, 0))),
        }
    }

    fn open_case(&mut self, record: AbortRecord) {
        if !self.facts.covers(&record) {
            Case::find_or_open(&mut self.cases, record);
        }
    }

    fn open_inquiry(&mut self, from: ProcessId, stall: AbortRecord) {
        Case::find_or_open(&mut self.inquiries, stall).inquirers.push(from);
    }

    /// A new leader first waits for its followers. They may know an earlier cause, and one that came
    /// after this process had failed and exited would blame that exit.
    fn decide_cases(&mut self, said: &mut Said) {
        while let Some(follower) = self.followers.get(self.accounted)
            && (follower.has_reported || self.facts.is_gone(ProcessId(self.accounted)))
        {
            self.accounted += 1;
        }
        while self.cases.front().is_some_and(|case| self.can_decide(case))
            && let Some(case) = self.cases.pop_front()
        {
            self.settle(Fact::Failed(case.decide()), said);
        }
    }

    fn can_decide(&self, case: &Case) -> bool {
        if case.is_due() {
            // Cases are decided in order, and latecomers must not hold up another one.
            self.cases.len() > 1 || !case.awaits_latecomers()
        } else {
            !case.needs_answers() && self.accounted == self.followers.len()
        }
    }

    fn settle(&mut self, fact: Fact, said: &mut Said) {
        if !self.facts.add(&fact) {
            return;
        }
        // The leader may exit as soon as it has left, or has heard of a failure.
        let is_urgent = match fact {
            Fact::Failed(_) => true,
            Fact::Left { process, .. } | Fact::Gone(process, _) => process == self.me,
        };
        if is_urgent || self.unannounced.is_empty() && self.directives < DIRECTIVES_PER_TICK {
            self.announce_batch(said);
            self.directives += self.followers.len();
            self.broadcast(&Directive::Fact(fact.clone()), said);
        } else {
            if let Fact::Gone(process, _) = fact {
                said.push_back(Output::Directive(process, Directive::Fact(fact.clone())));
            }
            self.unannounced.push(fact.clone());
        }
        if let Fact::Gone(process, _) = fact {
            self.followers[process.0].attached = false;
            // An earlier process is no follower, and may be the one that this process still follows.
            said.extend((process > self.me).then_some(Output::Dismiss(process)));
        }
    }

    fn announce_batch(&mut self, said: &mut Said) {
        if !self.unannounced.is_empty() {
            let mut batches = Batches::of(std::mem::take(&mut self.unannounced));
            said.extend(
                self.attached()
                    .map(|to| Output::Directive(to, Directive::Batch(batches.for_follower(to)))),
            );
        }
    }

    fn broadcast(&self, directive: &Directive, said: &mut Said) {
        said.extend(self.attached().map(|to| Output::Directive(to, directive.clone())));
    }

    fn attached(&self) -> impl Iterator<Item = ProcessId> {
        (0..self.followers.len()).filter(|&process| self.followers[process].attached).map(ProcessId)
    }
}
