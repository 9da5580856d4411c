//! What each signal means to a job.

use rustix::process::{Signal, getpid, kill_process};
use std::io;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

/// These end the job, after its grace.
pub(super) const STOPS: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];
/// Schedulers warn with these. They are passed on, and the job goes on.
pub(super) const WARNINGS: [Signal; 5] =
    [Signal::USR1, Signal::USR2, Signal::ALARM, Signal::URG, Signal::XCPU];
/// These suspend and resume it.
const JOB_CONTROL: [Signal; 2] = [Signal::TSTP, Signal::CONT];

pub(super) type Signals = mpsc::UnboundedReceiver<Signal>;

/// From now on, none of the signals above ends or stops this process. Nor does a write past
/// `ulimit -f`, which fails instead.
pub(super) fn listen() -> io::Result<Signals> {
    drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
    let (sender, signals) = mpsc::unbounded_channel();
    // Under `nohup`, hangups are ignored here and in every rank, and must stay so.
    let wanted = [&STOPS[..], &WARNINGS, &JOB_CONTROL].concat().into_iter();
    for wanted in wanted.filter(|&signal| signal != Signal::HUP || !is_ignored(signal)) {
        let mut stream = signal(SignalKind::from_raw(wanted.as_raw()))?;
        let sender = sender.clone();
        tokio::spawn(async move {
            while stream.recv().await.is_some() && sender.send(wanted).is_ok() {}
        });
    }
    Ok(signals)
}

fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = |line: &str| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok();
    status.lines().find_map(mask).is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}

/// For the times when there are no ranks to pass a signal to.
pub(super) async fn next_stop(signals: &mut Signals) -> Signal {
    loop {
        match signals.recv().await {
            Some(signal) if STOPS.contains(&signal) => return signal,
            Some(Signal::TSTP) => suspend_self(),
            Some(_) => {}
            None => std::future::pending().await,
        }
    }
}

/// Returns once this process has been resumed.
pub(super) fn suspend_self() {
    let _ = kill_process(getpid(), Signal::STOP);
}
