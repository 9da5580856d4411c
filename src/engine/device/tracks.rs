//! The streams of a context's collectives.
//!
//! Between nodes there are two, which calls take in turn. One call's data then go down and fill the link
//! while the call before it waits for its last chunks. Calls are still confirmed in order, so one that
//! has ended comes after all earlier ones.

use crate::{
    cuda::{Flight, Span, Stream},
    error::Result,
    sync::lock,
    topology::Topology,
};
use std::{
    ops::Range,
    sync::{Arc, Mutex, Weak},
};

pub(super) struct Tracks {
    /// The first is the context's own.
    pub streams: Vec<Stream>,
    latest: Mutex<Run>,
}

/// The latest calls, as far back as they are on one track.
#[derive(Default)]
struct Run {
    track: usize,
    last: Weak<Flight>,
    /// They cover all its buffers.
    addresses: Vec<Range<u64>>,
}

/// Past this many, one range stands for all.
const MAX_RANGES: usize = 8;

fn add(ranges: &mut Vec<Range<u64>>, more: impl Iterator<Item = Range<u64>>) {
    ranges.extend(more.filter(|range| !range.is_empty()));
    if ranges.len() > MAX_RANGES {
        let hull = ranges.drain(..).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        ranges.extend(hull);
    }
}

impl Tracks {
    pub fn new(own: &Stream, topology: &Topology) -> Result<Self> {
        let mut streams = vec![own.clone()];
        if !topology.is_one_node() {
            streams.push(Stream::urgent(own.device())?);
        }
        Ok(Self { streams, latest: Mutex::default() })
    }

    pub fn count(&self) -> usize {
        self.streams.len()
    }

    /// The track of the call with this number. All ranks find the same.
    pub fn of(&self, number: u64) -> usize {
        number as usize % self.count()
    }

    pub fn has(&self, stream: &Stream) -> bool {
        self.streams.iter().any(|own| own.as_raw() == stream.as_raw())
    }

    /// For a call that begins to be queued. It waits for the other track if they share any memory.
    pub fn enter(&self, flight: &Arc<Flight>, buffers: &[Span]) -> Result<()> {
        let track = usize::from(flight.stream.as_raw() != self.streams[0].as_raw());
        let mut own = Vec::new();
        add(&mut own, buffers.iter().map(|buffer| buffer.addresses()));
        let mut latest = lock(&self.latest);
        let before = std::mem::replace(&mut latest.last, Arc::downgrade(flight)).upgrade();
        if std::mem::replace(&mut latest.track, track) == track && before.is_some() {
            add(&mut latest.addresses, own.into_iter());
            return Ok(());
        }
        let meets = |theirs: &Range<u64>| {
            own.iter().any(|own| own.start < theirs.end && theirs.start < own.end)
        };
        let conflicts = latest.addresses.iter().any(meets);
        latest.addresses = own;
        drop(latest);
        before.filter(|_| conflicts).map_or(Ok(()), |before| before.precede(&flight.stream))
    }

    /// Makes the context's own stream wait for the other.
    pub fn merge(&self) -> Result<()> {
        self.streams[1..].iter().try_for_each(|other| self.streams[0].follow(other))
    }
}
