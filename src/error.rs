//! The one error type that callers see.

use std::{fmt, sync::Arc};

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its text is a diagnosis that names the call, the rank and its endpoint.
#[derive(Clone)]
pub struct Error(Arc<Diagnosis>);

type Cause = Arc<dyn std::error::Error + Send + Sync>;

struct Diagnosis {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
    /// The error of a user's closure.
    cause: Option<Cause>,
}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, option or variable was refused. A context stays usable.
    InvalidInput,
    /// The ranks could not form a job: a busy port, say, or different lists of endpoints.
    Join,
    /// The ranks disagreed about a call.
    Mismatch,
    /// A rank exited, or fell silent.
    RankLost,
    /// Live ranks did not join, or did not enter a call, in time.
    Timeout,
    /// A rank called `abort`, or a hook or closure of its failed.
    Aborted,
    /// A rank's operating system, GPU driver or NCCL refused something that it needs.
    System,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, ranks: Vec<usize>, message: impl Into<String>) -> Self {
        Self(Arc::new(Diagnosis { kind, ranks, message: message.into(), cause: None }))
    }

    pub(crate) fn caused_by(self, cause: Option<Cause>) -> Self {
        let kind = self.0.kind;
        let ranks = self.0.ranks.clone();
        let message = self.0.message.clone();
        Self(Arc::new(Diagnosis { kind, ranks, message, cause }))
    }

    pub(crate) fn with_cause_of(self, other: &Self) -> Self {
        self.caused_by(other.0.cause.clone())
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, Vec::new(), message)
    }

    pub(crate) fn join(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Join, Vec::new(), message)
    }

    pub(crate) fn system(attempt: &str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::System, Vec::new(), format!("cannot {attempt}: {cause}"))
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, in ascending order: those lost, missing, or outvoted in a mismatch.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.cause.as_deref()?)
    }
}

/// `fn main() -> Result<()>` and `unwrap` print this form, so it is the diagnosis too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// "a", "a and b" or "a, b and c". A long list is cut short, and says by how much.
pub(crate) fn listed<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 64;
    let mut items = items.into_iter();
    let mut words: Vec<String> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => {}
        hidden => words.push(format!("{hidden} more")),
    }
    match words.pop() {
        Some(last) if !words.is_empty() => format!("{} and {last}", words.join(", ")),
        last => last.unwrap_or_default(),
    }
}
