//! Decides how many flows a link sends on, by trying more and keeping them if they help.
//!
//! Nothing else can tell a full link from a flow that is held back by a cap, by loss, by its
//! socket's buffer or by a single core. This file makes no system call.

use crate::{topology::CHUNK_BYTES, transport::frame::BULK_BYTES};
use std::time::{Duration, Instant};

/// For each card.
const MAX_FLOWS: usize = 32;
/// A trial has this many times the flows.
const GROWTH: usize = 4;
/// A trial is kept if it is this much faster. Rates differ by less for no reason.
const KEPT_GAIN: f64 = 1.2;
/// A flow that carries less than this share of the most that one has carried is held back by no cap.
const NEAR_BEST: f64 = 0.6;
/// After a trial with this gain, the next follows at once.
const PROMISING_GAIN: f64 = 1.8;
const SAMPLE_PERIOD: Duration = Duration::from_millis(4);
/// A rate is measured over this much busy time, and over this many round trips.
const MEASURING_TIME: Duration = Duration::from_millis(60);
const MEASURING_TRIPS: u32 = 6;
/// New flows reach their rate, and their receivers' buffers their size, in this many round trips.
const STARTING_TRIPS: u32 = 16;
/// Flows that carry this share of their buffers in each round trip need no trial to be given more.
const FULL_BUFFER: f64 = 0.7;
/// A cap or a core holds a flow's rate within this factor from one measurement to the next.
/// Flows that compete for a full link vary more, and further ones would only cause losses there.
const STEADY: f64 = 1.07;
/// Nor is a link tried early if the process's other links are busy for this share of its time.
const CROWDED_SHARE: f64 = 0.6;
/// More flows then also gain by taking from those links, so they must gain this much.
const KEPT_CROWDED_GAIN: f64 = 2.0;
/// After so much busy time and so many round trips, a link is tried whatever its rates look like.
/// A trial upsets it for about a twentieth of that.
const PATIENCE: Duration = Duration::from_secs(8);
const PATIENCE_TRIPS: u32 = 400;
/// A link that is busy for less than this share of the time is not what holds up the calls.
const LEAST_BUSY_SHARE: f64 = 0.8;
/// Any more idle time between two samples is taken to lie between calls.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// The busy time between two trials. It doubles after each one.
const FIRST_REST: Duration = Duration::from_secs(8);
/// A segment takes about this long to leave its flow. Flows end a frame no further apart.
const SEGMENT_TIME: Duration = Duration::from_millis(2);
/// On a longer path, a congestion control that yields to every loss takes too long to recover.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(1);
/// From this many bytes a second on, copying may take all of a core.
const CORE_RATE: f64 = 1e9;

/// What a link tells the thread that makes connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FlowNews {
    /// It wants another flow, between the cards with this number. That must be answered.
    Wanted { card: usize },
    /// Its path holds more than its sockets' buffers, so it will use this many flows.
    Outgrown { flows: usize },
    /// A trial of `tried` flows has ended. Rates are in bytes a second.
    Tried { tried: usize, rate: f64, rate_before: f64, kept: usize },
}

/// The way to a peer, for one generation of a link's flows.
pub(crate) struct Path {
    pub generation: u64,
    pub cards: usize,
    /// The pair of cards that the first flow joins.
    pub first_card: usize,
    pub tell: Box<dyn Fn(FlowNews) + Send>,
}

/// What a link's flows have done since the last sample.
#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    pub delivered_bytes: u64,
    /// Of the busiest flow.
    pub busy: Duration,
    pub elapsed: Duration,
    /// The rest cover the link's whole life. This is the busy time of all the process's links.
    pub process_busy: Duration,
    /// Whether each flow has delivered all that it had taken when the last flows had opened.
    pub has_drained: bool,
    pub round_trip: Duration,
    /// The largest of the flows' send buffers.
    pub buffer_bytes: usize,
    pub has_lost: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Setting {
    flows: usize,
    threads: usize,
    segment_bytes: usize,
    expects_loss: bool,
}

#[derive(Clone, Copy)]
enum Phase {
    /// No bulk has been sent yet.
    Fresh,
    /// Flows have been asked for.
    Opening,
    /// Bytes that were dealt under an earlier setting are still on their way, and hold up the reader.
    Draining,
    /// New flows take a few round trips to reach their rate.
    Starting,
    Measuring,
    Resting,
}

pub(super) struct Tuner {
    path: Path,
    is_remote: bool,
    setting: Setting,
    phase: Phase,
    /// During a trial, the setting that it may replace, and its rate.
    incumbent: Option<(Setting, f64)>,
    /// The pairs of cards that could not connect. The first flow's is never among them.
    failed_cards: Vec<usize>,
    open_flows: usize,
    wanted_flows: usize,
    unanswered: usize,
    rest: Duration,
    next_sample: Option<Instant>,
    /// Since the phase began.
    phase_bytes: u64,
    phase_busy: Duration,
    phase_time: Duration,
    process_busy_before: Duration,
    process_busy: Duration,
    best_flow_rate: f64,
    /// The last rate of the present setting, and for how long that has been measured.
    last_rate: f64,
    measured: Duration,
}

