//! An elastic job in virtual time: it trains, grows and shrinks through kills, freezes and partitions.
//!
//! Each job that it grows into is a [`Cluster`] of real protocols, and its processes decide with the real
//! [`Shrink`], [`Doubt`] and [`applies_step`]. Collectives are modelled: one can end well on a rank once all
//! have entered it, and can fail there once that rank has heard of a loss.

use super::simulation::{Cluster, PEER_TIMEOUT_TICKS};
use crate::{
    control::{Doubt, DoubtStep, Fate, Shrink, ShrinkStep, Verdict, applies_step},
    topology::{ContextId, ProcessId},
};
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};

/// Processes are numbered across all jobs.
type Process = usize;

struct Job {
    cluster: Cluster,
    /// By their numbers in this job.
    processes: Vec<Process>,
}

/// Members that have the same name for a context meet in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Context {
    job: usize,
    members: Vec<Process>,
    /// For a meeting of members in doubt, the larger job that they have voted on.
    ballot: Option<usize>,
}

/// What a rank gives to a collective: its next step if it has the state, and a flag that depends on the call.
type Line = (Option<u64>, bool);

/// The call that a process is in.
#[derive(Debug)]
enum Call {
    AwaitOffer,
    /// The allreduce of a step's gradients.
    Gradients,
    Commit,
    Shrink(Shrink),
    MeetSurvivors(Shrink, Context),
    Roll,
    /// The roll and the transfers that give every member the state.
    Settle,
    /// The rest of these have the larger context.
    Form(Context),
    Vote(Context, bool),
    Doubt(Context, Doubt),
    MeetInDoubt(Context, Doubt, Context),
    Confirm,
    Ended,
}

struct Program {
    call: Call,
    context: Option<Context>,
    step: Option<u64>,
    /// The call that gave it the whole gradients of its step.
    gradients: Option<(Context, u64)>,
    /// How many collectives it has finished in each context.
    calls: BTreeMap<Context, u64>,
    is_frozen: bool,
}

struct World {
    seed: u64,
    rng: Rng,
    jobs: Vec<Job>,
    programs: Vec<Program>,
    cuts: BTreeSet<(Process, Process)>,
    entries: BTreeMap<(Context, u64), BTreeMap<Process, Line>>,
    /// The larger context that a commit has led to.
    growths: BTreeMap<(Context, u64), Option<Context>>,
    /// The gradients that anyone has applied at each step.
    history: BTreeMap<u64, (Context, u64)>,
    doubts_settled: usize,
}

enum Outcome {
    Pending,
    Failed,
    Ended(Vec<Line>),
}

impl World {
    fn new(seed: u64) -> Self {
        let mut world = Self {
            seed,
            rng: Rng::with_seed(seed),
            jobs: Vec::new(),
            programs: Vec::new(),
            cuts: BTreeSet::new(),
            entries: BTreeMap::new(),
            growths: BTreeMap::new(),
            history: BTreeMap::new(),
            doubts_settled: 0,
        };
        let founders: Vec<_> = (0..world.rng.usize(2..6)).map(|_| world.start_process()).collect();
        let context = world.form_job(founders);
        for program in &mut world.programs {
            program.call = Call::Gradients;
            program.context = Some(context.clone());
            program.step = Some(0);
        }
        world
    }

    fn start_process(&mut self) -> Process {
        self.programs.push(Program {
            call: Call::AwaitOffer,
            context: None,
            step: None,
            gradients: None,
            calls: BTreeMap::new(),
            is_frozen: false,
        });
        self.programs.len() - 1
    }

    fn form_job(&mut self, processes: Vec<Process>) -> Context {
        let cluster = Cluster::of_size(self.seed, self.rng.fork(), processes.len());
        self.jobs.push(Job { cluster, processes: processes.clone() });
        for &process in &processes {
            match &self.programs[process] {
                Program { call: Call::Ended, .. } => self.kill(process),
                Program { is_frozen: true, .. } => self.freeze(process),
                _ => {}
            }
        }
        self.cuts.clone().into_iter().for_each(|(one, other)| self.cut(one, other));
        Context { job: self.jobs.len() - 1, members: processes, ballot: None }
    }

