//! Starts the ranks and waits for them. The first failure stops the rest.

use super::{
    Placement,
    blame::Blame,
    keeper::{Keeper, RELAYED},
    output::Sink,
    placement::Slot,
};
use rustix::process::{Resource, Signal, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    net::{Ipv4Addr, SocketAddr},
    os::unix::process::ExitStatusExt,
    process::{ExitStatus, Stdio},
    time::Duration,
};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::JoinSet,
    time::timeout,
};

/// How long ranks have to print their own account of a failure, before they are told to stop.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// How long they then have, before they are killed.
const GRACE: Duration = Duration::from_secs(3);

pub struct Launch {
    pub placement: Placement,
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// Whether lines of standard output start with their rank. Those of standard error always do.
    pub prefix_stdout: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Rank(Blame),
    #[error("stopped by signal {}", .0.as_raw())]
    Interrupted(Signal),
    #[error("cannot start {program:?}: {cause}")]
    Start { program: OsString, cause: io::Error },
    #[error("cannot launch: {0}")]
    System(#[from] io::Error),
}

impl Failure {
    /// As a shell would give it.
    pub fn exit_code(&self) -> u8 {
        let code = match self {
            Self::Rank(Blame { status, .. }) => {
                status.code().or(status.signal().map(|signal| 128 + signal))
            }
            Self::Interrupted(signal) => Some(128 + signal.as_raw()),
            Self::Start { cause, .. } => {
                Some(if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
            }
            Self::System(_) => None,
        };
        code.map_or(1, |code| code as u8)
    }
}

type Ranks = JoinSet<(usize, io::Result<ExitStatus>)>;

impl Launch {
    pub fn run(&self) -> Result<(), Failure> {
        make_room_for(self.placement.world_size());
        let (stdout, stdout_thread) = Sink::start(io::stdout())?;
        let (stderr, stderr_thread) = Sink::start(io::stderr())?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(self.supervise(stdout, stderr));
        runtime.block_on(async {
            let written =
                tokio::task::spawn_blocking(|| [stdout_thread, stderr_thread].map(|t| t.join()));
            // Nobody may be reading, and Ctrl-C must still work.
            let mut signals = listen_for_signals()?;
            let interrupted = matches!(outcome, Err(Failure::Interrupted(_)));
            tokio::select! {
                _ = written => {}
                _ = signals.recv() => {}
                () = tokio::time::sleep(LAST_WORDS), if interrupted => {}
            }
            io::Result::Ok(())
        })?;
        runtime.shutdown_background();
        outcome
    }

    async fn supervise(&self, stdout: Sink, stderr: Sink) -> Result<(), Failure> {
        let mut signals = listen_for_signals()?;
        let (mut keeper, (_reservation, port)) = (Keeper::start()?, reserve_port()?);
        let token = (0..2).map(|_| getrandom::u64().map(|bits| format!("{bits:016x}")));
        let token: String =
            token.collect::<Result<_, _>>().map_err(|e| io::Error::other(e.to_string()))?;
        let (mut ranks, mut relays) = (Ranks::new(), JoinSet::new());
        for (rank, slot) in self.placement.slots().enumerate() {
            let child = keeper.spawn(self.command(rank, &slot, port, &token));
            let mut child =
                child.map_err(|cause| Failure::Start { program: self.program.clone(), cause })?;
            let prefix = format!("[rank {rank}] ");
            let out_prefix = if self.prefix_stdout { prefix.clone() } else { String::new() };
            child.stdout.take().map(|pipe| relays.spawn(stdout.clone().relay(pipe, out_prefix)));
            child.stderr.take().map(|pipe| relays.spawn(stderr.clone().relay(pipe, prefix)));
            ranks.spawn(async move { (rank, child.wait().await) });
        }

        let mut failed = Vec::new();
        let outcome = tokio::select! {
            first = next_failure(&mut ranks) => {
                first.map(|first| failed.extend(first)).map_err(Failure::System)
            }
            Some(signal) = signals.recv() => Err(Failure::Interrupted(signal)),
        };
        let stop = async {
            if let Err(Failure::Interrupted(signal)) = outcome {
                keeper.signal(signal);
            } else if timeout(LAST_WORDS, note_failures(&mut ranks, &mut failed)).await.is_err() {
                keeper.signal(Signal::TERM);
            }
            let _ = timeout(GRACE, all_ended(&mut ranks)).await;
        };
        tokio::select! {
            () = stop => {}
            _ = signals.recv() => {}
        }
        drop(keeper);
        // A process that escaped the keeper may hold a pipe for ever, so a relay must show progress.
        let _ = timeout(GRACE, all_ended(&mut ranks)).await;
        while !relays.is_empty() {
            let stalled = timeout(LAST_WORDS, relays.join_next()).await.is_err();
            let interrupted =
                matches!(outcome, Err(Failure::Interrupted(_))) || !signals.is_empty();
            if stalled && (interrupted || stdout.is_idle() && stderr.is_idle()) {
                break;
            }
        }
        Blame::among(&failed).map_or(outcome, |blame| Err(Failure::Rank(blame)))
    }

