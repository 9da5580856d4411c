//! From endpoints to nodes, and from buffers to pieces.
#![forbid(unsafe_code)]

mod hostlist;
mod layout;
mod pieces;
mod strategy;

pub(crate) use hostlist::expand as expand_hostlist;
pub(crate) use layout::{Layout, LocalRank, MAX_NODE_RANKS, MAX_RANKS, Node, Rank};
pub(crate) use pieces::{GRAIN, Pieces, ROUND_BYTES, Sizes};
pub use strategy::ParallelStrategy;
pub(crate) use strategy::{Endpoint, Host};