    fn id(&self, job: usize, process: Process) -> ProcessId {
        ProcessId(self.jobs[job].processes.iter().position(|&each| each == process).unwrap())
    }

    fn in_each_job(&mut self, process: Process, act: impl Fn(&mut Cluster, ProcessId)) {
        for Job { cluster, processes } in &mut self.jobs {
            if let Some(id) = processes.iter().position(|&each| each == process) {
                act(cluster, ProcessId(id));
            }
        }
    }

    fn kill(&mut self, process: Process) {
        self.programs[process].call = Call::Ended;
        self.in_each_job(process, Cluster::kill);
    }

    fn freeze(&mut self, process: Process) {
        self.programs[process].is_frozen = true;
        self.in_each_job(process, Cluster::freeze);
    }

    fn cut(&mut self, one: Process, other: Process) {
        self.cuts.extend([(one, other), (other, one)]);
        for Job { cluster, processes } in &mut self.jobs {
            let id = |process| processes.iter().position(|&each| each == process).map(ProcessId);
            if let Some((one, other)) = id(one).zip(id(other)) {
                cluster.cut(one, other);
            }
        }
    }

    fn mend(&mut self) {
        self.cuts.clear();
        self.programs.iter_mut().for_each(|program| program.is_frozen = false);
        self.jobs.iter_mut().for_each(|job| job.cluster.mend());
    }

    /// To the others in that job, this looks like an exit.
    fn leave(&mut self, job: usize, process: Process) {
        let id = self.id(job, process);
        self.jobs[job].cluster.kill(id);
    }

    fn fates(&self, me: Process, context: &Context) -> Vec<Fate> {
        let fates = self.jobs[context.job].cluster.fates(self.id(context.job, me));
        context.members.iter().map(|&member| fates[self.id(context.job, member).0]).collect()
    }

    fn collective(&mut self, me: Process, context: &Context, flag: bool) -> Outcome {
        let has_loss = self.fates(me, context).iter().any(|&fate| fate != Fate::Live);
        let program = &mut self.programs[me];
        let number = program.calls.entry(context.clone()).or_default();
        let entries = self.entries.entry((context.clone(), *number)).or_default();
        entries.insert(me, (program.step, flag));
        let is_heard =
            |&member: &Process| entries.contains_key(&member) && !self.cuts.contains(&(me, member));
        if context.members.iter().all(is_heard) && self.rng.bool() {
            *number += 1;
            Outcome::Ended(entries.values().copied().collect())
        } else if has_loss {
            Outcome::Failed
        } else {
            Outcome::Pending
        }
    }

    /// Two jobs would apply different gradients as one step, and so would one job that repeats a step.
    fn apply(&mut self, me: Process) {
        let program = &mut self.programs[me];
        let gradients = program.gradients.take().unwrap();
        let step = program.step.unwrap();
        let first = self.history.entry(step).or_insert(gradients.clone());
        assert_eq!(*first, gradients, "seed {}: step {step} was applied twice", self.seed);
        program.step = Some(step + 1);
    }

    fn run_ticks(&mut self, ticks: u32) {
        for _ in 0..ticks {
            let is_in_use = |job: usize| {
                self.programs.iter().any(|program| {
                    !matches!(program.call, Call::Ended)
                        && program.context.as_ref().is_some_and(|c| c.job <= job)
                })
            };
            for job in Vec::from_iter((0..self.jobs.len()).filter(|&job| is_in_use(job))) {
                self.jobs[job].cluster.run_ticks(1);
            }
            for me in 0..self.programs.len() {
                if !self.programs[me].is_frozen {
                    let call = std::mem::replace(&mut self.programs[me].call, Call::Commit);
                    self.programs[me].call = self.advance(me, call);
                }
            }
        }
    }

