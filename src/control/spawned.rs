//! A task of the control thread that ends when nobody wants its result any more.

use tokio::{sync::mpsc, task::JoinHandle};

pub(super) struct Spawned(JoinHandle<()>);

impl Spawned {
    /// Sends the result of `work` as an event.
    pub fn spawn<E: Send + 'static>(
        events: &mpsc::Sender<E>,
        work: impl Future<Output = E> + Send + 'static,
    ) -> Self {
        let events = events.clone();
        Self(tokio::spawn(async move { _ = events.send(work.await).await }))
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        self.0.abort();
    }
}
