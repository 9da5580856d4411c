//! Runs a user's closure, and turns its error or its panic into ours.

use crate::{Error, ErrorKind, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What a closure of yours fails with. `?` turns any error into it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// `what` names the closure, such as `replica 2`. An error of the library's keeps its kind and its
/// ranks, and any other blames `rank`.
pub(super) fn guarded<R>(
    rank: usize,
    what: impl FnOnce() -> String,
    closure: impl FnOnce() -> Result<R, BoxError>,
) -> Result<R> {
    let own = |message| Error::new(ErrorKind::Aborted, vec![rank], message);
    match catch_unwind(AssertUnwindSafe(closure)) {
        Ok(Ok(result)) => Ok(result),
        Ok(Err(cause)) => {
            let message = format!("{} failed: {cause}", what());
            let error = match cause.downcast_ref::<Error>() {
                Some(inner) => Error::new(inner.kind(), inner.ranks().into(), message),
                None => own(message),
            };
            Err(error.caused_by(Some(cause.into())))
        }
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("with no message");
            Err(own(format!("{} panicked: {text}", what())))
        }
    }
}
