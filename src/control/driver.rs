//! Runs the protocol over real sockets and a real clock, and passes on what concerns the links.

use super::{
    census,
    command::Command,
    connections::Connections,
    diagnosis::{absentees, charge},
    dialling::{Dialled, Dialler},
    inquiry,
    linker::Linker,
    message::{AbortRecord, Cause, Loss, Status},
    protocol::{Calls, Input, Output, Protocol, TICK},
    shared::Shared,
    watch::{Departure, Watch},
};
use crate::{
    bootstrap::{Applicant, Formed, Hello, Invitation, Purpose, Refusal, Reply},
    error::Error,
    limits::OUT_OF_FILES,
    net::{Hangups, Socket},
    observe::log_aside,
    topology::{ContextId, ProcessId, Rank},
};
use rustix::time::{ClockId, clock_gettime};
use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::Sender},
    time::Duration,
};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

/// How long a process that is leaving waits to be heard, where nothing much depends on that.
const LINGER: Duration = Duration::from_secs(1);

enum Event {
    Command(Command),
    Arrival(Socket, Hello),
    Connection(super::connections::Event),
    Link(super::linker::Event),
    /// What has come from the process that makes the node's memory.
    Memory(Result<OwnedFd, Cause>),
}

/// A process first has its last frames acknowledged, and then says farewell.
struct Leaving {
    has_delivered: bool,
    deadline: Instant,
    /// Dropping it lets the process go.
    _done: Sender<()>,
}

impl Calls for HashMap<ContextId, Arc<Watch>> {
    fn status(&self, context: ContextId) -> Status {
        self.get(&context).map(|watch| watch.status()).unwrap_or_default()
    }

    fn has_slept(&self, context: ContextId) -> bool {
        self.get(&context).is_some_and(|watch| watch.slept.swap(false, Relaxed))
    }
}

struct Driver {
    shared: Arc<Shared>,
    dialler: Dialler,
    me: ProcessId,
    /// What this process joined with.
    application: Applicant,
    /// Tells the processes that joined from later ones with their ranks. Only rank 0 knows them.
    processes: HashMap<Rank, u64>,
    invitation: Invitation,
    protocol: Protocol,
    connections: Connections,
    linker: Linker,
    watches: HashMap<ContextId, Arc<Watch>>,
    /// The node's shared memory, if this process has made it.
    memory: Option<OwnedFd>,
    /// Whether the context that was closed last had failed.
    has_failed: bool,
    leaving: Option<Leaving>,
}

/// Serves the job until this process has left it, or `commands` closes.
pub(super) async fn drive(
    Formed { me: application, processes, mut arrivals, early, .. }: Formed,
    invitation: Invitation,
    shared: Arc<Shared>,
    hangups: Hangups,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let (sender, mut heard) = mpsc::channel(64);
    let dialler = Dialler { shared: shared.clone(), token: invitation.token.clone() };
    let me = shared.links.me;
    let watches = HashMap::new();
    let mut driver = Driver {
        protocol: Protocol::new(me, shared.table.peers.len(), shared.table.peer_timeout, &watches),
        connections: Connections::new(dialler.clone(), sender),
        linker: Linker::new(dialler.clone(), hangups),
        shared,
        dialler,
        me,
        application,
        processes,
        invitation,
        watches,
        memory: None,
        has_failed: false,
        leaving: None,
    };
    let mut memory = driver.share_memory();
    for (socket, hello) in early {
        driver.greet(socket, hello);
    }
    let mut last_tick = uptime();
    loop {
        driver.carry_out();
        if driver.has_left() {
            return;
        }
        let ticks = if driver.leaving.is_some() { 1 } else { driver.protocol.ticks_to_spare() };
        let event = tokio::select! {
            command = commands.recv() => match command {
                None => return,
                Some(command) => Some(Event::Command(command)),
            },
            Some(event) = heard.recv() => Some(Event::Connection(event)),
            event = driver.linker.next_event() => Some(Event::Link(event)),
            Some((socket, hello)) = arrivals.recv() => Some(Event::Arrival(socket, hello)),
            Some(Ok(file)) = memory.join_next() => Some(Event::Memory(file)),
            () = sleep((last_tick + TICK * ticks).saturating_sub(uptime())) => None,
        };
        // Ticks beyond those planned were lost to a suspension, and are not made up for.
        let due = (uptime() - last_tick).div_duration_f64(TICK) as u32;
        if due > ticks {
            driver.handle(Input::Suspended(due - ticks));
        }
        for _ in 0..due.min(ticks) {
            driver.tick();
        }
        last_tick += TICK * due;
        match event {
            Some(Event::Command(command)) => driver.obey(command),
            Some(Event::Arrival(socket, hello)) => driver.greet(socket, hello),
            Some(Event::Connection(event)) => {
                if let Some(input) = driver.connections.handle(event) {
                    driver.handle(input);
                }
            }
            Some(Event::Link(event)) => driver.linker.handle(event),
            Some(Event::Memory(file)) => driver.attach(file),
            None => {}
        }
    }
}

