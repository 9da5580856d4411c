//! The control protocol of a running job, with no I/O and no clock of its own.
//!
//! Every process is a [`Member`] that follows the [`Leader`] of the lowest process not known to be gone.
//! Members report what they see; the leader settles it into [`Fact`]s, and tells everyone in one
//! order. Facts only accumulate, so a new leader starts from whatever its followers repeat to it.
//!
//! Time is counted in ticks. A process that was suspended misses them, and so accuses nobody.
#![forbid(unsafe_code)]

mod batch;
mod events;
mod facts;
mod leader;
mod member;
#[cfg(test)]
mod scale_tests;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use super::message::{Fact, Loss, Report};
use crate::topology::ProcessId;
use events::Periods;
pub(super) use events::{Calls, Input, Output};
use leader::Leader;
use member::Member;
use std::{collections::VecDeque, time::Duration};

pub(super) const TICK: Duration = Duration::from_millis(100);

pub(super) struct Protocol {
    me: ProcessId,
    member: Member,
    leader: Leader,
    /// What the two have said, before messages between them are delivered.
    said: VecDeque<Output>,
    outputs: VecDeque<Output>,
}

impl Protocol {
    pub fn new(
        me: ProcessId,
        world_size: usize,
        peer_timeout: Duration,
        calls: &impl Calls,
    ) -> Self {
        let ticks = peer_timeout.div_duration_f64(TICK).ceil() as u32;
        let beat = (ticks / 4).clamp(1, 5);
        // Silence is counted from the last beat, which may be a period before the silence began.
        let periods = Periods { beat, patience: ticks.max(2).saturating_add(beat) };
        let member = Member::new(me, world_size, periods);
        let leader = Leader::new(me, world_size, periods);
        let said = VecDeque::from([Output::Follow(ProcessId(0)), Output::Report(Report::Beat)]);
        let mut protocol = Self { me, member, leader, said, outputs: VecDeque::new() };
        protocol.route(calls);
        protocol
    }

    pub fn handle(&mut self, input: Input, calls: &impl Calls) {
        let Self { me, member, leader, said, .. } = self;
        match input {
            Input::Tick => {
                member.tick(calls, said);
                leader.tick(said);
            }
            Input::Open(context, members) => member.open(context, members, calls, said),
            Input::Close(context, frames) => member.close(context, frames, calls, said),
            Input::Inquire(stall) => said.push_back(Output::Report(Report::Inquire(stall))),
            Input::Accuse(process) => {
                said.push_back(Output::Report(Report::Fact(Fact::Gone(
                    process,
                    Loss::CutOff(*me),
                ))));
            }
            Input::Propose(record) => member.propose(record, said),
            Input::Directive(from, directive) => member.obey(from, directive, calls, said),
            Input::LeaderClosed(process) => member.leader_closed(process, calls, said),
            Input::Report(from, report) => leader.hear(from, report, said),
            Input::Followed(process) => leader.attach(process, member.facts(), said),
            Input::FollowerClosed(process) => leader.follower_closed(process, said),
        }
        self.route(calls);
    }

    /// How many ticks may come together. While all is well nothing happens between beats, so an
    /// idle job seldom wakes.
    pub fn ticks_to_spare(&self) -> u32 {
        if self.leader.is_calm() { self.member.ticks_to_spare() } else { 1 }
    }

    /// Messages come before what this process learns, since its caller may exit on hearing it.
    pub fn next_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn route(&mut self, calls: &impl Calls) {
        let Self { me, member, leader, said, outputs } = self;
        while let Some(output) = said.pop_front() {
            match output {
                Output::Report(report) if member.leader() == *me => leader.hear(*me, report, said),
                Output::Directive(to, directive) if to == *me => {
                    member.obey(*me, directive, calls, said)
                }
                Output::Follow(process) if process == *me => {
                    outputs.push_back(output);
                    leader.take_office(member.facts(), said);
                }
                Output::Gone(process) => {
                    outputs.push_back(output);
                    leader.turn_out(process, member.facts(), said);
                }
                output => outputs.push_back(output),
            }
        }
    }
}