impl Tuner {
    /// A link that `is_remote` crosses a network. Any other only ever has a flow for each card.
    pub fn new(path: Path, is_remote: bool) -> Self {
        Self {
            path,
            is_remote,
            setting: Setting {
                flows: 1,
                threads: 1,
                segment_bytes: BULK_BYTES,
                expects_loss: false,
            },
            phase: Phase::Fresh,
            incumbent: None,
            failed_cards: Vec::new(),
            open_flows: 1,
            wanted_flows: 1,
            unanswered: 0,
            rest: FIRST_REST,
            next_sample: None,
            phase_bytes: 0,
            phase_busy: Duration::ZERO,
            phase_time: Duration::ZERO,
            best_flow_rate: 0.0,
            last_rate: 0.0,
            measured: Duration::ZERO,
            process_busy_before: Duration::ZERO,
            process_busy: Duration::ZERO,
        }
    }

    /// Starts again from one flow, and asks for those of the last setting that had proved itself.
    pub fn reconnect(&mut self, path: Path) {
        let is_fresh = matches!(self.phase, Phase::Fresh);
        let flows = self.incumbent.map_or(self.wanted_flows, |(setting, _)| setting.flows);
        *self = Self { setting: self.setting, rest: self.rest, ..Self::new(path, self.is_remote) };
        if !is_fresh {
            self.use_flows(flows);
        }
    }

    pub fn setting(&self) -> Setting {
        self.setting
    }

    #[inline]
    pub fn flows(&self) -> usize {
        self.setting.flows
    }

    #[inline]
    pub fn threads(&self) -> usize {
        self.setting.threads.min(self.setting.flows)
    }

    #[inline]
    pub fn segment_bytes(&self) -> usize {
        if self.setting.flows == 1 { CHUNK_BYTES } else { self.setting.segment_bytes }
    }

    pub fn use_threads(&mut self, threads: usize) {
        self.setting.threads = threads;
    }

