//! The map of a node's shared memory.
//!
//! | Part | One for each | Written by |
//! | --- | --- | --- |
//! | sleeper's word | rank | it, and whoever wakes it |
//! | vote | rank | it |
//! | two receipts | reader and writer | the reader |
//! | headers, then cells | writer and reader; a rank's lane to itself is its lane to all | the writer |
#![allow(unsafe_code)]

use super::protocol::Place;
use crate::{collectives::Signature, topology::LocalRank};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};
use std::{io, os::fd::OwnedFd, sync::atomic::AtomicU64};

pub(super) const CELLS: u64 = 64;
const PAGE: usize = 4096;
/// Processors fetch cache lines in pairs, so words that different ranks write lie this far apart.
const LINE_PAIR: usize = 128;
const INLINE_BYTES: usize = 32;
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// One cache line, so that a small frame arrives with its stamp.
#[repr(C, align(64))]
struct Header {
    stamp: AtomicU64,
    signature: Signature,
    inline: [u8; INLINE_BYTES],
}

const HEADERS_BYTES: usize = CELLS as usize * size_of::<Header>();
const _: () = assert!(size_of::<Header>() == 64 && HEADERS_BYTES.is_multiple_of(PAGE));

/// The dimensions of a segment.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub ranks: usize,
    /// A power of two.
    pub lane_bytes: usize,
}

impl Shape {
    fn words_bytes(self) -> usize {
        ((self.ranks + self.ranks * self.ranks) * LINE_PAIR).next_multiple_of(PAGE)
    }

    /// Only the pages that frames pass through ever take memory.
    fn bytes(self) -> usize {
        self.words_bytes() + self.ranks * self.ranks * (HEADERS_BYTES + self.lane_bytes)
    }

    /// New memory of this shape, sealed so that no rank can pull it from under the others.
    pub fn create(self) -> io::Result<OwnedFd> {
        let memory =
            rustix::fs::memfd_create("tierce", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&memory, self.bytes() as u64)?;
        rustix::fs::fcntl_add_seals(&memory, SEALS)?;
        Ok(memory)
    }
}

pub(super) struct Segment {
    map: MmapRaw,
    shape: Shape,
    lanes_offset: usize,
}

impl Segment {
    pub fn map(memory: &OwnedFd, shape: Shape) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(memory)?.contains(SEALS);
        if !sealed || rustix::fs::fstat(memory)?.st_size as u64 != shape.bytes() as u64 {
            return Err(io::Error::other("the memory is not sealed at the expected size"));
        }
        let map = MmapOptions::new().len(shape.bytes()).map_raw(memory)?;
        Ok(Self { map, shape, lanes_offset: shape.words_bytes() })
    }

    #[inline]
    fn pair(&self, first: LocalRank, second: LocalRank) -> usize {
        assert!(first.0.max(second.0) < self.shape.ranks);
        first.0 * self.shape.ranks + second.0
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.lanes_offset);
        // SAFETY: the word is inside the map, aligned by both callers, and only used atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    #[inline]
    pub fn sleeper(&self, rank: LocalRank) -> &AtomicU64 {
        self.word(rank.0 * LINE_PAIR)
    }

    #[inline]
    pub fn receipt(&self, reader: LocalRank, writer: LocalRank, to_all: bool) -> &AtomicU64 {
        let line = self.shape.ranks + self.pair(reader, writer);
        self.word(line * LINE_PAIR + usize::from(to_all) * size_of::<u64>())
    }

    /// A rank gives itself no receipts, so its vote has that line.
    #[inline]
    pub fn vote(&self, rank: LocalRank) -> &AtomicU64 {
        self.receipt(rank, rank, false)
    }

    #[inline]
    pub fn cells_for(&self, len: usize) -> u64 {
        ((len * CELLS as usize + self.shape.lane_bytes - 1)
            >> self.shape.lane_bytes.trailing_zeros()) as u64
    }

    #[inline]
    pub fn slot(&self, writer: LocalRank, reader: LocalRank, place: Place, len: usize) -> Slot<'_> {
        let lane =
            self.lanes_offset + self.pair(writer, reader) * (HEADERS_BYTES + self.shape.lane_bytes);
        let start = place.first_cell * (self.shape.lane_bytes / CELLS as usize);
        assert!(place.header < CELLS as usize && start + len <= self.shape.lane_bytes);
        // SAFETY: the lane, its header and its cells were each checked to lie inside the map.
        unsafe {
            let lane = self.map.as_mut_ptr().add(lane);
            let header = lane.cast::<Header>().add(place.header);
            let inline = (&raw mut (*header).inline).cast();
            let payload =
                if len <= INLINE_BYTES { inline } else { lane.add(HEADERS_BYTES + start) };
            Slot { stamp: &(*header).stamp, signature: &raw mut (*header).signature, payload, len }
        }
    }
}

/// The memory of one frame.
pub(super) struct Slot<'a> {
    pub stamp: &'a AtomicU64,
    signature: *mut Signature,
    payload: *mut u8,
    len: usize,
}

impl<'a> Slot<'a> {
    /// # Safety
    /// The slot's place must be reserved, and not yet published.
    #[inline]
    pub unsafe fn write(&self, signature: Signature, frame: &[u8]) {
        // SAFETY: no reader looks at a reserved place.
        unsafe {
            std::slice::from_raw_parts_mut(self.payload, self.len).copy_from_slice(frame);
            self.signature.write(signature);
        }
    }

    /// # Safety
    /// The slot's place must be published, and not yet released.
    #[inline]
    pub unsafe fn signature(&self) -> Signature {
        // SAFETY: the writer leaves a published place alone, and any bits are a signature.
        unsafe { self.signature.read() }
    }

    /// # Safety
    /// The slot's place must be published for this length, and not released while the bytes are used.
    #[inline]
    pub unsafe fn payload(&self) -> &'a [u8] {
        // SAFETY: the writer leaves a published place alone.
        unsafe { std::slice::from_raw_parts(self.payload, self.len) }
    }
}
