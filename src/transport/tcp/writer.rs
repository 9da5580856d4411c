//! Deals frames to a link's flows. Payloads move straight from the callers' memory where they can.
//!
//! A frame must not be left half written, since its caller may fail or stall while other channels
//! need the link. So whatever the sockets have no room for is copied, and goes later.

use super::{
    crew::{Crew, MAX_THREADS},
    segment::{SEGMENT_BYTES, Segment},
    tuner::{Path, Sample, Tuner},
};
use crate::{
    net::{DataStream, LinkError, Statistics},
    topology::{CHUNK_BYTES, COALESCED_BYTES},
    transport::{Header, frame::BULK_BYTES},
};
use bytemuck::{Zeroable, bytes_of};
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

struct Flow {
    stream: Arc<DataStream>,
    backlog: Vec<u8>,
    /// How much of the backlog has been written.
    written: usize,
    /// As they were at the last sample.
    sampled: Statistics,
}

impl Flow {
    /// Only the pages of the backlog that are used take memory.
    fn new(stream: Arc<DataStream>) -> Self {
        let backlog = Vec::with_capacity(BATCH_BYTES + SEGMENT_BYTES + CHUNK_BYTES);
        Self { stream, backlog, written: 0, sampled: Statistics::default() }
    }

    #[inline]
    fn append(&mut self, segment: &Segment, payload: &[u8]) {
        self.backlog.extend_from_slice(bytes_of(segment));
        self.backlog.extend_from_slice(payload);
    }

    /// Takes the segment if the socket has room for the backlog and for a part of it.
    fn offer(
        &mut self,
        segment: &Segment,
        payload: &[u8],
        is_dealt: bool,
    ) -> Result<bool, LinkError> {
        let segment = bytes_of(segment);
        let backlog = &self.backlog[self.written..];
        let waiting = backlog.len();
        let parts = [backlog, segment, payload].map(IoSlice::new);
        let written = self.stream.write_vectored(&parts, is_dealt)?;
        self.advance(written.min(waiting));
        let Some(written @ 1..) = written.checked_sub(waiting) else { return Ok(false) };
        self.backlog.extend_from_slice(&segment[written.min(SEGMENT_BYTES)..]);
        self.backlog.extend_from_slice(&payload[written.saturating_sub(SEGMENT_BYTES)..]);
        Ok(true)
    }

