//! Links over one sealed `memfd` for each node.
//!
//! It has no name in any file system, so the size of `/dev/shm` is no limit and a kill leaks nothing.

mod doorbell;
mod fifo;
mod node;
mod protocol;
#[cfg(test)]
mod protocol_tests;
mod segment;
mod votes;

pub(super) use doorbell::Doorbell;
pub(super) use fifo::Fifo;
pub(super) use node::{NodeLinks, NodeMemory};
pub(crate) use node::{can_share_memory, shared_memory_bytes};
pub(super) use segment::{Shape, VOTE_ENTRIES};
pub(super) use votes::Vote;
