//! One process's ends of its node's FIFOs.
#![allow(unsafe_code)]

use super::{
    Doorbell, Shape,
    fifo::{Fifo, Ring, Stretch, ring_len},
    protocol::{self, AWAKE, Cursor},
    segment::{INLINE_BYTES, Segment},
    votes::VoteTables,
};
use crate::{
    net::LinkError,
    sync::lock,
    topology::{Layout, fifo_bytes},
    transport::{ChannelId, Header, Multiplexer, Pace, link::Link, multiplexer::OpenContexts},
};
use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard, atomic::Ordering::Relaxed},
};

/// Whether this process may make shared memory and doorbells at all. Some sandboxes forbid them.
pub(crate) fn can_share_memory() -> bool {
    Shape { processes: 1, fifo_bytes: 0 }.create().is_ok() && Doorbell::new().is_ok()
}

/// The size of the file that so many processes share, in a job with this layout.
pub(crate) fn shared_memory_bytes(processes: usize, job: &Layout) -> u64 {
    Shape { processes, fifo_bytes: fifo_bytes(job) }.bytes() as u64
}

pub(crate) struct NodeMemory {
    segment: Arc<Segment>,
    me: usize,
    links: Mutex<NodeLinks>,
}

pub(crate) struct NodeLinks {
    /// By place. This process's own is never used.
    pub links: Box<[Multiplexer<Fifo>]>,
    multicast: Cursor,
    ring_bytes: u64,
}

/// Which of the readers is in the way, and its error if it is not just slow.
type Obstacle = (usize, Option<LinkError>);

impl NodeMemory {
    pub fn map(file: &OwnedFd, shape: Shape, me: usize, open: &OpenContexts) -> io::Result<Self> {
        let segment = Arc::new(Segment::map(file, shape)?);
        let link = |peer| Multiplexer::new(Fifo::new(&segment, me, peer), open.clone());
        let links = NodeLinks {
            links: (0..shape.processes).map(link).collect(),
            multicast: Cursor::default(),
            ring_bytes: shape.fifo_bytes as u64,
        };
        Ok(Self { segment, me, links: Mutex::new(links) })
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, NodeLinks> {
        lock(&self.links)
    }

    #[inline]
    pub fn votes(&self) -> VoteTables<'_> {
        VoteTables::new(&self.segment, self.me)
    }

    /// Rings those that sleep among the places in `touched`, modulo 64. A fence must come first.
    #[inline]
    pub fn wake(&self, mut touched: u64, doorbell: &Doorbell) {
        while touched != 0 {
            let mut place = touched.trailing_zeros() as usize;
            touched &= touched - 1;
            while place < self.segment.shape.processes {
                if let Some(name) = protocol::claim_sleeper(self.segment.sleeper(place)) {
                    doorbell.ring(name);
                }
                place += 64;
            }
        }
    }

    pub fn announce_sleep(&self, doorbell: &Doorbell) {
        protocol::announce_sleep(self.segment.sleeper(self.me), doorbell.name);
    }

    pub fn withdraw_sleep(&self) {
        self.segment.sleeper(self.me).store(AWAKE, Relaxed);
    }
}

impl NodeLinks {
    /// The payload of the frame that `peek` has just shown on the link at `place`.
    #[inline]
    pub fn payload(&self, place: usize, channel: ChannelId) -> &[u8] {
        let link = &self.links[place];
        link.stashed_payload(channel).unwrap_or_else(|| link.link.payload())
    }

    /// Sends a frame to all of `readers`, or to none. A large payload is copied only once, unless a
    /// process outside `readers` holds up the ring for that: another group must not block this one.
    pub fn multicast(
        &mut self,
        readers: impl Iterator<Item = usize> + Clone,
        header: &Header,
        payload: &[u8],
        pace: &Pace,
    ) -> Result<(), Obstacle> {
        for (reader, place) in readers.clone().enumerate() {
            let link = &mut self.links[place];
            let may_send = link.may_send(header.channel(), pace).map_err(|e| (reader, Some(e)))?;
            if !may_send || !link.link.has_slot() {
                return Err((reader, None));
            }
        }
        let shared = self.place_payload(readers.clone(), payload)?;
        for (reader, place) in readers.enumerate() {
            let link = &mut self.links[place];
            match shared {
                // SAFETY: each reader has a slot.
                Some(stretch) => unsafe { link.link.publish_stretch(header, stretch) },
                None => {
                    _ = link.link.send(header, payload, false).map_err(|e| (reader, Some(e)))?
                }
            }
            link.note_sent(payload.len(), pace);
        }
        Ok(())
    }

    /// Puts the payload in the multicast ring, or returns `None` if each reader has room for a copy.
    fn place_payload(
        &mut self,
        mut readers: impl Iterator<Item = usize> + Clone,
        payload: &[u8],
    ) -> Result<Option<Stretch>, Obstacle> {
        let Self { links, multicast, ring_bytes } = self;
        assert!(payload.len() <= links[0].max_payload(), "a frame outgrew its FIFO");
        if payload.len() <= INLINE_BYTES {
            return Ok(None);
        }
        let len = ring_len(payload.len());
        let all_freed = multicast.end;
        let mut slowest = None;
        let start = multicast.reserve(len, *ring_bytes, || {
            let receipts = links.iter().map(|link| link.link.multicast_receipt()).enumerate();
            slowest = receipts.filter_map(|(place, receipt)| Some((receipt?, place))).min();
            slowest.map_or(all_freed, |(receipt, _)| receipt)
        });
        if let Some(start) = start {
            let stretch = Stretch { ring: Ring::Multicast, start };
            // SAFETY: the stretch was just reserved, and every link leads to the same multicast ring.
            unsafe { links[0].link.fill(stretch, payload) };
            multicast.end = start + len;
            return Ok(Some(stretch));
        }
        let is_slowest = |place| slowest.is_some_and(|slowest| slowest.1 == place);
        let is_full = |place: usize| links[place].link.reserve(payload.len()).is_none();
        match readers.clone().position(is_slowest).or_else(|| readers.position(is_full)) {
            Some(reader) => Err((reader, None)),
            None => Ok(None),
        }
    }
}
