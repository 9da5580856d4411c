//! Point-to-point messages, as a state machine that any thread can move on.
//!
//! A small message is eager: its bytes travel with its label. A large one sends a request first.
//! Every receive answers with one clear-to-send, and a send ends only once it has that. A receive
//! that is sure of its message answers as soon as it is posted, so an exchange takes a single hop.
//! No frame ever waits on a link for a receive that has not been made.

mod direct;
mod frame;
mod incoming;
mod matching;
mod outgoing;
mod posted;
mod state;
mod table;
mod transfer;

pub(super) use direct::{Exchange, Reached};
pub(crate) use frame::{Label, NcclUse};
pub(super) use posted::Posted;
pub(super) use table::Table;
pub(super) use transfer::{Counterpart, Failure, Half, Receive, Send, Transfer, TransferId};
