//! Deals segments to a link's flows. Payloads move straight from the callers' memory where they can.
//!
//! A segment must not be left half written, since its caller may fail or stall while other channels
//! need the link. So whatever its socket has no room for is copied, and goes later.

use super::{
    crew::{Crew, MAX_THREADS},
    segment::{Kind, SEGMENT_BYTES, Segment},
    tuner::{Path, Sample, Tuner},
};
use crate::{
    net::{ByteStream, Closed, Statistics},
    observe::Traffic,
    topology::{CHUNK_BYTES, COALESCED_BYTES},
    transport::frame::BULK_BYTES,
};
use bytemuck::bytes_of;
use smallvec::SmallVec;
use std::{
    io::IoSlice,
    sync::Arc,
    time::{Duration, Instant},
};

/// Small frames are held back to share a system call until they come to this.
const BATCH_BYTES: usize = 32 << 10;
/// The kernel counts busy time in ticks of its clock, of up to this length.
const KERNEL_TICK: Duration = Duration::from_millis(4);

struct Outflow<S> {
    stream: Arc<S>,
    backlog: Vec<u8>,
    /// How much of the backlog has been written.
    written: usize,
    /// What its latest segment has acknowledged.
    acknowledged: u32,
    /// Whether it has taken a segment since the last beat.
    has_spoken: bool,
    /// The bytes of all its segments, and that count when the link's last flows had opened.
    taken_bytes: u64,
    earlier_bytes: u64,
    /// As they were at the last sample.
    sampled: Statistics,
}

impl<S: ByteStream> Outflow<S> {
    /// Only the pages of the backlog that are used take memory.
    fn new(stream: Arc<S>) -> Self {
        Self {
            stream,
            backlog: Vec::with_capacity(BATCH_BYTES + SEGMENT_BYTES + CHUNK_BYTES),
            written: 0,
            acknowledged: 0,
            has_spoken: false,
            taken_bytes: 0,
            earlier_bytes: 0,
            sampled: Statistics::default(),
        }
    }

    #[inline]
    fn append(&mut self, segment: &Segment, payload: &[u8]) {
        self.keep(segment, payload, 0);
    }

    /// Takes the segment if the socket has room for the backlog and for a part of it.
    fn offer(&mut self, segment: &Segment, payload: &[u8], is_dealt: bool) -> Result<bool, Closed> {
        let backlog = &self.backlog[self.written..];
        let waiting = backlog.len();
        let parts = [backlog, bytes_of(segment), payload].map(IoSlice::new);
        let written = self.stream.write(&parts, is_dealt)?;
        self.advance(written.min(waiting));
        let Some(written @ 1..) = written.checked_sub(waiting) else { return Ok(false) };
        self.keep(segment, payload, written);
        Ok(true)
    }

    /// Takes a segment, of which so many bytes have been written.
    #[inline]
    fn keep(&mut self, segment: &Segment, payload: &[u8], written: usize) {
        self.backlog.extend_from_slice(&bytes_of(segment)[written.min(SEGMENT_BYTES)..]);
        self.backlog.extend_from_slice(&payload[written.saturating_sub(SEGMENT_BYTES)..]);
        self.acknowledged = segment.acknowledged;
        self.has_spoken = true;
        self.taken_bytes += (SEGMENT_BYTES + payload.len()) as u64;
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<bool, Closed> {
        if !self.backlog.is_empty() {
            self.advance(self.stream.write(&[IoSlice::new(&self.backlog[self.written..])], false)?);
        }
        Ok(self.backlog.is_empty() && self.stream.flush()?)
    }

    #[inline]
    fn advance(&mut self, written: usize) {
        self.written += written;
        if self.written == self.backlog.len() {
            self.backlog.clear();
            self.written = 0;
        }
    }
}

pub(in crate::transport) struct Writer<S> {
    flows: Vec<Outflow<S>>,
    tuner: Tuner,
    crew: Arc<Crew>,
    /// The flow that is offered the next segment first.
    turn: usize,
    /// The bytes that the flows had taken when their sockets were last found to hold nothing unsent.
    nudged_bytes: u64,
    /// Whether a wait for the sockets to empty has changed their limits on unsent bytes.
    is_emptying: bool,
    /// What the samples add up to since the rate was last taken.
    traffic: (u64, Duration),
    sampled_at: Instant,
}

impl<S: ByteStream> Writer<S> {
    pub(super) fn new(first: Arc<S>, path: Path, crew: Arc<Crew>) -> Self {
        Self {
            tuner: Tuner::new(path, first.is_remote()),
            flows: vec![Outflow::new(first)],
            crew,
            turn: 0,
            nudged_bytes: 0,
            is_emptying: false,
            traffic: (0, Duration::ZERO),
            sampled_at: Instant::now(),
        }
    }

