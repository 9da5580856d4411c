//! A link over one or more TCP connections, which are called flows.
//!
//! The first flow carries frames both ways. Either end may open more, on which only it sends. A frame
//! then travels as numbered segments, each on whichever flow has room, and the reader takes them in
//! the order of their numbers.

mod crew;
mod link;
mod reader;
mod segment;
#[cfg(test)]
mod tests;
mod tuner;
mod writer;

pub(super) use crew::Crew;
pub(super) use link::TcpLink;
#[cfg(any(test, fuzzing))]
pub(crate) use segment::Segment;
pub(crate) use tuner::{FlowNews, Path};
