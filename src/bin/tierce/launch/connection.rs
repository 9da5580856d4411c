//! The launcher's connection to one host's agent.

use super::{
    login::{Login, Logins, read_line},
    output::Outlets,
    protocol::{BEAT, Order, Report, line},
};
use std::{io, pin::pin, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    process::{ChildStdin, ChildStdout},
    sync::mpsc::{UnboundedReceiver, UnboundedSender},
    time::timeout,
};

/// An agent beats once it is ready. Before that, it may be waiting for a GPU's driver.
const STARTING_PATIENCE: Duration = Duration::from_secs(60);

pub(super) enum Event {
    Report(Report),
    /// With why, if the agent did not end of its own accord.
    Closed(Option<String>),
    /// The ranks' output can no longer be written.
    OutputFailed(io::Error),
}

pub(super) struct Connection {
    pub host: usize,
    pub events: UnboundedSender<(usize, Event)>,
    pub outlets: Arc<Outlets>,
    /// The silence after which the host is lost, if a network lies between.
    pub patience: Option<Duration>,
}

impl Connection {
    /// Lasts as long as the agent. Dropping it hangs up, and the agent then kills its ranks.
    pub async fn run(self, login: Login, others: Arc<Logins>, orders: UnboundedReceiver<Order>) {
        let problem = match login.open(&others).await {
            Ok(mut session) => {
                let heard = tokio::select! {
                    heard = self.listen(&mut session.output) => heard,
                    never = speak(session.input.take(), orders) => never,
                };
                session.close(heard.err()).await
            }
            Err(problem) => Some(problem),
        };
        self.tell(Event::Closed(problem));
    }

    fn tell(&self, event: Event) {
        let _ = self.events.send((self.host, event));
    }

    async fn listen(&self, output: &mut BufReader<ChildStdout>) -> Result<(), String> {
        let mut text = Vec::new();
        let mut batch = self.outlets.batch();
        let mut patience = self.patience.map(|patience| patience.max(STARTING_PATIENCE));
        loop {
            let has_more = if output.buffer().contains(&b'\n') {
                read_line(output, &mut text).await
            } else {
                if let Err(cause) = batch.flush().await {
                    self.tell(Event::OutputFailed(cause));
                }
                within(patience, read_line(output, &mut text)).await?
            };
            if !has_more {
                return Ok(());
            }
            if let Some(report) = text.strip_prefix(b"!") {
                let report = serde_json::from_slice(report)
                    .map_err(|cause| format!("its agent makes no sense: {cause}"))?;
                if let Report::Beat = report {
                    patience = self.patience;
                }
                self.tell(Event::Report(report));
            } else if let Err(cause) = batch.add(&text) {
                self.tell(Event::OutputFailed(cause));
            }
        }
    }
}

/// It counts beats, so that time in suspension is left out.
async fn within<T>(patience: Option<Duration>, work: impl Future<Output = T>) -> Result<T, String> {
    let Some(patience) = patience else { return Ok(work.await) };
    let mut work = pin!(work);
    for _ in 0..patience.div_duration_f64(BEAT).ceil() as u64 {
        if let Ok(result) = timeout(BEAT, &mut work).await {
            return Ok(result);
        }
    }
    Err(format!("it was silent for {patience:?} (TIERCE_PEER_TIMEOUT)"))
}

/// Never ends. A write that fails is left for the reader to explain.
async fn speak<T>(mut input: Option<ChildStdin>, mut orders: UnboundedReceiver<Order>) -> T {
    let mut next = orders.recv().await;
    while let Some((order, input)) = next.zip(input.as_mut())
        && input.write_all(&line("", &order)).await.is_ok()
    {
        next = timeout(BEAT, orders.recv()).await.unwrap_or(Some(Order::Beat));
    }
    drop(input);
    std::future::pending().await
}
