//! Logging from the control thread, which must never wait for a full pipe or a slow subscriber.
//!
//! That thread runs none of the subscriber's code, not even its filter. It queues each line, and a
//! thread that lives only while there are lines passes them on in order.

use crate::sync::lock;
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};
use tracing::{Dispatch, dispatcher};

/// While the log is this far behind, further lines are left out.
const MAX_QUEUED_LINES: usize = 1 << 16;

/// Logs under `tierce::control`, from another thread.
macro_rules! log_aside {
    ($level:ident, $($message:tt)*) => {
        if tracing::Level::$level <= tracing::level_filters::LevelFilter::current() {
            let message = format!($($message)*);
            $crate::observe::queue_line(Box::new(move || {
                tracing::event!(target: "tierce::control", tracing::Level::$level, "{message}");
            }));
        }
    };
}

pub(crate) use log_aside;

type Line = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    lines: VecDeque<Line>,
    has_writer: bool,
}

thread_local!(static QUEUE: Arc<Mutex<Queue>> = Arc::default());

pub(crate) fn queue_line(line: Line) {
    QUEUE.with(|shared| {
        let mut queue = lock(shared);
        if queue.lines.len() < MAX_QUEUED_LINES {
            queue.lines.push_back(line);
        }
        if !queue.has_writer {
            let shared = shared.clone();
            let log = dispatcher::get_default(Dispatch::clone);
            let write = move || dispatcher::with_default(&log, || write_lines(&shared));
            // If no thread can be started now, the next line tries again.
            queue.has_writer =
                thread::Builder::new().name("tierce-log".into()).spawn(write).is_ok();
        }
    });
}

fn write_lines(shared: &Mutex<Queue>) {
    loop {
        let mut queue = lock(shared);
        let Some(line) = queue.lines.pop_front() else {
            queue.has_writer = false;
            return;
        };
        drop(queue);
        line();
    }
}

/// Waits until this thread's lines have been logged, or until `patience` has run out.
pub(crate) fn flush_lines(patience: Duration) {
    let start = Instant::now();
    while QUEUE.with(|queue| lock(queue).has_writer) && start.elapsed() < patience {
        thread::sleep(Duration::from_micros(200));
    }
}
