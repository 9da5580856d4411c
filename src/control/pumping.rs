//! The links that have something to send and no call to send it, and when to pump them next.

use crate::topology::ProcessId;
use std::{collections::BTreeMap, time::Duration};
use tokio::time::{Instant, sleep_until};

/// They are pumped this often at first, and at last.
const FIRST_PERIOD: Duration = Duration::from_millis(1);
const LAST_PERIOD: Duration = Duration::from_millis(50);

pub(super) struct Pumping {
    /// When each link began to need it.
    since: BTreeMap<ProcessId, Instant>,
    next: Instant,
}

impl Pumping {
    pub fn new() -> Self {
        Self { since: BTreeMap::new(), next: Instant::now() }
    }

    pub fn add(&mut self, peer: ProcessId) {
        self.since.insert(peer, Instant::now());
        self.next = Instant::now() + FIRST_PERIOD;
    }

    pub fn is_empty(&self) -> bool {
        self.since.is_empty()
    }

    pub async fn due(&self) {
        sleep_until(self.next).await;
    }

    /// Calls `pump` for each link, and keeps those for which it returns true.
    pub fn run(&mut self, mut pump: impl FnMut(ProcessId) -> bool) {
        let now = Instant::now();
        self.since.retain(|&peer, _| pump(peer));
        let age = self.since.values().max().map_or(Duration::ZERO, |&since| now - since);
        self.next = now + (age / 8).clamp(FIRST_PERIOD, LAST_PERIOD);
    }
}
