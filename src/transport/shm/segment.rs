//! The map of a node's shared memory. Processes are named by their places on the node.
//!
//! | Part | One for each | Written by |
//! | --- | --- | --- |
//! | sleeper's word | process | it, and whoever wakes it |
//! | receipts | reader and writer | the reader |
//! | table of votes | process | it |
//! | slots, then a ring of bytes | writer and reader | the writer |
//!
//! The ring from a process to itself holds the payloads that it sends to several readers at once.
#![allow(unsafe_code)]

use crate::{limits::check_file_size, transport::Header};
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};
use std::{cell::UnsafeCell, io, os::fd::OwnedFd, ptr::NonNull, sync::atomic::AtomicU64};

pub(super) const SLOTS: usize = 64;
pub(super) const INLINE_BYTES: usize = 80;
/// The most contexts that a process can have in one job at once.
pub(crate) const VOTE_ENTRIES: usize = 16_384;
const PAGE: usize = 4096;
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// Processors fetch cache lines in pairs, so words that different processes write lie this far apart.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

/// A small frame arrives with its stamp. A larger one has its position in a ring in `inline`.
#[repr(C, align(128))]
pub(super) struct Slot {
    pub stamp: AtomicU64,
    pub header: UnsafeCell<Header>,
    pub inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

#[repr(C, align(128))]
pub(super) struct Receipts {
    pub slots: AtomicU64,
    /// For the writer's ring to this reader, and for its ring to several.
    pub rings: [AtomicU64; 2],
}

#[repr(C)]
pub(super) struct VoteEntry {
    pub context: AtomicU64,
    pub vote: AtomicU64,
}

type Slots = [Slot; SLOTS];
type VoteTable = [VoteEntry; VOTE_ENTRIES];

const _: () = assert!(size_of::<Slot>() == 128 && size_of::<Slots>().is_multiple_of(PAGE));

/// The dimensions of a segment.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub processes: usize,
    /// The size of each ring, which is a power of two.
    pub fifo_bytes: usize,
}

impl Shape {
    fn receipts_offset(self) -> usize {
        self.processes * size_of::<Apart<AtomicU64>>()
    }

    fn votes_offset(self) -> usize {
        let receipts = self.processes * self.processes * size_of::<Receipts>();
        (self.receipts_offset() + receipts).next_multiple_of(PAGE)
    }

    fn fifo_offset(self, pair: usize) -> usize {
        let first = self.votes_offset() + self.processes * size_of::<VoteTable>();
        first + pair * (size_of::<Slots>() + self.fifo_bytes)
    }

    /// Only the rings and slots that frames pass through ever take memory.
    pub fn bytes(self) -> usize {
        self.fifo_offset(self.processes * self.processes)
    }

    /// New memory of this shape, sealed so that no process can pull it from under the others.
    pub fn create(self) -> io::Result<OwnedFd> {
        check_file_size(self.bytes() as u64)?;
        let memory =
            rustix::fs::memfd_create("tierce", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&memory, self.bytes() as u64)?;
        rustix::fs::fcntl_add_seals(&memory, SEALS)?;
        Ok(memory)
    }
}

pub(super) struct Segment {
    map: MmapRaw,
    pub shape: Shape,
}

impl Segment {
    pub fn map(memory: &OwnedFd, shape: Shape) -> io::Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(memory)?.contains(SEALS);
        if !sealed || rustix::fs::fstat(memory)?.st_size as u64 != shape.bytes() as u64 {
            return Err(io::Error::other("the memory is not sealed at the expected size"));
        }
        Ok(Self { map: MmapOptions::new().len(shape.bytes()).map_raw(memory)?, shape })
    }

    /// `T` must be a type that any bits are a value of, and that is only written through cells.
    #[inline]
    fn at<T>(&self, offset: usize) -> &T {
        assert!(
            offset + size_of::<T>() <= self.map.len() && offset.is_multiple_of(align_of::<T>())
        );
        // SAFETY: the place is inside the map and aligned, and each caller names such a type.
        unsafe { &*self.map.as_ptr().add(offset).cast() }
    }

    fn pair(&self, first: usize, second: usize) -> usize {
        assert!(first.max(second) < self.shape.processes);
        first * self.shape.processes + second
    }

    #[inline]
    pub fn sleeper(&self, process: usize) -> &AtomicU64 {
        &self.at::<Apart<AtomicU64>>(process * size_of::<Apart<AtomicU64>>()).0
    }

    pub fn receipts(&self, writer: usize, reader: usize) -> &Receipts {
        self.at(self.shape.receipts_offset() + self.pair(reader, writer) * size_of::<Receipts>())
    }

    #[inline]
    pub fn votes(&self, process: usize) -> &VoteTable {
        self.at(self.shape.votes_offset() + process * size_of::<VoteTable>())
    }

    pub fn slots(&self, writer: usize, reader: usize) -> &Slots {
        self.at(self.shape.fifo_offset(self.pair(writer, reader)))
    }

    /// The first of the ring's `fifo_bytes` bytes.
    pub fn ring(&self, writer: usize, reader: usize) -> NonNull<u8> {
        let offset = self.shape.fifo_offset(self.pair(writer, reader)) + size_of::<Slots>();
        NonNull::new(self.map.as_mut_ptr().wrapping_add(offset)).expect("a map is not at address 0")
    }

    /// Faults in all of a ring, which is several times as quick as a page at a time.
    #[cold]
    pub fn populate(&self, ring: NonNull<u8>) {
        let offset = ring.addr().get() - self.map.as_ptr().addr();
        // Before Linux 5.14 this fails, and the pages come as they are written.
        let _ = self.map.advise_range(Advice::PopulateWrite, offset, self.shape.fifo_bytes);
    }
}
