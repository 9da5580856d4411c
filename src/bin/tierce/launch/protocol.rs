//! What the launcher and an agent say to each other, a line at a time.
//!
//! The agent's first line is its greeting; a shell's start-up files may print others before it. After
//! that, `o3 text` and `e3 text` are lines of rank 3's output and error, and `!` starts a report.

use serde::{Deserialize, Serialize};
use std::{ffi::OsString, time::Duration};

/// The version follows it.
pub(super) const GREETING: &str = "tierce agent ";
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
pub(super) const BEAT: Duration = Duration::from_millis(500);

pub(super) type Variables = Vec<(OsString, OsString)>;

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Start(Assignment),
    /// For rank 0, one after each [`Report::Fed`]. An empty one is the end.
    Input(Vec<u8>),
    Signal(i32),
    Kill,
    Beat,
}

/// One host's part of a job. It never appears in a command line, since it holds the token.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub folder: OsString,
    /// `None` for the agent's own program.
    pub program: Option<OsString>,
    pub arguments: Vec<OsString>,
    pub variables: Variables,
    /// Each with the variables that are its own.
    pub ranks: Vec<(usize, Variables)>,
    pub has_input: bool,
    /// The silence after which the launcher is gone, if a network lies between.
    pub patience: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Ready(Facts),
    /// With the exit code that a shell would give.
    CannotStart(String, u8),
    /// A rank, and its status from `wait`.
    Ended(usize, i32),
    Fed,
    Beat,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Facts {
    /// How the others can call this host, if not by the name in the list.
    pub address: String,
    /// Free, and kept so for rank 0.
    pub port: u16,
    /// 0 unless it was asked to count them.
    pub gpus: usize,
}

pub(super) fn line(start: &str, message: &impl Serialize) -> Vec<u8> {
    let text = serde_json::to_string(message).expect("every message can be encoded");
    format!("{start}{text}\n").into_bytes()
}
