//! A thread that runs started calls: the process's progress thread, or one that may call the driver.

use super::{
    schedule::{Schedule, Submission, panicked},
    started_messages::StartedMessages,
};
use crate::{
    control::{Job, spawn_background},
    cuda::outside_the_driver,
    sync::lock,
    transport::{LONGEST_SLEEP, Pace, Waiter},
};
use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// Waking the thread for every started message would cost more than the message, and its caller
/// usually waits for it soon, and so moves it itself. So while messages are being started, the
/// thread looks at this interval instead.
const TICK: Duration = Duration::from_millis(1);
/// It goes on looking for this many ticks after the last one.
const LINGERING_TICKS: u32 = 100;

#[derive(Default)]
struct Inbox {
    submissions: Mutex<Vec<Submission>>,
    has_submissions: AtomicBool,
    /// Whether the thread has stopped looking for messages.
    is_dozing: AtomicBool,
    /// Whether a caller is waiting for messages without moving them itself.
    is_hurried: AtomicBool,
    is_stopping: AtomicBool,
}

/// Dropping it ends the thread, which must have no calls left.
pub(super) struct Worker {
    job: Arc<Job>,
    inbox: Arc<Inbox>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// With `messages`, it is the progress thread.
    pub fn spawn(
        name: &str,
        job: Arc<Job>,
        messages: Option<Arc<StartedMessages>>,
    ) -> io::Result<Self> {
        let inbox = Arc::new(Inbox::default());
        let serve = {
            let job = job.clone();
            let inbox = inbox.clone();
            move || match messages {
                Some(messages) => outside_the_driver(|| serve(&job, &inbox, Some(&messages))),
                None => serve(&job, &inbox, None),
            }
        };
        Ok(Self { job, inbox, thread: Some(spawn_background(name, serve)?) })
    }

    /// `make` numbers the call. It runs under a lock, so that calls arrive in the order of their numbers.
    pub fn submit(&self, make: impl FnOnce() -> Submission) {
        let mut submissions = lock(&self.inbox.submissions);
        submissions.push(make());
        self.inbox.has_submissions.store(true, SeqCst);
        drop(submissions);
        self.wake();
    }

    /// Sees to it that the thread looks at the started messages within a tick.
    pub fn note_message(&self) {
        if self.inbox.is_dozing.load(SeqCst) {
            self.wake();
        }
    }

    /// Has it look at once.
    pub fn hurry(&self) {
        self.inbox.is_hurried.store(true, SeqCst);
        self.wake();
    }

    fn wake(&self) {
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
        self.job.links().wake();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.job.check_origin().is_err() {
            return std::mem::forget(self.thread.take());
        }
        self.inbox.is_stopping.store(true, SeqCst);
        self.wake();
        // A waker that runs on the thread itself may have dropped the last context.
        if let Some(thread) =
            self.thread.take().filter(|own| own.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

/// The thread's whole life.
fn serve(job: &Job, inbox: &Inbox, messages: Option<&StartedMessages>) {
    let pace = Pace::default();
    let mut waiter = Waiter::new(job.links(), &pace);
    let mut schedule = Schedule::new(&pace);
    let mut minder = messages.map(Minder::new);
    // Whether this thread, and no caller, has been moving the messages.
    let mut is_moving = false;
    let mut idle_ticks = LINGERING_TICKS;
    let mut messages_seen = 0;
    while !inbox.is_stopping.load(SeqCst) {
        if inbox.has_submissions.load(SeqCst) && inbox.has_submissions.swap(false, SeqCst) {
            let submissions = std::mem::take(&mut *lock(&inbox.submissions));
            submissions.into_iter().for_each(|submission| schedule.add(submission));
            waiter.restart();
        }
        schedule.poll();
        let has_messages = messages.is_some_and(|messages| !messages.is_empty());
        if let Some(minder) = minder.as_mut().filter(|_| has_messages) {
            minder.mind(job, &pace);
        }

        let others_were_active = schedule.is_empty() && waiter.others_were_active();
        let is_hurried = inbox.is_hurried.load(SeqCst) && inbox.is_hurried.swap(false, SeqCst);
        if waiter.publish() || is_hurried {
            is_moving = is_hurried || !others_were_active;
        } else if !schedule.is_empty() {
            waiter.rest();
        } else if has_messages && !others_were_active {
            if !is_moving {
                waiter.skip_to_sleep();
            }
            waiter.rest();
        } else {
            let total = messages.map_or(0, StartedMessages::total);
            let is_quiet = std::mem::replace(&mut messages_seen, total) == total && !has_messages;
            idle_ticks = if is_quiet { idle_ticks.saturating_add(1) } else { 0 };
            is_moving = false;
            waiter.restart();
            park(inbox, messages, idle_ticks);
        }
    }
}

fn park(inbox: &Inbox, messages: Option<&StartedMessages>, idle_ticks: u32) {
    if idle_ticks < LINGERING_TICKS {
        return thread::park_timeout(TICK);
    }
    inbox.is_dozing.store(true, SeqCst);
    if messages.is_none_or(StartedMessages::is_empty) {
        thread::park();
    }
    inbox.is_dozing.store(false, SeqCst);
}

/// Moves the started messages, and has them looked into when there is news, and now and then.
struct Minder<'a> {
    messages: &'a StartedMessages,
    news: u64,
    next_look: Instant,
}

impl<'a> Minder<'a> {
    fn new(messages: &'a StartedMessages) -> Self {
        Self { messages, news: 0, next_look: Instant::now() }
    }

    fn mind(&mut self, job: &Job, pace: &Pace) {
        let moved = catch_unwind(AssertUnwindSafe(|| self.messages.progress(pace)));
        let trouble = moved.err().map(|panic| panicked(&*panic));
        let news = job.news();
        let has_news = std::mem::replace(&mut self.news, news) != news;
        let has_failure = self.messages.resources.messages().take_has_failure();
        let now = Instant::now();
        if has_news || has_failure || trouble.is_some() || now >= self.next_look {
            let is_urgent = self.messages.supervise(trouble.as_ref(), pace);
            self.next_look = now + if is_urgent { TICK } else { LONGEST_SLEEP };
        }
        pace.retry_within(self.next_look - now);
    }
}
