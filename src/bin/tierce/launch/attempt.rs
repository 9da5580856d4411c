//! One try at a job: it starts the ranks on their hosts, and decides when they must stop.

use super::{
    Failure, Launch, Options,
    blame::Evidence,
    connection::{Connection, Event},
    login::Logins,
    notes::Note,
    output::{Outlets, read_input},
    protocol::{Facts, Order, Report},
    ranks::make_room_for,
    signals::{STOPS, Signals, next_stop, suspend_self},
};
use rustix::process::Signal;
use std::{
    collections::HashSet, os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc,
    time::Duration,
};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::JoinSet,
    time::{Instant, sleep_until},
};

/// How long ranks have to print their own account of a failure, before they are told to stop.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// Ranks that take longer than this to stop are worth a line.
const NOTICE_DELAY: Duration = Duration::from_secs(2);
/// How long the agents have to confirm a kill after a signal, or a suspension.
const CONFIRMATION: Duration = Duration::from_secs(1);
/// With `--keep-going`, how long ranks that were found silent have to show that they are not. The ranks
/// of an elastic job have as long to show that it had formed before a loss.
const SILENCE_MARGIN: Duration = Duration::from_secs(3);

/// How far the stopping of a job has come.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Running,
    /// Something has failed, and the others have their last words.
    Listening,
    Signalled,
    /// The same, and the user has been told of the wait.
    Waiting,
    Killed,
}

pub(super) struct Attempt<'a> {
    launch: &'a Launch,
    outlets: &'a Outlets,
    names: Vec<String>,
    orders: Vec<UnboundedSender<Order>>,
    evidence: Evidence,
    stage: Stage,
    next_step: Option<Instant>,
    /// When the launcher stops itself, and how many hosts have yet to stop their ranks.
    suspension: Option<(Instant, usize)>,
    /// What ended the job, if it was neither its ranks nor its hosts.
    cause: Option<Failure>,
    /// Asks for more of standard input.
    input: Option<std::sync::mpsc::Sender<()>>,
    has_warned_of_program: bool,
    /// The jobs that an elastic one has been, as it has grown.
    jobs: HashSet<u64>,
}

type Events = UnboundedReceiver<(usize, Event)>;

impl<'a> Attempt<'a> {
    pub async fn run(
        launch: &'a Launch,
        outlets: &'a Arc<Outlets>,
        signals: &mut Signals,
        restarts: u32,
    ) -> Result<(), Failure> {
        let names = launch.host_names();
        // With `--output-dir`, each rank takes a descriptor too.
        make_room_for(if launch.options.output_dir.is_some() {
            usize::from(u16::MAX)
        } else {
            names.len()
        });
        let (sender, mut events) = unbounded_channel();
        let mut orders = Vec::new();
        let mut connections = JoinSet::new();
        let logins = Arc::new(Logins::new());
        for (host, login) in launch.logins()?.into_iter().enumerate() {
            let (order, inbox) = unbounded_channel();
            orders.push(order);
            let patience = login.is_remote.then(Launch::patience);
            let connection =
                Connection { host, events: sender.clone(), outlets: outlets.clone(), patience };
            connections.spawn(connection.run(login, logins.clone(), inbox));
        }
        drop(sender);

        let facts = tokio::select! {
            facts = gather(&names, &mut events) => facts?,
            signal = next_stop(signals) => return Err(Failure::Interrupted(signal)),
        };
        let slots = launch.placement.slots(&facts);
        if let Some(advice) = launch.advice_on_joining(&facts) {
            outlets.say(advice);
        }
        for (host, assignment) in orders.iter().zip(launch.assignments(&slots, &facts, restarts)?) {
            let _ = host.send(Order::Start(Box::new(assignment)));
        }
        let attempt = Self {
            launch,
            outlets,
            evidence: Evidence::new(slots.iter().map(|slot| slot.host).collect()),
            names,
            orders,
            stage: Stage::Running,
            next_step: None,
            suspension: None,
            cause: None,
            input: None,
            has_warned_of_program: false,
            jobs: HashSet::new(),
        };
        attempt.supervise(events, signals).await
    }