/// Unlike an [`Instant`], it counts the time that the machine has slept, so a lease runs out then too.
fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().expect("it counts up from the boot")
}

impl Driver {
    fn handle(&mut self, input: Input) {
        self.protocol.handle(input, &self.watches);
        self.carry_out();
    }

    fn tick(&mut self) {
        self.connections.flush();
        self.handle(Input::Tick);
        self.linker.tick();
    }

    fn tell_context(&self, context: ContextId, tell: impl FnOnce(&Watch)) {
        if let Some(watch) = self.watches.get(&context) {
            tell(watch);
            self.shared.announce_news();
        }
    }

    fn carry_out(&mut self) {
        while let Some(input) = self.linker.inputs.pop_front() {
            self.protocol.handle(input, &self.watches);
        }
        while let Some(output) = self.protocol.next_output() {
            match output {
                Output::Follow(leader) => self.connections.follow(leader),
                Output::Reconnect => self.connections.call_leader(),
                Output::Report(report) => self.connections.report(&report),
                Output::Directive(to, directive) => self.connections.direct(to, &directive),
                Output::Dismiss(process) => self.connections.dismiss(process),
                Output::Probe(process) => self.connections.probe(process),
                Output::CallBack(from, request) => self.linker.call_back(from, request),
                Output::Failed(record) => {
                    self.testify(&record);
                    self.tell_context(record.context, |watch| watch.fail(&record));
                }
                Output::Departed { context, process, from_call, loss, frames } => {
                    let departure = Departure { loss, entered: from_call, frames };
                    self.tell_context(context, |watch| watch.depart(process, from_call, departure));
                }
                Output::Gone(process, fate) => {
                    self.shared.set_fate(process, fate);
                    self.linker.sever(process);
                    self.shared.announce_news();
                }
                Output::Roll(roll) => self.warn_of_call(&roll),
            }
        }
    }

    /// Tells `tierce run` who is at fault, if it has started this job.
    fn testify(&self, record: &AbortRecord) {
        let Invitation { agent, rank, world_size, is_growth, wait_list, .. } = &self.invitation;
        let job = wait_list.is_open().then_some(self.shared.table.job);
        if let Some(agent) = agent
            && (job.is_some() || !is_growth && agent.has_given(*rank, *world_size))
            && let Some(watch) = self.watches.get(&record.context)
            && let Some((charge, accused)) = charge(&record.cause, &watch.members)
        {
            agent.accuse(charge, job, accused.into_iter().map(|process| process.0));
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Open(watch) => {
                self.watches.insert(watch.context, watch.clone());
                self.handle(Input::Open(watch.context, watch.members.clone()));
            }
            Command::Close(context) => {
                self.has_failed =
                    self.watches.get(&context).is_some_and(|watch| watch.has_failed());
                self.leave(context);
                self.watches.remove(&context);
            }
            Command::Leave(done) => self.leave_job(done),
            Command::Connect(peer) => self.linker.make_link(peer),
            Command::Flows(peer, generation, news) => {
                self.linker.hear_flows(peer, generation, news)
            }
            Command::Propose(record) => self.handle(Input::Propose(record)),
            Command::WarnOfCall(context, from_call, waited) => {
                let cause = Cause::stalled(self.me, waited);
                self.handle(Input::Inquire(AbortRecord { context, from_call, cause }));
            }
            Command::WarnOfMessage(context, warning, peer) => {
                self.warn(context, warning, peer.into_iter().collect());
            }
            Command::Census(others, answers) => {
                let own = census::own_figures(&self.shared, self.watches.values());
                let _ = answers.send((self.me, own));
                tokio::spawn(census::ask(self.dialler.clone(), others, answers));
            }
        }
    }

