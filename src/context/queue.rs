//! The progress thread, and the one order in which a context's collectives take effect.

use super::engine::{Engine, Fittings};
use crate::{
    control::{HOOK_PERIOD, Membership, spawn_background},
    cuda::Gate,
    error::{Error, ErrorKind, Result},
};
use std::{
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread::JoinHandle,
};

/// A started call. It hands its result over by itself, and also returns it.
pub(super) type Work<'a> = Box<dyn FnOnce(&mut Engine) -> Result<()> + Send + 'a>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How far the started calls have come.
#[derive(Default)]
pub(super) struct Tally {
    /// Lets a blocking call skip the rest.
    unfinished: AtomicUsize,
    counts: Mutex<Counts>,
    changed: Condvar,
}

#[derive(Default)]
struct Counts {
    started: u64,
    /// Those with nothing more to queue on the device.
    launched: u64,
    finished: u64,
    running: bool,
    failure: Option<Error>,
}

impl Tally {
    /// Whether the call in progress is a started one, and not a blocking one.
    pub fn is_running(&self) -> bool {
        lock(&self.counts).running
    }

    /// The started call in progress has queued its last stage.
    pub fn launched(&self) {
        let mut counts = lock(&self.counts);
        counts.launched = counts.finished + 1;
        self.changed.notify_all();
    }

    /// Waits until `count` covers every call started so far. Gives the first failure among them.
    fn wait(&self, membership: &Membership, count: impl Fn(&Counts) -> u64) -> Result<()> {
        membership.job.check_origin()?;
        let started = lock(&self.counts).started;
        loop {
            let waited = self
                .changed
                .wait_timeout_while(lock(&self.counts), HOOK_PERIOD, |c| count(c) < started);
            let (counts, limit) = waited.unwrap_or_else(PoisonError::into_inner);
            if !limit.timed_out() {
                return counts.failure.clone().map_or(Ok(()), Err);
            }
            drop(counts);
            membership.consult_hook();
        }
    }

    fn run(&self, engine: &Mutex<Engine>, work: Work) {
        let mut engine = lock(engine);
        lock(&self.counts).running = true;
        let failure =
            work(&mut engine).err().filter(|error| error.kind() != ErrorKind::InvalidInput);
        let mut counts = lock(&self.counts);
        let finished = counts.finished + 1;
        let failure = counts.failure.take().or(failure);
        *counts = Counts { launched: finished, finished, running: false, failure, ..*counts };
        self.unfinished.fetch_sub(1, Ordering::Relaxed);
        self.changed.notify_all();
    }
}

pub(super) struct Queue {
    engine: Arc<Mutex<Engine>>,
    tally: Arc<Tally>,
    gate: Arc<Gate>,
    membership: Arc<Membership>,
    thread: Mutex<Option<(mpsc::Sender<Work<'static>>, JoinHandle<()>)>>,
}

impl Queue {
    pub fn new(engine: Engine, fittings: &Fittings, membership: Arc<Membership>) -> Self {
        Self {
            engine: Arc::new(Mutex::new(engine)),
            tally: fittings.tally.clone(),
            gate: fittings.gate.clone(),
            membership,
            thread: Mutex::new(None),
        }
    }

    /// For a blocking call, which runs on its caller's thread, after those already started.
    #[inline]
    pub fn engine(&self) -> Result<MutexGuard<'_, Engine>> {
        self.membership.job.check_origin()?;
        if self.tally.unfinished.load(Ordering::Relaxed) > 0 {
            // The engine has any failure too.
            let _ = self.tally.wait(&self.membership, |counts| counts.finished);
        }
        let engine = lock(&self.engine);
        if let Some(failure) = engine.failure() {
            self.gate.acknowledge(failure);
        }
        Ok(engine)
    }

    /// Waits until every started call has queued its last stage. Fails if one of them has failed.
    pub fn wait_launched(&self) -> Result<()> {
        self.tally.wait(&self.membership, |counts| counts.launched)
    }

    pub fn start(&self, work: Work<'static>) {
        let mut thread = lock(&self.thread);
        lock(&self.tally.counts).started += 1;
        self.tally.unfinished.fetch_add(1, Ordering::Relaxed);
        if thread.is_none() {
            let (engine, tally, (sender, inbox)) =
                (self.engine.clone(), self.tally.clone(), mpsc::channel());
            let serve = move || inbox.into_iter().for_each(|work| tally.run(&engine, work));
            let spawned = spawn_background("tierce-progress", serve);
            *thread = spawned.ok().map(|handle| (sender, handle));
        }
        match thread.as_ref().filter(|_| self.membership.job.origin.is_here()) {
            Some((sender, _)) => drop(sender.send(work)),
            // With no thread to be had, the call is still right, only not in the background.
            None => self.tally.run(&self.engine, work),
        }
    }
}

/// Waits for the calls that were started.
impl Drop for Queue {
    fn drop(&mut self) {
        match lock(&self.thread).take() {
            Some((sender, thread)) if self.membership.job.origin.is_here() => {
                let _ = self.tally.wait(&self.membership, |counts| counts.finished);
                // An old NCCL must be aborted while the thread that launched on it is alive.
                self.gate.shut_down();
                drop(sender);
                let _ = thread.join();
            }
            inherited => std::mem::forget(inherited),
        }
    }
}