    fn end(&mut self, me: Process) -> Call {
        self.kill(me);
        Call::Ended
    }

    fn advance(&mut self, me: Process, call: Call) -> Call {
        let Some(context) = self.programs[me].context.clone() else {
            return self.advance_newcomer(me, call);
        };
        match call {
            Call::Gradients | Call::Commit | Call::Roll | Call::Settle | Call::Confirm => {
                let is_prepared = self.programs[me].gradients.is_some();
                match self.collective(me, &context, is_prepared) {
                    Outcome::Pending => call,
                    Outcome::Ended(lines) => self.conclude(me, &call, &context, &lines),
                    Outcome::Failed
                        if matches!(call, Call::Confirm) && self.programs[me].step.is_none() =>
                    {
                        self.end(me)
                    }
                    Outcome::Failed => Call::Shrink(Shrink::default()),
                }
            }
            Call::Shrink(mut shrink) => match shrink
                .step(context.rank_of(me), &self.fates(me, &context))
            {
                ShrinkStep::Meet(ranks) => Call::MeetSurvivors(shrink, context.of(&ranks, None)),
                ShrinkStep::AwaitLease | ShrinkStep::AwaitNews => Call::Shrink(shrink),
                ShrinkStep::GivenUp | ShrinkStep::Outnumbered(_) => self.end(me),
            },
            Call::MeetSurvivors(shrink, survivors) => {
                match self.collective(me, &survivors, false) {
                    Outcome::Pending => Call::MeetSurvivors(shrink, survivors),
                    Outcome::Failed => Call::Shrink(shrink),
                    Outcome::Ended(_) => {
                        self.programs[me].context = Some(survivors);
                        Call::Roll
                    }
                }
            }
            call => self.advance_growth(me, call, &context),
        }
    }

    fn conclude(&mut self, me: Process, call: &Call, context: &Context, lines: &[Line]) -> Call {
        let this_call = (context.clone(), self.programs[me].calls[context]);
        let program = &mut self.programs[me];
        match call {
            Call::Gradients => {
                program.gradients = Some(this_call);
                Call::Commit
            }
            Call::Commit => {
                self.apply(me);
                self.begin_growth(me, this_call).map_or(Call::Gradients, Call::Form)
            }
            Call::Roll => {
                let roll: Vec<_> =
                    lines.iter().filter_map(|&(step, flag)| Some((step?, flag))).collect();
                if program.gradients.is_some() && applies_step(program.step.unwrap(), &roll) {
                    self.apply(me);
                }
                self.programs[me].gradients = None;
                Call::Settle
            }
            Call::Settle => {
                program.step = lines.iter().filter_map(|line| line.0).max();
                if program.step.is_some() { Call::Gradients } else { self.end(me) }
            }
            _ => Call::Settle,
        }
    }

    /// The first member to finish a commit finds who is waiting.
    fn begin_growth(&mut self, me: Process, commit: (Context, u64)) -> Option<Context> {
        let old = commit.0.clone();
        if !self.growths.contains_key(&commit) {
            let is_waiting =
                |&process: &Process| matches!(self.programs[process].call, Call::AwaitOffer);
            let newcomers: Vec<_> = (0..self.programs.len()).filter(is_waiting).collect();
            let larger = (!newcomers.is_empty())
                .then(|| self.form_job([&old.members[..], &newcomers].concat()));
            for (&newcomer, larger) in newcomers.iter().zip(larger.iter().cycle()) {
                self.programs[newcomer].call = Call::Form(larger.clone());
            }
            self.growths.insert(commit.clone(), larger);
        }
        let larger = self.growths[&commit].clone()?;
        let members: Vec<_> = old.members.iter().map(|&member| self.id(old.job, member)).collect();
        let id = self.id(old.job, me);
        self.jobs[old.job].cluster.open(id, ballot_of(&larger), &members);
        Some(larger)
    }

