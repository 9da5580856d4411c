//! A small process that kills the job when the launcher ends, even by `SIGKILL`.
//!
//! The keeper leads the process group of every rank, and so of their children too. It reads a pipe
//! that only the launcher can write to, and kills the group when that closes.

use rustix::process::{
    Pid, Signal, getpgrp, getpid, kill_current_process_group, kill_process_group,
};
use std::{
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};
use tokio::signal::unix::{SignalKind, signal};

/// The subcommand that must call [`keep`].
pub const KEEPER_ARGUMENT: &str = "keep-job";

/// The signals that the launcher passes on to the group.
pub(super) const RELAYED: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// The keeper's whole life.
pub fn keep() -> io::Result<()> {
    if getpgrp() != getpid() {
        return Err(io::Error::other("only `tierce run` starts a keeper"));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _context = runtime.enter();
    for relayed in RELAYED {
        // The handler stays installed, which is all that is needed to outlive the signal.
        drop(signal(SignalKind::from_raw(relayed.as_raw()))?);
    }
    io::stdout().write_all(b"\n")?;
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    Ok(kill_current_process_group(Signal::KILL)?)
}

/// The launcher's end. Dropping it kills the group.
pub(super) struct Keeper(Child);

impl Keeper {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(KEEPER_ARGUMENT).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut keeper = Self(command.spawn()?);
        keeper.0.stdout.take().map_or(Ok(()), |mut ready| ready.read_exact(&mut [0]))?;
        Ok(keeper)
    }

    /// The keeper is not reaped before it is dropped, so this number cannot pass to another group.
    pub fn group(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn signal(&self, signal: Signal) {
        // This fails only if the whole group has ended.
        let _ = kill_process_group(self.group(), signal);
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.0.wait();
    }
}
