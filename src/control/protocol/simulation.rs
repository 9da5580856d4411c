//! A job's protocols joined by ordered connections, which a seed drains in any order. Its ranks can
//! go through the real [`Shrink`], finish their work, and exit.

use super::{Input, Output, Protocol, TICK};
use crate::{
    control::{
        message::{AbortRecord, Cause, Directive, Loss, Report, Status},
        shrink::{Fate, Shrink, ShrinkStep},
    },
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
    /// It has exited by itself.
    Left,
}

/// What a rank's program is doing.
#[derive(Debug, PartialEq)]
pub(super) enum Program {
    Working,
    Shrinking,
    Meeting(Vec<usize>),
    GoneOn,
    Refused,
}

struct Process {
    protocol: Protocol,
    health: Health,
    missed_ticks: u32,
    status: Status,
    leader: ProcessId,
    /// The number of its connection with each other process.
    connections: BTreeMap<ProcessId, u64>,
    /// Those that it is calling or probing.
    calls: BTreeSet<ProcessId>,
    /// In the order of hearing.
    aborts: Vec<AbortRecord>,
    fates: Vec<Fate>,
    /// What others have announced as they left a context.
    announcements: BTreeMap<(ContextId, ProcessId), u64>,
    /// The members of its latest context.
    job: Vec<usize>,
    shrink: Shrink,
    program: Program,
}

/// The numbers are those of connections.
enum Packet {
    Follow,
    Welcome(u64),
    Ping,
    Pong,
    GivenUp,
    Refused,
    Closed(u64),
    Report(u64, Report),
    Directive(u64, Directive),
}

