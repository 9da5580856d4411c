//! What one process tells another that asks how the job is doing.

use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Figures {
    /// For each of its contexts, the id, and how long its collectives have waited.
    pub waits: Vec<(u64, Duration)>,
    /// For each of its TCP links, the other process, and what has been sent to it.
    pub links: Vec<(usize, Traffic)>,
}

/// What a link's present connections have delivered in one direction, by the kernel's count.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub bytes: u64,
    /// How long bytes were on their way while the receiver had room for more.
    pub busy: Duration,
}
