//! How a buffer is cut up. Every rank must cut alike, so only its size and the layout count.

use super::Layout;
use std::ops::Range;

const KIB: usize = 1 << 10;
/// Chunks start on multiples of a cache line, which every element's size divides.
pub(crate) const GRAIN: usize = 64;
/// The most bytes in a round, on any layout.
pub(crate) const ROUND_BYTES: usize = 32 << 20;
/// The most bytes in a chunk, on any layout.
pub(crate) const CHUNK_BYTES: usize = 256 * KIB;
/// Frames to one peer that are no larger than this can share a system call.
pub(crate) const COALESCED_BYTES: usize = 8 * KIB;
/// What a process's FIFOs to the others of its node may take, in one direction.
const FIFOS_BYTES: usize = 8 << 20;
/// The most bytes that are summed in tree order, which needs memory for a stack of partial sums.
const TREE_BYTES: usize = 4 << 20;

/// The bytes in each shared-memory FIFO of a job with this layout. It is a power of two.
pub(crate) fn fifo_bytes(job: &Layout) -> usize {
    (FIFOS_BYTES / job.largest_node().next_power_of_two()).min(256 * KIB)
}

/// The sizes that suit a layout. `docs/performance.md` has the reasons.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// Up to this many bytes, only an allreduce's latency counts.
    pub short: usize,
    /// Up to this many bytes, nodes are summed in the order of a tree, and above it in that of a ring.
    pub tree: usize,
    /// The most bytes in a chunk.
    pub chunk: usize,
    /// No chunk is made smaller than this to fill a pipeline sooner.
    pub least_chunk: usize,
    /// The fewest bytes by which each step of the pipeline trails the one before.
    pub window: usize,
    /// The most bytes in a round.
    pub round: usize,
}

impl Sizes {
    pub(crate) fn of(layout: &Layout, fifo_bytes: usize) -> Self {
        let nodes = layout.node_count();
        let ranks = layout.largest_node();
        // Larger chunks take fewer system calls, but longer to fill a pipeline of many nodes.
        let chunk = if ranks == 1 && nodes > 1 {
            (2 * CHUNK_BYTES / nodes.next_power_of_two()).max(CHUNK_BYTES / 2)
        } else {
            fifo_bytes / 4
        };
        // A round has at least two chunks for each node, so one can leave while another arrives.
        let chunk = chunk.min(ROUND_BYTES / 2 / nodes.next_power_of_two());
        let short = if nodes == 1 { 8 * KIB } else { 32 * KIB / nodes.ilog2() as usize };
        Self {
            short: short.min(chunk),
            tree: (nodes * 32 * KIB).min(TREE_BYTES),
            chunk,
            least_chunk: if nodes > 2 { chunk.min(16 * KIB) } else { chunk },
            window: if nodes == 1 { 2 * ranks * chunk } else { 512 * KIB },
            round: ROUND_BYTES,
        }
    }
}

/// A number of bytes, cut into nearly equal chunks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Chunks {
    bytes: usize,
    count: usize,
    /// Grains in a chunk, and how many of the first chunks have one more.
    grains: usize,
    longer: usize,
}

impl Chunks {
    /// The fewest chunks of at most `largest` bytes that `ways` can share equally.
    pub(crate) fn new(bytes: usize, largest: usize, ways: usize) -> Self {
        let count = bytes.div_ceil(largest).max(1).next_multiple_of(ways);
        let grains = bytes.div_ceil(GRAIN);
        Self { bytes, count, grains: grains / count, longer: grains % count }
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn range(&self, chunk: usize) -> Range<usize> {
        let start = |p: usize| ((p * self.grains + p.min(self.longer)) * GRAIN).min(self.bytes);
        start(chunk)..start(chunk + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::{MAX_NODE_RANKS, MAX_RANKS};

    #[test]
    fn chunks_tile_the_buffer_within_their_limit() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let bytes = rng.usize(..100_000);
            let largest = GRAIN << rng.u32(..10);
            let chunks = Chunks::new(bytes, largest, rng.usize(1..9));
            let end = (0..chunks.count()).fold(0, |end, chunk| {
                let range = chunks.range(chunk);
                assert!(range.start == end && range.len() <= largest, "{chunks:?}");
                range.end
            });
            assert_eq!(end, bytes);
        }
    }

    #[test]
    fn working_memory_is_bounded_on_the_largest_layouts() {
        for (nodes, ranks) in [(1, MAX_NODE_RANKS), (MAX_RANKS, 1), (2048, 8), (3, 200), (2, 1)] {
            let layout = Layout::by_key((0..nodes * ranks).map(|rank| rank / ranks));
            let fifo = fifo_bytes(&layout);
            let sizes = Sizes::of(&layout, fifo);
            assert!(3 * ranks * fifo <= 24 << 20, "{sizes:?}");
            assert!(2 * nodes * sizes.chunk <= ROUND_BYTES, "{sizes:?}");
            assert!(sizes.short <= sizes.chunk && (ranks == 1 || 2 * sizes.chunk <= fifo));
        }
    }
}
