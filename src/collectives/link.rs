//! What the algorithms need of a transport: frames between nodes, and frames inside one.
//!
//! Both ends know a frame's length from the call's signature, which the transport adds and checks.

use super::Signature;
use crate::{
    error::Error,
    topology::{LocalRank, Rank},
};
use std::task::Poll;

/// Boxed, so that a result comes back in a register: through memory, it is a tenth of a small call.
pub(crate) type Fault = Box<Trouble>;

/// Why a frame cannot move.
#[derive(Debug)]
pub(crate) enum Trouble {
    /// That rank is gone.
    Closed(Rank),
    /// That rank's frame belongs to another call.
    Mismatch(Rank, Signature),
    /// That rank and this one differ in a way that no signature shows. The text gives both sides.
    Disagreement(Rank, String),
    /// This rank cannot go on, for the reason given.
    Local(String),
    /// Nothing has moved for too long.
    TimedOut,
    /// This rank, or any, has not matched a message in time.
    Unanswered(Option<Rank>),
    /// The program has called it off, for this reason.
    Aborted(String),
    /// The call has failed on another rank.
    Cancelled,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Trouble::Local(error.to_string()).into()
    }
}

/// One attempt to move a frame. While it is pending, it is repeated with the same arguments.
pub(crate) type Step<T = ()> = Poll<Result<T, Fault>>;

/// Frames to and from ranks of other nodes, in order for each pair. It may hold only one.
pub(crate) trait Link {
    fn send(&self, to: Rank, frame: &[u8]) -> Step;
    fn recv(&self, from: Rank, frame: &mut [u8]) -> Step;

    /// Runs one stage of the pipeline, and shows it in the timeline if there is one.
    async fn timed(
        &self,
        _stage: &'static str,
        work: impl Future<Output = Result<(), Fault>>,
    ) -> Result<(), Fault> {
        work.await
    }
}

/// Whom a frame on a [`Board`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    To(LocalRank),
    /// Every other rank of the node, each of which must take it.
    All,
}

/// Frames between the ranks of a node, in order for each lane. They are read where they lie.
pub(crate) trait Board {
    fn post(&self, lane: Lane, frame: &[u8]) -> Step;

    /// Copies out the next frame that `from` has posted on `lane`.
    fn take(&self, from: LocalRank, lane: Lane, frame: &mut [u8]) -> Step;

    /// Lends `read` the next frame of every other rank at once, and then takes them.
    fn take_each(
        &self,
        lane: Lane,
        len: usize,
        read: impl for<'a> FnOnce(&'a dyn Fn(LocalRank) -> &'a [u8]),
    ) -> Step;

    /// Says that work was done although no frame moved, so the call should be polled again at once.
    fn note_progress(&self);
}
