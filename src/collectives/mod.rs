//! The algorithms, as futures over [`Link`] and [`Board`]. They know nothing of what carries frames.
//!
//! No waker is ever used: whoever drives these futures polls them until they are done.
#![forbid(unsafe_code)]

mod call;
mod exchange;
mod link;
mod node;
mod plan;
mod poll;
mod ring;
mod schedule;
mod shares;
mod short;
mod signature;
mod task;
#[cfg(test)]
mod tests;
mod wire;

pub(crate) use call::{Call, Workspace};
pub(crate) use link::{Board, Fault, Lane, Link, Step, Trouble};
pub(crate) use node::NodeStage;
pub(crate) use plan::Plan;
pub(crate) use poll::{both, retry};
pub(crate) use schedule::{Agenda, Progress};
pub(crate) use shares::{Shares, View};
pub(crate) use signature::{Collective, Signature};
pub(crate) use task::{Round, Shape, Task};