    /// Drops every flow for this one, and asks for as many as were in use.
    pub(super) fn reconnect(&mut self, first: Arc<S>, path: Path) {
        self.flows = vec![Outflow::new(first)];
        self.nudged_bytes = 0;
        self.tuner.reconnect(path);
        self.configure();
    }

    /// Answers a request for a flow between these cards, with `None` if that could not be opened.
    pub(super) fn add(&mut self, card: usize, stream: Option<Arc<S>>) {
        if stream.is_none() {
            self.tuner.note_failure(card);
        }
        self.flows.extend(stream.map(Outflow::new));
        self.tuner.note_answer(self.flows.len());
        self.configure();
    }

    #[cfg(test)]
    pub fn share_among_threads(&mut self) {
        self.tuner.use_threads(self.crew.threads());
    }

    /// How many flows are in use.
    pub fn flow_count(&self) -> usize {
        self.tuner.flows()
    }

    /// What the flows have delivered since they were opened. The tuner's samples are left alone.
    pub fn total_traffic(&self) -> Traffic {
        let mut total = Traffic::default();
        for statistics in self.flows.iter().map(|flow| flow.stream.statistics()) {
            total.bytes += statistics.acknowledged_bytes;
            total.busy = total.busy.max(statistics.busy);
        }
        total.busy = total.busy.max(KERNEL_TICK);
        total
    }

    /// The bytes that the link has delivered since its rate was last taken.
    pub fn recent_bytes(&mut self) -> u64 {
        self.sample();
        self.traffic.0
    }

    /// The bytes a second at which it carried those while it was busy. Returns `None` if they are fewer
    /// than `least_bytes`.
    pub fn take_rate(&mut self, least_bytes: u64) -> Option<f64> {
        let (bytes, busy) = std::mem::take(&mut self.traffic);
        (bytes >= least_bytes).then(|| bytes as f64 / busy.max(KERNEL_TICK).as_secs_f64())
    }

    /// Takes what the flows have room for of a payload, which `segment` describes as a whole. Returns
    /// how much that is, if they have taken any segment. A small one is held back until a flush.
    #[inline]
    pub(super) fn write(
        &mut self,
        segment: &Segment,
        payload: &[u8],
    ) -> Result<Option<usize>, Closed> {
        let batch_bytes = self.flows[0].backlog.len() + SEGMENT_BYTES + payload.len();
        if payload.len() <= COALESCED_BYTES && batch_bytes <= BATCH_BYTES {
            self.flows[0].append(segment, payload);
            return Ok(Some(payload.len()));
        }
        if self.is_emptying {
            self.configure();
        }
        if payload.len() >= BULK_BYTES && self.tuner.is_watching() {
            self.tune();
        }
        self.deal(segment, payload)
    }

    #[inline(always)]
    pub(super) fn flush(&mut self) -> Result<bool, Closed> {
        let mut is_flushed = true;
        for flow in &mut self.flows {
            is_flushed &= flow.flush()?;
        }
        Ok(is_flushed)
    }

    /// The flow that carries the notices.
    pub(super) fn first(&self) -> &S {
        &self.flows[0].stream
    }

    pub(super) fn flush_first(&mut self) -> Result<bool, Closed> {
        self.flows[0].flush()
    }

    /// Has a notice go with the next flush.
    pub(super) fn notify(&mut self, notice: &Segment) {
        self.flows[0].append(notice, &[]);
    }

    /// The position that the peer has last been told of.
    #[inline]
    pub(super) fn acknowledged(&self) -> u32 {
        self.flows[0].acknowledged
    }

    /// Sends a beat on each flow from this one on that has been idle since the last.
    pub(super) fn beat(&mut self, first: usize, received: u32) -> Result<(), Closed> {
        for flow in &mut self.flows[first..] {
            if flow.flush()? && !flow.has_spoken {
                flow.append(&Segment::notice(Kind::Beat, 0, received), &[]);
                flow.flush()?;
            }
            flow.has_spoken = false;
        }
        Ok(())
    }

    /// Whether all that the sockets have taken has left this machine.
    pub(super) fn has_sent_all(&mut self) -> bool {
        let has_sent_all = self.flows.iter().all(|flow| flow.stream.has_sent_all());
        if has_sent_all && self.is_emptying {
            self.configure();
        }
        self.is_emptying = !has_sent_all;
        has_sent_all
    }