    /// The user's own port and token are kept.
    fn command(&self, rank: usize, slot: &Slot, port: u16, token: &str) -> Command {
        let mut command = Command::new(&self.program);
        // A rank that read the terminal would be stopped, since it runs in the background.
        let input = rank == 0 && !io::stdin().is_terminal();
        command
            .args(&self.arguments)
            .stdin(if input { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", self.placement.world_size().to_string())
            .env("LOCAL_RANK", slot.local_rank.to_string())
            .env("LOCAL_WORLD_SIZE", slot.local_world_size.to_string())
            .env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string())
            .env("TIERCE_IFACE", slot.address.to_string())
            .env_remove("TORCHELASTIC_USE_AGENT_STORE");
        let defaults = [
            ("MASTER_PORT", &*port.to_string()),
            ("TIERCE_TOKEN", token),
            ("PYTHONUNBUFFERED", "1"),
        ];
        for (name, value) in defaults {
            if std::env::var_os(name).is_none_or(|given| given.is_empty()) {
                command.env(name, value);
            }
        }
        command
    }
}

/// `None` once every rank has ended.
async fn next_failure(ranks: &mut Ranks) -> io::Result<Option<(usize, ExitStatus)>> {
    while let Some(ended) = ranks.join_next().await {
        let (rank, status) = ended.map_err(io::Error::other)?;
        match status? {
            status if status.success() => {}
            status => return Ok(Some((rank, status))),
        }
    }
    Ok(None)
}

async fn note_failures(ranks: &mut Ranks, failed: &mut Vec<(usize, ExitStatus)>) {
    while !ranks.is_empty() {
        failed.extend(next_failure(ranks).await.ok().flatten());
    }
}

async fn all_ended(ranks: &mut Ranks) {
    while ranks.join_next().await.is_some() {}
}

fn listen_for_signals() -> io::Result<mpsc::UnboundedReceiver<Signal>> {
    let (sender, signals) = mpsc::unbounded_channel();
    // Under `nohup`, hangups are ignored here and in every rank, and must stay so.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    for relayed in
        RELAYED.into_iter().filter(|&s| s != Signal::HUP || ignored.unwrap_or(0) & 1 == 0)
    {
        let (mut stream, sender) =
            (signal(SignalKind::from_raw(relayed.as_raw()))?, sender.clone());
        tokio::spawn(async move {
            while stream.recv().await.is_some() && sender.send(relayed).is_ok() {}
        });
    }
    Ok(signals)
}

/// A free port. While the socket is bound the kernel lends it to nobody, yet rank 0 can listen on it.
fn reserve_port() -> io::Result<(Socket, u16)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    Ok((socket, port))
}

/// Each rank takes two pipes, and a descriptor to wait on.
fn make_room_for(world_size: usize) {
    let mut limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 3 * world_size as u64 + 64) {
        limit.current = limit.maximum;
        // If this fails, the rank that cannot be started says why.
        let _ = setrlimit(Resource::Nofile, limit);
    }
}
