//! Why a job has not succeeded.

use super::blame::Blame;
use rustix::process::Signal;
use std::{io, os::unix::process::ExitStatusExt};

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
