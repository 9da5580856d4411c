//! Threads that share the copying to and from sockets, where one core cannot fill a link.
//!
//! A task is one system call of some microseconds. So the threads spin between tasks for a while,
//! and the caller does whatever they have not taken: it never waits for one to wake.
#![allow(unsafe_code)]

use crate::sync::lock;
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// The caller's included. Four cores fill a card of 100 Gbit/s.
pub(super) const MAX_THREADS: usize = 4;
/// How long a thread looks for tasks before it sleeps.
const SPINNING: Duration = Duration::from_micros(500);

type Task = &'static (dyn Fn() + Sync);

#[derive(Default)]
struct Board {
    /// Any number of threads may run it at once.
    task: Mutex<Option<Task>>,
    /// It changes with each task.
    posted: AtomicUsize,
    /// The threads that have taken the task, and have not finished with it.
    running: AtomicUsize,
    is_dismissed: AtomicBool,
}

/// A process has one for each job. Its threads start when they are first needed.
pub(crate) struct Crew {
    threads: usize,
    board: Arc<Board>,
    helpers: OnceLock<Vec<Thread>>,
    /// Held by the caller whose task is posted.
    in_use: Mutex<()>,
    /// Summed over the links that it serves.
    busy_time: Mutex<Duration>,
}

impl Crew {
    /// For a process that has this many cores to itself.
    pub fn new(cores: usize) -> Self {
        // The kernel's own work on the packets needs as many cores again.
        let threads = (cores / 2).clamp(1, MAX_THREADS);
        Self {
            threads,
            board: Arc::default(),
            helpers: OnceLock::new(),
            in_use: Mutex::new(()),
            busy_time: Mutex::default(),
        }
    }

    /// The most that can work at once, with the caller.
    pub(super) fn threads(&self) -> usize {
        self.threads
    }

    /// Counts some time for which a link has had bytes on their way, and returns the total.
    pub(super) fn add_busy_time(&self, busy: Duration) -> Duration {
        let mut total = lock(&self.busy_time);
        *total += busy;
        *total
    }

    /// Calls `work` on every item, on any of the threads, and returns when all are done.
    pub(super) fn for_each<T: Send>(&self, items: &mut [T], work: impl Fn(&mut T) + Sync) {
        let Ok(_in_use) = self.in_use.try_lock() else { return items.iter_mut().for_each(work) };
        let items = Mutex::new(items.iter_mut());
        let next = || lock(&items).next();
        let task = || std::iter::from_fn(next).for_each(&work);
        let helpers = self.helpers.get_or_init(|| self.start());
        // SAFETY: `posting` takes the task back when it is dropped, in a panic too, and then waits for
        // every thread that has taken it. So no thread uses it after this function has ended.
        let lent = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), Task>(&task) };
        let posting = Posting(&self.board);
        *lock(&self.board.task) = Some(lent);
        self.board.posted.fetch_add(1, Ordering::Release);
        helpers.iter().for_each(Thread::unpark);
        task();
        drop(posting);
        assert!(!self.board.is_dismissed.load(Ordering::Relaxed), "a thread of the crew panicked");
    }

    /// A thread that cannot start is done without.
    fn start(&self) -> Vec<Thread> {
        let spawn = |_| {
            let board = self.board.clone();
            let helper =
                thread::Builder::new().name("tierce-flows".into()).spawn(move || board.serve());
            helper.ok().map(|helper| helper.thread().clone())
        };
        (1..self.threads).filter_map(spawn).collect()
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.board.is_dismissed.store(true, Ordering::Relaxed);
        self.helpers.get().into_iter().flatten().for_each(Thread::unpark);
    }
}

struct Posting<'a>(&'a Board);

impl Drop for Posting<'_> {
    fn drop(&mut self) {
        *lock(&self.0.task) = None;
        while self.0.running.load(Ordering::Acquire) > 0 {
            thread::yield_now();
        }
    }
}

impl Board {
    fn serve(&self) {
        let mut seen = 0;
        let mut idle_since = Instant::now();
        while !self.is_dismissed.load(Ordering::Relaxed) {
            let posted = self.posted.load(Ordering::Acquire);
            if posted != seen {
                seen = posted;
                self.run_task();
                idle_since = Instant::now();
            } else if idle_since.elapsed() < SPINNING {
                thread::yield_now();
            } else {
                thread::park();
            }
        }
    }

    fn run_task(&self) {
        // The count rises under the lock, so whoever takes the task back sees it.
        let taken = lock(&self.task).inspect(|_| _ = self.running.fetch_add(1, Ordering::Relaxed));
        if let Some(task) = taken {
            if catch_unwind(AssertUnwindSafe(task)).is_err() {
                self.is_dismissed.store(true, Ordering::Relaxed);
            }
            self.running.fetch_sub(1, Ordering::Release);
        }
    }
}