pub(super) struct Cluster {
    seed: u64,
    pub rng: Rng,
    processes: Vec<Process>,
    /// By sender and receiver.
    wires: BTreeMap<(ProcessId, ProcessId), VecDeque<Packet>>,
    /// Wires that deliver nothing.
    cuts: BTreeSet<(ProcessId, ProcessId)>,
    connections: u64,
    pub exit_on_failure: bool,
    pub shrink_on_failure: bool,
    /// Whether ranks exit soon after their shrink.
    pub exit_after_shrink: bool,
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(2..9);
        Self::of_size(seed, rng, size)
    }

    pub fn of_size(seed: u64, rng: Rng, size: usize) -> Self {
        let status = Status { entered: 1, slept_in: None };
        let process = |id| Process {
            protocol: Protocol::new(ProcessId(id), size, TICK * PEER_TIMEOUT_TICKS, &status),
            health: Health::Well,
            missed_ticks: 0,
            status,
            leader: ProcessId(0),
            connections: BTreeMap::new(),
            calls: BTreeSet::new(),
            aborts: Vec::new(),
            fates: vec![Fate::Live; size],
            announcements: BTreeMap::new(),
            job: (0..size).collect(),
            shrink: Shrink::default(),
            program: Program::Working,
        };
        let mut cluster = Self {
            seed,
            rng,
            processes: (0..size).map(process).collect(),
            wires: BTreeMap::new(),
            cuts: BTreeSet::new(),
            connections: 0,
            exit_on_failure: false,
            shrink_on_failure: false,
            exit_after_shrink: false,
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

    fn spared(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|p| matches!(p.health, Health::Well | Health::Left))
    }

    /// What each rank that was not struck down has been told.
    pub fn aborts(&self) -> impl Iterator<Item = &[AbortRecord]> {
        self.spared().map(|process| &process.aborts[..])
    }

    /// The first cause that each of them was told.
    pub fn causes(&self) -> impl Iterator<Item = Option<&Cause>> {
        self.aborts().map(|heard| heard.first().map(|record| &record.cause))
    }

    /// What each of them is doing.
    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        self.spared().map(|process| &process.program)
    }

    /// By process, the members of the last context in which it has worked.
    pub fn jobs(&self) -> Vec<&[usize]> {
        self.processes.iter().map(|process| &process.job[..]).collect()
    }

    /// By process, as this one knows them.
    pub fn fates(&self, id: ProcessId) -> &[Fate] {
        &self.processes[id.0].fates
    }

    pub fn open(&mut self, id: ProcessId, context: ContextId, members: &[ProcessId]) {
        self.give(id, Input::Open(context, members.into()));
    }

    /// As `Membership::announce`.
    pub fn announce(&mut self, id: ProcessId, context: ContextId, word: u64) {
        let entered = std::mem::replace(&mut self.processes[id.0].status.entered, word);
        self.give(id, Input::Close(context, Vec::new()));
        self.processes[id.0].status.entered = entered;
    }

    pub fn announcement(&self, id: ProcessId, context: ContextId, by: ProcessId) -> Option<u64> {
        self.processes[id.0].announcements.get(&(context, by)).copied()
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
        if !self.is_dead(id) {
            self.processes[id.0].health = Health::Frozen;
        }
    }

    pub fn kill(&mut self, id: ProcessId) {
        self.end(id, Health::Killed);
    }

    pub fn cut(&mut self, a: ProcessId, b: ProcessId) {
        self.cuts.extend([(a, b), (b, a)]);
    }

    /// Resets all of a process's connections. Each loses the end of what it has in flight.
    pub fn reset(&mut self, id: ProcessId) {
        for (peer, number) in self.processes[id.0].connections.clone() {
            for (from, to) in [(id, peer), (peer, id)] {
                let wire = self.wires.entry((from, to)).or_default();
                let place = self.rng.usize(..=wire.len());
                wire.insert(place, Packet::Closed(number));
            }
        }
    }

    /// Ends every cut and every freeze.
    pub fn mend(&mut self) {
        self.cuts.clear();
        for id in (0..self.size()).map(ProcessId) {
            let process = &mut self.processes[id.0];
            if process.health == Health::Frozen {
                process.health = Health::Well;
                let missed = std::mem::take(&mut process.missed_ticks);
                self.give(id, Input::Suspended(missed));
            }
        }
    }

    /// Each rank reports those that it should still reach and cannot, as its links would find.
    pub fn test_the_ways(&mut self) {
        let mut cuts: Vec<_> = self.cuts.iter().copied().collect();
        self.rng.shuffle(&mut cuts);
        for (from, to) in cuts {
            self.accuse(from, to);
            (0..self.rng.usize(..4)).for_each(|_| _ = self.deliver_one());
        }
    }

    pub fn accuse(&mut self, from: ProcessId, to: ProcessId) {
        let fates = &self.processes[from.0].fates;
        if from != to && fates[from.0] == Fate::Live && fates[to.0] == Fate::Live {
            self.give(from, Input::Accuse(to, Loss::CutOff(from)));
        }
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
        for id in (0..self.size()).map(ProcessId) {
            let process = &mut self.processes[id.0];
            process.missed_ticks += u32::from(process.health == Health::Frozen);
            self.give(id, Input::Tick);
            if self.processes[id.0].health == Health::Well {
                self.run_program(id);
            }
        }
    }

    fn run_program(&mut self, me: ProcessId) {
        let Process { program, job, fates, shrink, aborts, .. } = &mut self.processes[me.0];
        let has_loss = |ranks: &[usize]| ranks.iter().any(|&rank| fates[rank] != Fate::Live);
        match program {
            Program::Working if self.shrink_on_failure && !aborts.is_empty() => {
                *program = Program::Shrinking;
            }
            Program::GoneOn if has_loss(job) => *program = Program::Shrinking,
            Program::Meeting(ranks) if has_loss(ranks) => *program = Program::Shrinking,
            Program::Shrinking => {
                let rank = job.partition_point(|&member| member < me.0);
                match shrink.step(rank, &Vec::from_iter(job.iter().map(|&member| fates[member]))) {
                    ShrinkStep::Meet(ranks) => {
                        *program = Program::Meeting(ranks.iter().map(|&rank| job[rank]).collect());
                    }
                    ShrinkStep::GivenUp | ShrinkStep::Outnumbered(_) => *program = Program::Refused,
                    ShrinkStep::AwaitLease | ShrinkStep::AwaitNews => {}
                }
            }
            Program::Meeting(ranks) => {
                let ranks = ranks.clone();
                // Each rank ends its barrier by itself, once every other has entered it.
                let has_come = |&rank: &usize| {
                    let Process { program, job, .. } = &self.processes[rank];
                    (*job == ranks || *program == Program::Meeting(ranks.clone()))
                        && !self.cuts.contains(&(me, ProcessId(rank)))
                };
                if ranks.iter().all(has_come) {
                    let process = &mut self.processes[me.0];
                    process.job = ranks;
                    process.shrink = Shrink::default();
                    process.program = Program::GoneOn;
                }
            }
            Program::GoneOn | Program::Refused if self.exit_after_shrink && self.rng.bool() => {
                self.end(me, Health::Left);
            }
            _ => {}
        }
    }

    fn is_dead(&self, id: ProcessId) -> bool {
        matches!(self.processes[id.0].health, Health::Killed | Health::Left)
    }

    fn end(&mut self, id: ProcessId, health: Health) {
        self.processes[id.0].health = health;
        (0..self.size()).for_each(|peer| self.close(id, ProcessId(peer)));
    }

    fn close(&mut self, me: ProcessId, peer: ProcessId) {
        self.processes[me.0].calls.remove(&peer);
        if let Some(number) = self.processes[me.0].connections.remove(&peer) {
            self.post(me, peer, Packet::Closed(number));
        }
    }

    fn call(&mut self, me: ProcessId, peer: ProcessId, packet: Packet) {
        if me != peer && self.processes[me.0].calls.insert(peer) {
            self.post(me, peer, packet);
        }
    }

    fn post(&mut self, from: ProcessId, to: ProcessId, packet: Packet) {
        self.wires.entry((from, to)).or_default().push_back(packet);
    }

    fn deliver_one(&mut self) -> bool {
        let heard = |&(from, to): &(ProcessId, ProcessId)| {
            self.processes[to.0].health != Health::Frozen && !self.cuts.contains(&(from, to))
        };
        let busy = self.wires.iter_mut().filter(|(ends, wire)| !wire.is_empty() && heard(ends));
        let Some((&(from, to), wire)) = self.rng.choice(busy.collect::<Vec<_>>()) else {
            return false;
        };
        let packet = wire.pop_front().unwrap();
        if !self.is_dead(to) {
            self.receive(to, from, packet);
        } else if let Packet::Follow | Packet::Ping = packet {
            self.post(to, from, Packet::Refused);
        } else if let Packet::Welcome(number) = packet {
            self.post(to, from, Packet::Closed(number));
        }
        true
    }

    /// Plays the part of the control connections.
    fn receive(&mut self, me: ProcessId, from: ProcessId, packet: Packet) {
        let process = &mut self.processes[me.0];
        let is_leader = from == process.leader;
        let current = process.connections.get(&from).copied();
        let is_answer =
            matches!(packet, Packet::Welcome(_) | Packet::Pong | Packet::GivenUp | Packet::Refused);
        if is_answer && !process.calls.remove(&from) {
            if let Packet::Welcome(number) = packet {
                self.post(me, from, Packet::Closed(number));
            }
            return;
        }
        match packet {
            Packet::Follow => {
                self.connections += 1;
                process.calls.remove(&from);
                process.connections.insert(from, self.connections);
                self.post(me, from, Packet::Welcome(self.connections));
                self.give(me, Input::Followed(from));
            }
            Packet::Welcome(number) => {
                process.connections.insert(from, number);
                self.give(me, Input::Following(from));
            }
            Packet::Ping if process.fates[from.0] == Fate::Live => {
                self.post(me, from, Packet::Pong)
            }
            Packet::Ping => self.post(me, from, Packet::GivenUp),
            Packet::GivenUp => self.give(me, Input::FollowerVanished(from)),
            Packet::Refused if is_leader => self.give(me, Input::LeaderEnded(from)),
            Packet::Refused => self.give(me, Input::FollowerEnded(from)),
            Packet::Closed(number) if current == Some(number) => {
                process.connections.remove(&from);
                if is_leader {
                    self.call(me, from, Packet::Follow);
                } else {
                    self.give(me, Input::Disconnected(from));
                }
            }
            Packet::Report(number, report) if current == Some(number) => {
                self.give(me, Input::Report(from, report))
            }
            Packet::Directive(number, directive) if current == Some(number) => {
                self.give(me, Input::Directive(from, directive))
            }
            _ => {}
        }
    }

    fn give(&mut self, me: ProcessId, input: Input) {
        let process = &mut self.processes[me.0];
        if process.health != Health::Well {
            return;
        }
        process.protocol.handle(input, &process.status);
        while let Some(output) = self.processes[me.0].protocol.next_output() {
            let process = &mut self.processes[me.0];
            let leader = process.leader;
            match output {
                Output::Follow(next) => {
                    process.leader = next;
                    self.close(me, leader);
                    self.call(me, next, Packet::Follow);
                }
                Output::Reconnect => self.call(me, leader, Packet::Follow),
                Output::Report(report) => {
                    if let Some(&number) = process.connections.get(&leader) {
                        self.post(me, leader, Packet::Report(number, report));
                    }
                }
                Output::Directive(to, directive) => {
                    if let Some(&number) = process.connections.get(&to) {
                        self.post(me, to, Packet::Directive(number, directive));
                    }
                }
                Output::Dismiss(id) => self.close(me, id),
                Output::Probe(id) => self.call(me, id, Packet::Ping),
                Output::Gone(id, fate) => process.fates[id.0] = fate,
                Output::Departed { context, process: id, from_call, loss: Loss::Left, .. } => {
                    process.announcements.insert((context, id), from_call);
                }
                // Every rank's next call needs every other.
                Output::Departed { context, process: id, from_call, loss, .. } => {
                    let record = AbortRecord { context, from_call, cause: Cause::Lost(id, loss) };
                    process.protocol.handle(Input::Propose(record), &process.status);
                }
                Output::Failed(record) => {
                    process.aborts.push(record);
                    if self.exit_on_failure {
                        return self.end(me, Health::Left);
                    }
                }
                Output::CallBack(..) | Output::Roll(_) => {}
            }
        }
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "seed {}:", self.seed)?;
        for Process { health, program, job, fates, aborts, .. } in &self.processes {
            writeln!(f, "{health:?}, {program:?} in {job:?}, {fates:?}, {aborts:?}")?;
        }
        Ok(())
    }
}