    /// A process that has done its work waits out a cut, since others may need its last frames.
    fn leave_job(&mut self, done: Sender<()>) {
        let has_failed = self.has_failed || self.watches.values().any(|watch| watch.has_failed());
        for context in self.watches.keys().copied().collect::<Vec<_>>() {
            self.leave(context);
        }
        self.linker.leave();
        let patience = if has_failed { Duration::ZERO } else { self.shared.table.peer_timeout };
        let deadline = Instant::now() + patience + LINGER;
        self.leaving = Some(Leaving { has_delivered: false, deadline, _done: done });
    }

    fn has_left(&mut self) -> bool {
        let Some(leaving) = &mut self.leaving else { return false };
        if !leaving.has_delivered {
            if !self.linker.has_delivered() && Instant::now() < leaving.deadline {
                return false;
            }
            leaving.has_delivered = true;
            leaving.deadline = Instant::now() + LINGER + 4 * self.dialler.round_trip();
        }
        self.connections.say_farewell() || Instant::now() >= leaving.deadline
    }

    fn leave(&mut self, context: ContextId) {
        let Some(watch) = self.watches.get(&context) else { return };
        let frames =
            watch.members.iter().map(|&to| (to, self.shared.links.message_frames_over_tcp(to)));
        self.handle(Input::Close(context, frames.filter(|(_, frames)| *frames > 0).collect()));
    }

    fn warn_of_call(&self, roll: &AbortRecord) {
        if let Some(watch) = self.watches.get(&roll.context)
            && let Some(call) = watch.waiting_call().filter(|call| call.number == roll.from_call)
            && let Cause::Stalled { present, waited } = &roll.cause
        {
            let (missing, who) = absentees(present, &watch.members, &self.shared.table);
            self.warn(
                roll.context,
                format!("{} has waited {waited:.0?}: {who}", call.title()),
                missing,
            );
        }
    }

    fn warn(&self, context: ContextId, warning: String, awaited: Vec<ProcessId>) {
        if let Some(watch) = self.watches.get(&context) {
            tokio::spawn(inquiry::warn(
                self.dialler.clone(),
                watch.members.clone(),
                warning,
                awaited,
            ));
        }
    }

    fn greet(&mut self, socket: Socket, hello: Hello) {
        let table = &self.shared.table;
        let (peer, purpose) = match hello {
            Hello::Member { job, process, purpose }
                if job == table.job && process.0 < table.peers.len() && process != self.me =>
            {
                (process, purpose)
            }
            Hello::Member { .. } => return socket.send_now(&Reply::Later),
            Hello::Wait => return self.invitation.wait_list.attend(socket),
            Hello::Join(applicant) => return self.answer_applicant(socket, &applicant),
        };
        match purpose {
            Purpose::Link(_) | Purpose::Flow { .. } | Purpose::CardTest(_) => {
                self.linker.accept(peer, purpose, socket)
            }
            Purpose::Memory => {
                socket.send_now(&Reply::Welcome);
                // Without memory, this process has already failed the join for everyone.
                if let Some(Err(cause)) =
                    self.memory.as_ref().map(|file| socket.send_file(file.as_fd()))
                    && cause.kind() != io::ErrorKind::BrokenPipe
                {
                    self.fail_join(cannot_share_memory(self.me, &cause));
                }
            }
            Purpose::Follow => {
                let input = self.connections.accept_follower(peer, socket);
                self.handle(input);
            }
            Purpose::Lead | Purpose::Ping if self.shared.is_gone(peer) => {
                socket.send_now(&Reply::GivenUp)
            }
            Purpose::Lead => {
                if let Some(input) = self.connections.accept_leader(peer, socket) {
                    self.handle(input);
                }
            }
            Purpose::Inquiry => {
                socket.send_now(&Reply::Waiting(inquiry::own_waits(self.watches.values())))
            }
            Purpose::Figures => {
                let own = census::own_figures(&self.shared, self.watches.values());
                tokio::spawn(census::answer(socket, own));
            }
            Purpose::Ping => socket.send_now(&Reply::Welcome),
        }
    }

