//! The side of the protocol that the lowest live rank plays.

use super::{Output, Pace, facts::Facts};
use crate::{
    collectives::Signature,
    control::message::{Cause, ContextId, Fact, Loss, Order, Report, Status, Verdict},
    topology::Rank,
};
use std::collections::{BTreeMap, HashMap, VecDeque};

/// The age at which a case's ranks are asked where they stand. By then, those that were about to
/// enter the call have.
const ASK_AT: u32 = 1;
/// The age at which a case is decided, whoever is still unheard.
const DECIDE_AT: u32 = 4;

type Said = VecDeque<Output>;

/// A proposed verdict, and the evidence so far.
struct Case {
    verdict: Verdict,
    age: u32,
    answers: BTreeMap<Rank, Status>,
    /// If there are any, they only want to know who is missing.
    inquirers: Vec<Rank>,
}

impl Case {
    /// There is one case for each call.
    fn find_or_open(cases: &mut VecDeque<Self>, verdict: Verdict) -> &mut Self {
        let call = |verdict: &Verdict| (verdict.context, verdict.from_call);
        let place = cases.iter().position(|case| call(&case.verdict) == call(&verdict));
        let place = place.unwrap_or_else(|| {
            cases.push_back(Self {
                verdict,
                age: 0,
                answers: BTreeMap::new(),
                inquirers: Vec::new(),
            });
            cases.len() - 1
        });
        &mut cases[place]
    }

    fn needs_answers(&self) -> bool {
        matches!(self.verdict.cause, Cause::Mismatch(_) | Cause::Stalled { .. })
    }

    fn decide(self) -> Verdict {
        let Self { mut verdict, answers, .. } = self;
        let call = verdict.from_call;
        match &mut verdict.cause {
            Cause::Mismatch(sides) => {
                let answers =
                    answers.iter().filter_map(|(&rank, status)| Some((rank, status.slept_in?)));
                sides.extend(answers.filter(|(_, signature)| signature.number == call));
                sides.sort();
                sides.dedup_by_key(|side| side.0);
            }
            Cause::Stalled { present, .. } => {
                present.extend(
                    answers
                        .iter()
                        .filter(|(_, status)| status.entered > call)
                        .map(|(rank, _)| rank),
                );
            }
            _ => {}
        }
        verdict
    }
}

#[derive(Clone, Copy, Default)]
struct Follower {
    attached: bool,
    /// Whether it has repeated all that it knew, so that its farewell could not be missed.
    has_reported: bool,
    silence: u32,
}

pub(super) struct Hub {
    pace: Pace,
    /// Ticks in office. Followers may come before this rank has noticed that it is the hub.
    office: Option<u32>,
    ticks: u32,
    followers: Vec<Follower>,
    facts: Facts,
    cases: VecDeque<Case>,
    inquiries: VecDeque<Case>,
    /// For each context, the latest call that a rank was seen to sleep in, and how long ago.
    sightings: HashMap<ContextId, (Rank, Signature, u32)>,
}

impl Hub {
    pub fn new(world_size: usize, pace: Pace) -> Self {
        Self {
            pace,
            office: None,
            ticks: 0,
            followers: vec![Follower::default(); world_size],
            facts: Facts::new(world_size),
            cases: VecDeque::new(),
            inquiries: VecDeque::new(),
            sightings: HashMap::with_capacity(1),
        }
    }

    pub fn is_calm(&self) -> bool {
        let is_well = |(rank, follower): (usize, &Follower)| {
            follower.attached && follower.silence <= 2 * self.pace.beat
                || self.facts.is_gone(Rank(rank))
        };
        let has_cases = self.cases.len() + self.inquiries.len() > 0;
        !has_cases && (self.office.is_none() || self.followers.iter().enumerate().all(is_well))
    }

    pub fn take_office(&mut self, me: Rank, known: &Facts, said: &mut Said) {
        self.office = Some(0);
        self.followers[me.0].attached = true;
        said.extend(self.facts.all().map(|fact| Output::Order(me, Order::Fact(fact))));
        known.all().for_each(|fact| self.settle(fact, said));
        // A rank that the others have given up was just dismissed, but must still hear itself.
        self.followers[me.0].attached = true;
        if me.0 > 0 {
            self.probe(said);
        }
    }

    /// `known` is what this rank's member knows, which is more while the hub is not in office.
    pub fn attach(&mut self, rank: Rank, known: &Facts, said: &mut Said) {
        let loss = self.facts.loss(rank).or(known.loss(rank));
        let facts = self.facts.all().chain(loss.map(|loss| Fact::Gone(rank, loss)));
        said.extend(
            facts.map(Order::Fact).chain([Order::Beat]).map(|order| Output::Order(rank, order)),
        );
        match loss {
            Some(_) => said.push_back(Output::Dismiss(rank)),
            None => self.followers[rank.0] = Follower { attached: true, ..Follower::default() },
        }
    }

    /// A rank that was cut off from the real hub may have come here before the news of that did.
    pub fn turn_out(&mut self, rank: Rank, known: &Facts, said: &mut Said) {
        if let Some(loss) = known.loss(rank).filter(|_| self.followers[rank.0].attached) {
            self.settle(Fact::Gone(rank, loss), said);
        }
    }

