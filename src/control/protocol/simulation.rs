//! A job's protocols joined by ordered connections, which a seed drains in any order.

use super::{Input, Output, Protocol, TICK};
use crate::{
    collectives::Signature,
    control::has_quorum,
    control::message::{Cause, ContextId, Status, Verdict},
    topology::Rank,
};
use fastrand::Rng;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
};

pub(super) const PEER_TIMEOUT_TICKS: u32 = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Health {
    Well,
    Frozen,
    Killed,
    /// It heard of a failure, and exited.
    Left,
}

struct Process {
    protocol: Protocol,
    health: Health,
    status: Status,
    hub: Rank,
    followers: BTreeSet<Rank>,
    /// In the order of hearing.
    verdicts: Vec<Verdict>,
    gone: BTreeSet<Rank>,
}

pub(super) struct Cluster {
    seed: u64,
    pub rng: Rng,
    processes: Vec<Process>,
    /// By sender and receiver.
    wires: BTreeMap<(Rank, Rank), VecDeque<Input>>,
    /// Wires that deliver nothing.
    cuts: BTreeSet<(Rank, Rank)>,
    pub exit_on_failure: bool,
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (size, status) = (rng.usize(2..9), Status { entered: 1, slept_in: None });
        let process = |rank| Process {
            protocol: Protocol::new(Rank(rank), size, TICK * PEER_TIMEOUT_TICKS, &status),
            health: Health::Well,
            status,
            hub: Rank(0),
            followers: BTreeSet::new(),
            verdicts: Vec::new(),
            gone: BTreeSet::new(),
        };
        let processes = (0..size).map(process).collect();
        let mut cluster = Self {
            seed,
            rng,
            processes,
            wires: BTreeMap::new(),
            cuts: BTreeSet::new(),
            exit_on_failure: false,
        };
        for rank in (0..size).map(Rank) {
            cluster.give(rank, Input::Open(ContextId::WORLD, (0..size).map(Rank).collect()));
        }
        cluster
    }

    pub fn size(&self) -> usize {
        self.processes.len()
    }

    pub fn any_rank(&mut self) -> Rank {
        Rank(self.rng.usize(..self.processes.len()))
    }

    /// What each rank that was not struck down has been told.
    pub fn verdicts(&self) -> impl Iterator<Item = &[Verdict]> {
        let spared =
            self.processes.iter().filter(|p| matches!(p.health, Health::Well | Health::Left));
        spared.map(|process| &process.verdicts[..])
    }

    /// The first cause that each of them was told.
    pub fn causes(&self) -> impl Iterator<Item = Option<&Cause>> {
        self.verdicts().map(|heard| heard.first().map(|verdict| &verdict.cause))
    }

    pub fn propose(&mut self, rank: Rank, verdict: Verdict) {
        self.give(rank, Input::Propose(verdict));
    }

    /// Loses what `rank` has in flight to some of the others, though never to all.
    pub fn lose_some_messages_from(&mut self, rank: Rank) {
        let others: Vec<_> = (0..self.size()).map(Rank).filter(|&to| to != rank).collect();
        let spared = self.rng.choice(others);
        self.wires.retain(|&(from, to), _| from != rank || Some(to) == spared || self.rng.bool());
    }

    pub fn sleep_in(&mut self, rank: Rank, call: Signature) {
        self.processes[rank.0].status = Status { entered: call.number + 1, slept_in: Some(call) };
    }

    pub fn freeze(&mut self, rank: Rank) {
        self.processes[rank.0].health = Health::Frozen;
    }

    pub fn kill(&mut self, rank: Rank) {
        self.end(rank, Health::Killed);
    }

    pub fn cut(&mut self, a: Rank, b: Rank) {
        self.cuts.extend([(a, b), (b, a)]);
    }

    /// Each rank reports those that it should still reach and cannot, as its calls would find.
    pub fn test_the_ways(&mut self) {
        let mut cuts: Vec<_> = self.cuts.iter().copied().collect();
        self.rng.shuffle(&mut cuts);
        for (from, to) in cuts {
            if !self.processes[from.0].gone.iter().any(|&gone| gone == to || gone == from) {
                self.give(from, Input::Accuse(to));
            }
            (0..self.rng.usize(..4)).for_each(|_| _ = self.deliver_one());
        }
    }

    /// For each rank that is well, whom its `shrink` would wait for, or `None` if that is refused.
    pub fn shrinks(&self) -> BTreeMap<Rank, Option<Vec<Rank>>> {
        let all: Vec<_> = (0..self.size()).map(Rank).collect();
        let shrink = |me: Rank| {
            let those = |are: &dyn Fn(Rank) -> bool| {
                all.iter().copied().filter(|&r| are(r)).collect::<Vec<_>>()
            };
            let survivors = those(&|rank| !self.processes[me.0].gone.contains(&rank));
            let exited = those(&|rank| self.is_dead(rank) && !self.cuts.contains(&(me, rank)));
            (survivors.contains(&me) && has_quorum(&all, &survivors, &exited)).then_some(survivors)
        };
        all.iter()
            .filter(|rank| self.processes[rank.0].health == Health::Well)
            .map(|&me| (me, shrink(me)))
            .collect()
    }

    /// Stops at any message.
    pub fn run_a_while(&mut self) {
        let ticks = self.rng.u32(..3) * self.rng.u32(..20);
        self.run_ticks(ticks);
        self.tick();
        (0..self.rng.usize(..12)).for_each(|_| _ = self.deliver_one());
    }

    /// A message takes less than a tick.
    pub fn run_ticks(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.tick();
            while self.deliver_one() {}
        }
    }

    fn tick(&mut self) {
        (0..self.size()).for_each(|rank| self.give(Rank(rank), Input::Tick));
    }

    fn is_dead(&self, rank: Rank) -> bool {
        matches!(self.processes[rank.0].health, Health::Killed | Health::Left)
    }

    fn end(&mut self, rank: Rank, health: Health) {
        let process = &mut self.processes[rank.0];
        process.health = health;
        let (hub, followers) = (process.hub, std::mem::take(&mut process.followers));
        followers
            .into_iter()
            .for_each(|follower| self.post(rank, follower, Input::HubClosed(rank)));
        self.post(rank, hub, Input::FollowerClosed(rank));
    }

    fn post(&mut self, from: Rank, to: Rank, input: Input) {
        if from != to {
            self.wires.entry((from, to)).or_default().push_back(input);
        }
    }

    fn deliver_one(&mut self) -> bool {
        let heard = |&(from, to): &(Rank, Rank)| {
            self.processes[to.0].health != Health::Frozen && !self.cuts.contains(&(from, to))
        };
        let busy = self.wires.iter_mut().filter(|(ends, wire)| !wire.is_empty() && heard(ends));
        let Some((&(from, to), wire)) = self.rng.choice(busy.collect::<Vec<_>>()) else {
            return false;
        };
        let input = wire.pop_front().unwrap();
        if let Input::Followed(_) = input {
            match self.is_dead(to) {
                true => self.post(to, from, Input::HubClosed(to)),
                false => drop(self.processes[to.0].followers.insert(from)),
            }
        }
        self.give(to, input);
        true
    }

    fn give(&mut self, me: Rank, input: Input) {
        let process = &mut self.processes[me.0];
        if process.health != Health::Well {
            return;
        }
        process.protocol.handle(input, &process.status);
        while let Some(output) = self.processes[me.0].protocol.next_output() {
            let process = &mut self.processes[me.0];
            match output {
                Output::Follow(hub) => {
                    let old = std::mem::replace(&mut process.hub, hub);
                    if old != hub {
                        self.post(me, old, Input::FollowerClosed(me));
                    }
                    self.post(me, hub, Input::Followed(me));
                }
                Output::Report(report) => {
                    let hub = process.hub;
                    self.post(me, hub, Input::Report(me, report));
                }
                Output::Order(to, order) => self.post(me, to, Input::Order(me, order)),
                Output::Dismiss(rank) if process.followers.remove(&rank) => {
                    self.post(me, rank, Input::HubClosed(me));
                }
                Output::Probe(rank) if self.is_dead(rank) => {
                    self.post(rank, me, Input::FollowerClosed(rank));
                }
                Output::Gone(rank) => drop(self.processes[me.0].gone.insert(rank)),
                // Every rank's next call needs every other.
                Output::Departed { context, rank, from_call, loss } => {
                    let verdict = Verdict { context, from_call, cause: Cause::Lost(rank, loss) };
                    let process = &mut self.processes[me.0];
                    process.protocol.handle(Input::Propose(verdict), &process.status);
                }
                Output::Failed(verdict) => {
                    self.processes[me.0].verdicts.push(verdict);
                    if self.exit_on_failure {
                        return self.end(me, Health::Left);
                    }
                }
                _ => {}
            }
        }
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks: Vec<_> = self.processes.iter().map(|p| (p.health, &p.verdicts)).collect();
        write!(f, "seed {}: {ranks:?}", self.seed)
    }
}
