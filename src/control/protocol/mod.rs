//! The control protocol of a running job, with no I/O and no clock of its own.
//!
//! Every process is a [`Member`] that follows the [`Leader`] of the lowest process not known to be gone.
//! Members report what they see; the leader settles it into [`Fact`]s, and tells everyone in one
//! order. Facts only accumulate, so a new leader starts from whatever its followers repeat to it.
//!
//! Time is counted in ticks. A process that was suspended misses them, and so accuses nobody.
//!
//! A process that has ended counts against no quorum, unless it may first have gone on without the
//! others. Heartbeats rule that out by their echoes: see [`Periods::lease`]. The leader vouches in the
//! same way for the followers, which do not hear each other.
#![forbid(unsafe_code)]

mod batch;
mod case;
#[cfg(test)]
mod elastic_tests;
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
pub(super) use events::{Calls, Input, Output, Periods, TICK};
use leader::Leader;
use member::Member;
use std::{collections::VecDeque, time::Duration};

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
        let periods = Periods::of(peer_timeout);
        let member = Member::new(me, world_size, periods);
        let leader = Leader::new(me, world_size, periods);
        let said = VecDeque::from([Output::Follow(ProcessId(0))]);
        let mut protocol = Self { me, member, leader, said, outputs: VecDeque::new() };
        protocol.route(calls);
        protocol
    }

    pub fn handle(&mut self, input: Input, calls: &impl Calls) {
        let Self { member, leader, said, .. } = self;
        match input {
            Input::Tick => {
                member.tick(calls, said);
                leader.tick(said);
            }
            Input::Suspended(ticks) => {
                member.now += u64::from(ticks);
                leader.now += u64::from(ticks);
            }
            Input::Open(context, members) => member.open(context, members, calls, said),
            Input::Close(context, frames) => member.close(context, frames, calls, said),
            Input::Inquire(stall) => said.push_back(Output::Report(Report::Inquire(stall))),
            Input::Accuse(process, loss) => {
                said.push_back(Output::Report(Report::Fact(Fact::Gone(process, loss))));
            }
            Input::CallBack(to, call) => said.push_back(Output::Report(Report::CallBack(to, call))),
            Input::Propose(record) => member.propose(record, said),
            Input::Directive(from, directive) => member.obey(from, directive, calls, said),
            Input::Following(process) if process == member.leader() => member.repeat_all(said),
            Input::Following(_) => {}
            Input::LeaderEnded(process) => {
                member.lose_leader(process, member.loss_of_leader(), calls, said)
            }
            Input::LeaderVanished(process) => {
                member.lose_leader(process, Loss::Vanished, calls, said)
            }
            Input::Report(from, report) => leader.hear(from, report, said),
            Input::Followed(process) => leader.attach(process, member.facts(), said),
            Input::Disconnected(process) => leader.detach(process, said),
            Input::FollowerEnded(process) => {
                leader.lose(process, leader.loss_of(process, member.assured_at()), said)
            }
            Input::FollowerVanished(process) => leader.lose(process, Loss::Vanished, said),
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
                    member.repeat_all(said);
                }
                Output::Gone(process, _) => {
                    outputs.push_back(output);
                    leader.turn_out(process, member.facts(), said);
                }
                output => outputs.push_back(output),
            }
        }
    }
}