    pub fn follower_closed(&mut self, rank: Rank, said: &mut Said) {
        let loss = if self.followers[rank.0].has_reported { Loss::Died } else { Loss::Closed };
        self.settle(Fact::Gone(rank, loss), said);
        self.decide_cases(said);
    }

    pub fn hear(&mut self, from: Rank, report: Report, said: &mut Said) {
        if !self.followers[from.0].attached {
            return;
        }
        self.followers[from.0].silence = 0;
        match report {
            Report::Beat => self.followers[from.0].has_reported = true,
            Report::Inquire(stall) => self.open_inquiry(from, stall),
            Report::Fact(fact) => self.settle(fact, said),
            Report::Propose(verdict) => self.open_case(verdict),
            Report::Status(context, status) => self.compare(from, context, status),
        }
        self.decide_cases(said);
    }

    pub fn tick(&mut self, said: &mut Said) {
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(self.pace.beat) {
            self.broadcast(&Order::Beat, said);
        }
        self.sightings.retain(|_, (.., age)| {
            *age += 1;
            *age <= 30
        });
        let mut asked = Vec::new();
        for case in self.cases.iter_mut().chain(&mut self.inquiries) {
            case.age += 1;
            asked.extend(
                (case.age == ASK_AT && case.needs_answers()).then_some(case.verdict.context),
            );
        }
        asked.into_iter().for_each(|context| self.broadcast(&Order::Ask(context), said));
        while self.inquiries.front().is_some_and(|inquiry| inquiry.age >= DECIDE_AT)
            && let Some(mut inquiry) = self.inquiries.pop_front()
        {
            let (inquirers, roll) = (std::mem::take(&mut inquiry.inquirers), inquiry.decide());
            said.extend(
                inquirers.into_iter().map(|to| Output::Order(to, Order::Roll(roll.clone()))),
            );
        }
        if let Some(ticks) = &mut self.office {
            *ticks = ticks.wrapping_add(1);
            if *ticks % 10 == 1 {
                self.probe(said);
            }
            self.count_silence(said);
        }
        self.decide_cases(said);
    }

    /// Ranks that have exited will never come to this hub, and would otherwise only fall silent.
    fn probe(&self, said: &mut Said) {
        let absent = |&rank: &Rank| !self.followers[rank.0].attached && !self.facts.is_gone(rank);
        said.extend((0..self.followers.len()).map(Rank).filter(absent).map(Output::Probe));
    }

    fn count_silence(&mut self, said: &mut Said) {
        for rank in (0..self.followers.len()).map(Rank) {
            let follower = &mut self.followers[rank.0];
            follower.silence = follower.silence.saturating_add(1);
            if follower.silence > self.pace.patience {
                self.settle(Fact::Gone(rank, Loss::Silent), said);
            }
        }
    }

    /// Ranks in different calls may never meet each other's frames, but their heartbeats meet here.
    fn compare(&mut self, from: Rank, context: ContextId, status: Status) {
        for case in self
            .cases
            .iter_mut()
            .chain(&mut self.inquiries)
            .filter(|case| case.verdict.context == context)
        {
            case.answers.insert(from, status);
        }
        let Some(theirs) = status.slept_in else { return };
        match self.sightings.get(&context) {
            Some(&(rank, seen, _)) if seen.number == theirs.number && seen != theirs => {
                let cause = Cause::Mismatch(vec![(rank, seen), (from, theirs)]);
                self.open_case(Verdict { context, from_call: seen.number, cause });
            }
            Some((_, seen, _)) if seen.number > theirs.number => {}
            _ => drop(self.sightings.insert(context, (from, theirs, 0))),
        }
    }

    fn open_case(&mut self, verdict: Verdict) {
        if !self.facts.covers(&verdict) {
            Case::find_or_open(&mut self.cases, verdict);
        }
    }

    fn open_inquiry(&mut self, from: Rank, stall: Verdict) {
        Case::find_or_open(&mut self.inquiries, stall).inquirers.push(from);
    }

    /// A new hub first waits for its followers. They may know an earlier cause, and one that came
    /// after this rank had failed and exited would blame that exit.
    fn decide_cases(&mut self, said: &mut Said) {
        let accounted = |hub: &Self| {
            hub.followers
                .iter()
                .enumerate()
                .all(|(rank, f)| f.has_reported || hub.facts.is_gone(Rank(rank)))
        };
        while let Some(case) = self.cases.front()
            && (case.age >= DECIDE_AT || !case.needs_answers() && accounted(self))
            && let Some(case) = self.cases.pop_front()
        {
            self.settle(Fact::Failed(case.decide()), said);
        }
    }

    fn settle(&mut self, fact: Fact, said: &mut Said) {
        if self.facts.add(&fact) {
            self.broadcast(&Order::Fact(fact.clone()), said);
            if let Fact::Gone(rank, _) = fact {
                self.followers[rank.0].attached = false;
                said.push_back(Output::Dismiss(rank));
            }
        }
    }

    fn broadcast(&self, order: &Order, said: &mut Said) {
        let attached = (0..self.followers.len()).filter(|&rank| self.followers[rank].attached);
        said.extend(attached.map(|rank| Output::Order(Rank(rank), order.clone())));
    }
}
