//! What the launcher and an agent say to each other, a line at a time.
//!
//! The agent's first line is its greeting; a shell's start-up files may print others before it. After
//! that, `o3 text` and `e3 text` are lines of rank 3's output and error, and `!` starts a report.

use super::notes::Note;
use serde::{Deserialize, Serialize};
use std::{ffi::OsString, net::SocketAddr, path::PathBuf, time::Duration};

/// The version follows it.
pub(super) const GREETING: &str = "tierce agent ";
/// Any change in this file needs a new number for the protocol.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");
pub(super) const BEAT: Duration = Duration::from_millis(500);

pub(super) type Variables = Vec<(OsString, OsString)>;

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Start(Box<Assignment>),
    /// For rank 0, one after each [`Report::Fed`]. An empty one is the end.
    Input(Vec<u8>),
    /// See `signals.rs` for what each means.
    Signal(i32),
    /// Where an elastic job answers, as a rank on any host has last said.
    Nodes(Vec<SocketAddr>),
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
    /// The user's active environment, for a host that does not inherit it.
    pub environment: Variables,
    /// The file that `program` names for the launcher.
    pub expected_program: Option<PathBuf>,
    pub variables: Variables,
    pub world_size: usize,
    /// The first of these that resolves on the host is its `MASTER_ADDR`, or else the last.
    pub master_addrs: Vec<String>,
    /// Each with the variables that are its own.
    pub ranks: Vec<(usize, Variables)>,
    pub has_input: bool,
    /// In an elastic job, how often the agent starts each rank again. It then also outlives a launcher that
    /// is behind a network.
    pub restarts_per_rank: Option<u32>,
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
    /// The host runs this file, which is not the expected one.
    OtherProgram(PathBuf),
    /// From this rank.
    Note(usize, Note),
    /// As `Ended`, but the rank is started again, and this is the number of that restart.
    Restarting(usize, i32, u32),
    /// This rank was found stopped when it was told to end.
    Frozen(usize),
    /// The ranks are stopped, as `SIGTSTP` has asked.
    Suspended,
    Fed,
    Beat,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Facts {
    /// Equal for the agents of one machine, or of one container.
    pub machine: String,
    /// The address from which ssh has come.
    pub caller: Option<String>,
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
