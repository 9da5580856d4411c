//! A job's protocols joined by ordered connections, which a seed drains in any order.

use super::{Input, Output, Protocol, TICK};
use crate::{
    control::has_quorum,
    control::message::{AbortRecord, Cause, Status},
    op::Signature,
    topology::{ContextId, ProcessId},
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
    leader: ProcessId,
    followers: BTreeSet<ProcessId>,
    /// In the order of hearing.
    aborts: Vec<AbortRecord>,
    gone: BTreeSet<ProcessId>,
}

pub(super) struct Cluster {
    seed: u64,
    pub rng: Rng,
    processes: Vec<Process>,
    /// By sender and receiver.
    wires: BTreeMap<(ProcessId, ProcessId), VecDeque<Input>>,
    /// Wires that deliver nothing.
    cuts: BTreeSet<(ProcessId, ProcessId)>,
    pub exit_on_failure: bool,
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(2..9);
        let status = Status { entered: 1, slept_in: None };
        let process = |id| Process {
            protocol: Protocol::new(ProcessId(id), size, TICK * PEER_TIMEOUT_TICKS, &status),
            health: Health::Well,
            status,
            leader: ProcessId(0),
            followers: BTreeSet::new(),
            aborts: Vec::new(),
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
        for id in (0..size).map(ProcessId) {
            cluster.give(id, Input::Open(ContextId::WORLD, (0..size).map(ProcessId).collect()));
        }
        cluster
    }

    pub fn size(&self) -> usize {
        self.processes.len()
    }

    pub fn any_process(&mut self) -> ProcessId {
        ProcessId(self.rng.usize(..self.processes.len()))
    }

    /// What each rank that was not struck down has been told.
    pub fn aborts(&self) -> impl Iterator<Item = &[AbortRecord]> {
        let spared =
            self.processes.iter().filter(|p| matches!(p.health, Health::Well | Health::Left));
        spared.map(|process| &process.aborts[..])
    }

    /// The first cause that each of them was told.
    pub fn causes(&self) -> impl Iterator<Item = Option<&Cause>> {
        self.aborts().map(|heard| heard.first().map(|record| &record.cause))
    }

    pub fn propose(&mut self, id: ProcessId, record: AbortRecord) {
        self.give(id, Input::Propose(record));
    }

    /// Loses what `rank` has in flight to some of the others, though never to all.
    pub fn lose_some_messages_from(&mut self, id: ProcessId) {
        let others: Vec<_> = (0..self.size()).map(ProcessId).filter(|&to| to != id).collect();
        let spared = self.rng.choice(others);
        self.wires.retain(|&(from, to), _| from != id || Some(to) == spared || self.rng.bool());
    }

    pub fn sleep_in(&mut self, id: ProcessId, call: Signature) {
        self.processes[id.0].status = Status { entered: call.number + 1, slept_in: Some(call) };
    }

    pub fn freeze(&mut self, id: ProcessId) {
        self.processes[id.0].health = Health::Frozen;
    }

    pub fn kill(&mut self, id: ProcessId) {
        self.end(id, Health::Killed);
    }

    pub fn cut(&mut self, a: ProcessId, b: ProcessId) {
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
    pub fn shrinks(&self) -> BTreeMap<ProcessId, Option<Vec<ProcessId>>> {
        let all: Vec<_> = (0..self.size()).map(ProcessId).collect();
        let shrink = |me: ProcessId| {
            let those = |are: &dyn Fn(ProcessId) -> bool| {
                all.iter().copied().filter(|&r| are(r)).collect::<Vec<_>>()
            };
            let survivors = those(&|id| !self.processes[me.0].gone.contains(&id));
            let exited = those(&|id| self.is_dead(id) && !self.cuts.contains(&(me, id)));
            (survivors.contains(&me) && has_quorum(&all, &survivors, &exited)).then_some(survivors)
        };
        all.iter()
            .filter(|id| self.processes[id.0].health == Health::Well)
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
        (0..self.size()).for_each(|id| self.give(ProcessId(id), Input::Tick));
    }

    fn is_dead(&self, id: ProcessId) -> bool {
        matches!(self.processes[id.0].health, Health::Killed | Health::Left)
    }

    fn end(&mut self, id: ProcessId, health: Health) {
        let process = &mut self.processes[id.0];
        process.health = health;
        let leader = process.leader;
        let followers = std::mem::take(&mut process.followers);
        followers.into_iter().for_each(|follower| self.post(id, follower, Input::LeaderClosed(id)));
        self.post(id, leader, Input::FollowerClosed(id));
    }

    fn post(&mut self, from: ProcessId, to: ProcessId, input: Input) {
        if from != to {
            self.wires.entry((from, to)).or_default().push_back(input);
        }
    }

    fn deliver_one(&mut self) -> bool {
        let heard = |&(from, to): &(ProcessId, ProcessId)| {
            self.processes[to.0].health != Health::Frozen && !self.cuts.contains(&(from, to))
        };
        let busy = self.wires.iter_mut().filter(|(ends, wire)| !wire.is_empty() && heard(ends));
        let Some((&(from, to), wire)) = self.rng.choice(busy.collect::<Vec<_>>()) else {
            return false;
        };
        let input = wire.pop_front().unwrap();
        if let Input::Followed(_) = input {
            if self.is_dead(to) {
                self.post(to, from, Input::LeaderClosed(to));
            } else {
                self.processes[to.0].followers.insert(from);
            }
        }
        self.give(to, input);
        true
    }

    fn give(&mut self, me: ProcessId, input: Input) {
        let process = &mut self.processes[me.0];
        if process.health != Health::Well {
            return;
        }
        process.protocol.handle(input, &process.status);
        while let Some(output) = self.processes[me.0].protocol.next_output() {
            let process = &mut self.processes[me.0];
            match output {
                Output::Follow(leader) => {
                    let old = std::mem::replace(&mut process.leader, leader);
                    if old != leader {
                        self.post(me, old, Input::FollowerClosed(me));
                    }
                    self.post(me, leader, Input::Followed(me));
                }
                Output::Report(report) => {
                    let leader = process.leader;
                    self.post(me, leader, Input::Report(me, report));
                }
                Output::Directive(to, directive) => {
                    self.post(me, to, Input::Directive(me, directive))
                }
                Output::Dismiss(id) if process.followers.remove(&id) => {
                    self.post(me, id, Input::LeaderClosed(me));
                }
                Output::Probe(id) if self.is_dead(id) => {
                    self.post(id, me, Input::FollowerClosed(id));
                }
                Output::Gone(id) => drop(self.processes[me.0].gone.insert(id)),
                // Every rank's next call needs every other.
                Output::Departed { context, process: id, from_call, loss, .. } => {
                    let record = AbortRecord { context, from_call, cause: Cause::Lost(id, loss) };
                    let process = &mut self.processes[me.0];
                    process.protocol.handle(Input::Propose(record), &process.status);
                }
                Output::Failed(record) => {
                    self.processes[me.0].aborts.push(record);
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
        let ranks: Vec<_> = self.processes.iter().map(|p| (p.health, &p.aborts)).collect();
        write!(f, "seed {}: {ranks:?}", self.seed)
    }
}
