//! The algorithms, as futures over [`Link`] and [`Board`]. They know nothing of what carries frames.
//!
//! No waker is ever used: whoever drives these futures polls them until they are done.
#![forbid(unsafe_code)]

mod call;
mod link;
mod node;
mod plan;
mod poll;
mod ring;
mod schedule;
mod short;
mod signature;
#[cfg(test)]
mod tests;

pub(crate) use call::{Call, Workspace};
pub(crate) use link::{Board, Fault, Lane, Link, Step, Trouble};
pub(crate) use signature::{Collective, Signature};
