//! Runs one host's ranks for a launcher, and kills them when it no longer hears from it. Only those of an
//! elastic job go on, since the launcher's own machine may be the one that was lost.

use super::{
    facts,
    host::own_name,
    notes::Note,
    output::{Relay, Sink, Writer},
    protocol::{Assignment, BEAT, GREETING, Order, Report, VERSION, Variables, line},
    ranks::{Pipes, Ranks},
    restarts::Restarts,
    signals::{self, STOPS, Signals},
    witness::Witness,
};
use rustix::process::Signal;
use std::{
    fs::File, io, os::unix::process::ExitStatusExt, path::Path, process::ExitStatus, time::Duration,
};
use tokio::{
    io::AsyncWriteExt,
    process::ChildStdin,
    sync::{
        mpsc::{UnboundedReceiver, UnboundedSender, WeakUnboundedSender, unbounded_channel},
        watch,
    },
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
                Agent::new(&assignment, sink, reports)?.run(orders, signals).await?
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

struct Agent<'a> {
    assignment: &'a Assignment,
    sink: Sink,
    reports: UnboundedSender<Report>,
    ranks: Ranks<'a>,
    restarts: Restarts,
    /// Without it, the launcher judges by exit codes alone.
    witness: Option<Witness>,
    relays: JoinSet<()>,
    input: Option<UnboundedSender<Vec<u8>>>,
    is_suspended: bool,
    /// Once the launcher is lost, the file that takes the output, and the thread that writes it.
    fallback: watch::Sender<Option<Sink>>,
    orphan: Option<Writer>,
}

impl<'a> Agent<'a> {
    fn new(
        assignment: &'a Assignment,
        sink: Sink,
        reports: UnboundedSender<Report>,
    ) -> io::Result<Self> {
        Ok(Self {
            assignment,
            sink,
            reports,
            ranks: Ranks::new(assignment)?,
            restarts: Restarts::new(assignment.restarts_per_rank.unwrap_or(0)),
            witness: Witness::open().ok(),
            relays: JoinSet::new(),
            input: None,
            is_suspended: false,
            fallback: watch::Sender::new(None),
            orphan: None,
        })
    }

    fn report(&self, reports: impl IntoIterator<Item = Report>) {
        for report in reports.into_iter().filter(|_| self.orphan.is_none()) {
            let _ = self.reports.send(report);
        }
    }

    /// Returns false if the launcher is no longer there to read what is left.
    async fn run(
        mut self,
        mut orders: UnboundedReceiver<Order>,
        mut signals: Signals,
    ) -> io::Result<bool> {
        self.report(self.ranks.check_program());
        for (rank, variables) in &self.assignment.ranks {
            if let Err(report) = self.start(*rank, variables) {
                return Ok(self.reports.send(report).is_ok());
            }
        }

        let mut clock = interval(BEAT);
        clock.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut silence = Duration::ZERO;
        loop {
            let is_clear = !self.restarts.are_due() && self.ranks.clear_up();
            if is_clear && self.relays.is_empty() {
                break;
            }
            let has_launcher = self.orphan.is_none();
            tokio::select! {
                order = orders.recv(), if has_launcher => {
                    silence = Duration::ZERO;
                    match order {
                        Some(order) => self.obey(order),
                        None if self.go_on_alone()? => {}
                        None => return Ok(false),
                    }
                }
                // Other signals that reach the agent have reached the launcher too, if there is one.
                Some(signal) = signals.recv() => if STOPS.contains(&signal) || !has_launcher {
                    self.pass_on(signal);
                },
                Some(Ok((rank, note))) = async { Some(self.witness.as_ref()?.next().await) } => self.hear(rank, note),
                Some((rank, status)) = self.ranks.next_ending(), if self.ranks.are_running() => {
                    self.note_ending(rank, status);
                }
                Some((rank, variables)) = self.restarts.next(), if self.restarts.are_due() => {
                    self.restart(rank, variables);
                }
                () = sleep(DESCENDANTS_PERIOD), if !self.ranks.are_running() && !is_clear => {}
                // A process that escaped the reaper may hold a pipe for ever.
                ended = timeout(PIPE_PATIENCE / 2, self.relays.join_next()), if is_clear => {
                    if ended.is_err() && (!has_launcher || self.sink.has_been_idle_for(PIPE_PATIENCE)) {
                        break;
                    }
                }
                // A suspended launcher neither speaks nor reads.
                _ = clock.tick(), if has_launcher && !self.is_suspended => {
                    silence += BEAT;
                    self.report([Report::Beat]);
                    if self.assignment.patience.is_some_and(|patience| silence > patience) && !self.go_on_alone()? {
                        return Ok(false);
                    }
                }
            }
        }
        let Some(writer) = self.orphan.take() else { return Ok(true) };
        self.relays.shutdown().await;
        self.fallback.send_replace(None);
        let _ = writer.join();
        Ok(false)
    }

