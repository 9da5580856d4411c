//! Runs the protocol over real sockets and a real clock, and makes the links that carry data.

use super::{
    command::Command,
    diagnosis::absentees,
    dialling::{Dialled, dial, exits_soon, has_exited},
    flows::Flows,
    inquiry,
    message::{AbortRecord, Cause, Loss, Status},
    protocol::{Calls, Input, Output, Protocol, TICK},
    shared::Shared,
    watch::{Departure, Watch},
};
use crate::{
    bootstrap::{Applicant, Formed, Hello, Purpose, Refusal, Reply},
    error::Error,
    net::{Connection, LinkError, Socket, Token, encode},
    observe::log_aside,
    topology::{ContextId, ProcessId, Rank},
};
use std::{
    collections::{HashMap, HashSet},
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

const OUT_OF_FILES: &str = "it has too many open files: raise `ulimit -n`";

enum Event {
    Command(Command),
    Arrival(Socket, Hello),
    Input(Input),
    Dialled(Purpose, ProcessId, Dialled),
    /// What has come from the process that makes the node's memory.
    Memory(ProcessId, io::Result<OwnedFd>),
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
    token: Token,
    flows: Flows,
    me: ProcessId,
    /// What this process joined with.
    application: Applicant,
    /// Tells the processes that joined from later ones with their ranks. Only rank 0 knows them.
    processes: HashMap<Rank, u64>,
    protocol: Protocol,
    watches: HashMap<ContextId, Arc<Watch>>,
    leader: ProcessId,
    to_leader: Connection,
    followers: HashMap<ProcessId, Connection>,
    pinged: HashSet<ProcessId>,
    /// The processes that have said that they are calling this one.
    crossed: HashSet<ProcessId>,
    /// The node's shared memory, if this process has made it.
    memory: Option<OwnedFd>,
    events: mpsc::Sender<Event>,
}

/// Serves the job until `commands` closes.
pub(super) async fn drive(
    Formed { me: application, processes, mut arrivals, early, .. }: Formed,
    shared: Arc<Shared>,
    token: Token,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let (sender, mut events) = mpsc::channel(64);
    let me = shared.links.me;
    let watches = HashMap::new();
    let mut driver = Driver {
        protocol: Protocol::new(me, shared.table.peers.len(), shared.table.peer_timeout, &watches),
        flows: Flows::new(shared.clone(), token.clone()),
        shared,
        token,
        me,
        application,
        processes,
        watches,
        leader: ProcessId(0),
        to_leader: Connection::default(),
        followers: HashMap::new(),
        pinged: HashSet::new(),
        crossed: HashSet::new(),
        memory: None,
        events: sender,
    };
    driver.carry_out();
    driver.share_memory();
    for (socket, hello) in early {
        driver.greet(socket, hello);
    }
    let mut last_tick = Instant::now();
    loop {
        let ticks = driver.protocol.ticks_to_spare();
        let event = tokio::select! {
            command = commands.recv() => match command {
                None => return,
                Some(command) => Some(Event::Command(command)),
            },
            Some(event) = events.recv() => Some(event),
            Some((socket, hello)) = arrivals.recv() => Some(Event::Arrival(socket, hello)),
            () = sleep_until(last_tick + TICK * ticks) => None,
        };
        // Ticks beyond those planned were lost to a suspension, and are not made up for.
        let due = last_tick.elapsed().div_duration_f64(TICK) as u32;
        for _ in 0..due.min(ticks) {
            driver.tick();
        }
        last_tick += TICK * due;
        match event {
            Some(Event::Command(command)) => driver.obey(command),
            Some(Event::Arrival(socket, hello)) => driver.greet(socket, hello),
            Some(Event::Input(input)) => driver.handle(input),
            Some(Event::Dialled(purpose, peer, result)) => driver.dialled(purpose, peer, result),
            Some(Event::Memory(maker, file)) => driver.attach(maker, file),
            None => {}
        }
    }
}

impl Driver {
    fn handle(&mut self, input: Input) {
        self.protocol.handle(input, &self.watches);
        self.carry_out();
    }

    fn tick(&mut self) {
        self.followers.values_mut().chain([&mut self.to_leader]).for_each(Connection::flush);
        let mut suspects = Vec::new();
        for watch in self.watches.values() {
            suspects.append(&mut watch.state().suspects);
        }
        for peer in suspects {
            let ip = |process: ProcessId| self.shared.table.peers[process.0].address.ip();
            if ip(peer) != ip(self.me) && self.pinged.insert(peer) {
                self.dial(Purpose::Ping, peer);
            }
        }
        self.handle(Input::Tick);
    }

    fn tell_context(&self, context: ContextId, tell: impl FnOnce(&Watch)) {
        if let Some(watch) = self.watches.get(&context) {
            tell(watch);
            self.shared.announce_news();
        }
    }

    fn carry_out(&mut self) {
        while let Some(output) = self.protocol.next_output() {
            match output {
                Output::Follow(leader) => {
                    log_aside!(
                        DEBUG,
                        "following rank {}, the lowest not known to be gone",
                        leader.0
                    );
                    self.leader = leader;
                    self.to_leader = Connection::default();
                    if leader != self.me {
                        self.dial(Purpose::Follow, leader);
                    }
                }
                Output::Report(report) => self.to_leader.send(&report),
                Output::Directive(to, directive) => {
                    if let Some(follower) = self.followers.get_mut(&to) {
                        follower.send(&directive);
                    }
                }
                Output::Dismiss(process) => drop(self.followers.remove(&process)),
                Output::Probe(process) => self.probe(process),
                Output::Failed(record) => {
                    self.tell_context(record.context, |watch| watch.fail(&record))
                }
                Output::Departed { context, process, from_call, loss, frames } => {
                    let departure = Departure { loss, frames };
                    self.tell_context(context, |watch| watch.depart(process, from_call, departure));
                }
                Output::Gone(process) => {
                    self.shared.mark_gone(process);
                    self.give_up_call_from(process);
                    self.shared.announce_news();
                }
                Output::Roll(roll) => self.warn_of_call(&roll),
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Open(watch) => {
                self.watches.insert(watch.context, watch.clone());
                self.handle(Input::Open(watch.context, watch.members.clone()));
            }
            Command::Close(context) => {
                self.leave(context);
                self.watches.remove(&context);
            }
            Command::Leave(_done) => {
                for context in self.watches.keys().copied().collect::<Vec<_>>() {
                    self.leave(context);
                }
            }
            Command::Connect(peer) => self.dial(Purpose::Link, peer),
            Command::Flows(peer, news) => self.flows.hear(peer, news),
            Command::Propose(record) => self.handle(Input::Propose(record)),
            Command::WarnOfCall(context, from_call, waited) => {
                let cause = Cause::stalled(self.me, waited);
                self.handle(Input::Inquire(AbortRecord { context, from_call, cause }));
            }
            Command::WarnOfMessage(context, warning, peer) => {
                self.warn(context, warning, peer.into_iter().collect());
            }
            Command::FindExited(processes, answer) => {
                for process in processes {
                    let address = self.shared.table.peers[process.0].address;
                    let answer = answer.clone();
                    tokio::spawn(
                        async move { exits_soon(address).await.then(|| answer.send(process)) },
                    );
                }
            }
        }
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
            let shared = self.shared.clone();
            let token = self.token.clone();
            tokio::spawn(inquiry::warn(shared, token, watch.members.clone(), warning, awaited));
        }
    }

    fn greet(&mut self, socket: Socket, hello: Hello) {
        // A new socket has room for a reply, so it is written without waiting.
        let reply = |reply: Reply| {
            let mut bytes = Vec::new();
            encode(&reply, &mut bytes);
            let _ = socket.write_now(&bytes);
        };
        let (job, peer, purpose) = match hello {
            Hello::Member { job, process, purpose } => (job, process, purpose),
            Hello::Join(applicant) => return reply(self.turn_away(&applicant)),
        };
        let table = &self.shared.table;
        if job != table.job || peer.0 >= table.peers.len() || peer == self.me {
            return reply(Reply::Later);
        }
        match purpose {
            Purpose::Link if !self.shared.links.accepts(peer) => reply(Reply::Crossed),
            Purpose::Link => {
                reply(Reply::Welcome);
                self.connected(peer, socket);
            }
            Purpose::Flow => self.flows.accept(peer, socket),
            Purpose::Memory => {
                reply(Reply::Welcome);
                // Without memory, this process has already failed the join for everyone.
                if let Some(Err(cause)) =
                    self.memory.as_ref().map(|file| socket.send_file(file.as_fd()))
                    && cause.kind() != io::ErrorKind::BrokenPipe
                {
                    self.cannot_share_memory(&cause);
                }
            }
            Purpose::Follow => {
                reply(Reply::Welcome);
                let event = move |report| match report {
                    Some(report) => Event::Input(Input::Report(peer, report)),
                    None => Event::Input(Input::FollowerClosed(peer)),
                };
                let mut follower = Connection::default();
                follower.open(socket, self.events.clone(), event);
                self.followers.insert(peer, follower);
                self.handle(Input::Followed(peer));
            }
            Purpose::Inquiry => reply(Reply::Waiting(inquiry::own_waits(self.watches.values()))),
            Purpose::Ping => reply(Reply::Welcome),
        }
    }

    /// A rank that has left this job may already be applying for the next on the same port.
    fn turn_away(&self, applicant: &Applicant) -> Reply {
        let Applicant { rank, machine, .. } = applicant;
        let same_process = self.processes.get(rank) == Some(&machine.process);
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

    fn dial(&self, purpose: Purpose, peer: ProcessId) {
        let shared = self.shared.clone();
        let token = self.token.clone();
        let events = self.events.clone();
        tokio::spawn(async move {
            let outcome = dial(&token, &shared.table, shared.links.me, peer, purpose).await;
            let _ = events.send(Event::Dialled(purpose, peer, outcome)).await;
        });
    }

    fn dialled(&mut self, purpose: Purpose, peer: ProcessId, outcome: Dialled) {
        let links = &self.shared.links;
        match (purpose, outcome) {
            (Purpose::Follow, Dialled::Connected(socket)) if peer == self.leader => {
                let event = move |directive| match directive {
                    Some(directive) => Event::Input(Input::Directive(peer, directive)),
                    None => Event::Input(Input::LeaderClosed(peer)),
                };
                self.to_leader.open(socket, self.events.clone(), event);
            }
            (Purpose::Follow, Dialled::Refused(_)) => self.handle(Input::LeaderClosed(peer)),
            // The protocol counts a leader's silence by itself.
            (Purpose::Follow, _) => {}
            (Purpose::Flow, _) => unreachable!("`Flows` waits for its own calls"),
            (Purpose::Link, _) if links.is_connected(peer) => {}
            (_, Dialled::Silent) => self.handle(Input::Accuse(peer)),
            (Purpose::Ping | Purpose::Inquiry, _) => drop(self.pinged.remove(&peer)),
            (_, Dialled::Crossed) => {
                self.crossed.insert(peer);
                self.give_up_call_from(peer);
            }
            (Purpose::Link, Dialled::Connected(socket)) => self.connected(peer, socket),
            (Purpose::Link, Dialled::Refused(reason)) => {
                links.connected(peer, Err(LinkError::Unreachable(reason.into())));
            }
            (Purpose::Link, Dialled::Exhausted) => {
                links.connected(peer, Err(LinkError::Local(OUT_OF_FILES.into())));
            }
            (Purpose::Memory, Dialled::Connected(socket)) => {
                let events = self.events.clone();
                tokio::spawn(async move {
                    let _ = events.send(Event::Memory(peer, socket.receive_file().await)).await;
                });
            }
            (Purpose::Memory, Dialled::Refused(reason)) => {
                self.fail_join(Cause::Unreachable { process: peer, from: self.me, reason });
            }
            (Purpose::Memory, Dialled::Exhausted) => {
                self.fail_join(Cause::Broken { process: self.me, reason: OUT_OF_FILES.into() });
            }
        }
    }

    fn connected(&self, peer: ProcessId, socket: Socket) {
        let address = self.shared.table.peers[peer.0].address;
        log_aside!(DEBUG, "linked to rank {} ({address}) over TCP: they share no memory", peer.0);
        self.shared.links.connected(peer, Ok((socket.into_descriptor(), self.flows.path_to(peer))));
    }

    /// A process that is gone will never make the link that it has promised.
    fn give_up_call_from(&self, peer: ProcessId) {
        if self.crossed.contains(&peer) && self.shared.is_gone(peer) {
            self.shared.links.connected(peer, Err(LinkError::Closed));
        }
    }

    /// The node's first process makes its memory, and each other asks for it.
    fn share_memory(&mut self) {
        match self.shared.links.memory_maker() {
            Some(maker) if maker == self.me => {
                self.attach(maker, self.shared.links.create_memory())
            }
            Some(maker) => self.dial(Purpose::Memory, maker),
            None => {}
        }
    }

    fn attach(&mut self, maker: ProcessId, file: io::Result<OwnedFd>) {
        match file.and_then(|file| self.shared.links.attach(&file).map(|()| file)) {
            Ok(file) => {
                let bytes = self.shared.links.fifo_bytes();
                log_aside!(
                    DEBUG,
                    "linked to this node through rank {}'s memory, with FIFOs of {bytes} bytes",
                    maker.0
                );
                self.memory = (maker == self.me).then_some(file);
            }
            Err(cause)
                if matches!(
                    cause.kind(),
                    io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset
                ) =>
            {
                self.fail_join(Cause::Lost(maker, Loss::Closed));
            }
            Err(cause) => self.cannot_share_memory(&cause),
        }
    }

    fn cannot_share_memory(&mut self, cause: &io::Error) {
        let reason = format!("it cannot share memory with its node: {cause}");
        self.fail_join(Cause::Broken { process: self.me, reason });
    }

    fn fail_join(&mut self, cause: Cause) {
        self.handle(Input::Propose(AbortRecord { context: ContextId::WORLD, from_call: 0, cause }));
    }

    fn probe(&self, process: ProcessId) {
        let address = self.shared.table.peers[process.0].address;
        let events = self.events.clone();
        tokio::spawn(async move {
            if has_exited(address).await {
                let _ = events.send(Event::Input(Input::FollowerClosed(process))).await;
            }
        });
    }
}
