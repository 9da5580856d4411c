//! Keeps a context's estimates of its network, and says before which calls they are surveyed.
//!
//! Every rank counts the same large calls, and a survey opens a few of them. A call that overlaps a
//! survey waits for its result, so all ranks plan each call from the same figures.

use super::poll::until;
use crate::{
    algorithms::select,
    op::{Shape, Task},
    sync::lock,
    topology::{Estimates, ROUND_BYTES, Topology},
};
use std::{sync::Mutex, time::Instant};

/// A smaller call says little about bandwidth.
const LARGE_BYTES: usize = 128 << 10;
/// In a smaller one, a link may move a burst faster than it can keep up.
const EVEN_BYTES: usize = 1 << 20;
/// Such calls must have this many times the bytes of the others.
const UNEVEN_WEIGHT: f64 = 4.0;
/// Surveys come ever more seldom, and in the end before one large call in this many.
const SURVEY_PERIOD: u64 = 256;
/// A call counts towards the bandwidth if it has at least this share of the largest one's bytes.
const TELLING_SHARE: usize = 4;
/// Where hops explain all of a call's time, its bytes are taken to have had this share of it.
const LEAST_BUSY_SHARE: f64 = 0.125;
/// A large call sends all but the first of about this many shares while its hops are under way.
const PIPELINED_SHARES: f64 = 4.0;

pub(super) struct Estimator {
    /// From joining.
    pub initial: Estimates,
    /// It is `None` where no byte crosses a network, and the estimates never change.
    state: Option<Mutex<State>>,
}

struct State {
    estimates: Estimates,
    /// Counted from the last that had over twice `largest_bytes`, which it then set.
    large_calls: u64,
    largest_bytes: usize,
    surveys_begun: u64,
    surveys_done: u64,
    /// The highest that this rank's calls have shown since the last survey.
    bandwidth: Option<f64>,
    /// Calls that overlap share the links, so they are timed together, from the start of the first.
    open_calls: usize,
    busy_since: Instant,
    bytes_since: f64,
    /// Since the last survey, the bytes of calls that load all nodes evenly, less those of other calls,
    /// weighted.
    even_surplus: f64,
}

/// A call's place among the surveys.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    surveys_before: u64,
    pub has_survey: bool,
    /// The size of the calls that its survey tells of.
    pub measured_bytes: usize,
}

impl Estimator {
    pub fn new(initial: Estimates, crosses_network: bool) -> Self {
        let state = State {
            estimates: initial,
            large_calls: 0,
            largest_bytes: 0,
            surveys_begun: 0,
            surveys_done: 0,
            bandwidth: None,
            open_calls: 0,
            busy_since: Instant::now(),
            bytes_since: 0.0,
            even_surplus: 0.0,
        };
        Self { initial, state: crosses_network.then(|| Mutex::new(state)) }
    }

    pub fn current(&self) -> Estimates {
        self.state.as_ref().map_or(self.initial, |state| lock(state).estimates)
    }

    /// Calls must come here in their order. Returns `None` if the initial estimates hold for good.
    #[inline]
    pub fn admit(&self, task: &Task) -> Option<Ticket> {
        let mut state = lock(self.state.as_ref()?);
        // In an exchange, ranks may know only the size of one share, or not even that.
        let size = match task.shape {
            _ if task.is_varying_exchange() => LARGE_BYTES,
            Shape::Exchange => task.longest(),
            _ => task.bytes().min(ROUND_BYTES),
        };
        let measured_bytes = state.largest_bytes;
        let is_large = size >= LARGE_BYTES;
        state.large_calls += u64::from(is_large);
        if is_large && size / 2 > measured_bytes {
            state.largest_bytes = size;
            state.large_calls = 1;
        }
        let calls = state.large_calls;
        let is_early =
            (2..SURVEY_PERIOD).contains(&calls) && (calls == 3 || calls.is_power_of_two());
        let has_survey = is_large && (is_early || calls.is_multiple_of(SURVEY_PERIOD));
        let surveys_before = state.surveys_begun;
        state.surveys_begun += u64::from(has_survey);
        Some(Ticket { surveys_before, has_survey, measured_bytes })
    }