    pub fn expects_loss(&self) -> bool {
        self.setting.expects_loss
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.phase, Phase::Opening)
    }

    /// Whether there is anything to decide.
    #[inline]
    pub fn is_watching(&self) -> bool {
        self.is_remote || self.path.cards > 1
    }

    /// Whether it is time for a sample.
    pub fn is_due(&mut self, now: Instant) -> bool {
        let is_due = self.next_sample.is_none_or(|next| now >= next);
        if is_due {
            self.next_sample = Some(now + SAMPLE_PERIOD);
        }
        is_due
    }

    /// No more flows will be asked for between these cards, unless they are the first flow's.
    pub fn note_failure(&mut self, card: usize) {
        if card != self.path.first_card && !self.failed_cards.contains(&card) {
            self.failed_cards.push(card);
        }
    }

    /// A request for a flow has been answered, and the link now has `open_flows`.
    pub fn note_answer(&mut self, open_flows: usize) {
        self.unanswered = self.unanswered.saturating_sub(1);
        self.open_flows = open_flows;
        self.setting.flows = self.wanted_flows.min(open_flows);
    }

    /// Every sample must pass through here.
    pub fn accumulate(&mut self, sample: &Sample) {
        self.phase_bytes += sample.delivered_bytes;
        self.phase_busy += sample.busy;
        self.process_busy = sample.process_busy;
        self.phase_time += sample.elapsed.min(sample.busy + LONGEST_PAUSE);
    }

    /// Acts on the samples so far. Up to `threads` may serve the link.
    pub fn observe(&mut self, latest: Sample, threads: usize) {
        self.setting.expects_loss |= latest.has_lost || latest.round_trip >= LONG_ROUND_TRIP;
        let trips = MEASURING_TRIPS * latest.round_trip;
        let is_measured = self.phase_busy >= MEASURING_TIME.max(trips);
        match self.phase {
            Phase::Fresh => self.use_flows(self.path.cards),
            Phase::Opening if self.unanswered == 0 => self.enter(Phase::Draining),
            Phase::Draining if latest.has_drained => self.enter(Phase::Starting),
            Phase::Starting | Phase::Measuring if is_measured && self.has_outgrown(&latest) => {
                self.size_segments();
                self.note_flow_rate(self.rate());
                self.incumbent = None;
                self.use_flows(self.more_flows());
                (self.path.tell)(FlowNews::Outgrown { flows: self.wanted_flows });
            }
            Phase::Starting if self.phase_busy >= STARTING_TRIPS * latest.round_trip => {
                self.enter(Phase::Measuring)
            }
            Phase::Measuring if is_measured => self.conclude(latest.round_trip, threads),
            Phase::Resting if self.phase_busy >= self.rest => {
                self.rest = self.rest.saturating_mul(2);
                self.enter(Phase::Measuring);
            }
            _ => {}
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.phase_bytes = 0;
        self.phase_busy = Duration::ZERO;
        self.phase_time = Duration::ZERO;
        if self.measured.is_zero() {
            self.process_busy_before = self.process_busy;
        }
    }

    fn use_flows(&mut self, flows: usize) {
        for number in self.open_flows..flows {
            self.unanswered += 1;
            let cards = (self.path.first_card..).map(|card| card % self.path.cards);
            let card = cards.filter(|card| !self.failed_cards.contains(card)).nth(number);
            (self.path.tell)(FlowNews::Wanted { card: card.unwrap_or(0) });
        }
        self.wanted_flows = flows;
        self.setting.flows = flows.min(self.open_flows);
        self.enter(Phase::Opening);
    }

    fn more_flows(&self) -> usize {
        (GROWTH * self.setting.flows).min(MAX_FLOWS * self.path.cards)
    }

    fn may_grow(&self) -> bool {
        self.is_remote && self.more_flows() > self.setting.flows
    }

    /// In bytes a second, since the phase began.
    fn rate(&self) -> f64 {
        self.phase_bytes as f64 / self.phase_busy.as_secs_f64()
    }

    fn has_outgrown(&self, latest: &Sample) -> bool {
        let in_flight = self.rate() * latest.round_trip.as_secs_f64() / self.setting.flows as f64;
        self.may_grow()
            && latest.buffer_bytes > 0
            && in_flight >= FULL_BUFFER * latest.buffer_bytes as f64
    }

    fn note_flow_rate(&mut self, rate: f64) {
        self.best_flow_rate = self.best_flow_rate.max(rate / self.setting.flows as f64);
    }

    /// Whether at this rate each flow carries nearly the most that one ever has.
    fn is_near_best(&self, rate: f64) -> bool {
        rate / self.setting.flows as f64 >= NEAR_BEST * self.best_flow_rate
    }

    fn size_segments(&mut self) {
        let bytes = self.rate() * SEGMENT_TIME.as_secs_f64() / self.setting.flows as f64;
        self.setting.segment_bytes = 1 << (bytes as usize).clamp(BULK_BYTES, CHUNK_BYTES).ilog2();
    }

    /// Ends a measurement.
    fn conclude(&mut self, round_trip: Duration, threads: usize) {
        let rate = self.rate();
        self.measured += self.phase_busy;
        self.size_segments();
        // One measurement alone may have caught a burst, which no later one would come near.
        let lasting = if self.incumbent.is_some() { rate } else { rate.min(self.last_rate) };
        self.note_flow_rate(lasting);
        let is_near_best = self.is_near_best(rate);
        let is_worth_a_trial = match self.incumbent.take() {
            Some((incumbent, rate_before)) => {
                if !self.end_trial(incumbent, rate_before, rate) {
                    return self.enter(Phase::Resting);
                }
                // Flows that share a link are each slower than one alone, even where caps hold them.
                if rate >= PROMISING_GAIN * rate_before {
                    self.best_flow_rate = rate / self.setting.flows as f64;
                }
                self.is_near_best(rate)
            }
            None => self.is_held_back(rate, round_trip, is_near_best),
        };
        if !self.may_grow() {
            return self.enter(Phase::Resting);
        }
        if !is_worth_a_trial {
            return self.enter(Phase::Measuring);
        }
        // The last measurement may have caught a bad moment.
        let best = self.best_flow_rate * self.setting.flows as f64;
        self.incumbent = Some((self.setting, if is_near_best { best } else { rate }));
        self.measured = Duration::ZERO;
        if rate >= CORE_RATE {
            self.use_threads(threads);
        }
        self.use_flows(self.more_flows());
    }

    /// Whether the measurement that has just ended makes a trial worth its cost.
    fn is_held_back(&mut self, rate: f64, round_trip: Duration, is_near_best: bool) -> bool {
        let last_rate = std::mem::replace(&mut self.last_rate, rate);
        let is_steady = rate < STEADY * last_rate && last_rate < STEADY * rate;
        let is_busy = self.phase_busy >= self.phase_time.mul_f64(LEAST_BUSY_SHARE);
        let is_overdue = self.measured >= PATIENCE.max(PATIENCE_TRIPS * round_trip);
        is_busy && (is_overdue || is_steady && is_near_best && !self.is_crowded())
    }

    fn is_crowded(&self) -> bool {
        self.process_busy - self.process_busy_before > self.measured.mul_f64(1.0 + CROWDED_SHARE)
    }

    /// Keeps the better setting. Returns true if that is the new one.
    fn end_trial(&mut self, incumbent: Setting, rate_before: f64, rate: f64) -> bool {
        let tried = self.setting.flows;
        let least_gain = if self.is_crowded() { KEPT_CROWDED_GAIN } else { KEPT_GAIN };
        let is_kept = rate >= least_gain * rate_before;
        if !is_kept {
            self.setting = Setting { expects_loss: self.setting.expects_loss, ..incumbent };
            self.wanted_flows = incumbent.flows;
        }
        self.last_rate = 0.0;
        self.measured = Duration::ZERO;
        (self.path.tell)(FlowNews::Tried { tried, rate, rate_before, kept: self.setting.flows });
        is_kept
    }
}
