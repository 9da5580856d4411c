//! Runs one host's ranks for a launcher, and kills them when it no longer hears from it.

use super::{
    facts,
    output::Sink,
    protocol::{Assignment, BEAT, GREETING, Order, Report, VERSION, line},
    ranks::{Pipes, Ranks},
    signals::{self, STOPS, Signals},
    witness::Witness,
};
use rustix::process::Signal;
use std::{io, time::Duration};
use tokio::{
    io::AsyncWriteExt,
    process::ChildStdin,
    sync::mpsc::{UnboundedReceiver, UnboundedSender, WeakUnboundedSender, unbounded_channel},
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep, timeout},
};

/// The subcommand that must call [`serve`].
pub const AGENT_ARGUMENT: &str = "agent";

/// How long a pipe may stay open and silent once its rank is dead.
const PIPE_PATIENCE: Duration = Duration::from_millis(500);
/// How often the agent looks whether the ranks' descendants have ended.
const DESCENDANTS_PERIOD: Duration = Duration::from_millis(50);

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
        let signals = signals::listen()?;
        sink.write(format!("\n{GREETING}{VERSION}\n").into()).await;
        // Reports queue here, so that a launcher that does not read cannot keep orders from being heard.
        let (reports, mut queued) = unbounded_channel();
        let outlet = sink.clone();
        let reporter = tokio::spawn(async move {
            while let Some(report) = queued.recv().await {
                outlet.write(line("!", &report)).await;
            }
        });
        let (_reservation, facts) = facts::gather(count_gpus)?;
        let _ = reports.send(Report::Ready(facts));
        let first_order = loop {
            match timeout(BEAT, orders.recv()).await {
                Ok(order) => break order,
                // Other hosts are still logging in.
                Err(_) => drop(reports.send(Report::Beat)),
            }
        };
        let is_heard = match first_order {
            Some(Order::Start(assignment)) => {
                Agent { sink, reports, orders, signals }.run(&assignment).await?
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

struct Agent {
    sink: Sink,
    reports: UnboundedSender<Report>,
    orders: UnboundedReceiver<Order>,
    signals: Signals,
}

impl Agent {
    fn report(&self, reports: impl IntoIterator<Item = Report>) {
        for report in reports {
            let _ = self.reports.send(report);
        }
    }

    /// Returns false if the launcher is no longer there to read what is left.
    async fn run(mut self, assignment: &Assignment) -> io::Result<bool> {
        let mut ranks = Ranks::new(assignment)?;
        self.report(ranks.check_program());
        // Without it, the launcher judges by exit codes alone.
        let witness = Witness::open().ok();
        let mut relays = JoinSet::new();
        let mut input = None;
        for (rank, variables) in &assignment.ranks {
            let Pipes { input: pipe, output, errors } =
                match ranks.start(*rank, variables, witness.as_ref()) {
                    Ok(pipes) => pipes,
                    Err(report) => return Ok(self.reports.send(report).is_ok()),
                };
            if let Some((output, errors)) = output.zip(errors) {
                relays.spawn(self.sink.clone().relay(output, format!("o{rank} ")));
                relays.spawn(self.sink.clone().relay(errors, format!("e{rank} ")));
            }
            input = input.or(pipe.map(|pipe| feed(pipe, self.reports.downgrade())));
        }

        let mut clock = interval(BEAT);
        clock.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut silence = Duration::ZERO;
        let mut is_suspended = false;
        loop {
            let is_clear = ranks.clear_up();
            if is_clear && relays.is_empty() {
                return Ok(true);
            }
            tokio::select! {
                order = self.orders.recv() => {
                    silence = Duration::ZERO;
                    match order {
                        Some(Order::Signal(raw)) => {
                            if let Some(signal) = Signal::from_named_raw(raw) {
                                is_suspended = self.pass_on(signal, &mut ranks, is_suspended);
                            }
                        }
                        Some(Order::Input(bytes)) => drop(input.as_ref().map(|input| input.send(bytes))),
                        Some(Order::Kill) => ranks.kill(),
                        Some(Order::Start(_) | Order::Beat) => {}
                        None => return Ok(false),
                    }
                }
                // Other signals that reach the agent have reached the launcher too.
                Some(signal) = self.signals.recv() => if STOPS.contains(&signal) {
                    ranks.signal(signal);
                },
                Some(Ok(accusation)) = async { Some(witness.as_ref()?.next().await) } => {
                    self.report([Report::Accused(accusation)]);
                }
                ending = ranks.next_ending(), if ranks.are_running() => {
                    self.report(std::iter::from_fn(|| witness.as_ref()?.next_now()).map(Report::Accused));
                    self.report(ending);
                }
                () = sleep(DESCENDANTS_PERIOD), if !ranks.are_running() && !is_clear => {}
                // A process that escaped the reaper may hold a pipe for ever.
                ended = timeout(PIPE_PATIENCE / 2, relays.join_next()), if is_clear => {
                    if ended.is_err() && self.sink.has_been_idle_for(PIPE_PATIENCE) {
                        return Ok(true);
                    }
                }
                // A suspended launcher neither speaks nor reads.
                _ = clock.tick(), if !is_suspended => {
                    silence += BEAT;
                    if assignment.patience.is_some_and(|patience| silence > patience) {
                        return Ok(false);
                    }
                    self.report([Report::Beat]);
                }
            }
        }
    }

    /// Returns whether the job is now suspended.
    fn pass_on(&self, signal: Signal, ranks: &mut Ranks, is_suspended: bool) -> bool {
        if signal == Signal::TSTP {
            // The kernel would not deliver `SIGTSTP` to a program in a session of its own.
            ranks.signal(Signal::STOP);
            self.report([Report::Suspended]);
            return true;
        }
        let is_stop = STOPS.contains(&signal);
        if is_stop && !is_suspended {
            self.report(ranks.frozen().map(Report::Frozen));
        }
        ranks.signal(signal);
        is_suspended && !is_stop && signal != Signal::CONT
    }
}

/// Asks the launcher for input, a stretch at a time, and writes what comes to `pipe`.
fn feed(mut pipe: ChildStdin, reports: WeakUnboundedSender<Report>) -> UnboundedSender<Vec<u8>> {
    let (input, mut inputs) = unbounded_channel::<Vec<u8>>();
    tokio::spawn(async move {
        while reports.upgrade().is_some_and(|reports| reports.send(Report::Fed).is_ok())
            && let Some(bytes) = inputs.recv().await.filter(|bytes| !bytes.is_empty())
            && pipe.write_all(&bytes).await.is_ok()
        {}
    });
    input
}
