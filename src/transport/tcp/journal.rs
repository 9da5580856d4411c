//! Copies of the frames that a link has sent, which are kept until the peer has read them.
//!
//! A call overwrites what it has sent, and gives its buffers back when it ends. The kernel's copy is
//! lost with its connection. So only this one can be sent again.

use super::segment::HEADER_BYTES;
use crate::{sync::lock, topology::CHUNK_BYTES, transport::Header};
use bytemuck::{bytes_of, pod_read_unaligned};
use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

/// What a process's links may keep between them, beyond a block each.
pub(in crate::transport) const POOL_BYTES: usize = 32 << 20;
/// It holds the largest frame, or several smaller ones with their headers.
const BLOCK_BYTES: usize = CHUNK_BYTES + 32 * HEADER_BYTES;
/// A reader acknowledges unasked after so many bytes. The more links share a pool, the fewer.
const MOST_UNACKNOWLEDGED: usize = 1 << 20;
const LEAST_UNACKNOWLEDGED: usize = 64 << 10;

/// The blocks that a process's journals share. Only the pages that are used take memory.
pub(in crate::transport) struct Pool {
    /// The block that was given back last is taken first, since it may still be in the cache.
    free: Mutex<Vec<Vec<u8>>>,
    blocks: usize,
    journals: AtomicUsize,
    is_short: AtomicBool,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        let blocks = bytes / CHUNK_BYTES;
        Self {
            free: Mutex::new((0..blocks).map(|_| Vec::with_capacity(BLOCK_BYTES)).collect()),
            blocks,
            journals: AtomicUsize::new(0),
            is_short: AtomicBool::new(false),
        }
    }

    /// Whether a journal has been refused a block since this was last asked.
    pub fn take_is_short(&self) -> bool {
        self.is_short.load(Relaxed) && self.is_short.swap(false, Relaxed)
    }
}

struct Block {
    /// The position of its first frame.
    start: u64,
    bytes: Vec<u8>,
}

pub(super) struct Journal {
    pool: Arc<Pool>,
    /// There is always one, so that no link depends on the others to go on.
    blocks: VecDeque<Block>,
    acknowledged: u64,
    end: u64,
}

impl Journal {
    pub fn new(pool: Arc<Pool>) -> Self {
        pool.journals.fetch_add(1, Relaxed);
        let mut blocks = VecDeque::with_capacity(1 + pool.blocks);
        blocks.push_back(Block { start: 0, bytes: Vec::with_capacity(BLOCK_BYTES) });
        Self { pool, blocks, acknowledged: 0, end: 0 }
    }

    /// The peer has everything before this position.
    #[inline]
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn has_borrowed(&self) -> bool {
        self.blocks.len() > 1
    }

    /// How much this process should read from the peer before it says so unasked.
    #[inline]
    pub fn acknowledgement_period(&self) -> usize {
        let share = POOL_BYTES / 4 / self.pool.journals.load(Relaxed);
        share.clamp(LEAST_UNACKNOWLEDGED, MOST_UNACKNOWLEDGED)
    }

    /// Returns false if there is no room for a frame with this much payload.
    #[inline]
    pub fn make_room(&mut self, len: usize) -> bool {
        if self.last().len() + HEADER_BYTES + len <= BLOCK_BYTES {
            return true;
        }
        let Some(bytes) = lock(&self.pool.free).pop() else {
            self.pool.is_short.store(true, Relaxed);
            return false;
        };
        self.blocks.push_back(Block { start: self.end, bytes });
        true
    }

    /// Room must have been made.
    #[inline]
    pub fn push(&mut self, header: &Header, payload: &[u8]) {
        let block = self.last();
        block.extend_from_slice(bytes_of(header));
        block.extend_from_slice(payload);
        self.end += (HEADER_BYTES + payload.len()) as u64;
    }

    /// Drops what lies before `position`, which must not be past the end.
    #[inline]
    pub fn release(&mut self, position: u64) {
        self.acknowledged = position;
        while self.blocks.get(1).is_some_and(|next| next.start <= position)
            && let Some(Block { mut bytes, .. }) = self.blocks.pop_front()
        {
            bytes.clear();
            lock(&self.pool.free).push(bytes);
        }
        if position == self.end {
            self.blocks[0].start = position;
            self.blocks[0].bytes.clear();
        }
    }

    /// The frame that starts at this position.
    pub fn frame(&self, start: u64) -> (Header, &[u8]) {
        let block = &self.blocks[self.blocks.partition_point(|block| block.start <= start) - 1];
        let (header, rest) = block.bytes[(start - block.start) as usize..].split_at(HEADER_BYTES);
        let header: Header = pod_read_unaligned(header);
        (header, &rest[..header.payload_len()])
    }

    /// The start of the first frame that the peer lacks, or the end if it lacks none. Returns `None`
    /// if it has acknowledged a position at which no reader can be.
    pub fn first_missing(&self) -> Option<u64> {
        let mut start = self.blocks[0].start;
        while start < self.acknowledged {
            let len = self.frame(start).1.len() as u64;
            if self.acknowledged < start + len {
                return Some(start);
            }
            start += len + HEADER_BYTES as u64;
        }
        (start == self.acknowledged).then_some(start)
    }

    #[inline]
    fn last(&mut self) -> &mut Vec<u8> {
        &mut self.blocks.back_mut().expect("there is always a block").bytes
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.release(self.end);
    }
}
