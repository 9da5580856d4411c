//! Runs a job, and starts it again after a failure.

use super::{
    Failure, Launch,
    attempt::Attempt,
    output::{Outlets, Writer},
    signals::{self, Signals, next_stop},
};
use std::{io, sync::Arc, time::Duration};
use tokio::{task::spawn_blocking, time::sleep};

/// After a signal, how long the last output may take to be read.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(500);
/// A host that was lost may need a while to come back.
const HOST_PAUSE: Duration = Duration::from_secs(5);

impl Launch {
    pub fn run(&self) -> Result<(), Failure> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (outlets, writers) =
            Outlets::start(self.options.output_dir.as_deref(), self.program.is_some())?;
        let outcome = runtime.block_on(async {
            let mut signals = signals::listen()?;
            let outcome = self.try_until_done(outlets, &mut signals).await;
            let is_interrupted = matches!(outcome, Err(Failure::Interrupted(_)));
            // Nobody may be reading, and Ctrl-C must still work.
            let unwritten = tokio::select! {
                Ok(cause) = spawn_blocking(|| first_error(writers)) => cause,
                _ = next_stop(&mut signals) => None,
                () = sleep(OUTPUT_PATIENCE), if is_interrupted => None,
            };
            match (outcome, unwritten) {
                (Ok(()) | Err(Failure::Output(_)), Some(cause)) => Err(Failure::Output(cause)),
                (outcome, _) => outcome,
            }
        });
        runtime.shutdown_background();
        outcome
    }

    async fn try_until_done(
        &self,
        outlets: Arc<Outlets>,
        signals: &mut Signals,
    ) -> Result<(), Failure> {
        // In an elastic job, the agents restart single ranks instead.
        let most = if self.options.elastic.is_some() { 0 } else { self.options.max_restarts };
        let mut restarts = 0;
        loop {
            let Err(failure) = Attempt::run(self, &outlets, signals, restarts).await else {
                return Ok(());
            };
            let pause = match failure {
                _ if restarts == most => return Err(failure),
                Failure::Rank(_) | Failure::Lost { .. } => Duration::ZERO,
                Failure::Hosts(_) if restarts > 0 => HOST_PAUSE,
                _ => return Err(failure),
            };
            restarts += 1;
            outlets.say(format!("{failure}; restart {restarts} of {most}"));
            tokio::select! {
                () = sleep(pause) => {}
                signal = next_stop(signals) => return Err(Failure::Interrupted(signal)),
            }
        }
    }
}

/// Waits until all has been written. A reader that has closed its pipe has missed nothing that it wanted.
fn first_error(writers: [Writer; 2]) -> Option<io::Error> {
    let errors = writers.map(|writer| writer.join().ok()?.err());
    errors.into_iter().flatten().find(|cause| cause.kind() != io::ErrorKind::BrokenPipe)
}
