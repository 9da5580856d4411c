//! Finds a job's processes in `/proc`, since a wrapper such as `timeout` or `setsid` takes a
//! program out of the job's process group.

use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, Signal, getpid, kill_process, pidfd_open, pidfd_send_signal},
};
use std::{collections::HashSet, fs};

/// Inherited by all that a rank starts, so it marks even those whose parents have ended.
pub(super) const MARK: &str = "_TIERCE_LAUNCH";

/// A process. Its start time tells it from a later one with the same number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Identity {
    pid: i32,
    started: u64,
}

struct Process {
    identity: Identity,
    parent: i32,
    group: i32,
    /// The letter that `ps` shows.
    state: char,
    threads: u32,
}

/// Whether a signal or a debugger has stopped this process.
pub(super) fn is_stopped(pid: u32) -> bool {
    Process::read(pid as i32).is_some_and(|process| matches!(process.state, 'T' | 't'))
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name before these fields may hold any character.
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let identity = Identity { pid, started: fields.get(19)?.parse().ok()? };
        Some(Self {
            identity,
            parent: fields[1].parse().ok()?,
            group: fields[2].parse().ok()?,
            state: fields[0].parse().ok()?,
            threads: fields[17].parse().ok()?,
        })
    }

    fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?))
    }

    fn has_variable(&self, entry: &str) -> bool {
        let variables = fs::read(format!("/proc/{}/environ", self.identity.pid));
        variables.is_ok_and(|all| all.split(|&byte| byte == 0).any(|one| one == entry.as_bytes()))
    }
}

impl Identity {
    fn signal(self, signal: Signal) {
        let Some(pid) = Pid::from_raw(self.pid) else { return };
        // Opened before the check, so that it can only be of the process that passed.
        let handle = pidfd_open(pid, PidfdFlags::empty());
        if Process::read(self.pid).is_some_and(|now| now.identity == self) {
            // This fails only if the process has ended, or is another user's.
            let _ = match handle {
                Ok(handle) => pidfd_send_signal(handle, signal),
                Err(Errno::SRCH) => Ok(()),
                // An old kernel or a sandbox has no such handles.
                Err(_) => kill_process(pid, signal),
            };
        }
    }
}

/// The ranks, the reaper's group, whatever bears the mark, and the descendants of all these.
pub(super) struct ProcessTree {
    reaper: Identity,
    /// A process stays a member once it has been seen to be one.
    known: HashSet<Identity>,
}

impl ProcessTree {
    /// `None` if `/proc` is missing, or numbers the processes of another namespace.
    pub fn of(reaper: Pid) -> Option<Self> {
        let own = fs::read_link("/proc/self").ok()?;
        let reaper = Process::read(reaper.as_raw_pid())?.identity;
        (own.to_str()?.parse() == Ok(getpid().as_raw_pid()))
            .then(|| Self { reaper, known: HashSet::new() })
    }

    /// The value of [`MARK`].
    pub fn mark(&self) -> String {
        format!("{}.{}", self.reaper.pid, self.reaper.started)
    }

    /// Takes in a rank that has not been reaped. Gives a line for [`Self::learn`].
    pub fn adopt(&mut self, pid: u32) -> Option<String> {
        let rank = Process::read(pid.try_into().ok()?)?.identity;
        self.known.insert(rank);
        Some(format!("{} {}\n", rank.pid, rank.started))
    }

    pub fn learn(&mut self, line: &str) {
        let rank = line.split_once(' ').and_then(|(pid, started)| {
            Some(Identity { pid: pid.parse().ok()?, started: started.parse().ok()? })
        });
        self.known.extend(rank);
    }

    /// Signals those that a signal to the reaper's group would miss.
    pub fn signal_strays(&mut self, signal: Signal) {
        let members = self.members();
        let strays = members.iter().filter(|member| member.group != self.reaper.pid);
        strays.for_each(|stray| stray.identity.signal(signal));
    }

    /// A zombie does not count: in a container, nobody may ever reap it.
    pub fn has_members(&mut self) -> bool {
        self.members().iter().any(|member| member.state != 'Z' || member.threads > 1)
    }

    pub fn kill_those_with(&mut self, variable: &str) {
        for member in self.members().iter().filter(|member| member.has_variable(variable)) {
            member.identity.signal(Signal::KILL);
        }
    }

    /// Looks again until it finds nobody new, since a member may fork before it is killed.
    pub fn kill(&mut self) {
        let mut killed = HashSet::new();
        loop {
            let mut members = self.members();
            members.retain(|member| killed.insert(member.identity));
            if members.is_empty() {
                return;
            }
            members.iter().for_each(|member| member.identity.signal(Signal::KILL));
        }
    }

    /// Without the reaper.
    fn members(&mut self) -> Vec<Process> {
        let reaper = self.reaper;
        let mark = format!("{MARK}={}", self.mark());
        let younger = Process::all().filter(|process| {
            process.identity.started >= reaper.started && process.identity != reaper
        });
        let (mut members, mut others): (Vec<_>, Vec<_>) = younger.partition(|process| {
            process.group == reaper.pid
                || self.known.contains(&process.identity)
                || process.has_variable(&mark)
        });
        let mut next = 0;
        while let Some(parent) = members.get(next).map(|member| member.identity.pid) {
            members.extend(others.extract_if(.., |other| other.parent == parent));
            next += 1;
        }
        self.known.extend(members.iter().map(|member| member.identity));
        members
    }
}