    /// Has each flow try again to send what its socket holds. Returns false if none holds anything.
    pub fn nudge(&mut self) -> bool {
        let taken_bytes = self.flows.iter().map(|flow| flow.taken_bytes).sum();
        if self.nudged_bytes == taken_bytes {
            return false;
        }
        let holding = self.flows.iter().filter(|flow| flow.stream.nudge()).count();
        if holding == 0 {
            self.nudged_bytes = taken_bytes;
        }
        holding > 0
    }

    /// Offers segments to the flows in turn, until none has room. Returns how much of `payload` they
    /// have taken, if they have taken any segment.
    fn deal(&mut self, whole: &Segment, payload: &[u8]) -> Result<Option<usize>, Closed> {
        let flows = self.tuner.flows();
        let threads = self.tuner.threads();
        if threads > 1
            && payload.len() >= threads * BULK_BYTES
            && self.deal_in_parallel(whole, payload)?
        {
            return Ok(Some(payload.len()));
        }
        let mut dealt = None;
        let mut refusals = 0;
        while refusals < flows && dealt != Some(payload.len()) {
            let rest = &payload[dealt.unwrap_or(0)..];
            let part = &rest[..rest.len().min(self.tuner.segment_bytes())];
            let segment = whole.part(dealt.unwrap_or(0), part.len());
            self.turn = (self.turn + 1) % flows;
            if self.flows[self.turn].offer(&segment, part, flows > 1)? {
                dealt = Some(dealt.unwrap_or(0) + part.len());
                refusals = 0;
            } else {
                refusals += 1;
            }
        }
        Ok(dealt)
    }

    /// Has each thread of the crew write an equal part, on a flow of its own. Returns false if one of
    /// those flows has a backlog, since the network is then the limit.
    #[cold]
    fn deal_in_parallel(&mut self, whole: &Segment, payload: &[u8]) -> Result<bool, Closed> {
        let threads = self.tuner.threads();
        let flows = self.tuner.flows();
        let first = (self.turn + 1) % flows;
        for index in first..first + threads {
            if !self.flows[index % flows].flush()? {
                return Ok(false);
            }
        }
        let mut segments = SmallVec::<[_; MAX_THREADS]>::new();
        let part_bytes = payload.len().div_ceil(threads);
        for (index, part) in payload.chunks(part_bytes).enumerate() {
            segments.push((whole.part(index * part_bytes, part.len()).shared(), part));
            self.turn = (self.turn + 1) % flows;
        }
        let (before, after) = self.flows[..flows].split_at_mut(first);
        let writes = after.iter_mut().chain(before).zip(segments).map(|write| (write, Ok(())));
        let mut writes: SmallVec<[_; MAX_THREADS]> = writes.collect();
        self.crew.for_each(&mut writes, |((flow, (segment, part)), outcome)| {
            match flow.offer(segment, part, true) {
                Ok(false) => flow.append(segment, part),
                taken => *outcome = taken.map(drop),
            }
        });
        writes.into_iter().try_for_each(|(_, outcome)| outcome).map(|()| true)
    }

    fn tune(&mut self) {
        if self.tuner.is_due(Instant::now()) {
            let sample = self.sample();
            let before = self.tuner.setting();
            self.tuner.observe(sample, self.crew.threads());
            if self.tuner.setting() != before {
                self.configure();
            }
        }
    }

    fn sample(&mut self) -> Sample {
        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut self.sampled_at, now);
        let mut sample = Sample { has_drained: true, elapsed, ..Sample::default() };
        for flow in &mut self.flows {
            let now = flow.stream.statistics();
            let before = std::mem::replace(&mut flow.sampled, now);
            sample.delivered_bytes +=
                now.acknowledged_bytes.saturating_sub(before.acknowledged_bytes);
            sample.busy = sample.busy.max(now.busy.saturating_sub(before.busy));
            sample.buffer_bytes = sample.buffer_bytes.max(now.buffer_bytes);
            if self.tuner.is_opening() {
                flow.earlier_bytes = flow.taken_bytes;
            }
            sample.has_drained &= now.acknowledged_bytes >= flow.earlier_bytes;
            sample.has_lost |= now.retransmissions > 0;
        }
        sample.round_trip = self.flows[0].sampled.least_round_trip.unwrap_or_default();
        sample.process_busy = self.crew.add_busy_time(sample.busy);
        self.traffic.0 += sample.delivered_bytes;
        self.traffic.1 += sample.busy;
        self.tuner.accumulate(&sample);
        sample
    }

    /// Only a flow that holds little unsent can show by its room how fast it is.
    fn configure(&mut self) {
        self.is_emptying = false;
        let unsent = (self.tuner.flows() > 1).then(|| self.tuner.segment_bytes());
        for flow in &self.flows {
            flow.stream.limit_unsent(unsent);
            if self.tuner.expects_loss() {
                flow.stream.withstand_loss();
            }
        }
    }
}
