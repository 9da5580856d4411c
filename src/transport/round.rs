//! One frame to every other rank of a context, and one from each, with the least overhead.
//!
//! A round never waits for long and never fails. If anything is amiss it gives up with `None`, and a
//! [`JobChannel`](super::JobChannel) carries on with the same frames.

use crate::topology::Rank;

pub(crate) trait DirectRound {
    fn send(&mut self, to: Rank, frame: &[u8]) -> Option<()>;

    /// Sends to every other rank.
    fn multicast(&mut self, frame: &[u8]) -> Option<()>;

    /// How many sends and multicasts have gone.
    fn sent(&self) -> usize;

    /// Spins until every rank's frame has come, with the length that `len` gives for it.
    fn await_frames(&mut self, len: impl Fn(Rank) -> usize) -> Option<()>;

    /// One of those frames.
    fn frame(&self, from: Rank) -> &[u8];

    /// Moves on from all of them.
    fn take_frames(&mut self, len: impl Fn(Rank) -> usize);
}
