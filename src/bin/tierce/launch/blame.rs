//! Which of the ranks that failed together is likeliest to have caused the rest.

use std::{fmt, os::unix::process::ExitStatusExt, process::ExitStatus};

/// The most other ranks that are named.
const MAX_NAMED: usize = 8;

#[derive(Debug)]
pub struct Blame {
    rank: usize,
    host: String,
    pub(super) status: ExitStatus,
    others: Vec<usize>,
}

impl Blame {
    /// From the ranks that failed before the launcher signalled any, earliest first.
    ///
    /// The order alone misleads: a survivor, whose error gives the code 1, often ends before the
    /// rank that it lost has been reaped.
    pub(super) fn among<'a>(
        failed: &[(usize, ExitStatus)],
        host_of: impl Fn(usize) -> &'a str,
    ) -> Option<Self> {
        let innocence = |status: ExitStatus| (status.signal().is_none(), status.code() == Some(1));
        let &(rank, status) = failed.iter().min_by_key(|(_, status)| innocence(*status))?;
        let mut others: Vec<_> = failed.iter().map(|end| end.0).filter(|&r| r != rank).collect();
        others.sort_unstable();
        Some(Self { rank, host: host_of(rank).into(), status, others })
    }
}

impl fmt::Display for Blame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} failed on {}: {}", self.rank, self.host, self.status)?;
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
