//! Recursive halving, then doubling: the ring's bytes in `⌈log₂ N⌉` steps a half, for any `N`.
//!
//! Each chunk follows a binomial tree whose root is its home. At step `k`, every node passes half of
//! the chunks that it still holds to the node `2ᵏ` places before it. The second half runs backwards.

use super::route::{Hop, Route};
use crate::topology::Sizes;

pub(super) struct HalvingDoubling;

impl Route for HalvingDoubling {
    fn steps(&self, nodes: usize) -> usize {
        nodes.next_power_of_two().ilog2() as usize
    }

    /// All chunks take one step before any takes the next, so each step costs one latency.
    fn depth(&self, _: &Sizes, chunks: usize) -> usize {
        chunks
    }

    fn reduce(&self, nodes: usize, here: usize, hop: &mut dyn FnMut(usize, Hop)) {
        for step in 0..self.steps(nodes) {
            let span = 1 << step;
            let child = here + span;
            if here & span != 0 {
                return hop(step, Hop::Send { to: here - span });
            }
            if child < nodes {
                hop(step, Hop::Receive { from: child, covers: child..nodes.min(child + span) });
            }
        }
    }

    fn spread(&self, nodes: usize, here: usize, hop: &mut dyn FnMut(usize, Hop)) {
        let steps = self.steps(nodes);
        for step in 0..steps {
            let span = 1 << (steps - 1 - step);
            let offset = here % (2 * span);
            if offset == span {
                hop(step, Hop::Receive { from: here - span, covers: 0..nodes });
            } else if offset == 0 && here + span < nodes {
                hop(step, Hop::Send { to: here + span });
            }
        }
    }
}
