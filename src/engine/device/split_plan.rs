//! Where each chunk of a [split](super::split) task lies on its way, and which travel together.

use crate::{
    algorithms::FixedChunk,
    cuda::Conversion,
    element::{Encoding, Encodings},
    op::{Shape, Task},
    topology::{GRAIN, LocalRank, Topology},
};
use std::ops::Range;

const MIB: usize = 1 << 20;
/// NCCL takes so much at a time: half a round, with room for its padding. The network works on one
/// segment while NCCL is at the next.
const SEGMENT_BYTES: usize = 17 * MIB;
/// A slot crosses PCIe at once. Larger shares have larger slots, since a stream that holds too many
/// operations makes the next one block.
const SLOT_BYTES: usize = MIB;
const MAX_ROUND_SLOTS: usize = 8;

pub(super) struct Chunk {
    pub fixed: FixedChunk,
    pub owner: LocalRank,
    /// Where it starts in its owner's share of its segment.
    pub in_share: usize,
    pub is_downloaded: bool,
    pub is_uploaded: bool,
}

/// Consecutive chunks that take one operation of NCCL's.
pub(super) struct Segment {
    pub chunks: Range<usize>,
    /// The longest share. The others are padded to it.
    pub share_bytes: usize,
    /// The slots each way. They cover the segment, and the last may hold nothing.
    pub downloads: Vec<Range<usize>>,
    pub uploads: Vec<Range<usize>>,
}

pub(super) struct SplitPlan {
    pub chunks: Vec<Chunk>,
    /// For each chunk that this rank owns, where it starts in pinned memory.
    pub in_pinned: Vec<usize>,
    pub rounds: Vec<Vec<Segment>>,
    pub pinned_bytes: usize,
    /// The rank of this node that owns every chunk, since it is the root.
    pub root_here: Option<LocalRank>,
    /// How many shares a segment has.
    pub ways: usize,
    /// The wire format in which chunks also cross PCIe, at the start of their places in pinned memory.
    pub encoding: Encoding,
}

impl SplitPlan {
    /// `rounds` are the task's chunks. A kernel can encode only a chunk that lies in one piece, as it
    /// does if the buffers are plain or go through NCCL.
    pub fn new(
        rounds: Vec<Vec<FixedChunk>>,
        task: &Task,
        topology: &Topology,
        is_plain: bool,
    ) -> Self {
        // A result survives another trip only through the format that it was last rounded to, and in
        // the same blocks. Between sites, chunks may be cut into pieces that have blocks of their own.
        let Encodings { inside, between } = task.encodings;
        let keeps_blocks = inside == Encoding::Bf16 || topology.layout.site_count() == 1;
        let may_encode = inside == between && keeps_blocks && Conversion::wire(inside).is_some();
        let is_whole = is_plain || topology.ranks_here().len() > 1;
        let root = task.shape.root().filter(|&root| topology.is_near(root));
        let root_here = root.map(|root| topology.layout.local_rank(root));
        let ways = if root_here.is_some() { 1 } else { topology.ranks_here().len() };
        let own_bytes = |round: &Vec<FixedChunk>| -> usize {
            round.iter().filter(|chunk| chunk.owner == topology.me).map(padded).sum()
        };
        let round_bytes = rounds.iter().map(own_bytes).max().unwrap_or(0);
        let slot_bytes = SLOT_BYTES.max(round_bytes / MAX_ROUND_SLOTS);
        let mut plan = Self {
            chunks: Vec::new(),
            in_pinned: Vec::new(),
            rounds: Vec::new(),
            pinned_bytes: round_bytes * rounds.len().min(2),
            root_here,
            ways,
            encoding: if may_encode && is_whole { inside } else { Encoding::Exact },
        };
        // Rounds take turns at the two halves of the pinned memory.
        for (number, round) in rounds.into_iter().enumerate() {
            let first = plan.chunks.len();
            let mut position = number % 2 * round_bytes;
            for fixed in round {
                plan.in_pinned.push(position);
                position += if fixed.owner == topology.me { padded(&fixed) } else { 0 };
                plan.chunks.push(Chunk::new(fixed, task.shape, topology));
            }
            let segments = plan.cut(first..plan.chunks.len(), slot_bytes);
            plan.rounds.push(segments);
        }
        plan
    }

    /// Which of a segment's shares is a rank's.
    pub fn way(&self, owner: LocalRank) -> usize {
        if self.root_here.is_some() { 0 } else { owner.0 }
    }

    /// Only the result of an allreduce has been rounded already, so that encoding it loses nothing.
    pub fn upload_encoding(&self, task: &Task) -> Encoding {
        if task.shape == Shape::AllReduce { self.encoding } else { Encoding::Exact }
    }

    /// The chunks of a slot that pass `is_moved`, each with its start in pinned memory.
    pub fn in_slot(
        &self,
        slot: &Range<usize>,
        is_moved: fn(&Chunk) -> bool,
    ) -> impl Iterator<Item = (&Chunk, usize)> {
        let starts = self.in_pinned[slot.clone()].iter().copied();
        self.chunks[slot.clone()].iter().zip(starts).filter(move |(chunk, _)| is_moved(chunk))
    }

    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.rounds.iter().flatten()
    }

    fn cut(&mut self, mut round: Range<usize>, slot_bytes: usize) -> Vec<Segment> {
        let mut segments = Vec::new();
        while !round.is_empty() {
            let first = round.start;
            let mut filled = vec![0; self.ways];
            for index in round.clone() {
                let share = &mut filled[self.way(self.chunks[index].owner)];
                let chunk = &mut self.chunks[index];
                if index > first && (*share + padded(&chunk.fixed)) * self.ways > SEGMENT_BYTES {
                    break;
                }
                chunk.in_share = *share;
                *share += padded(&chunk.fixed);
                round.start += 1;
            }
            let chunks = first..round.start;
            segments.push(Segment {
                share_bytes: filled.into_iter().max().unwrap_or(0),
                downloads: self.slots(chunks.clone(), slot_bytes, |chunk| chunk.is_downloaded),
                uploads: self.slots(chunks.clone(), slot_bytes, |chunk| chunk.is_uploaded),
                chunks,
            });
        }
        segments
    }

    fn slots(
        &self,
        chunks: Range<usize>,
        slot_bytes: usize,
        is_moved: fn(&Chunk) -> bool,
    ) -> Vec<Range<usize>> {
        let mut slots = Vec::new();
        let mut first = chunks.start;
        let mut bytes = 0;
        for index in chunks.clone().filter(|&index| is_moved(&self.chunks[index])) {
            if bytes >= slot_bytes {
                slots.push(first..index);
                first = index;
                bytes = 0;
            }
            bytes += self.chunks[index].fixed.len;
        }
        slots.push(first..chunks.end);
        slots
    }
}

fn padded(chunk: &FixedChunk) -> usize {
    chunk.len.next_multiple_of(GRAIN)
}

impl Chunk {
    fn new(fixed: FixedChunk, shape: Shape, topology: &Topology) -> Self {
        let is_own = fixed.owner == topology.me;
        let is_anchored = fixed.anchor == Some(topology.me);
        Self {
            owner: topology.layout.local_rank(fixed.owner),
            in_share: 0,
            is_downloaded: is_own && (shape.reduces() || is_anchored),
            is_uploaded: is_own && shape.spreads() != is_anchored,
            fixed,
        }
    }
}
