//! The signals that stop a job, and the limit on descriptors.

use super::reaper::RELAYED;
use rustix::process::{Resource, Signal, getrlimit, setrlimit};
use std::io;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

pub(super) type Signals = mpsc::UnboundedReceiver<Signal>;

pub(super) fn listen() -> io::Result<Signals> {
    let (sender, signals) = mpsc::unbounded_channel();
    // Under `nohup`, hangups are ignored here and in every rank, and must stay so.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    for relayed in
        RELAYED.into_iter().filter(|&s| s != Signal::HUP || ignored.unwrap_or(0) & 1 == 0)
    {
        let mut stream = signal(SignalKind::from_raw(relayed.as_raw()))?;
        let sender = sender.clone();
        tokio::spawn(async move {
            while stream.recv().await.is_some() && sender.send(relayed).is_ok() {}
        });
    }
    Ok(signals)
}

/// Each child takes up to three pipes, and a descriptor to wait on.
pub(super) fn make_room_for(children: usize) {
    let mut limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 4 * children as u64 + 64) {
        limit.current = limit.maximum;
        // If this fails, the child that cannot be started says why.
        let _ = setrlimit(Resource::Nofile, limit);
    }
}
