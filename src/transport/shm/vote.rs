//! Tells a node's ranks whether all of them have brought device memory to a call, and whether one
//! has given up its work on the device.
//!
//! Only a rank that has looks at the others' votes, so a host call pays one store to its own line.

use super::{ActiveBoard, SharedBoard};
use crate::{
    collectives::{Fault, Step, Trouble},
    transport::traffic::{Peers, Stall},
};
use std::{
    sync::atomic::Ordering::{Relaxed, SeqCst},
    task::Poll,
};

/// Set in the last vote of a rank that is about to abort NCCL.
const ABORTING: u64 = 1 << 63;

impl SharedBoard {
    /// No rank can finish a call without the others, so a vote stands until all have seen it.
    #[inline]
    pub(crate) fn vote(&self, call: u64, on_device: bool) {
        if let Some((segment, _)) = self.attached.get() {
            segment.vote(self.me).store(call << 1 | u64::from(on_device), Relaxed);
        }
    }

    /// An aborted kernel stops waiting for data, and may pass on whatever its buffers hold. So this
    /// comes first, and the others [look for it](ActiveBoard::check_no_abort).
    pub(crate) fn announce_abort(&self) {
        if let Some((segment, _)) = self.attached.get() {
            segment.vote(self.me).fetch_or(ABORTING, SeqCst);
        }
    }
}

impl<P: Peers> ActiveBoard<'_, P> {
    /// Ranks on the host wake nobody when they vote, but those on a device do.
    pub(crate) fn announce_vote(&self) {
        self.board.wake_all();
        self.traffic.moved.set(true);
    }

    pub(crate) fn all_on_device(&self) -> Step<bool> {
        let Some((segment, _)) = self.board.attached.get() else { return Poll::Ready(Ok(true)) };
        let call = self.traffic.call.get().number;
        for rank in self.board.others() {
            match segment.vote(rank).load(Relaxed) & !ABORTING {
                vote if vote >> 1 < call => {
                    self.traffic.unheralded.set(true);
                    return self.traffic.stall(Stall::On(self.board.ranks[rank.0]));
                }
                vote if vote != call << 1 | 1 => return Poll::Ready(Ok(false)),
                _ => {}
            }
        }
        Poll::Ready(Ok(true))
    }

    /// Fails if what the node's devices have done together so far cannot be trusted.
    pub(crate) fn check_no_abort(&self) -> Result<(), Fault> {
        let Some((segment, _)) = self.board.attached.get() else { return Ok(()) };
        match self.board.others().find(|&rank| segment.vote(rank).load(SeqCst) & ABORTING != 0) {
            Some(rank) => Err(Trouble::Closed(self.board.ranks[rank.0]).into()),
            None => Ok(()),
        }
    }

    /// Waits for a device. If its work is `shared` with the node, any rank that leaves is lost.
    pub(crate) fn await_device<T>(&self, shared: bool) -> Poll<T> {
        self.traffic.unheralded.set(true);
        if shared { self.traffic.stall(Stall::Node) } else { Poll::Pending }
    }
}
