//! How a chunk travels between nodes: it is reduced on its way to its home, and spread from there.

use crate::topology::Sizes;
use std::ops::Range;

/// A node is named by its distance after the chunk's home, so one route serves every home. Where
/// homes are dealt in turn, each node then sends `(N − 1)/N` of the buffer in each half.
pub(crate) trait Route {
    /// The steps in each half, on this many nodes.
    fn steps(&self, nodes: usize) -> usize;

    /// The pipeline depth for a round of this many chunks.
    fn depth(&self, sizes: &Sizes, chunks: usize) -> usize;

    /// Gives `hop` the part of node `here` in the first half, in order, with steps counted from 0.
    fn reduce(&self, nodes: usize, here: usize, hop: &mut dyn FnMut(usize, Hop));

    /// The same for the second half.
    fn spread(&self, nodes: usize, here: usize, hop: &mut dyn FnMut(usize, Hop));
}

pub(crate) enum Hop {
    Send {
        to: usize,
    },
    /// What comes is the result over the nodes in `covers`.
    Receive {
        from: usize,
        covers: Range<usize>,
    },
}
