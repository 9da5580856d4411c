//! Which ranks of an elastic job an agent starts again, and how they find the job.

use super::{notes::Note, protocol::Variables};
use std::{
    collections::{HashMap, HashSet, VecDeque},
    net::SocketAddr,
    time::Duration,
};
use tokio::time::{Instant, sleep_until};

/// By then, ranks that had just formed the job have said so.
const PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Restarts {
    most: u32,
    counts: HashMap<usize, u32>,
    due: VecDeque<(Instant, usize)>,
    /// Where the job answers. Until that is known, a rank takes its first place again.
    nodes: Vec<SocketAddr>,
    /// The ranks that have found the job ended.
    too_late: HashSet<usize>,
}

impl Restarts {
    /// `most` is for each rank.
    pub fn new(most: u32) -> Self {
        Self {
            most,
            counts: HashMap::new(),
            due: VecDeque::new(),
            nodes: Vec::new(),
            too_late: HashSet::new(),
        }
    }

    pub fn hear(&mut self, rank: usize, note: &Note) {
        match note {
            Note::Member { nodes, .. } => self.nodes.clone_from(nodes),
            Note::TooLate => _ = self.too_late.insert(rank),
            Note::Accusation(_) | Note::Forming | Note::WentOn { .. } => {}
        }
    }

    pub fn set_nodes(&mut self, nodes: Vec<SocketAddr>) {
        self.nodes = nodes;
    }

    /// For a rank that has failed. Returns the number of its restart, if it gets one.
    pub fn schedule(&mut self, rank: usize) -> Option<u32> {
        let count = self.counts.entry(rank).or_default();
        if *count == self.most || self.too_late.contains(&rank) {
            return None;
        }
        *count += 1;
        self.due.push_back((Instant::now() + PAUSE, rank));
        Some(*count)
    }

    pub fn are_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// For a job that is being stopped.
    pub fn cancel(&mut self) {
        self.due.clear();
        self.most = 0;
        self.counts.clear();
    }

    /// Returns the next rank to start, and the variables that it gets besides its first ones.
    pub async fn next(&mut self) -> Option<(usize, Variables)> {
        sleep_until(self.due.front()?.0).await;
        let (_, rank) = self.due.pop_front()?;
        let mut variables =
            vec![("TIERCE_RESTART_COUNT".into(), self.counts[&rank].to_string().into())];
        if !self.nodes.is_empty() {
            let nodes: Vec<_> = self.nodes.iter().map(SocketAddr::to_string).collect();
            variables.push(("TIERCE_JOIN".into(), nodes.join(",").into()));
        }
        Some((rank, variables))
    }
}