    async fn supervise(mut self, mut events: Events, signals: &mut Signals) -> Result<(), Failure> {
        loop {
            tokio::select! {
                event = events.recv() => match event {
                    Some((host, event)) => self.hear(host, event),
                    None => break,
                },
                Some(signal) = signals.recv() => self.obey(signal),
                () = sleep_until_some(self.next_step) => match self.stage {
                    Stage::Killed => break,
                    _ => self.take_next_step(),
                },
                () = sleep_until_some(self.suspension.map(|(at, _)| at)) => {
                    self.suspension = None;
                    suspend_self();
                }
            }
        }
        if let Some(cause) = self.cause {
            return Err(cause);
        }
        let Options { keep_going, elastic, .. } = &self.launch.options;
        let has_succeeded = match elastic {
            Some(_) => self.evidence.has_ended_well(),
            None => *keep_going && self.evidence.has_success(),
        };
        if has_succeeded {
            return self.evidence.late_error(&self.names).map_or(Ok(()), Err);
        }
        self.evidence.verdict(&self.names).map_or(Ok(()), Err)
    }

    fn hear(&mut self, host: usize, event: Event) {
        let name = &self.names[host];
        // What happens once the ranks are told to stop is the launcher's own doing.
        let is_evidence = self.stage < Stage::Signalled;
        match event {
            Event::Report(Report::Ended(rank, status)) => {
                let status = ExitStatus::from_raw(status);
                self.evidence.note_ending(rank, status, is_evidence);
                if is_evidence && !status.success() {
                    self.note_failure(format!("rank {rank} failed on {name}: {status}"));
                }
                if self.stage == Stage::Running && self.launch.options.keep_going {
                    self.next_step = Some(Instant::now() + SILENCE_MARGIN);
                }
            }
            Event::Report(Report::Restarting(rank, status, count)) => {
                let status = ExitStatus::from_raw(status);
                let most = self.launch.options.max_restarts;
                self.evidence.note_restart(rank, status);
                self.outlets.say(format!(
                    "rank {rank} failed on {name}: {status}; restart {count} of {most}"
                ));
            }
            Event::Report(Report::Note(rank, note)) if is_evidence => {
                if let Note::Member { job, nodes, .. } = &note
                    && self.jobs.insert(*job)
                {
                    self.tell_all(|| Order::Nodes(nodes.clone()));
                }
                self.evidence.hear(rank, note);
            }
            Event::Report(Report::Frozen(rank)) => self.evidence.note_frozen(rank),
            Event::Report(Report::CannotStart(problem, code)) => {
                self.cause.get_or_insert(Failure::Start(format!("on {name}, {problem}"), code));
                self.kill();
            }
            Event::Report(Report::OtherProgram(found)) if !self.has_warned_of_program => {
                self.has_warned_of_program = true;
                let program = self.launch.program.clone().unwrap_or_default();
                self.outlets.say(format!(
                    "warning: on {name}, {program:?} is {found:?}, which is not the file that it is here: \
                     install the same environment at the same path on every host"
                ));
            }
            Event::Report(Report::Suspended) => {
                if let Some((at, unconfirmed)) = &mut self.suspension {
                    *unconfirmed = unconfirmed.saturating_sub(1);
                    if *unconfirmed == 0 {
                        *at = Instant::now();
                    }
                }
            }
            Event::Report(Report::Fed) => {
                let _ = self
                    .input
                    .get_or_insert_with(|| read_input(self.orders[host].clone()))
                    .send(());
            }
            Event::Closed(problem)
                if self.evidence.has_running_ranks(host) && self.stage < Stage::Killed =>
            {
                let problem = problem.unwrap_or("its agent ended".into());
                let lost = Failure::Lost { host: name.clone(), problem: problem.clone() };
                self.evidence.note_lost_host(host, problem, is_evidence);
                if is_evidence {
                    self.note_failure(lost.to_string());
                }
            }
            Event::OutputFailed(cause) if self.stage == Stage::Running => {
                self.cause = Some(Failure::Output(cause));
                self.kill();
            }
            _ => {}
        }
        if self.stage == Stage::Running && self.evidence.cannot_form() {
            self.next_step.get_or_insert(Instant::now() + SILENCE_MARGIN);
        }
    }

