//! Collects the figures of other processes. Their control threads answer, so their programs take no part.

use super::{dialling::Dialler, shared::Shared, watch::Watch};
use crate::{
    bootstrap::{Purpose, Reply},
    net::Socket,
    observe::Figures,
    topology::ProcessId,
};
use std::{
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::Sender},
    time::Duration,
};
use tokio::{task::JoinSet, time::timeout};

/// Each question takes a descriptor, so only this many are open at once.
const MAX_OPEN: usize = 64;
/// How long one process has to answer, beyond the round trips of its handshake.
const PATIENCE: Duration = Duration::from_secs(2);
/// A census ends after this long, with the answers that it has.
pub(super) const LIMIT: Duration = Duration::from_secs(10);

pub(super) fn own_figures<'a>(
    shared: &Shared,
    watches: impl Iterator<Item = &'a Arc<Watch>>,
) -> Figures {
    let wait = |watch: &Arc<Watch>| {
        (watch.context.0, Duration::from_nanos(watch.waited_nanos.load(Relaxed)))
    };
    Figures { waits: watches.map(wait).collect(), links: shared.links.traffic() }
}

pub(super) async fn answer(socket: Socket, figures: Figures) {
    let _ = timeout(PATIENCE, socket.send(&Reply::Figures(figures))).await;
}

/// Sends on each answer as it comes. Dropping `answers` says that no more will come.
pub(super) async fn ask(
    dialler: Dialler,
    processes: Vec<ProcessId>,
    answers: Sender<(ProcessId, Figures)>,
) {
    let patience = PATIENCE + 4 * dialler.round_trip();
    let mut questions = JoinSet::new();
    for process in processes {
        if questions.len() == MAX_OPEN {
            questions.join_next().await;
        }
        let dialler = dialler.clone();
        let answers = answers.clone();
        questions.spawn(async move {
            let reply = dialler.ask_once(process, Purpose::Figures, patience).await;
            if let Some(Reply::Figures(figures)) = reply {
                let _ = answers.send((process, figures));
            }
        });
    }
    while questions.join_next().await.is_some() {}
}
