//! Why a call cannot go on, as this rank sees it. The control protocol finds the first cause.

use super::Signature;
use crate::{error::Error, topology::Rank};
use std::{task::Poll, time::Duration};

/// Boxed, so that a result comes back in a register: through memory, it is a tenth of a small call.
pub(crate) type Fault = Box<Trouble>;

/// One attempt to make progress. While it is pending, it is repeated with the same arguments.
pub(crate) type Attempt<T = ()> = Poll<Result<T, Fault>>;

#[derive(Clone, Debug)]
pub(crate) enum Trouble {
    /// That rank is gone.
    Closed(Rank),
    /// That rank has refused a connection, for the reason given.
    Unreachable(Rank, String),
    /// That rank's frame belongs to another call.
    Mismatch(Rank, Signature),
    /// That rank and this one differ in a way that no signature shows. The text gives both sides.
    Disagreement(Rank, String),
    /// This rank cannot go on, for the reason given.
    Local(String),
    /// That rank has said that it cannot go on, for the reason given.
    Remote(Rank, String),
    /// Nothing has moved for this long.
    TimedOut(Duration),
    /// That rank, or any, has not matched a message in this time.
    Unanswered(Option<Rank>, Duration),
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