    /// A member applies again if its connection was reset before it had the address table.
    fn answer_applicant(&self, socket: Socket, applicant: &Applicant) {
        let table = &self.shared.table;
        if table.peers.get(applicant.rank.0).is_none_or(|peer| !peer.is_from(applicant)) {
            return socket.send_now(&self.turn_away(applicant));
        }
        let reply = Reply::AddressTable(table.clone());
        let patience = table.peer_timeout;
        tokio::spawn(async move { timeout(patience, socket.send(&reply)).await });
    }

    /// A rank that has left this job may already be applying for the next on the same port.
    fn turn_away(&self, applicant: &Applicant) -> Reply {
        let Applicant { rank, machine, .. } = applicant;
        let same_process = self.processes.get(rank) == Some(&machine.process);
        if self.invitation.wait_list.is_open() && !same_process {
            return Reply::Refused(
                applicant.refusal_of_started_job(self.application.address.port()),
            );
        }
        if same_process || self.shared.is_gone(ProcessId(rank.0)) || self.shared.is_gone(self.me) {
            return Reply::Later;
        }
        let difference = self.application.check(applicant).err().map(Error::from);
        let difference = difference.map_or(String::new(), |text| format!("; {text}"));
        let reason = format!(
            "port {} is busy with a job that has already started: {rank} ({}) belongs to another \
             job, is left from an earlier try, or asks for a port that another live context \
             holds{difference}",
            self.application.address.port(),
            applicant.address
        );
        log_aside!(WARN, "refused a rank: {reason}");
        Reply::Refused(Refusal::Stranger(reason))
    }

    /// The node's first process makes its memory, and each other asks for it.
    fn share_memory(&mut self) -> JoinSet<Result<OwnedFd, Cause>> {
        let mut fetching = JoinSet::new();
        match self.shared.links.memory_maker() {
            Some(maker) if maker == self.me => {
                let file = self.shared.links.create_memory();
                self.attach(file.map_err(|cause| cannot_share_memory(maker, &cause)));
            }
            Some(maker) => _ = fetching.spawn(fetch_memory(self.dialler.clone(), maker)),
            None => {}
        }
        fetching
    }

    fn attach(&mut self, file: Result<OwnedFd, Cause>) {
        let links = &self.shared.links;
        let attach = |file| match links.attach(&file) {
            Ok(()) => Ok(file),
            Err(cause) => Err(cannot_share_memory(self.me, &cause)),
        };
        match (file.and_then(attach), links.memory_maker()) {
            (Ok(file), Some(maker)) => {
                log_aside!(
                    DEBUG,
                    "linked to this node through rank {}'s memory, with FIFOs of {} bytes",
                    maker.0,
                    links.fifo_bytes()
                );
                self.memory = (maker == self.me).then_some(file);
            }
            (Ok(_), None) => {}
            (Err(cause), _) => self.fail_join(cause),
        }
    }

    fn fail_join(&mut self, cause: Cause) {
        self.handle(Input::Propose(AbortRecord { context: ContextId::WORLD, from_call: 0, cause }));
    }
}

async fn fetch_memory(dialler: Dialler, maker: ProcessId) -> Result<OwnedFd, Cause> {
    let me = dialler.shared.links.me;
    let socket = match dialler.call_for_memory(maker).await {
        Dialled::Connected(socket, _) => socket,
        Dialled::Refused(reason) => {
            return Err(Cause::Unreachable { process: maker, from: me, reason });
        }
        _ => return Err(Cause::Broken { process: me, reason: OUT_OF_FILES.into() }),
    };
    socket.receive_file().await.map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
            Cause::Lost(maker, Loss::Closed)
        }
        _ => cannot_share_memory(me, &cause),
    })
}

fn cannot_share_memory(me: ProcessId, cause: &io::Error) -> Cause {
    Cause::Broken { process: me, reason: format!("it cannot share memory with its node: {cause}") }
}
