//! The first server's other job: it decides whose requests come next.

use super::protocol::{Cluster, TICK};
use crate::{Result, error::listed};
use std::{collections::BTreeSet, time::Instant};

pub(super) struct Sequencer {
    /// The trainers that have not closed.
    open: BTreeSet<usize>,
    /// Those that have pushed for the next round, and when the first did.
    round: BTreeSet<usize>,
    round_began: Instant,
    checked: Instant,
}

impl Sequencer {
    pub fn new(trainers: usize) -> Self {
        let open = (0..trainers).collect();
        let now = Instant::now();
        Self { open, round: BTreeSet::new(), round_began: now, checked: now }
    }

    pub fn enter_round(&mut self, trainer: usize) {
        if self.round.is_empty() {
            self.round_began = Instant::now();
        }
        self.round.insert(trainer);
    }

    /// The time of a save does not count against the trainer that asked for it.
    pub fn restart_clock(&mut self) {
        self.round_began = Instant::now();
    }

    pub fn close(&mut self, trainer: usize) {
        self.open.remove(&trainer);
    }

    /// The trainers of the next round in rank order, once all that are open have entered it.
    pub fn full_round(&mut self) -> Option<Vec<usize>> {
        let is_full = !self.round.is_empty() && self.round.len() >= self.open.len();
        is_full.then(|| std::mem::take(&mut self.round).into_iter().collect())
    }

    /// Looks for a trainer that has left without closing, or that a round waits for in vain.
    pub fn attend(&mut self, cluster: &Cluster) -> Result<()> {
        if self.checked.elapsed() < TICK {
            return Ok(());
        }
        self.checked = Instant::now();
        self.open.iter().try_for_each(|&trainer| cluster.check_on(trainer))?;
        // Just before those that wait would time out, and blame the servers.
        let limit = cluster.ctx.timeout().mul_f64(0.9);
        if self.round.is_empty() || self.round_began.elapsed() < limit {
            return Ok(());
        }
        let missing = listed(self.open.difference(&self.round).map(|rank| format!("rank {rank}")));
        Err(cluster.fail(&format!("a step timed out (TIERCE_TIMEOUT): {missing} never pushed")))
    }
}
