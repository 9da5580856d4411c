//! A message that has passed its checks, without its buffers.

use super::messages::Label;
use crate::topology::Rank;
use std::time::Instant;

/// What the counters and the timeline hear of a message once it has ended.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub title: &'static str,
    pub is_started: bool,
    pub sent: Option<(Rank, Label)>,
    /// The rank is missing for a receive from any.
    pub received: Option<(Option<Rank>, Label)>,
    pub start: Option<Instant>,
}
