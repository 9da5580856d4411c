//! Why a job has not succeeded.

use super::notes::Charge;
use rustix::process::Signal;
use std::{collections::BTreeSet, fmt, io, os::unix::process::ExitStatusExt, process::ExitStatus};

/// The most other ranks that are named.
const MAX_NAMED: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Rank(Blame),
    #[error("{host} was lost: {problem}")]
    Lost { host: String, problem: String },
    /// It has a line for each host that could not be used.
    #[error("{}", .0.join("\ntierce: "))]
    Hosts(Vec<String>),
    /// With its exit code.
    #[error("{0}")]
    Start(String, u8),
    #[error("stopped by signal {}", .0.as_raw())]
    Interrupted(Signal),
    #[error("cannot write the ranks' output: {0}")]
    Output(io::Error),
    #[error("cannot launch: {0}")]
    System(#[from] io::Error),
}

impl Failure {
    /// As a shell would give it.
    pub fn exit_code(&self) -> u8 {
        let code = match self {
            Self::Rank(Blame { status, .. }) => {
                status.code().or(status.signal().map(|signal| 128 + signal))
            }
            Self::Interrupted(signal) => Some(128 + signal.as_raw()),
            Self::Start(_, code) => Some((*code).into()),
            _ if self.is_closed_pipe() => Some(128 + Signal::PIPE.as_raw()),
            _ => None,
        };
        code.map_or(1, |code| code as u8)
    }

    /// Whoever read the output has had enough, as `head` does. That needs no message.
    pub fn is_closed_pipe(&self) -> bool {
        matches!(self, Self::Output(cause) if cause.kind() == io::ErrorKind::BrokenPipe)
    }
}

/// What the blamed rank has done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Story {
    Failed,
    Frozen,
    /// It has not failed itself, but has made the others fail.
    Accused(Charge),
}

#[derive(Debug)]
pub struct Blame {
    pub(super) rank: usize,
    pub(super) host: String,
    pub(super) story: Story,
    /// Its own if it has failed, or else that of a rank that has.
    pub(super) status: ExitStatus,
    pub(super) others: BTreeSet<usize>,
}

impl fmt::Display for Blame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, host, status, .. } = self;
        match self.story {
            Story::Failed => write!(f, "rank {rank} failed on {host}: {status}"),
            Story::Frozen => {
                write!(f, "rank {rank} was frozen on {host}: a signal or a debugger had stopped it")
            }
            Story::Accused(Charge::Silent) => {
                write!(f, "rank {rank} was silent on {host}: it was frozen, or out of reach")
            }
            Story::Accused(Charge::Absent) => {
                write!(f, "rank {rank} was late on {host}: the others timed out waiting for it")
            }
            Story::Accused(Charge::Ended) => {
                write!(f, "rank {rank} left early on {host}: the others still needed it")
            }
            Story::Accused(Charge::Failed) => write!(f, "rank {rank} failed a call on {host}"),
        }?;
        let named: Vec<_> = self.others.iter().take(MAX_NAMED).map(usize::to_string).collect();
        if !named.is_empty() {
            write!(f, "; other ranks that failed: {}", named.join(", "))?;
        }
        match self.others.len() - named.len() {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}