    fn outlives_launcher(&self) -> bool {
        self.assignment.restarts_per_rank.is_some() && self.assignment.patience.is_some()
    }

    /// Returns false unless the ranks are to outlive the launcher. Their output then goes to a file.
    fn go_on_alone(&mut self) -> io::Result<bool> {
        if !self.outlives_launcher() || self.is_suspended {
            return Ok(false);
        }
        let name = format!("tierce-{}-{}.log", own_name(), std::process::id());
        let (file, writer) = match File::create(Path::new(&self.assignment.folder).join(name)) {
            Ok(file) => Sink::start(file)?,
            Err(_) => Sink::start(io::sink())?,
        };
        self.fallback.send_replace(Some(file));
        self.orphan = Some(writer);
        self.input = None;
        Ok(true)
    }

    fn start(&mut self, rank: usize, variables: &Variables) -> Result<(), Report> {
        let Pipes { input, output, errors } =
            self.ranks.start(rank, variables, self.witness.as_ref())?;
        let relay = |stream| Relay {
            rank,
            stream,
            launcher: self.sink.clone(),
            fallback: self.outlives_launcher().then(|| self.fallback.subscribe()),
        };
        let [of_output, of_errors] = ['o', 'e'].map(relay);
        if let Some((output, errors)) = output.zip(errors) {
            self.relays.spawn(of_output.run(output));
            self.relays.spawn(of_errors.run(errors));
        }
        if let Some(pipe) = input {
            self.input = Some(feed(pipe, self.reports.downgrade()));
        }
        Ok(())
    }

    fn restart(&mut self, rank: usize, more: Variables) {
        let first = self
            .assignment
            .ranks
            .iter()
            .filter(|(own, _)| *own == rank)
            .flat_map(|(_, first)| first);
        if let Err(Report::CannotStart(_, code)) =
            self.start(rank, &first.cloned().chain(more).collect())
        {
            self.note_ending(rank, ExitStatus::from_raw(i32::from(code) << 8));
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Signal(raw) => {
                if let Some(signal) = Signal::from_named_raw(raw) {
                    self.pass_on(signal);
                }
            }
            Order::Input(bytes) => drop(self.input.as_ref().map(|input| input.send(bytes))),
            Order::Nodes(nodes) => self.restarts.set_nodes(nodes),
            Order::Kill => {
                self.restarts.cancel();
                self.ranks.kill();
            }
            Order::Start(_) | Order::Beat => {}
        }
    }

    fn pass_on(&mut self, signal: Signal) {
        if signal == Signal::TSTP {
            // The kernel would not deliver `SIGTSTP` to a program in a session of its own.
            self.ranks.signal(Signal::STOP);
            self.report([Report::Suspended]);
            self.is_suspended = true;
            return;
        }
        if STOPS.contains(&signal) {
            self.restarts.cancel();
            self.report(self.ranks.frozen().filter(|_| !self.is_suspended).map(Report::Frozen));
        }
        self.ranks.signal(signal);
        self.is_suspended &= !STOPS.contains(&signal) && signal != Signal::CONT;
    }

    fn hear(&mut self, rank: usize, note: Note) {
        self.restarts.hear(rank, &note);
        self.report([Report::Note(rank, note)]);
    }

    fn note_ending(&mut self, rank: usize, status: ExitStatus) {
        while let Some((rank, note)) = self.witness.as_ref().and_then(Witness::next_now) {
            self.hear(rank, note);
        }
        let restart = if status.success() { None } else { self.restarts.schedule(rank) };
        let Some(count) = restart else {
            return self.report([Report::Ended(rank, status.into_raw())]);
        };
        if let Some(witness) = &self.witness {
            let (name, value) = witness.variable(rank, self.assignment.world_size);
            self.ranks.kill_remains(&format!("{name}={value}"));
        }
        self.report([Report::Restarting(rank, status.into_raw(), count)]);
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
