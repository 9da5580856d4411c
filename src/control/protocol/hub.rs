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
}

impl Case {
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
            sightings: HashMap::with_capacity(1),
        }
    }

    pub fn take_office(&mut self, me: Rank, known: &Facts, said: &mut Said) {
        self.office = Some(0);
        self.followers[me.0].attached = true;
        said.extend(self.facts.all().map(|fact| Output::Order(me, Order::Fact(fact))));
        known.all().for_each(|fact| self.settle(fact, said));
        // A rank that the others have given up was just dismissed, but must still hear itself.
        self.followers[me.0].attached = true;
    }

    pub fn attach(&mut self, rank: Rank, said: &mut Said) {
        said.extend(self.facts.all().map(|fact| Output::Order(rank, Order::Fact(fact))));
        if self.facts.is_gone(rank) {
            return said.push_back(Output::Dismiss(rank));
        }
        self.followers[rank.0] = Follower { attached: true, silence: 0 };
    }

    pub fn follower_closed(&mut self, rank: Rank, said: &mut Said) {
        self.settle(Fact::Gone(rank, Loss::Closed), said);
        self.decide_cases(said);
    }

    pub fn hear(&mut self, from: Rank, report: Report, said: &mut Said) {
        if !self.followers[from.0].attached {
            return;
        }
        self.followers[from.0].silence = 0;
        match report {
            Report::Beat => {}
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
        for index in 0..self.cases.len() {
            let case = &mut self.cases[index];
            case.age += 1;
            if case.age == ASK_AT && case.needs_answers() {
                let ask = Order::Ask(case.verdict.context);
                self.broadcast(&ask, said);
            }
        }
        if let Some(ticks) = &mut self.office {
            *ticks = ticks.wrapping_add(1);
            let probe = *ticks % 10 == 1;
            self.count_silence(probe, said);
        }
        self.decide_cases(said);
    }

    fn count_silence(&mut self, probe: bool, said: &mut Said) {
        for rank in (0..self.followers.len()).map(Rank) {
            if self.facts.is_gone(rank) {
                continue;
            }
            let follower = &mut self.followers[rank.0];
            follower.silence = follower.silence.saturating_add(1);
            if follower.silence > self.pace.patience {
                self.settle(Fact::Gone(rank, Loss::Silent), said);
            } else if probe && !follower.attached {
                said.push_back(Output::Probe(rank));
            }
        }
    }

    /// Ranks in different calls may never meet each other's frames, but their heartbeats meet here.
    fn compare(&mut self, from: Rank, context: ContextId, status: Status) {
        for case in self.cases.iter_mut().filter(|case| case.verdict.context == context) {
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
        let same = |case: &Case| {
            (case.verdict.context, case.verdict.from_call) == (verdict.context, verdict.from_call)
        };
        if !self.facts.covers(&verdict) && !self.cases.iter().any(same) {
            self.cases.push_back(Case { verdict, age: 0, answers: BTreeMap::new() });
        }
    }

    /// A new hub first waits for its followers. They may know an earlier cause, and one that came
    /// after this rank had failed and exited would blame that exit.
    fn decide_cases(&mut self, said: &mut Said) {
        let accounted = |hub: &Self| {
            hub.followers
                .iter()
                .enumerate()
                .all(|(rank, f)| f.attached || hub.facts.is_gone(Rank(rank)))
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
