//! Turns errors and panics into codes, and keeps each thread's last error.

use std::{
    any::Any,
    cell::RefCell,
    ffi::{CString, c_char, c_int},
    panic::{AssertUnwindSafe, catch_unwind},
};
use tierce::{Error, ErrorKind};

/// What a call returns: 0, or the broad cause of its failure. Later releases may add causes.
pub type tierce_status = c_int;
/// The call has succeeded.
pub const TIERCE_SUCCESS: tierce_status = 0;
/// An argument or a variable was refused. The context stays usable, unless other ranks made the call.
pub const TIERCE_INVALID_INPUT: tierce_status = 1;
/// The ranks could not form a job.
pub const TIERCE_JOIN_FAILED: tierce_status = 2;
/// The ranks disagreed about a call.
pub const TIERCE_MISMATCH: tierce_status = 3;
/// A rank exited, or fell silent. The others can go on with `tierce_shrink`.
pub const TIERCE_RANK_LOST: tierce_status = 4;
/// Live ranks did not join, or did not enter a call, in time.
pub const TIERCE_TIMEOUT: tierce_status = 5;
/// A rank called `tierce_abort`.
pub const TIERCE_ABORTED: tierce_status = 6;
/// The operating system, the GPU's driver or NCCL refused something.
pub const TIERCE_SYSTEM_ERROR: tierce_status = 7;
/// This is a bug in tierce. Destroy the context.
pub const TIERCE_INTERNAL_ERROR: tierce_status = 8;

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) enum Failure {
    /// What a call has that is wrong, such as "a null input".
    Refused(String),
    Library(Error),
    Panic(Box<dyn Any + Send>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

#[cold]
pub(crate) fn refused<T>(problem: impl ToString) -> Outcome<T> {
    Err(Failure::Refused(problem.to_string()))
}

#[derive(Default)]
struct LastError {
    text: CString,
    ranks: Vec<usize>,
}

thread_local! {
    static LAST_ERROR: RefCell<LastError> = RefCell::default();
}

/// Runs the body of the function `tierce_{name}`.
#[inline(always)]
pub(crate) fn guarded(name: &str, body: impl FnOnce() -> Outcome) -> tierce_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => TIERCE_SUCCESS,
        Ok(Err(failure)) => record(name, failure),
        Err(panic) => record(name, Failure::Panic(panic)),
    }
}

#[cold]
fn record(name: &str, failure: Failure) -> tierce_status {
    let (status, text, ranks) = match failure {
        Failure::Refused(problem) => {
            (TIERCE_INVALID_INPUT, format!("tierce_{name} has {problem}"), Vec::new())
        }
        Failure::Library(error) => {
            (status_of(error.kind()), error.to_string(), error.ranks().to_vec())
        }
        Failure::Panic(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let cause = formatted.or(panic.downcast_ref().copied()).unwrap_or("no cause is known");
            (
                TIERCE_INTERNAL_ERROR,
                format!("tierce_{name} has met a bug in tierce: {cause}"),
                Vec::new(),
            )
        }
    };
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    // A call from a destructor may come after the thread's variables have gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(LastError { text, ranks }));
    status
}

fn status_of(kind: ErrorKind) -> tierce_status {
    match kind {
        ErrorKind::InvalidInput => TIERCE_INVALID_INPUT,
        ErrorKind::Join => TIERCE_JOIN_FAILED,
        ErrorKind::Mismatch => TIERCE_MISMATCH,
        ErrorKind::RankLost => TIERCE_RANK_LOST,
        ErrorKind::Timeout => TIERCE_TIMEOUT,
        ErrorKind::Aborted => TIERCE_ABORTED,
        _ => TIERCE_SYSTEM_ERROR,
    }
}

/// Says why this thread's latest failed call has failed, in UTF-8. It is never null, and stays valid until
/// another call fails on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn tierce_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().text.as_ptr()).unwrap_or(c"".as_ptr())
}

/// Returns how many ranks are at fault in that error, and writes the first `room` of them to `ranks`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_last_error_ranks(ranks: *mut c_int, room: usize) -> usize {
    let at_fault = LAST_ERROR.try_with(|last| last.borrow().ranks.clone()).unwrap_or_default();
    let room = if ranks.is_null() { 0 } else { room };
    for (index, &rank) in at_fault.iter().take(room).enumerate() {
        // SAFETY: the caller has that much room.
        unsafe { ranks.add(index).write_unaligned(rank as c_int) };
    }
    at_fault.len()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::CStr;

    #[test]
    fn a_panic_becomes_a_code_and_words() {
        let status = guarded("barrier", || panic!("index {} is past\0the end", 3));
        // SAFETY: the text lasts until this thread's next failure.
        let text = unsafe { CStr::from_ptr(tierce_last_error()) };
        assert_eq!(status, TIERCE_INTERNAL_ERROR);
        assert_eq!(text, c"tierce_barrier has met a bug in tierce: index 3 is past\\0the end");
    }
}
