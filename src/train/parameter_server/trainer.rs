//! A trainer's handle on the servers.

use super::{
    Gradient,
    batch::check_access,
    outbox::{Outbox, closed},
    protocol::{Cluster, Request},
};
use crate::{Error, HeterParallelContext, Result};
use std::{
    collections::BTreeMap,
    fmt,
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

/// Pushes gradients to the servers, and pulls parameters from them. Any threads may use it at once,
/// and its clones are the same trainer.
///
/// It must be [closed](Self::close). Dropping it before that ends the job on every rank.
///
/// # Errors
/// An unknown name, a row out of range or a buffer of the wrong length is refused before anything
/// is sent, and the trainer stays usable. A lost rank fails every call from then on.
#[derive(Clone)]
pub struct Trainer(Arc<Inner>);

struct Inner {
    outbox: Arc<Outbox>,
    /// `None` once it is closed.
    sender: Mutex<Option<JoinHandle<()>>>,
    /// Held for a request on its channel.
    pulling: Mutex<()>,
    commanding: Mutex<()>,
    /// How often `latest` has been pulled.
    renewals: AtomicU64,
    /// With how many of this trainer's pushes had been applied before it was pulled.
    latest: Mutex<Option<(Parameters, u64)>>,
    /// Held while waiting for `latest`. A mutex is not fair, so a thread that pulls in a loop would
    /// otherwise take that again before a waiting one has woken.
    next_in_line: Mutex<()>,
    first_step: u64,
}

/// Every dense parameter at one moment. Its clones share the values.
#[derive(Clone)]
pub struct Parameters(Arc<BTreeMap<String, Vec<f32>>>);

impl Parameters {
    /// The values of one, in row-major order.
    ///
    /// # Errors
    /// If there is no dense parameter of that name.
    pub fn get(&self, name: &str) -> Result<&[f32]> {
        let unknown = || Error::invalid(format!("there is no dense parameter {name:?}"));
        self.0.get(name).map(Vec::as_slice).ok_or_else(unknown)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Trainer {
    pub(super) fn new(cluster: Cluster, first_step: u64) -> Result<Self> {
        let outbox = Arc::new(Outbox::new(cluster));
        let theirs = outbox.clone();
        let sender = (thread::Builder::new().name("tierce-sender".into()))
            .spawn(move || theirs.send())
            .map_err(|cause| Error::system("start the sender's thread", cause))?;
        Ok(Self(Arc::new(Inner {
            outbox,
            sender: Mutex::new(Some(sender)),
            pulling: Mutex::default(),
            commanding: Mutex::default(),
            renewals: AtomicU64::new(0),
            latest: Mutex::default(),
            next_in_line: Mutex::default(),
            first_step,
        })))
    }

    fn cluster(&self) -> &Cluster {
        &self.0.outbox.cluster
    }

    /// This trainer's place among the trainers, which is also its rank.
    pub fn index(&self) -> usize {
        self.cluster().ctx.rank()
    }

    /// The number of trainers.
    pub fn count(&self) -> usize {
        self.cluster().trainers
    }

    /// The step of the checkpoint that the job resumed from, or else 0.
    pub fn first_step(&self) -> u64 {
        self.0.first_step
    }

    /// The trainers' and servers' own group, for `abort` and `counters`. It has the timeout that each
    /// rank's context had before [`train_or_serve`](crate::ServerSetup::train_or_serve).
    pub fn context(&self) -> &HeterParallelContext {
        &self.cluster().ctx
    }

    /// Pushes a step's gradients, which are applied together or not at all, at learning rate `rate`.
    ///
    /// In async mode it only queues them, and waits only if 20 pushes are queued. Those are sent as
    /// their sum, at the latest one's rate. In the other modes it waits for every open trainer's.
    pub fn push(&self, rate: f32, gradients: &[Gradient]) -> Result<()> {
        if !rate.is_finite() {
            return Err(Error::invalid(format!("the rate is {rate}: expected a finite number")));
        }
        let checked = gradients.iter().map(|each| Ok((each.check(&self.cluster().plan)?, each)));
        self.0.outbox.push(rate, &checked.collect::<Result<Vec<_>>>()?)
    }

    /// Waits until all that this trainer has pushed has been applied.
    pub fn flush(&self) -> Result<()> {
        self.0.outbox.flush()
    }

    /// Takes a channel's turn.
    fn turn<'a, T>(&self, channel: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
        let turn = lock(channel);
        self.0.outbox.check().map(|()| turn)
    }

    /// Fills `values` with a whole parameter. No pull sees a part of an update.
    pub fn pull(&self, name: &str, values: &mut [f32]) -> Result<()> {
        let (parameter, cut) = self.cluster().plan.find(name)?;
        check_access(cut, None, values.len())?;
        let _turn = self.turn(&self.0.pulling)?;
        self.cluster().pull(vec![(parameter, values)])
    }

    /// Fills `values` with these rows of a parameter, one after another.
    pub fn pull_rows(&self, name: &str, rows: &[usize], values: &mut [f32]) -> Result<()> {
        let (parameter, cut) = self.cluster().plan.find(name)?;
        check_access(cut, Some(rows), values.len())?;
        let _turn = self.turn(&self.0.pulling)?;
        self.cluster().pull_rows(parameter, rows, values)
    }

    /// Pulls every dense parameter at once.
    ///
    /// Threads that call it at the same time share one pull and one copy, which has every push of
    /// this trainer's that had been applied when they called.
    pub fn pull_dense(&self) -> Result<Parameters> {
        let outbox = &self.0.outbox;
        let seen = self.0.renewals.load(Relaxed);
        let wanted = outbox.applied();
        let next_in_line = lock(&self.0.next_in_line);
        let mut latest = self.turn(&self.0.latest)?;
        drop(next_in_line);
        let is_new = self.0.renewals.load(Relaxed) != seen;
        if let Some((shared, _)) = latest.as_ref().filter(|copy| is_new && copy.1 >= wanted) {
            return Ok(shared.clone());
        }
        *latest = None;
        let applied = outbox.applied();
        let cuts = &self.cluster().plan.cuts;
        let dense = (0..cuts.len()).filter(|&parameter| !cuts[parameter].is_table);
        let mut all: Vec<_> =
            dense.map(|parameter| (parameter, vec![0.0; cuts[parameter].len])).collect();
        let _turn = self.turn(&self.0.pulling)?;
        self.cluster().pull(all.iter_mut().map(|(p, v)| (*p, &mut v[..])).collect())?;
        let named =
            all.into_iter().map(|(parameter, values)| (cuts[parameter].name.clone(), values));
        let pulled = Parameters(Arc::new(named.collect()));
        *latest = Some((pulled.clone(), applied));
        self.0.renewals.fetch_add(1, Relaxed);
        Ok(pulled)
    }

    /// Flushes, and has the servers write their parameters and state to one safetensors file on the
    /// first server's machine. It replaces any file there whole, or not at all.
    ///
    /// One trainer calls this. `step` comes back as [`first_step`](Self::first_step).
    ///
    /// # Errors
    /// Also if the file cannot be written. The job can then go on.
    pub fn save(&self, path: impl AsRef<Path>, step: u64) -> Result<()> {
        self.flush()?;
        let _turn = self.turn(&self.0.commanding)?;
        self.cluster().run_command(|| Request::Save { path: path.as_ref().into(), step })
    }

    /// Flushes, and leaves. Steps and rounds go on with the trainers that are left, and the servers
    /// end after the last.
    pub fn close(self) -> Result<()> {
        self.0.outbox.drain()?;
        let _turns = (self.turn(&self.0.commanding)?, lock(&self.0.pulling));
        self.0.stop_sender();
        self.cluster().run_command(|| Request::Close)
    }

    pub(in crate::train) fn admit_replicas(&self, count: usize) -> Result<()> {
        self.0.outbox.admit_replicas(count)
    }

    pub(in crate::train) fn release_replicas(&self) {
        self.0.outbox.release_replicas();
    }

    pub(in crate::train) fn forget_replicas(&self) {
        self.0.outbox.forget_replicas();
    }
}

impl Inner {
    fn stop_sender(&self) {
        self.outbox.end(closed());
        if let Some(sender) = lock(&self.sender).take() {
            drop(sender.join());
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if lock(&self.sender).is_some() {
            let how = if thread::panicking() { "panicked" } else { "dropped its trainer" };
            self.outbox.cluster.ctx.abort(&format!("it {how} before `close`"));
            self.stop_sender();
        }
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "trainer {} of {}", self.index(), self.count())
    }
}

impl fmt::Debug for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
