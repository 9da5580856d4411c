//! Several replicas of a training step in one process, with no barrier between them.

use super::{
    Trainer,
    closure::{BoxError, guarded},
};
use crate::{Error, Result};
use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

const MAX_REPLICAS: usize = 1024;

/// Runs a replica of the training step for each device or thread, in async or half-async mode.
///
/// They share a [`Trainer`]: its sender, and the copy of the parameters that
/// [`pull_dense`](Trainer::pull_dense) gives. The caller drives replica 0, while the others loop in
/// the background. Dropping this stops them.
///
/// ```no_run
/// # use tierce::{Gradient, Replicas, Trainer};
/// # fn run(trainer: Trainer) -> tierce::Result<()> {
/// let mut replicas = Replicas::start(&trainer, 4, |_replica| {
///     // Open the replica's device and its share of the data here.
///     Ok(|trainer: &Trainer| {
///         let parameters = trainer.pull_dense()?;
///         let gradient: Vec<f32> = parameters.get("w")?.iter().map(|w| w - 1.0).collect();
///         trainer.push(0.01, &[Gradient::dense("w", &gradient)])?;
///         Ok(gradient[0].abs())
///     })
/// })?;
/// while replicas.step()? > 1e-3 {}
/// replicas.stop()?;
/// trainer.close()
/// # }
/// ```
pub struct Replicas<S> {
    first: S,
    crew: Crew,
}

struct Crew {
    shared: Arc<Shared>,
    /// `None` once they have stopped.
    threads: Option<Vec<JoinHandle<()>>>,
}

struct Shared {
    trainer: Trainer,
    is_stopping: AtomicBool,
    failure: OnceLock<Error>,
}

impl Shared {
    fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.trainer.release_replicas();
    }

    /// `None` if this replica or another has failed.
    fn run<R>(&self, replica: usize, work: impl FnOnce() -> Result<R, BoxError>) -> Option<R> {
        if self.is_stopping.load(SeqCst) {
            return None;
        }
        let outcome = guarded(self.trainer.index(), || format!("replica {replica}"), work);
        outcome.map_err(|error| self.fail(error)).ok()
    }

    fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.stop();
    }
}

impl Crew {
    /// Gives the first failure, once all have stopped.
    fn stop(&mut self) -> Option<Error> {
        if let Some(threads) = self.threads.take() {
            self.shared.stop();
            threads.into_iter().for_each(|thread| drop(thread.join()));
            self.shared.trainer.forget_replicas();
        }
        self.shared.failure.get().cloned()
    }

    /// Runs replica 0's `work` on this thread.
    fn lead<R>(&mut self, work: impl FnOnce() -> Result<R, BoxError>) -> Result<R> {
        match self.shared.run(0, work).filter(|_| self.shared.failure.get().is_none()) {
            Some(result) => Ok(result),
            None => Err(self.stop().expect("only a failure stops replicas that are still led")),
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.stop();
    }
}

impl<S, R> Replicas<S>
where
    S: FnMut(&Trainer) -> Result<R, BoxError>,
{
    /// Starts `count` replicas. `make` runs on each one's own thread, with its number, and gives
    /// its step. In half-async mode, a step must push once.
    ///
    /// # Errors
    /// In sync mode, if `count` is not from 1 to 1,024, if the trainer has replicas already, and
    /// as for [`step`](Self::step).
    pub fn start(
        trainer: &Trainer,
        count: usize,
        make: impl Fn(usize) -> Result<S, BoxError> + Send + Sync + 'static,
    ) -> Result<Self> {
        if !(1..=MAX_REPLICAS).contains(&count) {
            return Err(Error::invalid(format!(
                "there are {count} replicas: expected 1 to {MAX_REPLICAS}"
            )));
        }
        trainer.admit_replicas(count)?;
        let trainer = trainer.clone();
        let make = Arc::new(make);
        let shared =
            Arc::new(Shared { trainer, is_stopping: false.into(), failure: OnceLock::new() });
        let spawn = |replica| {
            let own = shared.clone();
            let make = make.clone();
            let life = move || {
                let Some(mut step) = own.run(replica, || make(replica)) else { return };
                while own.run(replica, || step(&own.trainer)).is_some() {}
            };
            let spawned = thread::Builder::new().name(format!("replica-{replica}")).spawn(life);
            spawned.map_err(|cause| shared.fail(Error::system("start a replica", cause))).ok()
        };
        let threads = Some((1..count).map_while(spawn).collect());
        let mut crew = Crew { shared, threads };
        Ok(Self { first: crew.lead(|| make(0))?, crew })
    }

    /// Runs one step of replica 0, and gives its result.
    ///
    /// # Errors
    /// The first error or panic of any replica, once all of them have stopped. A closure's own
    /// error is its [`source`](std::error::Error::source).
    pub fn step(&mut self) -> Result<R> {
        let shared = self.crew.shared.clone();
        self.crew.lead(|| (self.first)(&shared.trainer))
    }

    /// Lets each replica end its step, and waits until all that they pushed has been applied.
    ///
    /// # Errors
    /// As for [`step`](Self::step).
    pub fn stop(mut self) -> Result<()> {
        self.crew.stop().map_or_else(|| self.crew.shared.trainer.flush(), Err)
    }
}

impl<S> fmt::Debug for Replicas<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replicas").field(&self.crew.shared.trainer).finish()
    }
}
