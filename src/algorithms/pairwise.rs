//! All-to-all, gather and scatter: every byte has one reader, so it goes there directly.
//!
//! A round is a row of ticks, and each share's bursts are spread evenly over them. So a share is paced
//! by its size, and all end together. In turn `t` of a tick, each rank sends to the one `t` places
//! after it, so no rank has two senders.

use super::step::{Action, Pipeline, Place, Planner, When};
use crate::{op::Rounds, topology::Topology};

pub(super) struct Pairwise<'a> {
    pub topology: &'a Topology,
    pub rounds: Rounds<'a>,
    /// How far sends may run ahead of receives. Many long flows at once would overflow a link's queue.
    pub window_bytes: usize,
    /// The frames in a burst. It is the same on every rank.
    pub burst: usize,
    /// Whether it leaves out the shares that stay in the node.
    pub skips_node: bool,
}

/// What a rank does in one turn of one tick.
#[derive(Clone, Copy)]
enum Part {
    Send,
    Receive,
    Keep,
}

/// Each is a chunk of its own, so that none waits for another.
const PARTS: [Part; 3] = [Part::Send, Part::Keep, Part::Receive];

impl Pairwise<'_> {
    /// Ranks may differ in this, but not in the order of frames.
    fn has_one_frame_a_share(&self) -> bool {
        self.rounds.width <= self.topology.sizes.chunk.min(self.rounds.stride)
    }

    /// In a round. It is the number of bursts in the longest share that there could be.
    fn ticks(&self) -> usize {
        self.rounds.stride.div_ceil(self.burst * self.topology.sizes.chunk)
    }

    /// The places for frames in one turn.
    fn places(&self) -> usize {
        self.burst.min(self.rounds.stride.div_ceil(self.topology.sizes.chunk))
    }

    fn turns(&self) -> usize {
        (self.topology.world_size() - 1).max(1)
    }

    /// The frame of a share that goes at this place of this tick, if one does. Short shares go at a time
    /// that depends on their turn, so that they do not all go at the start.
    fn frame(&self, share: Place, turn: usize, tick: usize, place: usize) -> Option<Place> {
        let chunk = self.topology.sizes.chunk;
        let ticks = self.ticks();
        let start = tick / ticks * self.rounds.stride;
        let stretch = share.part(start..start + self.rounds.stride);
        let bursts = stretch.len.div_ceil(self.burst * chunk);
        let head_start = (self.turns() - turn) * ticks / self.turns();
        let due_before = |tick: usize| (tick * bursts + head_start) / ticks;
        let burst = due_before(tick % ticks);
        let start = (burst * self.burst + place) * chunk;
        let frame = stretch.part(start..start + chunk);
        (due_before(tick % ticks + 1) > burst && frame.len > 0).then_some(frame)
    }

    /// `frame` picks from a share what goes now, if anything does.
    fn action(
        &self,
        part: Part,
        turn: usize,
        frame: impl Fn(Place) -> Option<Place>,
    ) -> Option<Action> {
        let Self { topology, rounds, .. } = self;
        let is_moved = |rank| !(self.skips_node && topology.is_near(rank));
        let input = |rank| frame(Place::input(rounds, rank)).filter(|_| is_moved(rank));
        let output = |rank| frame(Place::output(rounds, rank)).filter(|_| is_moved(rank));
        let to = topology.after(turn);
        let from = topology.before(turn);
        match part {
            Part::Send if to != topology.me => Some(Action::Send { to, from: input(to)? }),
            Part::Receive if from != topology.me => {
                Some(Action::Receive { from, into: output(from)? })
            }
            Part::Keep if turn == 1 => {
                Some(Action::Copy { from: input(topology.me)?, into: output(topology.me)? })
            }
            _ => None,
        }
    }
}

impl Planner for Pairwise<'_> {
    fn pipeline(&self) -> Pipeline {
        if self.has_one_frame_a_share() {
            return Pipeline::ONE_CHUNK;
        }
        let Self { rounds, window_bytes, .. } = self;
        let round_chunks = self.ticks() * self.turns() * self.places() * PARTS.len();
        let bytes = rounds.input.shares.total().max(rounds.output.shares.total());
        let round_bytes =
            bytes.div_ceil(rounds.input.shares.longest().max(rounds.width).div_ceil(rounds.stride));
        let window = (round_chunks * window_bytes).div_ceil(round_bytes);
        let chunks = rounds.count() * round_chunks;
        Pipeline::in_order(chunks, window.clamp(PARTS.len(), chunks.min(2 * round_chunks)))
    }

    fn plan(&self, chunk: usize, mut step: impl FnMut(When, Action)) {
        let mut take = |action: Option<Action>| {
            if let Some(action) = action {
                step(When::FIRST, action);
            }
        };
        if !self.has_one_frame_a_share() {
            let place = chunk / PARTS.len() % self.places();
            let slot = chunk / PARTS.len() / self.places();
            let turn = 1 + slot % self.turns();
            let frame = |share| self.frame(share, turn, slot / self.turns(), place);
            return take(self.action(PARTS[chunk % PARTS.len()], turn, frame));
        }
        for part in PARTS {
            for turn in 1..=self.turns() {
                take(self.action(part, turn, |share| Some(share).filter(|share| share.len > 0)));
            }
        }
    }
}