    /// Overlapping calls are polled in their order, so each sees its estimates before a later survey
    /// can end.
    pub async fn estimates_for(&self, ticket: Ticket) -> Estimates {
        if let Some(state) = &self.state {
            until(|| lock(state).surveys_done >= ticket.surveys_before).await;
        }
        self.current()
    }

    pub fn take_bandwidth(&self) -> Option<f64> {
        lock(self.state.as_ref()?).bandwidth.take()
    }

    /// Whether the links' rates since the last survey tell how fast the nodes are. Under other calls
    /// they tell more about each node's place in a route.
    pub fn take_even_load(&self) -> bool {
        self.state.as_ref().is_some_and(|state| std::mem::take(&mut lock(state).even_surplus) > 0.0)
    }

    pub fn finish_survey(&self, estimates: Estimates) {
        if let Some(mut state) = self.state.as_ref().map(lock) {
            state.estimates = estimates;
            state.surveys_done += 1;
        }
    }

    /// Starts to time a call. Returns false if it is not worth that, and otherwise
    /// [`observe`](Self::observe) must follow its success.
    pub fn begin(&self, task: &Task) -> bool {
        let Some(state) = self.state.as_ref().filter(|_| task.bytes() >= LARGE_BYTES) else {
            return false;
        };
        let mut state = lock(state);
        if state.open_calls == 0 {
            state.busy_since = Instant::now();
            state.bytes_since = 0.0;
        }
        state.open_calls += 1;
        true
    }

    /// Learns from a call that was planned with these estimates, and has just ended.
    pub fn observe(&self, topology: &Topology, estimates: &Estimates, task: &Task) {
        let Some(mut state) = self.state.as_ref().map(lock) else { return };
        let [inside, between] =
            select(topology, estimates, task).hops(&topology.layout, task.shape);
        let in_hops =
            inside as f64 * estimates.inside.latency + between as f64 * estimates.between.latency;
        let took = state.busy_since.elapsed().as_secs_f64();
        state.open_calls -= 1;
        let bytes = least_bytes(topology, estimates, task);
        state.bytes_since += bytes;
        let is_even =
            task.shape == Shape::AllReduce && task.bytes() > topology.sizes.tree.max(EVEN_BYTES);
        state.even_surplus += if is_even { bytes } else { -UNEVEN_WEIGHT * bytes };
        // The more calls overlap, the more of their latency is hidden.
        let rounds = task.all_rounds(topology).count() as f64;
        let mut busy = took - in_hops * rounds * bytes / state.bytes_since;
        if task.bytes() > topology.sizes.tree {
            busy = took.min(PIPELINED_SHARES * busy);
        }
        let bandwidth = state.bytes_since / busy.max(LEAST_BUSY_SHARE * took);
        // A rank that only sends is done once its sockets have the bytes.
        let has_waited = match task.shape {
            Shape::Broadcast(root) => root != topology.me,
            Shape::Reduce(root) => root == topology.me,
            Shape::Exchange => task.output.total() >= task.input.total(),
            _ => true,
        };
        if has_waited && task.bytes() >= state.largest_bytes / TELLING_SHARE {
            state.bandwidth = Some(bandwidth.max(state.bandwidth.unwrap_or(0.0)));
        }
    }
}

/// What the task must send over its tightest link, which is between sites if there are several.
fn least_bytes(topology: &Topology, estimates: &Estimates, task: &Task) -> f64 {
    let layout = &topology.layout;
    let members =
        if layout.site_count() > 1 { layout.site_count() } else { layout.node_count() } as f64;
    let away = 1.0 - 1.0 / members;
    let buffers = match task.shape {
        Shape::AllReduce if !estimates.slow_nodes.is_empty() => 1.0,
        Shape::AllReduce => 2.0 * away,
        Shape::Broadcast(_) | Shape::Reduce(_) => 1.0,
        Shape::AllGather | Shape::ReduceScatter => away,
        Shape::Exchange => away * layout.world_size() as f64 / members,
    };
    buffers * task.bytes() as f64
}
