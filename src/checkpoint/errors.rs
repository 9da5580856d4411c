//! The errors that name a file or a folder.

use crate::Error;
use std::{fmt::Display, path::Path};

/// What is wrong with a file, or with a folder.
pub(super) fn bad(path: &Path, problem: impl Display) -> Error {
    Error::invalid(format!("{path:?}: {problem}"))
}

pub(super) fn unreadable(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |cause| bad(path, format_args!("it cannot be read: {cause}"))
}
