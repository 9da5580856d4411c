//! A link over one or more TCP connections, which are called flows.
//!
//! The first flow carries frames both ways. Either end may open more, on which only it sends. A frame
//! then travels as segments, each on whichever flow has room, and the reader takes them in the order of
//! their positions. If a flow fails, a new connection replaces them all, and nothing is lost.

mod crew;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod inflow;
mod journal;
mod link;
mod reader;
mod segment;
mod sender;
#[cfg(test)]
mod simulation;
#[cfg(test)]
pub(super) mod tests;
mod tuner;
mod writer;

pub(super) use crew::Crew;
pub(super) use journal::{POOL_BYTES, Pool};
pub(crate) use link::{Health, SILENT_BEATS, TcpLink};
#[cfg(any(test, fuzzing))]
pub(crate) use segment::Segment;
pub(crate) use tuner::{FlowNews, Path};
