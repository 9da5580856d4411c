//! How a buffer is cut up. Every rank must cut alike, so only its size and the layout count.

use super::Layout;
use std::ops::Range;

const KIB: usize = 1 << 10;
/// Pieces start on multiples of a cache line, which every element's size divides.
pub(crate) const GRAIN: usize = 64;
/// The most bytes in a round, on any layout.
pub(crate) const ROUND_BYTES: usize = 32 << 20;
/// What a rank's lanes to the others of its node may take, in one direction.
const LANES_BYTES: usize = 8 << 20;
/// The most that is on its way round the ring at once.
const WINDOW_BYTES: usize = 16 << 20;

/// The sizes that suit a layout. `docs/performance.md` has the reasons.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// The most bytes that take the short path.
    pub short: usize,
    /// The most bytes in a piece.
    pub piece: usize,
    /// The bytes in a lane of shared memory: a power of two, and at least two pieces.
    pub lane: usize,
    /// By how many pieces each step of the pipeline trails the one before.
    pub lag: usize,
    /// The most bytes in a round.
    pub round: usize,
}

impl Sizes {
    pub(crate) fn of(layout: &Layout) -> Self {
        let (nodes, ranks) = (layout.node_count(), layout.largest_node());
        let lane = (LANES_BYTES / ranks.next_power_of_two()).min(256 * KIB);
        if nodes == 1 {
            let piece = lane / 4;
            return Self {
                short: (8 * KIB).min(piece),
                piece,
                lane,
                lag: 2 * ranks,
                round: ROUND_BYTES,
            };
        }
        let steps = 2 * nodes - 1;
        let piece = if ranks == 1 { 128 * KIB } else { lane / 4 };
        let piece = piece.min(1 << (WINDOW_BYTES / steps).max(GRAIN).ilog2());
        let lag = (512 * KIB / piece).max(nodes).min(WINDOW_BYTES / steps / piece).max(1);
        Self {
            short: (32 * KIB / nodes.ilog2() as usize).min(piece),
            piece,
            lane,
            lag,
            round: ROUND_BYTES,
        }
    }
}

/// A number of bytes, cut into nearly equal pieces.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pieces {
    bytes: usize,
    count: usize,
    /// Grains in a piece, and how many of the first pieces have one more.
    grains: usize,
    longer: usize,
}

impl Pieces {
    /// The fewest pieces of at most `largest` bytes that `ways` can share equally.
    pub(crate) fn new(bytes: usize, largest: usize, ways: usize) -> Self {
        let count = bytes.div_ceil(largest).max(1).next_multiple_of(ways);
        let grains = bytes.div_ceil(GRAIN);
        Self { bytes, count, grains: grains / count, longer: grains % count }
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn range(&self, piece: usize) -> Range<usize> {
        let start = |p: usize| ((p * self.grains + p.min(self.longer)) * GRAIN).min(self.bytes);
        start(piece)..start(piece + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::{MAX_NODE_RANKS, MAX_RANKS};

    #[test]
    fn pieces_tile_the_buffer_within_their_limit() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let (bytes, largest) = (rng.usize(..100_000), GRAIN << rng.u32(..10));
            let pieces = Pieces::new(bytes, largest, rng.usize(1..9));
            let end = (0..pieces.count()).fold(0, |end, piece| {
                let range = pieces.range(piece);
                assert!(range.start == end && range.len() <= largest, "{pieces:?}");
                range.end
            });
            assert_eq!(end, bytes);
        }
    }

    #[test]
    fn working_memory_is_bounded_on_the_largest_layouts() {
        for (nodes, ranks) in [(1, MAX_NODE_RANKS), (MAX_RANKS, 1), (2048, 8), (3, 200), (2, 1)] {
            let sizes = Sizes::of(&Layout::by_key((0..nodes * ranks).map(|rank| rank / ranks)));
            assert!(3 * ranks * sizes.lane <= 24 << 20, "{sizes:?}");
            assert!(sizes.lag * (2 * nodes - 1) * sizes.piece <= WINDOW_BYTES, "{sizes:?}");
            assert!(sizes.short <= sizes.piece && (ranks == 1 || 2 * sizes.piece <= sizes.lane));
        }
    }
}
