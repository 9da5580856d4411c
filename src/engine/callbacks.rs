//! Runs the program's own code on the engine's threads.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
};

thread_local! {
    /// Whether the engine is running the program's own code on this thread.
    pub(super) static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Runs the program's own code, such as a waker or the drop of a buffer's owner. The panic hook has
/// told of any panic there, which must not take the other calls of the process with it.
pub(super) fn shielded(work: impl FnOnce()) {
    let was_in_callback = IS_IN_CALLBACK.replace(true);
    let _ = catch_unwind(AssertUnwindSafe(work));
    IS_IN_CALLBACK.set(was_in_callback);
}
