//! The frames that a link has sent, which are kept until the peer has read them.
//!
//! A call overwrites what it has sent, and gives its buffers back when it ends. The kernel's copy is
//! lost with its connection. So only this one can be sent again.
//!
//! Copying every payload would cost a fifth of a fast link's rate. So a large one is only a [`LentPayload`]:
//! its place stays empty, and its call fills that if it is still unacknowledged when the memory is
//! needed for something else, or when the frame must be sent again.

use super::segment::HEADER_BYTES;
use crate::{
    element::{copy, overlap},
    sync::lock,
    topology::CHUNK_BYTES,
    transport::Header,
};
use bytemuck::{bytes_of, pod_read_unaligned};
use memmap2::MmapMut;
use std::{
    collections::VecDeque,
    ops::Range,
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
/// Past so many loans on a link, payloads are copied at once.
const MAX_LOANS: usize = 256;

/// The blocks that a process's journals share. Only the pages that are used take memory.
pub(in crate::transport) struct Pool {
    /// `None` stands for a block that has yet to be mapped. The one that was given back last is taken
    /// first, since it may still be in the cache.
    free: Mutex<Vec<Option<MmapMut>>>,
    blocks: usize,
    journals: AtomicUsize,
    is_short: AtomicBool,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        let blocks = bytes / CHUNK_BYTES;
        Self {
            free: Mutex::new((0..blocks).map(|_| None).collect()),
            blocks,
            journals: AtomicUsize::new(0),
            is_short: AtomicBool::new(false),
        }
    }

    fn take(&self) -> Option<MmapMut> {
        let block = lock(&self.free).pop();
        self.is_short.fetch_or(block.is_none(), Relaxed);
        Some(block?.unwrap_or_else(new_block))
    }

    /// Whether a journal has been refused a block since this was last asked.
    pub fn take_is_short(&self) -> bool {
        self.is_short.load(Relaxed) && self.is_short.swap(false, Relaxed)
    }
}

/// A process that cannot map one is out of memory, and ends as it would for any allocation.
fn new_block() -> MmapMut {
    MmapMut::map_anon(BLOCK_BYTES).unwrap_or_else(|_| {
        std::alloc::handle_alloc_error(std::alloc::Layout::new::<[u8; BLOCK_BYTES]>())
    })
}

struct Block {
    /// The position of its first frame.
    start: u64,
    bytes: MmapMut,
}

/// A payload that is still only in its call's memory.
struct LentPayload {
    /// The position of its frame.
    start: u64,
    /// They are only compared, so no loan can outlive its memory unsafely.
    addresses: Range<usize>,
}

pub(super) struct Journal {
    pool: Arc<Pool>,
    /// There is always one, so that no link depends on the others to go on.
    blocks: VecDeque<Block>,
    loans: VecDeque<LentPayload>,
    acknowledged: u64,
    end: u64,
}

impl Journal {
    pub fn new(pool: Arc<Pool>) -> Self {
        pool.journals.fetch_add(1, Relaxed);
        let mut blocks = VecDeque::with_capacity(1 + pool.blocks);
        blocks.push_back(Block { start: 0, bytes: new_block() });
        Self { pool, blocks, loans: VecDeque::with_capacity(MAX_LOANS), acknowledged: 0, end: 0 }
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

    #[inline]
    pub fn unacknowledged(&self) -> usize {
        (self.end - self.acknowledged) as usize
    }

    pub fn holds_pooled_blocks(&self) -> bool {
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
        let used = self.end - self.blocks[self.blocks.len() - 1].start;
        if used as usize + HEADER_BYTES + len <= BLOCK_BYTES {
            return true;
        }
        let Some(bytes) = self.pool.take() else { return false };
        self.blocks.push_back(Block { start: self.end, bytes });
        true
    }

    /// Room must have been made. If the payload `is_lent`, it may be kept as a loan.
    #[inline]
    pub fn push(&mut self, header: &Header, payload: &[u8], is_lent: bool) {
        let start = self.end;
        let is_loan = is_lent && self.loans.len() < MAX_LOANS;
        let last = self.blocks.len() - 1;
        let Block { start: first, bytes } = &mut self.blocks[last];
        let (header_room, room) = bytes[(start - *first) as usize..].split_at_mut(HEADER_BYTES);
        header_room.copy_from_slice(bytes_of(header));
        if is_loan {
            self.loans.push_back(LentPayload { start, addresses: addresses(payload) });
        } else {
            copy(&mut room[..payload.len()], payload);
        }
        self.end += (HEADER_BYTES + payload.len()) as u64;
    }

    /// Whether the frame that starts at this position, or a later one, is a loan.
    #[inline]
    pub fn has_loan_from(&self, start: u64) -> bool {
        self.loans.back().is_some_and(|loan| loan.start >= start)
    }

    /// Whether some of `part` is on loan.
    #[inline]
    pub fn has_loan_in(&self, part: &[u8]) -> bool {
        self.loans.iter().any(|loan| loan.overlaps(part))
    }

    /// Copies the latest payload that lies in `memory` and has some of `part`. Returns false if there
    /// is none.
    pub fn repay_one(&mut self, memory: &[u8], part: &[u8]) -> bool {
        let bounds = addresses(memory);
        let is_due = |loan: &LentPayload| {
            loan.overlaps(part)
                && bounds.start <= loan.addresses.start
                && loan.addresses.end <= bounds.end
        };
        let place = self.loans.iter().rposition(is_due);
        let Some(LentPayload { start, addresses }) =
            place.and_then(|place| self.loans.remove(place))
        else {
            return false;
        };
        let (block, offset) = self.locate(start);
        let room = &mut self.blocks[block].bytes[offset + HEADER_BYTES..][..addresses.len()];
        copy(room, &memory[addresses.start - bounds.start..][..addresses.len()]);
        true
    }

    /// Drops what lies before `position`, which must not be past the end.
    #[inline]
    pub fn release(&mut self, position: u64) {
        self.acknowledged = position;
        while self
            .loans
            .front()
            .is_some_and(|loan| loan.start + loan.addresses.len() as u64 <= position)
        {
            self.loans.pop_front();
        }
        while self.blocks.get(1).is_some_and(|next| next.start <= position) {
            lock(&self.pool.free).push(self.blocks.pop_front().map(|block| block.bytes));
        }
        if position == self.end {
            self.blocks[0].start = position;
        }
    }

    /// Gives back the pool's blocks, and keeps only the positions. No frame may be read after that.
    pub fn discard(&mut self) {
        self.loans.clear();
        lock(&self.pool.free).extend(self.blocks.drain(1..).map(|block| Some(block.bytes)));
    }

    /// The frame that starts at this position. Its payload is not there while it is a loan.
    pub fn frame(&self, start: u64) -> (Header, &[u8]) {
        let (block, offset) = self.locate(start);
        let (header, rest) = self.blocks[block].bytes[offset..].split_at(HEADER_BYTES);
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

    /// The block of a position, and its offset there.
    fn locate(&self, position: u64) -> (usize, usize) {
        let block = self.blocks.partition_point(|block| block.start <= position) - 1;
        (block, (position - self.blocks[block].start) as usize)
    }
}

impl LentPayload {
    #[inline]
    fn overlaps(&self, part: &[u8]) -> bool {
        overlap(&self.addresses, &addresses(part))
    }
}

#[inline]
fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.discard();
    }
}
