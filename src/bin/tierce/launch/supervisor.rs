//! Runs a job on its hosts, and decides when it is over.

use super::{
    Launch,
    blame::Blame,
    output::{Outlets, read_input},
    protocol::{Facts, Order, Report},
    remote::{Connection, Event},
    signals::{self, Signals},
};
use rustix::process::Signal;
use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

/// How long ranks have to print their own account of a failure, before they are told to stop.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// How long they then have, before they are killed.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Rank(Blame),
    #[error("stopped by signal {}", .0.as_raw())]
    Interrupted(Signal),
    /// With its exit code.
    #[error("{0}")]
    Start(String, u8),
    #[error("{0} was lost: {1}")]
    Lost(String, String),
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
            Self::Start(_, code) => Some((*code).into()),
            Self::Lost(..) | Self::System(_) => None,
        };
        code.map_or(1, |code| code as u8)
    }
}

impl Launch {
    pub fn run(&self) -> Result<(), Failure> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (outlets, writers) =
            Outlets::start(self.options.output_dir.as_deref(), self.program.is_some())?;
        let outcome = runtime.block_on(async {
            let mut signals = signals::listen()?;
            let mut restarts = 0;
            let outcome = loop {
                match Attempt::connect(self, &outlets, &mut signals)?.run(restarts).await {
                    Err(failure @ (Failure::Rank(_) | Failure::Lost(..)))
                        if restarts < self.options.max_restarts =>
                    {
                        restarts += 1;
                        outlets.say(format!(
                            "{failure}; restart {restarts} of {}",
                            self.options.max_restarts
                        ));
                    }
                    outcome => break outcome,
                }
            };
            drop(outlets);
            // Nobody may be reading, and Ctrl-C must still work.
            tokio::select! {
                _ = tokio::task::spawn_blocking(|| writers.map(|thread| thread.join())) => {}
                _ = signals.recv() => {}
                () = sleep(LAST_WORDS), if matches!(outcome, Err(Failure::Interrupted(_))) => {}
            }
            outcome
        });
        runtime.shutdown_background();
        outcome
    }
}

/// How far the stopping of a job has come, with the time of the next step.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    Listening(Instant),
    Signalled(Instant),
    Killed(Instant),
}

/// One try at the job.
struct Attempt<'a> {
    launch: &'a Launch,
    outlets: &'a Outlets,
    signals: &'a mut Signals,
    names: Vec<String>,
    orders: Vec<UnboundedSender<Order>>,
    events: UnboundedReceiver<(usize, Event)>,
    _connections: JoinSet<()>,
    stage: Stage,
    /// What ended the job, if it was not its ranks.
    cause: Option<Failure>,
    failed: Vec<(usize, ExitStatus)>,
}

impl<'a> Attempt<'a> {
    fn connect(
        launch: &'a Launch,
        outlets: &'a Arc<Outlets>,
        signals: &'a mut Signals,
    ) -> io::Result<Self> {
        let (sender, events) = unbounded_channel();
        let mut orders = Vec::new();
        let mut connections = JoinSet::new();
        signals::make_room_for(launch.placement.slots(|_| 8).len());
        for (host, (words, patience)) in launch.connections()?.into_iter().enumerate() {
            let (order, inbox) = unbounded_channel();
            orders.push(order);
            connections.spawn(
                Connection { host, events: sender.clone(), outlets: outlets.clone(), patience }
                    .run(words, inbox),
            );
        }
        let names = launch.host_names();
        let stage = Stage::Running;
        Ok(Self {
            launch,
            outlets,
            signals,
            names,
            orders,
            events,
            _connections: connections,
            stage,
            cause: None,
            failed: Vec::new(),
        })
    }

    /// No rank starts unless every host is ready, and every host that is not is named.
    async fn gather(&mut self) -> Result<Vec<Facts>, Failure> {
        let mut answers: Vec<Option<Result<Facts, String>>> = vec![None; self.names.len()];
        while answers.iter().any(Option::is_none) {
            tokio::select! {
                Some(signal) = self.signals.recv() => return Err(Failure::Interrupted(signal)),
                Some((host, event)) = self.events.recv() => match event {
                    Event::Report(Report::Ready(facts)) => answers[host] = Some(Ok(facts)),
                    Event::Closed(problem) => {
                        let problem = problem.unwrap_or("the connection closed".into());
                        answers[host] = Some(Err(format!("cannot use {}: {problem}", self.names[host])));
                    }
                    _ => {}
                },
            }
        }
        let problems: Vec<_> =
            answers.iter().flatten().filter_map(|answer| answer.clone().err()).collect();
        if problems.is_empty() {
            Ok(answers.into_iter().flatten().flatten().collect())
        } else {
            Err(Failure::Start(problems.join("\ntierce: "), 1))
        }
    }

