//! Starts a job for a test. Each rank is this test binary again, running only that test.

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use socket2::{Domain, Socket, Type};
use std::{
    ffi::OsString,
    fs::File,
    io::Write,
    net::{Ipv4Addr, SocketAddr},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};
use tempfile::NamedTempFile;
use tierce::HeterParallelContext;

/// Set in the processes that are ranks.
pub const IS_RANK: &str = "TEST_IS_RANK";
/// Only a hang takes this long.
const DEADLINE: Duration = Duration::from_secs(180);

/// A port that the kernel lends to nobody else, though a rank can listen on it.
#[derive(Clone)]
pub struct Port(pub u16, #[expect(dead_code)] Arc<Socket>);

impl Port {
    pub fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into()).unwrap();
        Self(socket.local_addr().unwrap().as_socket().unwrap().port(), Arc::new(socket))
    }
}

/// Polls until `ready` gives something.
pub fn eventually<T>(what: &str, ready: impl FnMut() -> Option<T>) -> T {
    poll_until_deadline(ready).unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

fn poll_until_deadline<T>(mut ready: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let value = ready();
        if value.is_some() || start.elapsed() > DEADLINE {
            return value;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Says that a test was skipped, past the capture of its output.
pub fn skip(reason: &str) {
    let test = thread::current().name().unwrap_or_default().to_owned();
    let _ = writeln!(std::io::stderr(), "skipped {test}: {reason}");
}

/// In a rank, a variable that its test has set.
pub fn given(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

/// A command that sees none of the variables of whoever runs the tests.
pub fn clean_command(program: impl Into<OsString>) -> Command {
    let mut command = Command::new(program.into());
    let of_a_job = [
        "TIERCE_",
        "MASTER_",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_",
        "TORCHELASTIC_",
        "SLURM_",
        "OMPI_",
        "PMI_",
        "PADDLE_",
        "PMIX_",
        "PBS_",
    ];
    for (name, _) in std::env::vars_os() {
        if of_a_job.iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    command
}

#[derive(Clone)]
pub struct Job {
    /// The command line of a rank.
    pub program: Vec<OsString>,
    pub port: Port,
    nodes: Vec<usize>,
    /// Each for one rank, or for all.
    variables: Vec<(Option<usize>, String, String)>,
}

impl Job {
    /// A job whose ranks join, and run `body`. It must come first in its test: in a rank, it
    /// never returns.
    pub fn of(body: impl FnOnce(HeterParallelContext) -> tierce::Result<()>) -> Self {
        Self::of_process(|| body(HeterParallelContext::from_env()?))
    }

    /// As [`Job::of`], for a body that joins by itself.
    pub fn of_process(body: impl FnOnce() -> tierce::Result<()>) -> Self {
        if std::env::var_os(IS_RANK).is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let failure = body().err();
            failure.iter().for_each(|e| eprintln!("{:?} {:?}: {e}", e.kind(), e.ranks()));
            std::process::exit(failure.is_some().into());
        }
        let test = thread::current().name().unwrap().into();
        let flags = ["--exact", "--nocapture", "--include-ignored", "--quiet"].map(OsString::from);
        let program = [std::env::current_exe().unwrap().into(), test].into_iter().chain(flags);
        let program = program.collect();
        let port = Port::reserve();
        Self { program, port, nodes: Vec::new(), variables: Vec::new() }.on(&[2, 2])
    }

    /// With this many ranks on each node. The default is two nodes of two.
    pub fn on(&self, ranks: &[usize]) -> Self {
        let nodes = ranks.iter().enumerate().flat_map(|(node, &ranks)| vec![node; ranks]);
        self.dealt(&nodes.collect::<Vec<_>>())
    }

    /// With each rank on the node given.
    pub fn dealt(&self, nodes: &[usize]) -> Self {
        Self { nodes: nodes.to_vec(), port: Port::reserve(), ..self.clone() }
    }

    /// On a port of its own, so that both can run at once.
    pub fn again(&self) -> Self {
        self.dealt(&self.nodes)
    }

    pub fn with(&self, name: &str, value: impl ToString) -> Self {
        self.with_on(None, name, value)
    }

    pub fn with_on(
        &self,
        rank: impl Into<Option<usize>>,
        name: &str,
        value: impl ToString,
    ) -> Self {
        let mut job = self.clone();
        job.variables.push((rank.into(), name.into(), value.to_string()));
        job
    }

    /// With each rank started by a shell, after this line.
    pub fn after_shell(&self, line: &str) -> Self {
        let shell = ["sh", "-c", &format!("{line} && exec \"$@\""), "sh"].map(OsString::from);
        Self { program: [&shell, &self.program[..]].concat(), ..self.clone() }
    }

    pub fn start_rank(&self, rank: usize) -> Process {
        let own = self.variables.iter().filter(|(only, ..)| only.is_none_or(|only| only == rank));
        Process::start(
            clean_command(&self.program[0])
                .args(&self.program[1..])
                .env(IS_RANK, "1")
                .env("RANK", rank.to_string())
                .env("WORLD_SIZE", self.nodes.len().to_string())
                .env("MASTER_ADDR", "127.0.0.1")
                .env("MASTER_PORT", self.port.0.to_string())
                .env("TIERCE_IFACE", format!("127.0.0.{}", self.nodes[rank] + 1))
                .envs(own.map(|(_, name, value)| (name, value))),
        )
    }

    pub fn start(&self) -> Vec<Process> {
        (0..self.nodes.len()).map(|rank| self.start_rank(rank)).collect()
    }

    /// Gives what each rank printed.
    #[track_caller]
    pub fn succeeds(&self) -> Vec<String> {
        all_succeed(self.start())
    }

    /// Every rank must fail, and print each of `words`.
    #[track_caller]
    pub fn fails_with(&self, words: &[&str]) {
        all_fail_with(self.start(), words);
    }
}

#[track_caller]
pub fn all_succeed(processes: impl IntoIterator<Item = Process>) -> Vec<String> {
    let ends: Vec<_> = processes.into_iter().map(Process::end).collect();
    let story: String = ends.iter().map(|(status, text)| format!("\n{status}: {text}")).collect();
    assert!(ends.iter().all(|(status, _)| status.success()), "{story}");
    ends.into_iter().map(|(_, text)| text).collect()
}

#[track_caller]
pub fn all_fail_with(processes: impl IntoIterator<Item = Process>, words: &[&str]) {
    for (status, text) in processes.into_iter().map(Process::end) {
        let said = words.iter().all(|words| text.contains(words));
        assert!(status.code() == Some(1) && said, "expected {words:?}, got {status}: {text}");
    }
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || File::options().append(true).open(output.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn().unwrap();
        Self { child, output }
    }

    /// Standard output and standard error so far.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output.path()).unwrap()).into()
    }

    pub fn await_text(&self, words: &str) {
        let found = poll_until_deadline(|| self.text().contains(words).then_some(()));
        assert!(found.is_some(), "gave up waiting for {words:?}: {}", self.text());
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn end(mut self) -> (ExitStatus, String) {
        let status = poll_until_deadline(|| self.child.try_wait().unwrap());
        let text = self.text();
        (status.unwrap_or_else(|| panic!("gave up waiting for a process to end: {text}")), text)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
