//! A small process that kills the job when its agent ends, even by `SIGKILL`.
//!
//! The reaper leads the process group of every rank, and so of their children too. It reads the ranks'
//! numbers from a pipe that only the agent can write to. When that closes, it kills the group and
//! those that have left it.

use super::{
    process_tree::{MARK, ProcessTree},
    signals,
};
use rustix::process::{
    Pid, Signal, getpgrp, getpid, kill_current_process_group, kill_process, kill_process_group,
};
use std::{
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

/// The subcommand that must call [`reap`].
pub const REAPER_ARGUMENT: &str = "reap-job";

/// The reaper's whole life.
pub fn reap() -> io::Result<()> {
    if getpgrp() != getpid() {
        return Err(io::Error::other("only `tierce run` starts a reaper"));
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _context = runtime.enter();
    // The handlers stay installed, which is all that it takes to outlive the group's signals.
    drop(signals::listen()?);
    let mut tree = ProcessTree::of(getpid());
    io::stdout().write_all(b"\n")?;
    for line in io::stdin().lines().map_while(Result::ok) {
        if let Some(tree) = &mut tree {
            tree.learn(&line);
        }
    }
    if let Some(tree) = &mut tree {
        tree.kill();
    }
    Ok(kill_current_process_group(Signal::KILL)?)
}

/// The agent's end. Dropping it kills the job.
pub(super) struct Reaper {
    process: Child,
    tree: Option<ProcessTree>,
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(REAPER_ARGUMENT).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let process = command.spawn()?;
        let mut reaper = Self { tree: ProcessTree::of(Pid::from_child(&process)), process };
        reaper.process.stdout.take().map_or(Ok(()), |mut ready| ready.read_exact(&mut [0]))?;
        Ok(reaper)
    }

    /// Starts a rank that cannot outlive the agent.
    pub fn spawn(
        &mut self,
        mut command: tokio::process::Command,
    ) -> io::Result<tokio::process::Child> {
        command.process_group(self.group().as_raw_pid());
        command.envs(self.tree.as_ref().map(|tree| (MARK, tree.mark())));
        let rank = command.spawn()?;
        let line = self.tree.as_mut().and_then(|tree| tree.adopt(rank.id()?));
        if let (Some(line), Some(pipe)) = (line, &mut self.process.stdin) {
            // If the reaper has been killed, the agent can still end the job.
            let _ = pipe.write_all(line.as_bytes());
        }
        Ok(rank)
    }

    /// The reaper is not reaped before it is dropped, so this number cannot pass to another group.
    fn group(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    pub fn signal(&mut self, signal: Signal) {
        // Strays come first, while the parents that they are found by still live.
        if let Some(tree) = &mut self.tree {
            tree.signal_strays(signal);
        }
        // This fails only if the whole group has ended.
        let _ = kill_process_group(self.group(), signal);
        if signal == Signal::STOP {
            // The reaper must stay able to kill the others.
            let _ = kill_process(self.group(), Signal::CONT);
        }
    }

    /// Kills the job's processes that were started with this `NAME=VALUE`.
    pub fn kill_those_with(&mut self, variable: &str) {
        if let Some(tree) = &mut self.tree {
            tree.kill_those_with(variable);
        }
    }

    /// Whether any process of the job is still running, as far as can be seen.
    pub fn has_members(&mut self) -> bool {
        self.tree.as_mut().is_some_and(ProcessTree::has_members)
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        if let Some(tree) = &mut self.tree {
            tree.kill();
        }
        let _ = kill_process_group(self.group(), Signal::KILL);
        let _ = self.process.wait();
    }
}