    fn advance_newcomer(&mut self, me: Process, call: Call) -> Call {
        let Call::Form(larger) = call else { return call };
        match self.collective(me, &larger, false) {
            Outcome::Pending => Call::Form(larger),
            Outcome::Failed => self.end(me),
            Outcome::Ended(_) => {
                self.programs[me].context = Some(larger);
                Call::Confirm
            }
        }
    }

    fn advance_growth(&mut self, me: Process, call: Call, old: &Context) -> Call {
        match call {
            Call::Form(larger) => match self.collective(me, &larger, false) {
                Outcome::Ended(_) => Call::Vote(larger, true),
                // A member also gives up on a timeout, or when it hears that another has.
                Outcome::Pending if self.rng.u8(..24) > 0 => Call::Form(larger),
                _ => {
                    self.decide(me, old, &larger, Verdict::Stay);
                    Call::Vote(larger, false)
                }
            },
            Call::Vote(larger, has_larger) => match self.collective(me, old, has_larger) {
                Outcome::Pending => Call::Vote(larger, has_larger),
                Outcome::Ended(_) if !has_larger => Call::Gradients,
                Outcome::Ended(lines) if lines.iter().all(|line| line.1) => {
                    self.decide(me, old, &larger, Verdict::Grow)
                }
                Outcome::Ended(_) => self.decide(me, old, &larger, Verdict::Stay),
                Outcome::Failed if has_larger => Call::Doubt(larger, Doubt::default()),
                Outcome::Failed => Call::Shrink(Shrink::default()),
            },
            Call::Doubt(larger, mut doubt) => {
                match doubt.step(
                    old.rank_of(me),
                    &self.fates(me, old),
                    &self.announced(me, old, &larger),
                ) {
                    DoubtStep::Adopt(verdict) => self.settle_doubt(me, old, &larger, verdict),
                    DoubtStep::Shrink(ShrinkStep::Meet(ranks)) => {
                        let meeting = old.of(&ranks, Some(larger.job));
                        Call::MeetInDoubt(larger, doubt, meeting)
                    }
                    DoubtStep::Shrink(ShrinkStep::GivenUp | ShrinkStep::Outnumbered(_)) => {
                        self.end(me)
                    }
                    DoubtStep::Shrink(_) => Call::Doubt(larger, doubt),
                }
            }
            Call::MeetInDoubt(larger, doubt, meeting) => match self.collective(me, &meeting, false)
            {
                Outcome::Ended(_) => self.settle_doubt(me, old, &larger, Verdict::Grow),
                Outcome::Pending if doubt.heard(&self.announced(me, old, &larger)).is_none() => {
                    Call::MeetInDoubt(larger, doubt, meeting)
                }
                _ => Call::Doubt(larger, doubt),
            },
            call => call,
        }
    }

    fn announced(&self, me: Process, old: &Context, larger: &Context) -> Vec<Option<Verdict>> {
        let cluster = &self.jobs[old.job].cluster;
        let word = |&member| {
            cluster.announcement(self.id(old.job, me), ballot_of(larger), self.id(old.job, member))
        };
        old.members.iter().map(|member| Verdict::of(word(member)?)).collect()
    }

    fn settle_doubt(
        &mut self,
        me: Process,
        old: &Context,
        larger: &Context,
        verdict: Verdict,
    ) -> Call {
        self.doubts_settled += 1;
        match self.decide(me, old, larger, verdict) {
            Call::Confirm => Call::Confirm,
            _ => Call::Shrink(Shrink::default()),
        }
    }

    fn decide(&mut self, me: Process, old: &Context, larger: &Context, verdict: Verdict) -> Call {
        let id = self.id(old.job, me);
        self.jobs[old.job].cluster.announce(id, ballot_of(larger), verdict as u64);
        if verdict == Verdict::Stay {
            self.leave(larger.job, me);
            return Call::Gradients;
        }
        // A program may keep its old context, or drop it at once.
        if self.rng.bool() {
            self.leave(old.job, me);
        }
        self.programs[me].context = Some(larger.clone());
        Call::Confirm
    }

