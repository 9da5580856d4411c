//! All that is chosen for a hierarchical call.

use super::routes::Route;
use crate::topology::NodeSet;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scheme {
    /// Among the nodes of a site.
    pub inside: Route,
    /// Among the sites.
    pub between: Route,
    /// The chunks of a share have at most this many bytes, and their number is a multiple of `ways`.
    pub chunk_bytes: usize,
    pub ways: usize,
    /// Each of those is cut again into this many chunks, which keep its order of summing. So this may
    /// follow measurements. A ring cannot do it.
    pub pieces: usize,
    /// Over how many members of a level the chunks' homes are dealt, at most.
    pub homes: usize,
    /// These nodes are home to nothing. Each then sends the buffer once, and receives it once.
    pub relieved: NodeSet,
    /// Whether a root deals its chunks to other homes, or collects them from there.
    pub relays: bool,
    /// As in a [`Pipeline`](super::Pipeline).
    pub group: usize,
    pub depth: usize,
    /// A step between sites takes the time of this many inside one.
    pub spacing: usize,
}

impl Scheme {
    /// Whether the first chunk of a call with a root goes both ways, empty in one, and so does the work
    /// of a barrier. Round a ring, that would take longer than a barrier does.
    pub(super) fn agrees_on_the_way(&self) -> bool {
        self.inside != Route::Ring
    }
}