    #[inline]
    fn flush(&mut self) -> Result<bool, LinkError> {
        if !self.backlog.is_empty() {
            self.advance(self.stream.write(&self.backlog[self.written..])?);
        }
        Ok(self.backlog.is_empty())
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

pub(in crate::transport) struct Writer {
    flows: Vec<Flow>,
    tuner: Tuner,
    crew: Arc<Crew>,
    next_number: u32,
    /// The flow that is offered the next segment first.
    turn: usize,
    /// The end of a frame for which no flow had room, and how much of it has been dealt since.
    undealt: Vec<u8>,
    undealt_header: Header,
    dealt: usize,
    /// All the bytes of the segments so far.
    taken_bytes: u64,
    /// That count when the sockets were last found to hold nothing unsent.
    nudged_bytes: u64,
    /// What the samples add up to since the rate was last taken.
    traffic: (u64, Duration),
    sampled_at: Instant,
}

impl Writer {
    pub fn new(first: Arc<DataStream>, path: Path, crew: Arc<Crew>) -> Self {
        Self {
            tuner: Tuner::new(path, first.is_remote()),
            flows: vec![Flow::new(first)],
            crew,
            next_number: 0,
            turn: 0,
            undealt: Vec::new(),
            undealt_header: Header::zeroed(),
            dealt: 0,
            taken_bytes: 0,
            nudged_bytes: 0,
            traffic: (0, Duration::ZERO),
            sampled_at: Instant::now(),
        }
    }

    /// Answers a request for a flow between these cards, with `None` if that could not be opened.
    pub fn add(&mut self, card: usize, stream: Option<Arc<DataStream>>) {
        if stream.is_none() {
            self.tuner.note_failure(card);
        }
        self.flows.extend(stream.map(Flow::new));
        self.undealt.reserve(CHUNK_BYTES - self.undealt.len());
        self.tuner.note_answer(self.flows.len());
        self.configure();
    }

    #[cfg(test)]
    pub fn share_among_threads(&mut self) {
        self.tuner.use_threads(self.crew.threads());
    }

    pub fn streams(&self) -> Vec<Arc<DataStream>> {
        self.flows.iter().map(|flow| flow.stream.clone()).collect()
    }

    /// How many flows are in use.
    pub fn flow_count(&self) -> usize {
        self.tuner.flows()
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

    #[inline]
    pub fn send(&mut self, header: &Header, payload: &[u8], more: bool) -> Result<bool, LinkError> {
        if !self.undealt.is_empty() && !self.deal_undealt()? {
            return Ok(false);
        }
        let batch_bytes = self.flows[0].backlog.len() + SEGMENT_BYTES + payload.len();
        if payload.len() <= COALESCED_BYTES && batch_bytes <= BATCH_BYTES {
            let segment = self.segment(header, payload);
            self.flows[0].append(&segment, payload);
            self.count(payload);
            return Ok(more || self.flush().map(|_| true)?);
        }
        if payload.len() >= BULK_BYTES && self.tuner.is_watching() {
            self.tune();
        }
        let Some(dealt) = self.deal(header, payload)? else { return Ok(false) };
        self.undealt.extend_from_slice(&payload[dealt..]);
        self.undealt_header = *header;
        Ok(true)
    }

    #[inline]
    pub fn flush(&mut self) -> Result<bool, LinkError> {
        let mut is_flushed = self.undealt.is_empty() || self.deal_undealt()?;
        for flow in &mut self.flows {
            is_flushed &= flow.flush()?;
        }
        Ok(is_flushed)
    }

    /// Has each flow try again to send what its socket holds. Returns false if none holds anything.
    pub fn nudge(&mut self) -> bool {
        if self.nudged_bytes == self.taken_bytes {
            return false;
        }
        let holding = self.flows.iter().filter(|flow| flow.stream.nudge()).count();
        if holding == 0 {
            self.nudged_bytes = self.taken_bytes;
        }
        holding > 0
    }

    #[inline]
    fn segment(&self, header: &Header, payload: &[u8]) -> Segment {
        Segment::new(self.next_number, payload.len(), *header)
    }

    #[inline]
    fn count(&mut self, payload: &[u8]) {
        self.next_number = self.next_number.wrapping_add(1);
        self.taken_bytes += (SEGMENT_BYTES + payload.len()) as u64;
    }

    /// Returns true once nothing is left.
    fn deal_undealt(&mut self) -> Result<bool, LinkError> {
        let undealt = std::mem::take(&mut self.undealt);
        let header = self.undealt_header;
        let dealt = self.deal(&header, &undealt[self.dealt..]);
        self.undealt = undealt;
        self.dealt += dealt?.unwrap_or(0);
        if self.dealt == self.undealt.len() {
            self.undealt.clear();
            self.dealt = 0;
        }
        Ok(self.undealt.is_empty())
    }

    /// Offers segments to the flows in turn, until none has room. Returns how much of `payload` they
    /// have taken, if they have taken any segment.
    fn deal(&mut self, header: &Header, payload: &[u8]) -> Result<Option<usize>, LinkError> {
        let flows = self.tuner.flows();
        let threads = self.tuner.threads();
        if threads > 1
            && payload.len() >= threads * BULK_BYTES
            && self.deal_in_parallel(header, payload)?
        {
            return Ok(Some(payload.len()));
        }
        let mut dealt = None;
        let mut refusals = 0;
        while refusals < flows && dealt != Some(payload.len()) {
            let rest = &payload[dealt.unwrap_or(0)..];
            let part = &rest[..rest.len().min(self.tuner.segment_bytes())];
            let segment = self.segment(header, part);
            self.turn = (self.turn + 1) % flows;
            if self.flows[self.turn].offer(&segment, part, flows > 1)? {
                self.count(part);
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
    fn deal_in_parallel(&mut self, header: &Header, payload: &[u8]) -> Result<bool, LinkError> {
        let threads = self.tuner.threads();
        let flows = self.tuner.flows();
        let first = (self.turn + 1) % flows;
        if (first..first + threads).any(|index| !self.flows[index % flows].backlog.is_empty()) {
            return Ok(false);
        }
        let mut segments = SmallVec::<[_; MAX_THREADS]>::new();
        for part in payload.chunks(payload.len().div_ceil(threads)) {
            segments.push((self.segment(header, part).shared(), part));
            self.count(part);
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
        let mut sample = Sample { taken_bytes: self.taken_bytes, elapsed, ..Sample::default() };
        for flow in &mut self.flows {
            let now = flow.stream.statistics();
            let before = std::mem::replace(&mut flow.sampled, now);
            sample.delivered_bytes +=
                now.acknowledged_bytes.saturating_sub(before.acknowledged_bytes);
            sample.busy = sample.busy.max(now.busy.saturating_sub(before.busy));
            sample.buffer_bytes = sample.buffer_bytes.max(now.buffer_bytes);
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
    fn configure(&self) {
        let unsent = (self.tuner.flows() > 1).then(|| self.tuner.segment_bytes());
        for flow in &self.flows {
            flow.stream.limit_unsent(unsent);
            if self.tuner.expects_loss() {
                flow.stream.withstand_loss();
            }
        }
    }
}
