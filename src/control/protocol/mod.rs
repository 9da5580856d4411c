//! The control protocol of a running job, with no I/O and no clock of its own.
//!
//! Every rank is a [`Member`] that follows the [`Hub`] of the lowest rank not known to be gone.
//! Members report what they see; the hub settles it into [`Fact`]s, and tells everyone in one
//! order. Facts only accumulate, so a new hub starts from whatever its followers repeat to it.
//!
//! Time is counted in ticks. A process that was suspended misses them, and so accuses nobody.
#![forbid(unsafe_code)]

mod facts;
mod hub;
mod member;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use super::message::{ContextId, Fact, Loss, Order, Report, Status, Verdict};
use crate::topology::Rank;
use hub::Hub;
use member::Member;
use std::{collections::VecDeque, sync::Arc, time::Duration};

pub(super) const TICK: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) enum Input {
    Tick,
    /// This rank is a member of the context, with these others.
    Open(ContextId, Arc<[Rank]>),
    Close(ContextId),
    /// A call on this rank has met a fault.
    Propose(Verdict),
    /// A call on this rank has waited long.
    Inquire(Verdict),
    /// This rank has not reached that one for the whole peer timeout.
    Accuse(Rank),
    /// From the hub on this rank.
    Order(Rank, Order),
    /// From this follower.
    Report(Rank, Report),
    Followed(Rank),
    /// The connection to this rank's hub closed, or could not be made.
    HubClosed(Rank),
    /// This follower's connection closed, or a probe found nobody listening.
    FollowerClosed(Rank),
}

#[derive(Debug)]
pub(super) enum Output {
    /// Leave the current hub, and connect to this one. Reports from here on are for it.
    Follow(Rank),
    Report(Report),
    Order(Rank, Order),
    /// Close this follower's connection.
    Dismiss(Rank),
    /// See whether this rank still listens.
    Probe(Rank),
    /// The rest are for this rank's calls.
    Failed(Verdict),
    /// A member will enter no call from this one on. Calls that do not need it go on.
    Departed {
        context: ContextId,
        rank: Rank,
        from_call: u64,
        loss: Loss,
    },
    Gone(Rank),
    Roll(Verdict),
}

/// What the protocol needs to know of this rank's calls.
pub(super) trait Calls {
    fn status(&self, context: ContextId) -> Status;

    /// Whether a call has slept since this was last asked.
    fn has_slept(&self, context: ContextId) -> bool;
}

/// Periods, in ticks.
#[derive(Clone, Copy)]
struct Pace {
    beat: u32,
    /// The silence after which a rank is lost.
    patience: u32,
}

pub(super) struct Protocol {
    me: Rank,
    member: Member,
    hub: Hub,
    /// What the two have said, before messages between them are delivered.
    said: VecDeque<Output>,
    outputs: VecDeque<Output>,
}

impl Protocol {
    pub fn new(me: Rank, world_size: usize, peer_timeout: Duration, calls: &impl Calls) -> Self {
        let ticks = peer_timeout.div_duration_f64(TICK).ceil() as u32;
        let beat = (ticks / 4).clamp(1, 5);
        // Silence is counted from the last beat, which may be a period before the silence began.
        let pace = Pace { beat, patience: ticks.max(2).saturating_add(beat) };
        let (member, hub) = (Member::new(me, world_size, pace), Hub::new(world_size, pace));
        let said = VecDeque::from([Output::Follow(Rank(0)), Output::Report(Report::Beat)]);
        let mut protocol = Self { me, member, hub, said, outputs: VecDeque::new() };
        protocol.route(calls);
        protocol
    }

    pub fn handle(&mut self, input: Input, calls: &impl Calls) {
        let Self { me, member, hub, said, .. } = self;
        match input {
            Input::Tick => {
                member.tick(calls, said);
                hub.tick(said);
            }
            Input::Open(context, members) => member.open(context, members, calls, said),
            Input::Close(context) => member.close(context, calls, said),
            Input::Inquire(stall) => said.push_back(Output::Report(Report::Inquire(stall))),
            Input::Accuse(rank) => {
                said.push_back(Output::Report(Report::Fact(Fact::Gone(rank, Loss::CutOff(*me)))));
            }
            Input::Propose(verdict) => member.propose(verdict, said),
            Input::Order(from, order) => member.obey(from, order, calls, said),
            Input::HubClosed(rank) => member.hub_closed(rank, calls, said),
            Input::Report(from, report) => hub.hear(from, report, said),
            Input::Followed(rank) => hub.attach(rank, member.facts(), said),
            Input::FollowerClosed(rank) => hub.follower_closed(rank, said),
        }
        self.route(calls);
    }

    /// How many ticks may come together. While all is well nothing happens between beats, so an
    /// idle job seldom wakes.
    pub fn ticks_to_spare(&self) -> u32 {
        if self.hub.is_calm() { self.member.ticks_to_spare() } else { 1 }
    }

    pub fn has_left(&self, context: ContextId) -> bool {
        self.member.has_left(context)
    }

    /// Messages come before what this rank learns, since its caller may exit on hearing it.
    pub fn next_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn route(&mut self, calls: &impl Calls) {
        let Self { me, member, hub, said, outputs } = self;
        while let Some(output) = said.pop_front() {
            match output {
                Output::Report(report) if member.hub() == *me => hub.hear(*me, report, said),
                Output::Order(to, order) if to == *me => member.obey(*me, order, calls, said),
                Output::Follow(rank) if rank == *me => {
                    outputs.push_back(output);
                    hub.take_office(*me, member.facts(), said);
                }
                Output::Gone(rank) => {
                    outputs.push_back(output);
                    hub.turn_out(rank, member.facts(), said);
                }
                output => outputs.push_back(output),
            }
        }
    }
}
