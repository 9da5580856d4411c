//! From endpoints to nodes and sites, and from buffers to chunks.
#![forbid(unsafe_code)]

mod chunks;
mod estimates;
mod host;
mod hostlist;
mod ids;
mod layout;
mod strategy;
mod view;

pub(crate) use chunks::{
    CHUNK_BYTES, COALESCED_BYTES, Chunks, GRAIN, ROUND_BYTES, Sizes, fifo_bytes,
};
pub(crate) use estimates::{Estimates, MAX_RATED_NODES, NodeSet, Speed};
pub(crate) use host::{Host, is_own_address};
pub(crate) use hostlist::expand as expand_hostlist;
pub(crate) use ids::{ContextId, ProcessId};
pub(crate) use layout::{Layout, LocalRank, MAX_NODE_RANKS, MAX_RANKS, Node, Rank};
pub(crate) use strategy::Endpoint;
pub use strategy::ParallelStrategy;
pub(crate) use view::Topology;
