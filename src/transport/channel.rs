//! What one collective call needs of a transport.

use crate::{
    op::{Attempt, Fault},
    topology::{LocalRank, Rank},
};
use std::task::Poll;

/// Frames to and from the other ranks, in order for each pair. It may hold only one for each.
///
/// Both ends know a frame's length from the call's signature, which the channel adds and checks.
pub(crate) trait Channel {
    fn send(&self, to: Rank, frame: &[u8]) -> Attempt;

    /// As `send`, but the channel may count on the frame staying as it is. The caller must have it
    /// [repaid](Self::repay) before it changes or frees it, and soon once the channel is recalling.
    fn lend(&self, to: Rank, frame: &[u8]) -> Attempt {
        self.send(to, frame)
    }

    /// Whether the channel still counts on some of these bytes.
    fn is_lent(&self, _part: &[u8]) -> bool {
        false
    }

    fn is_recalling(&self) -> bool {
        false
    }

    /// Ends the loans from `memory` that have some of `part`.
    fn repay(&self, _memory: &[u8], _part: &[u8]) {}

    /// Ready once the next frame from `from` has begun to come, if it has this length.
    fn await_frame(&self, _from: Rank, _len: usize) -> Attempt {
        Poll::Ready(Ok(()))
    }

    /// Sends to every other rank of the node.
    fn multicast(&self, frame: &[u8]) -> Attempt;

    fn receive(&self, from: Rank, frame: &mut [u8]) -> Attempt;

    /// Lends `read` the next frame of every other rank of the node at once, and then takes them.
    fn read_each(
        &self,
        len: usize,
        read: impl for<'a> FnOnce(&'a dyn Fn(LocalRank) -> &'a [u8]),
    ) -> Attempt;

    /// Says that frames will pass to or from `peer`, so a link is needed.
    fn connect(&self, _peer: Rank) {}

    /// Says that a frame from `from` will be wanted, though the call is held up elsewhere. Other
    /// channels may have filled that link, and its sender may be what this call is waiting for.
    fn expect(&self, _from: Rank) {}

    /// The same for every other rank of the node.
    fn expect_each(&self) {}

    /// Says that work was done although no frame moved, so the call should be polled again at once.
    fn note_progress(&self);

    /// Shows a stage in the timeline, if there is one, from the start of the round until now.
    fn end_stage(&self, _name: &'static str) {}

    fn begin_round(&self) {}
}

/// What a call on a device also needs: to hear how the other ranks of its node stand.
pub(crate) trait Votes: Channel {
    /// Whether all of them have brought device memory to this call.
    fn all_on_device(&self) -> Attempt<bool>;

    /// Fails if what the node's devices have done together so far cannot be trusted.
    fn check_no_abort(&self) -> Result<(), Fault>;

    /// Waits for a device. If its work is `shared` with the node, any rank that leaves is lost.
    fn await_device<T>(&self, shared: bool) -> Poll<T>;
}
