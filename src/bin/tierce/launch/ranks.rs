//! The processes of one host's ranks: starting them, signalling them, and seeing them end.

use super::{
    environment,
    process_tree::is_stopped,
    protocol::{Assignment, Report, Variables},
    reaper::Reaper,
    signals::STOPS,
    witness::Witness,
};
use rustix::process::{Resource, Signal, getrlimit, setrlimit};
use std::{
    collections::HashMap,
    io,
    net::ToSocketAddrs,
    process::{ExitStatus, Stdio},
};
use tokio::{
    process::{ChildStderr, ChildStdin, ChildStdout, Command},
    task::JoinSet,
};

/// What outer launchers say of a process's place, which is not that of these ranks.
const OUTER_VARIABLES: [&str; 3] =
    ["TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"];

pub(super) struct Pipes {
    pub input: Option<ChildStdin>,
    pub output: Option<ChildStdout>,
    pub errors: Option<ChildStderr>,
}

pub(super) struct Ranks<'a> {
    assignment: &'a Assignment,
    /// What every rank of this host is given.
    variables: Variables,
    /// Dropping it kills whatever is left of the job.
    reaper: Option<Reaper>,
    /// The process of each rank that is running.
    pids: HashMap<usize, u32>,
    endings: JoinSet<(usize, io::Result<ExitStatus>)>,
    /// Only its first process gets the input.
    has_started_rank_0: bool,
    /// The signals that have told the ranks to stop.
    stops: Vec<Signal>,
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

fn master_addr(choices: &[String]) -> String {
    let Some((last, better)) = choices.split_last() else { return String::new() };
    better.iter().find(|name| (name.as_str(), 0).to_socket_addrs().is_ok()).unwrap_or(last).clone()
}

impl<'a> Ranks<'a> {
    pub fn new(assignment: &'a Assignment) -> io::Result<Self> {
        make_room_for(assignment.ranks.len());
        let mut variables = environment::merge(&assignment.environment);
        variables.extend(assignment.variables.iter().cloned());
        variables.push(("MASTER_ADDR".into(), master_addr(&assignment.master_addrs).into()));
        Ok(Self {
            assignment,
            variables,
            reaper: Some(Reaper::start()?),
            pids: HashMap::new(),
            endings: JoinSet::new(),
            has_started_rank_0: false,
            stops: Vec::new(),
        })
    }

    /// Reports it if the program's name leads to another file here than for the launcher.
    pub fn check_program(&self) -> Option<Report> {
        let Assignment { program, expected_program, folder, .. } = self.assignment;
        let expected = expected_program.as_ref()?;
        let found = environment::find_program(program.as_ref()?, &self.variables, folder)?;
        (found != *expected).then_some(Report::OtherProgram(found))
    }

    pub fn start(
        &mut self,
        rank: usize,
        own: &Variables,
        witness: Option<&Witness>,
    ) -> Result<Pipes, Report> {
        let started = self.command(rank, own).and_then(|mut command| {
            command.envs(witness.map(|witness| witness.variable(rank, self.assignment.world_size)));
            self.reaper.as_mut().ok_or(io::ErrorKind::Interrupted)?.spawn(command)
        });
        let mut child = started.map_err(|cause| self.cannot_start(&cause))?;
        let pipes = Pipes {
            input: child.stdin.take(),
            output: child.stdout.take(),
            errors: child.stderr.take(),
        };
        self.has_started_rank_0 |= rank == 0;
        self.pids.extend(child.id().map(|pid| (rank, pid)));
        self.endings.spawn(async move { (rank, child.wait().await) });
        Ok(pipes)
    }

    fn command(&self, rank: usize, own: &Variables) -> io::Result<Command> {
        let Assignment { program, arguments, folder, has_input, .. } = self.assignment;
        let tierce = || std::env::current_exe().map(Into::into);
        let mut command = Command::new(program.clone().map_or_else(tierce, Ok)?);
        for name in OUTER_VARIABLES {
            command.env_remove(name);
        }
        command
            .args(arguments)
            .current_dir(folder)
            .env("PWD", folder)
            .envs(self.variables.iter().chain(own).cloned())
            .stdin(if rank == 0 && *has_input && !self.has_started_rank_0 {
                Stdio::piped()
            } else {
                Stdio::null()
            })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Ok(command)
    }

    fn cannot_start(&self, cause: &io::Error) -> Report {
        let Assignment { folder, program, .. } = self.assignment;
        if !std::path::Path::new(folder).is_dir() {
            return Report::CannotStart(
                format!("the working directory {folder:?} is not there"),
                1,
            );
        }
        let code = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        let program = program.clone().unwrap_or("tierce".into());
        Report::CannotStart(format!("cannot start {program:?}: {cause}"), code)
    }

    /// Returns `None` at once if no rank is running.
    pub async fn next_ending(&mut self) -> Option<(usize, ExitStatus)> {
        let (rank, status) = self.endings.join_next().await?.ok()?;
        self.pids.remove(&rank);
        Some((rank, status.ok()?))
    }

    pub fn frozen(&self) -> impl Iterator<Item = usize> {
        self.pids.iter().filter(|&(_, &pid)| is_stopped(pid)).map(|(&rank, _)| rank)
    }

    /// A scheduler may signal both the launcher and this agent. A second `SIGTERM` could interrupt the
    /// handler of the first, so each way to stop is passed on only once.
    pub fn signal(&mut self, signal: Signal) {
        let Some(reaper) = self.reaper.as_mut().filter(|_| !self.stops.contains(&signal)) else {
            return;
        };
        reaper.signal(signal);
        if STOPS.contains(&signal) {
            self.stops.push(signal);
            // A stopped process would not see the signal.
            reaper.signal(Signal::CONT);
        }
    }

    /// Kills what a rank that has ended has left, before another takes its place and its GPU.
    pub fn kill_remains(&mut self, variable: &str) {
        if let Some(reaper) = &mut self.reaper {
            reaper.kill_those_with(variable);
        }
    }

    pub fn kill(&mut self) {
        self.reaper = None;
    }

    pub fn are_running(&self) -> bool {
        !self.endings.is_empty()
    }

    /// Once the ranks have ended, this kills what they have left and returns true. After `SIGTERM` or
    /// `SIGHUP` it waits instead, since a wrapper script dies at once while its program still saves.
    pub fn clear_up(&mut self) -> bool {
        if !self.are_running() {
            let may_be_saving =
                self.stops.contains(&Signal::TERM) || self.stops.contains(&Signal::HUP);
            self.reaper.take_if(|reaper| !(may_be_saving && reaper.has_members()));
        }
        !self.are_running() && self.reaper.is_none()
    }
}
