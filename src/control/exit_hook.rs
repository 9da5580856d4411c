//! Tells the others that this process is leaving when it calls `exit`, which runs no `Drop`. They
//! would otherwise take it for killed, and fail messages that do not concern it.
#![allow(unsafe_code)]

use super::shared::Shared;
use crate::sync::lock;
use std::sync::{Arc, Mutex, Once, Weak};

static JOBS: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

extern "C" fn leave_all() {
    // In a forked child, the lock may belong to a thread that is not there.
    let Ok(jobs) = JOBS.try_lock() else { return };
    for job in jobs.iter().filter_map(Weak::upgrade).filter(|job| job.origin.is_here()) {
        job.leave();
    }
}

pub(super) fn register(job: &Arc<Shared>) {
    static ONCE: Once = Once::new();
    // SAFETY: the function takes no arguments, and does not unwind.
    ONCE.call_once(|| _ = unsafe { libc::atexit(leave_all) });
    let mut jobs = lock(&JOBS);
    jobs.retain(|job| job.strong_count() > 0);
    jobs.push(Arc::downgrade(job));
}
