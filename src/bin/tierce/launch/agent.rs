//! Runs one host's ranks for a launcher, and kills them when it no longer hears from it.

use super::{
    output::Sink,
    protocol::{Assignment, BEAT, Facts, GREETING, Order, Report, VERSION, Variables, line},
    reaper::Reaper,
    signals,
};
use rustix::process::Signal;
use socket2::{Domain, Socket, Type};
use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    os::unix::process::ExitStatusExt,
    process::Stdio,
    time::Duration,
};
use tokio::{
    io::AsyncWriteExt,
    process::{ChildStdin, Command},
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::JoinSet,
    time::{interval, timeout},
};

/// The subcommand that must call [`serve`].
pub const AGENT_ARGUMENT: &str = "agent";

/// How long a pipe may stay open and silent once its rank is dead.
const PIPE_PATIENCE: Duration = Duration::from_millis(500);
/// What outer launchers say of a process's place, which is not that of these ranks.
const OUTER_VARIABLES: [&str; 3] =
    ["TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"];

/// The agent's whole life.
pub fn serve(count_gpus: bool) -> io::Result<()> {
    let (sink, writer) = Sink::start(io::stdout())?;
    let (sender, mut orders) = unbounded_channel();
    std::thread::Builder::new().spawn(move || {
        let mut heard =
            io::stdin().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        heard.try_for_each(|order| sender.send(order).ok())
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let is_heard = runtime.block_on(async {
        sink.write(format!("\n{GREETING}{VERSION}\n").into()).await;
        // Reports queue here, so that a launcher that does not read cannot keep orders from being heard.
        let (reports, mut queued) = unbounded_channel();
        let outlet = sink.clone();
        let reporter = tokio::spawn(async move {
            while let Some(report) = queued.recv().await {
                outlet.write(line("!", &report)).await;
            }
        });
        let (_reservation, facts) = facts(count_gpus)?;
        let _ = reports.send(Report::Ready(facts));
        let is_heard = match orders.recv().await {
            Some(Order::Start(assignment)) => {
                Host { sink, reports }.run(&assignment, orders).await?
            }
            _ => false,
        };
        io::Result::Ok(is_heard && reporter.await.is_ok())
    })?;
    drop(runtime);
    if is_heard {
        let _ = writer.join();
    }
    Ok(())
}

/// While the socket is bound the kernel lends its port to nobody, yet rank 0 can listen on it.
fn facts(count_gpus: bool) -> io::Result<(Socket, Facts)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)).into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    let connection = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let called = connection.split(' ').nth(2).filter(|ip| !ip.starts_with("127.") && *ip != "::1");
    let address = called
        .map_or_else(|| rustix::system::uname().nodename().to_string_lossy().into(), String::from);
    let gpus = if count_gpus { tierce::Device::count().unwrap_or(0) } else { 0 };
    Ok((socket, Facts { address, port, gpus }))
}

struct Host {
    sink: Sink,
    reports: UnboundedSender<Report>,
}

impl Host {
    /// Says whether the launcher is still there to read what is left.
    async fn run(
        self,
        assignment: &Assignment,
        mut orders: UnboundedReceiver<Order>,
    ) -> io::Result<bool> {
        signals::make_room_for(assignment.ranks.len());
        let mut reaper = Reaper::start()?;
        let mut signals = signals::listen()?;
        let mut ranks = JoinSet::new();
        let mut relays = JoinSet::new();
        let (input, inputs) = unbounded_channel();
        let mut inputs = Some(inputs);
        for &(rank, ref variables) in &assignment.ranks {
            let mut child = match command(assignment, rank, variables)
                .and_then(|command| reaper.spawn(command))
            {
                Ok(child) => child,
                Err(cause) => {
                    return Ok(self.reports.send(cannot_start(assignment, &cause)).is_ok());
                }
            };
            child
                .stdout
                .take()
                .map(|pipe| relays.spawn(self.sink.clone().relay(pipe, format!("o{rank} "))));
            child
                .stderr
                .take()
                .map(|pipe| relays.spawn(self.sink.clone().relay(pipe, format!("e{rank} "))));
            if let Some((pipe, inputs)) =
                child.stdin.take().and_then(|pipe| Some((pipe, inputs.take()?)))
            {
                feed(pipe, inputs, self.reports.downgrade());
            }
            let reports = self.reports.clone();
            ranks.spawn(async move {
                child
                    .wait()
                    .await
                    .map(|status| reports.send(Report::Ended(rank, status.into_raw())))
            });
        }

        let mut clock = interval(BEAT);
        let mut silence = Duration::ZERO;
        clock.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        let mut reaper = Some(reaper);
        while !(ranks.is_empty() && relays.is_empty()) {
            reaper.take_if(|_| ranks.is_empty());
            tokio::select! {
                order = orders.recv() => {
                    silence = Duration::ZERO;
                    match order {
                        Some(Order::Signal(raw)) => {
                            let signal = Signal::from_named_raw(raw);
                            reaper.iter_mut().zip(signal).for_each(|(reaper, signal)| reaper.signal(signal));
                        }
                        Some(Order::Input(bytes)) => drop(input.send(bytes)),
                        Some(Order::Kill) => reaper = None,
                        Some(_) => {}
                        None => return Ok(false),
                    }
                }
                Some(signal) = signals.recv() => {
                    if let Some(reaper) = &mut reaper {
                        reaper.signal(signal);
                    }
                }
                Some(_) = ranks.join_next() => {}
                // A process that escaped the reaper may hold a pipe for ever.
                ended = timeout(PIPE_PATIENCE / 2, relays.join_next()), if ranks.is_empty() => {
                    if ended.is_err() && self.sink.has_been_idle_for(PIPE_PATIENCE) {
                        break;
                    }
                }
                _ = clock.tick() => {
                    silence += BEAT;
                    if assignment.patience.is_some_and(|patience| silence > patience) {
                        return Ok(false);
                    }
                    let _ = self.reports.send(Report::Beat);
                }
            }
        }
        Ok(true)
    }
}

fn feed(
    mut pipe: ChildStdin,
    mut inputs: UnboundedReceiver<Vec<u8>>,
    reports: tokio::sync::mpsc::WeakUnboundedSender<Report>,
) {
    tokio::spawn(async move {
        while reports.upgrade().is_some_and(|reports| reports.send(Report::Fed).is_ok())
            && let Some(bytes) = inputs.recv().await.filter(|bytes| !bytes.is_empty())
            && pipe.write_all(&bytes).await.is_ok()
        {}
    });
}

fn command(assignment: &Assignment, rank: usize, variables: &Variables) -> io::Result<Command> {
    let own = || std::env::current_exe().map(Into::into);
    let mut command = Command::new(assignment.program.clone().map_or_else(own, Ok)?);
    for name in OUTER_VARIABLES {
        command.env_remove(name);
    }
    command
        .args(&assignment.arguments)
        .current_dir(&assignment.folder)
        .env("PWD", &assignment.folder)
        .envs(assignment.variables.iter().chain(variables).cloned())
        .stdin(if rank == 0 && assignment.has_input { Stdio::piped() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Ok(command)
}

fn cannot_start(Assignment { folder, program, .. }: &Assignment, cause: &io::Error) -> Report {
    if !std::path::Path::new(folder).is_dir() {
        return Report::CannotStart(format!("the working directory {folder:?} is not there"), 1);
    }
    let code = if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    Report::CannotStart(
        format!("cannot start {:?}: {cause}", program.clone().unwrap_or("tierce".into())),
        code,
    )
}
