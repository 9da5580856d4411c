//! The ring: `N − 1` steps in each half. A node only ever sends to the next, so one flow fills its
//! link, and large buffers move at that link's rate.

use super::route::{Hop, Route};
use crate::topology::Sizes;

pub(super) struct Ring;

impl Route for Ring {
    fn steps(&self, nodes: usize) -> usize {
        nodes - 1
    }

    fn depth(&self, sizes: &Sizes, _: usize) -> usize {
        sizes.depth
    }

    fn reduce(&self, nodes: usize, here: usize, hop: &mut dyn FnMut(usize, Hop)) {
        // The chunk starts at the node after its home, so its home comes last.
        let place = if here == 0 { nodes } else { here };
        if place > 1 {
            hop(place - 2, Hop::Receive { from: place - 1, covers: 1..place });
        }
        if place < nodes {
            hop(place - 1, Hop::Send { to: (place + 1) % nodes });
        }
    }

    fn spread(&self, nodes: usize, here: usize, hop: &mut dyn FnMut(usize, Hop)) {
        if here > 0 {
            hop(here - 1, Hop::Receive { from: here - 1, covers: 0..nodes });
        }
        if here + 1 < nodes {
            hop(here, Hop::Send { to: here + 1 });
        }
    }
}
