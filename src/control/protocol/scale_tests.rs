//! What the leader of a large job has to send, from the job's start to its end.

use super::{Input, Output, Protocol, TICK};
use crate::{
    control::message::{AbortRecord, Cause, Directive, Fact, Pulse, Report, Status},
    op::{Collective, Signature},
    topology::{ContextId, ProcessId},
};
use std::collections::BTreeSet;

const WORLD: ContextId = ContextId::WORLD;

/// A real leader and its last follower. The followers between them are played by the test.
struct Job {
    size: usize,
    leader: Protocol,
    last: Protocol,
    bytes_sent: usize,
    /// What the last follower has learnt.
    learnt: Vec<Output>,
}

impl Job {
    fn new(size: usize) -> Self {
        let protocol = |me| Protocol::new(ProcessId(me), size, 50 * TICK, &Status::default());
        let mut job = Self {
            size,
            leader: protocol(0),
            last: protocol(size - 1),
            bytes_sent: 0,
            learnt: Vec::new(),
        };
        job.last.handle(Input::Open(WORLD, (0..size).map(ProcessId).collect()), &Status::default());
        job.each_follower(|process| {
            vec![Input::Followed(process), Input::Report(process, Report::Beat(Pulse::default()))]
        });
        job
    }

    fn give(&mut self, input: Input) {
        self.leader.handle(input, &Status::default());
        while let Some(output) = self.leader.next_output() {
            let Output::Directive(to, directive) = output else { continue };
            self.bytes_sent += postcard::to_stdvec::<Directive>(&directive).unwrap().len();
            if to.0 == self.size - 1 {
                self.last.handle(Input::Directive(ProcessId(0), directive), &Status::default());
                self.learnt.extend(std::iter::from_fn(|| self.last.next_output()));
            }
        }
    }

    /// Then a tick passes.
    fn each_follower(&mut self, inputs: impl Fn(ProcessId) -> Vec<Input>) {
        for input in (1..self.size).map(ProcessId).flat_map(inputs) {
            self.give(input);
        }
        self.give(Input::Tick);
    }

    fn each_reports(&mut self, report: impl Fn(ProcessId) -> Report) {
        self.each_follower(|process| vec![Input::Report(process, report(process))]);
    }

    fn wait_for_decision(&mut self) {
        (0..5).for_each(|_| self.each_reports(|_| Report::Beat(Pulse::default())));
    }
}

/// The job stalls, has a mismatch and ends. Returns the bytes that its leader has sent.
fn whole_life(size: usize) -> usize {
    let mut job = Job::new(size);
    let last = ProcessId(size - 1);
    let stall = |process| AbortRecord {
        context: WORLD,
        from_call: 1,
        cause: Cause::stalled(process, TICK),
    };
    job.each_reports(|process| Report::Inquire(stall(process)));
    job.each_reports(|process| {
        Report::Status(WORLD, Status { entered: 1 + u64::from(process.0 != 7), slept_in: None })
    });
    job.wait_for_decision();

    let call = |process: ProcessId| {
        Signature::new(Collective::Broadcast).root(usize::from(process.0 == 7)).numbered(1)
    };
    for _ in 0..2 {
        job.each_reports(|process| {
            Report::Status(WORLD, Status { entered: 2, slept_in: Some(call(process)) })
        });
    }
    job.wait_for_decision();

    job.each_follower(|process| {
        let frames = vec![(ProcessId(process.0 + 1), process.0 as u64)];
        let left = Fact::Left { context: WORLD, process, members: size, entered: 2, frames };
        let inputs = [Input::Report(process, Report::Fact(left)), Input::FollowerEnded(process)];
        inputs.into_iter().filter(|_| process != last).collect()
    });

    let mut departed = BTreeSet::new();
    let mut causes = Vec::new();
    for output in job.learnt {
        match output {
            Output::Departed { process, frames, .. } => {
                assert_eq!(frames, if process.0 == size - 2 { process.0 as u64 } else { 0 });
                departed.insert(process);
            }
            Output::Gone(process, _) => assert!(departed.contains(&process)),
            Output::Roll(record) | Output::Failed(record) => causes.push(record.cause),
            _ => {}
        }
    }
    let followers = (1..size).map(ProcessId);
    let present = followers.clone().filter(|process| process.0 != 7).collect();
    let mismatch = Cause::mismatch(followers.map(|process| (process, call(process))));
    assert_eq!(causes, [Cause::Stalled { present, waited: TICK }, mismatch]);
    assert_eq!(departed.len(), size - 2);
    job.bytes_sent
}

#[test]
fn the_leaders_work_grows_linearly_up_to_4096_processes() {
    let [small, large] = [1024, 4096].map(whole_life);
    assert!(large <= 4 * small && large < 200 * 4096, "{small} bytes, and then {large}");
}