    /// A rank or a host has failed.
    fn note_failure(&mut self, what: String) {
        if self.launch.options.keep_going {
            let others =
                if self.evidence.is_any_rank_running() { "; the others go on" } else { "" };
            self.outlets.say(format!("{what}{others}"));
        } else if self.stage == Stage::Running {
            self.enter(Stage::Listening, LAST_WORDS);
        }
    }

    fn obey(&mut self, signal: Signal) {
        if !STOPS.contains(&signal) {
            self.tell_all(|| Order::Signal(signal.as_raw()));
            if signal == Signal::TSTP {
                let hosts = self.orders.iter().filter(|host| !host.is_closed()).count();
                self.suspension = Some((Instant::now() + CONFIRMATION, hosts));
            } else if signal == Signal::CONT {
                self.suspension = None;
            }
            return;
        }
        self.cause = Some(Failure::Interrupted(signal));
        self.suspension = None;
        if self.stage < Stage::Signalled {
            self.stop(signal);
        } else if self.stage == Stage::Killed || [Signal::INT, Signal::QUIT].contains(&signal) {
            // Programs repeat `SIGTERM` with no wish to hurry, but a person who presses the key again has one.
            self.kill();
        }
    }

    fn take_next_step(&mut self) {
        let grace = self.launch.options.grace;
        match self.stage {
            Stage::Running if self.evidence.cannot_form() => {
                if self.evidence.is_any_rank_running() {
                    self.outlets.say("the job cannot form without all of its first ranks".into());
                }
                self.stop(Signal::TERM);
            }
            // With `--keep-going`, a frozen rank would otherwise be waited for without end.
            Stage::Running if self.evidence.are_only_silent_ranks_left() => self.stop(Signal::TERM),
            Stage::Running => self.next_step = None,
            Stage::Listening => self.stop(Signal::TERM),
            Stage::Signalled if grace > NOTICE_DELAY => {
                self.outlets.say(format!(
                    "the ranks have {grace:?} to stop (--grace); Ctrl-C kills them now"
                ));
                self.enter(Stage::Waiting, grace - NOTICE_DELAY);
            }
            Stage::Signalled | Stage::Waiting | Stage::Killed => self.kill(),
        }
    }

    fn stop(&mut self, signal: Signal) {
        self.tell_all(|| Order::Signal(signal.as_raw()));
        self.enter(Stage::Signalled, self.launch.options.grace.min(NOTICE_DELAY));
    }

    /// Only after a signal may the rest of the output be left unread.
    fn kill(&mut self) {
        self.tell_all(|| Order::Kill);
        self.enter(Stage::Killed, CONFIRMATION);
        self.next_step.take_if(|_| !matches!(self.cause, Some(Failure::Interrupted(_))));
    }

    fn enter(&mut self, stage: Stage, duration: Duration) {
        self.stage = stage;
        self.next_step = Some(Instant::now() + duration);
    }

    fn tell_all(&self, order: impl Fn() -> Order) {
        for host in &self.orders {
            let _ = host.send(order());
        }
    }
}

async fn sleep_until_some(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// No rank starts unless every host is ready, and every host that is not is named.
async fn gather(names: &[String], events: &mut Events) -> Result<Vec<Facts>, Failure> {
    let mut answers: Vec<Option<Result<Facts, String>>> = vec![None; names.len()];
    let mut unanswered = names.len();
    while unanswered > 0
        && let Some((host, event)) = events.recv().await
    {
        let answer = match event {
            Event::Report(Report::Ready(facts)) => Ok(facts),
            Event::Closed(problem) => {
                let problem = problem.unwrap_or("the connection closed".into());
                Err(format!("cannot use {}: {problem}", names[host]))
            }
            _ => continue,
        };
        unanswered -= usize::from(answers[host].replace(answer).is_none());
    }
    let problems: Vec<_> =
        answers.iter().flatten().filter_map(|answer| answer.clone().err()).collect();
    if problems.is_empty() {
        Ok(answers.into_iter().flatten().flatten().collect())
    } else {
        Err(Failure::Hosts(problems))
    }
}