    async fn run(mut self, restarts: u32) -> Result<(), Failure> {
        let facts = self.gather().await?;
        let slots = self.launch.placement.slots(|host| facts[host].gpus);
        let assignments = self.launch.assignments(&slots, &facts[0], restarts)?;
        let mut running: Vec<_> =
            assignments.iter().map(|assignment| assignment.ranks.len()).collect();
        self.orders
            .iter()
            .zip(assignments)
            .for_each(|(host, assignment)| drop(host.send(Order::Start(assignment))));

        let mut input = None;
        let mut any_succeeded = false;
        let keep_going = self.launch.options.keep_going;
        loop {
            let next_step = match self.stage {
                Stage::Running => None,
                Stage::Listening(at) | Stage::Signalled(at) => Some(at),
                Stage::Killed(at) => {
                    Some(at).filter(|_| matches!(self.cause, Some(Failure::Interrupted(_))))
                }
            };
            let (host, event) = tokio::select! {
                event = self.events.recv() => match event {
                    Some(event) => event,
                    None => break,
                },
                Some(signal) = self.signals.recv() => {
                    self.interrupt(signal);
                    continue;
                }
                () = sleep_until(next_step.unwrap_or_else(Instant::now)), if next_step.is_some() => match self.stage {
                    Stage::Killed(_) => break,
                    _ => {
                        self.escalate(Signal::TERM);
                        continue;
                    }
                },
            };
            match event {
                Event::Report(Report::Ended(rank, status)) if rank < slots.len() => {
                    let status = ExitStatus::from_raw(status);
                    running[host] = running[host].saturating_sub(1);
                    any_succeeded |= status.success();
                    if !status.success()
                        && matches!(self.stage, Stage::Running | Stage::Listening(_))
                    {
                        self.failed.push((rank, status));
                        self.note(format!("rank {rank} failed on {}: {status}", self.names[host]));
                    }
                }
                Event::Report(Report::CannotStart(problem, code)) => {
                    self.cause.get_or_insert(Failure::Start(
                        format!("on {}, {problem}", self.names[host]),
                        code,
                    ));
                    self.kill();
                }
                Event::Report(Report::Fed) => drop(
                    input.get_or_insert_with(|| read_input(self.orders[host].clone())).send(()),
                ),
                Event::Closed(problem) if running[host] > 0 && self.stage == Stage::Running => {
                    let lost = Failure::Lost(
                        self.names[host].clone(),
                        problem.unwrap_or("the connection closed".into()),
                    );
                    self.note(lost.to_string());
                    self.cause.get_or_insert(lost);
                }
                Event::OutputClosed if self.stage == Stage::Running => {
                    self.cause = Some(Failure::Interrupted(Signal::PIPE));
                    self.kill();
                }
                _ => {}
            }
        }
        let blame = Blame::among(&self.failed, |rank| &self.names[slots[rank].host]);
        match self.cause.or(blame.map(Failure::Rank)) {
            Some(Failure::Rank(_) | Failure::Lost(..)) if keep_going && any_succeeded => Ok(()),
            failure => failure.map_or(Ok(()), Err),
        }
    }

    /// A rank or a host has failed.
    fn note(&mut self, what: String) {
        if self.launch.options.keep_going {
            self.outlets.say(format!("{what}; the others go on"));
        } else if self.stage == Stage::Running {
            self.stage = Stage::Listening(Instant::now() + LAST_WORDS);
        }
    }

    fn interrupt(&mut self, signal: Signal) {
        self.cause = Some(Failure::Interrupted(signal));
        self.escalate(signal);
    }

    /// First the signal, and then `SIGKILL`.
    fn escalate(&mut self, signal: Signal) {
        if matches!(self.stage, Stage::Running | Stage::Listening(_)) {
            self.orders.iter().for_each(|host| drop(host.send(Order::Signal(signal.as_raw()))));
            self.stage = Stage::Signalled(Instant::now() + GRACE);
        } else {
            self.kill();
        }
    }

    fn kill(&mut self) {
        self.orders.iter().for_each(|host| drop(host.send(Order::Kill)));
        self.stage = Stage::Killed(Instant::now() + 2 * LAST_WORDS);
    }
}
