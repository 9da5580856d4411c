//! All-to-all, gather and scatter: every byte has one reader, so it goes there directly.
//!
//! In turn `t`, each rank sends to the one `t` places after it, so no rank has two senders.

use super::step::{Action, Pipeline, Place, Planner};
use crate::{op::Round, topology::Topology};

pub(super) struct Pairwise<'a> {
    pub topology: &'a Topology,
    pub round: Round<'a>,
}

/// What a rank does with one frame's worth of each share.
#[derive(Clone, Copy)]
enum Part {
    Send,
    Receive,
    Keep,
}

/// Each is a chunk of its own, so that none waits for another.
const PARTS: [Part; 3] = [Part::Send, Part::Keep, Part::Receive];

impl Pairwise<'_> {
    /// The frames in the longest share. Ranks may differ in this, but not in the order of frames.
    fn frames(&self) -> usize {
        self.round.width.div_ceil(self.topology.sizes.chunk)
    }

    /// The action on one frame in one turn, unless its share is too short to have that frame.
    fn action(&self, part: Part, turn: usize, frame: usize) -> Option<Action> {
        let Self { topology, round } = self;
        let bytes = frame * topology.sizes.chunk..(frame + 1) * topology.sizes.chunk;
        let input =
            |rank| Some(Place::input(round, rank).part(bytes.clone())).filter(|p| p.len > 0);
        let output =
            |rank| Some(Place::output(round, rank).part(bytes.clone())).filter(|p| p.len > 0);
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

    fn turns(&self) -> usize {
        (self.topology.world_size() - 1).max(1)
    }
}

impl Planner for Pairwise<'_> {
    fn pipeline(&self) -> Pipeline {
        if self.frames() <= 1 {
            return Pipeline::ONE_CHUNK;
        }
        // Sends run at most one turn ahead of receives. Many long flows at once would overflow a
        // link's queue, and then wait for timeouts.
        let each_turn = self.frames() * PARTS.len();
        Pipeline { chunks: self.turns() * each_turn, depth: 0, window: each_turn }
    }

    fn plan(&self, chunk: usize, mut step: impl FnMut(usize, Action)) {
        let mut take = |part, turn, frame| {
            if let Some(action) = self.action(part, turn, frame) {
                step(0, action);
            }
        };
        if self.frames() > 1 {
            let frame = chunk / PARTS.len();
            let turn = 1 + frame / self.frames();
            return take(PARTS[chunk % PARTS.len()], turn, frame % self.frames());
        }
        for part in PARTS {
            for turn in 1..=self.turns() {
                take(part, turn, 0);
            }
        }
    }
}
