//! [`Board`](crate::collectives::Board) over one sealed `memfd` for each node.
//!
//! It has no name in any file system, so the size of `/dev/shm` is no limit and a kill leaks nothing.

mod board;
mod doorbell;
mod protocol;
#[cfg(test)]
mod protocol_tests;
mod segment;
mod share;
mod vote;

pub(crate) use board::{ActiveBoard, SharedBoard};
pub(crate) use share::can_share_memory;
