//! Notices a device that has failed, and so will never give its next signal.

use super::Stream;
use crate::error::Result;
use std::{
    thread::{Builder, JoinHandle},
    time::{Duration, Instant},
};

const PERIOD: Duration = Duration::from_secs(1);

/// During a long wait it asks the driver, from a thread that holds nobody up if it blocks there.
pub(crate) struct HealthCheck<'a> {
    stream: &'a Stream,
    asked: Instant,
    thread: Option<JoinHandle<Result<()>>>,
}

impl<'a> HealthCheck<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, asked: Instant::now(), thread: None }
    }

    /// Fails once the driver has reported a failure.
    pub fn poll(&mut self) -> Result<()> {
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            return thread.join().unwrap_or(Ok(()));
        }
        if self.thread.is_none() && self.asked.elapsed() > PERIOD {
            let stream = self.stream.clone();
            let builder = Builder::new().name("tierce-health".into());
            self.thread = builder.spawn(move || stream.check_health()).ok();
            self.asked = Instant::now();
        }
        Ok(())
    }
}