    /// Returns true if the fault is a kill.
    fn strike(&mut self) -> bool {
        let processes = self.programs.len();
        let victim = self.rng.usize(..processes);
        let fault = self.rng.u8(..4);
        match fault {
            0 | 1 => self.kill(victim),
            2 => self.freeze(victim),
            _ => {
                let (near, far): (Vec<_>, Vec<_>) = (0..processes).partition(|_| self.rng.bool());
                near.iter().for_each(|&one| far.iter().for_each(|&other| self.cut(one, other)));
            }
        }
        fault < 2
    }

    fn describe(&self) -> String {
        let line = |(me, Program { call, context, step, .. }): (Process, &Program)| {
            let fates = context.as_ref().map(|context| self.fates(me, context));
            format!("{me}: at step {step:?}, {call:?} in {context:?}, {fates:?}\n")
        };
        self.programs.iter().enumerate().map(line).collect()
    }

    /// Runs until some member is voting on a growth, which is when a fault is most dangerous.
    fn run_into_a_vote(&mut self) {
        for _ in 0..40 {
            if !self.programs.iter().any(|program| matches!(program.call, Call::Vote(..))) {
                self.run_ticks(1);
            }
        }
    }
}

impl Context {
    fn rank_of(&self, process: Process) -> usize {
        self.members.iter().position(|&member| member == process).unwrap()
    }

    fn of(&self, ranks: &[usize], ballot: Option<usize>) -> Self {
        Self {
            job: self.job,
            members: ranks.iter().map(|&rank| self.members[rank]).collect(),
            ballot,
        }
    }
}

fn ballot_of(larger: &Context) -> ContextId {
    ContextId(larger.job as u64)
}

#[test]
fn joins_losses_and_partitions_never_give_two_jobs_or_a_step_applied_twice() {
    let mut grown = 0;
    let mut doubts_settled = 0;
    for seed in 0..10_000 {
        let world = &mut World::new(seed);
        let mut only_kills = true;
        for _ in 0..world.rng.usize(1..4) {
            for _ in 0..world.rng.usize(1..3) {
                world.start_process();
            }
            if world.rng.bool() {
                world.run_into_a_vote();
            }
            for _ in 0..world.rng.usize(..3) {
                let ticks = world.rng.u32(..4) * world.rng.u32(..4);
                world.run_ticks(ticks);
                only_kills &= world.strike();
            }
            let ticks = world.rng.u32(..3) * world.rng.u32(..PEER_TIMEOUT_TICKS);
            world.run_ticks(ticks);
            if world.rng.bool() {
                world.mend();
            }
        }
        world.run_ticks(if only_kills { 0 } else { 3 * PEER_TIMEOUT_TICKS / 2 });
        world.mend();
        world.run_ticks(PEER_TIMEOUT_TICKS);

        // After kills alone, whoever still has the state goes on training.
        let steps = world.history.len();
        let is_alive = |world: &World| {
            world
                .programs
                .iter()
                .any(|program| program.step.is_some() && !matches!(program.call, Call::Ended))
        };
        for _ in 0..4 * PEER_TIMEOUT_TICKS {
            world.run_ticks(u32::from(
                only_kills && is_alive(world) && world.history.len() == steps,
            ));
        }
        assert!(
            !only_kills || !is_alive(world) || world.history.len() > steps,
            "seed {seed}: a hang\n{}",
            world.describe()
        );
        grown += usize::from(world.history.values().any(|(context, _)| context.job > 0));
        doubts_settled += world.doubts_settled;
    }
    assert!(grown > 4000 && doubts_settled > 1000, "{grown} and {doubts_settled}");
}
