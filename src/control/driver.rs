//! Runs the protocol over real sockets and a real clock, and connects the contexts' links.

use super::{
    connection::Connection,
    diagnosis::absentees,
    dialling::{Dialled, dial, exits_soon, has_exited},
    handshake::Token,
    job::{Role, Shared},
    message::{Applicant, Cause, ContextId, Hello, Purpose, Refusal, Reply, Status, Verdict},
    protocol::{Calls, Input, Output, Protocol, TICK},
    rendezvous::Formed,
    socket::{Socket, encode},
    watch::Watch,
};
use crate::{error::Error, topology::Rank, transport::Direction};
use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
        mpsc::Sender,
    },
    time::Duration,
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

/// From this rank's contexts.
pub(super) enum Command {
    Open(Arc<Watch>),
    Close(ContextId),
    /// Closes every context, and then drops the sender.
    Leave(Sender<()>),
    Connect(Purpose, Rank),
    Propose(Verdict),
    /// Logs who is missing from this call, which has waited so long.
    Inquire(ContextId, u64, Duration),
    FindExited(Vec<Rank>, Sender<Rank>),
}

enum Event {
    Command(Command),
    Arrival(Socket, Hello),
    Input(Input),
    Dialled(Purpose, Rank, Dialled),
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
    me: Applicant,
    processes: HashMap<Rank, u64>,
    protocol: Protocol,
    watches: HashMap<ContextId, Arc<Watch>>,
    hub: (Rank, Connection),
    followers: HashMap<Rank, Connection>,
    pinged: HashSet<Rank>,
    events: mpsc::Sender<Event>,
}

/// Serves the job until `commands` closes.
pub(super) async fn drive(
    Formed { me, processes, mut arrivals, early, .. }: Formed,
    shared: Arc<Shared>,
    token: Token,
    mut commands: mpsc::UnboundedReceiver<Command>,
) {
    let (sender, mut events) = mpsc::channel(64);
    let watches = HashMap::new();
    let protocol = Protocol::new(me.rank, me.world_size, shared.roster.peer_timeout, &watches);
    let (hub, followers) = ((Rank(0), Connection::default()), HashMap::new());
    let mut driver = Driver {
        shared,
        token,
        me,
        processes,
        protocol,
        watches,
        hub,
        followers,
        pinged: HashSet::new(),
        events: sender,
    };
    driver.carry_out();
    early.into_iter().for_each(|(socket, hello)| driver.greet(socket, hello));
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
        (0..due.min(ticks)).for_each(|_| driver.tick());
        if due > 0 {
            driver.shared.flush_trace();
        }
        last_tick += TICK * due;
        match event {
            Some(Event::Command(command)) => driver.obey(command),
            Some(Event::Arrival(socket, hello)) => driver.greet(socket, hello),
            Some(Event::Input(input)) => driver.handle(input),
            Some(Event::Dialled(purpose, peer, result)) => driver.dialled(purpose, peer, result),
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
        self.followers.values_mut().chain([&mut self.hub.1]).for_each(Connection::flush);
        let suspects: Vec<_> = self
            .watches
            .values()
            .flat_map(|watch| watch.state().suspects.drain(..).collect::<Vec<_>>())
            .collect();
        for peer in suspects {
            let seats = &self.shared.roster.seats;
            if seats[peer.0].address.ip() != seats[self.me.rank.0].address.ip()
                && self.pinged.insert(peer)
            {
                self.dial(Purpose::Ping, peer);
            }
        }
        self.handle(Input::Tick);
    }

    fn watch(&self, context: ContextId, tell: impl FnOnce(&Watch)) {
        if let Some(watch) = self.watches.get(&context) {
            tell(watch);
        }
    }

    fn carry_out(&mut self) {
        while let Some(output) = self.protocol.next_output() {
            match output {
                Output::Follow(hub) => {
                    self.hub = (hub, Connection::default());
                    if hub != self.me.rank {
                        self.dial(Purpose::Follow, hub);
                    }
                }
                Output::Report(report) => self.hub.1.send(&report),
                Output::Order(to, order) => {
                    self.followers.get_mut(&to).into_iter().for_each(|f| f.send(&order))
                }
                Output::Dismiss(rank) => drop(self.followers.remove(&rank)),
                Output::Probe(rank) => self.probe(rank),
                Output::Failed(verdict) => {
                    self.watch(verdict.context, |watch| watch.fail(&verdict))
                }
                Output::Departed { context, rank, from_call, loss } => {
                    self.watch(context, |watch| watch.depart(rank, from_call, loss));
                }
                Output::Gone(rank) => {
                    self.shared.mark_gone(rank);
                    self.watches.values().for_each(|watch| watch.notify());
                }
                Output::Roll(roll) => self.watch(roll.context, |watch| {
                    let call = watch.status().slept_in.filter(|call| call.number == roll.from_call);
                    if let (Some(call), Cause::Stalled { present, waited }) = (call, &roll.cause) {
                        let (_, who) = absentees(present, &watch.members, &self.shared.roster);
                        tracing::warn!("{} has waited {waited:.0?}: {who}", call.title());
                    }
                }),
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Open(watch) => {
                self.watches.insert(watch.context, watch.clone());
                // A link may have come between the context's first look for it and now.
                Self::announce(&watch);
                self.handle(Input::Open(watch.context, watch.members.clone()));
            }
            Command::Close(context) => {
                self.handle(Input::Close(context));
                self.watches.remove(&context);
                self.shared.links().retain(|link, _| link.0 != context);
            }
            Command::Leave(_done) => {
                let open: Vec<_> = self.watches.keys().copied().collect();
                open.into_iter().for_each(|context| self.handle(Input::Close(context)));
            }
            Command::Connect(purpose, peer) => self.dial(purpose, peer),
            Command::Propose(verdict) => self.handle(Input::Propose(verdict)),
            Command::Inquire(context, from_call, waited) => {
                let cause = Cause::Stalled { present: vec![self.me.rank], waited };
                self.handle(Input::Inquire(Verdict { context, from_call, cause }));
            }
            Command::FindExited(ranks, answer) => {
                for rank in ranks {
                    let (address, answer) =
                        (self.shared.roster.seats[rank.0].address, answer.clone());
                    tokio::spawn(
                        async move { exits_soon(address).await.then(|| answer.send(rank)) },
                    );
                }
            }
        }
    }

    /// A new socket has room for a reply, so it is written without waiting.
    fn greet(&mut self, socket: Socket, hello: Hello) {
        let mut reply = Vec::new();
        let member = match hello {
            Hello::Member { job, rank, purpose } => {
                let known = job == self.shared.roster.job && rank.0 < self.me.world_size;
                if known && rank != self.me.rank { Ok((rank, purpose)) } else { Err(Reply::Later) }
            }
            Hello::Join(applicant) => Err(self.turn_away(&applicant)),
        };
        encode(member.as_ref().err().unwrap_or(&Reply::Welcome), &mut reply);
        let _ = socket.write_now(&reply);
        match member {
            Ok((rank, Purpose::Link(context))) => self.deliver(context, rank, Role::Frames, socket),
            Ok((rank, Purpose::Mail(context))) => {
                self.deliver(context, rank, Role::Mail(Direction::Incoming), socket)
            }
            Ok((rank, Purpose::Follow)) => {
                let input = move |report: Option<_>| {
                    report.map_or(Input::FollowerClosed(rank), |r| Input::Report(rank, r))
                };
                let mut follower = Connection::default();
                follower
                    .open(socket, self.events.clone(), move |report| Event::Input(input(report)));
                self.followers.insert(rank, follower);
                self.handle(Input::Followed(rank));
            }
            Ok((_, Purpose::Ping)) | Err(_) => {}
        }
    }

    /// A rank that has left this job may already be applying for the next on the same port.
    fn turn_away(&self, applicant: &Applicant) -> Reply {
        let Applicant { rank, machine, .. } = applicant;
        let same_process = self.processes.get(rank) == Some(&machine.process);
        if same_process || self.shared.is_gone(*rank) || self.shared.is_gone(self.me.rank) {
            return Reply::Later;
        }
        let difference = self.me.check(applicant).err().map(Error::from);
        let difference = difference.map_or(String::new(), |text| format!("; {text}"));
        let reason = format!(
            "port {} is busy with a job that has already started: {rank} ({}) belongs to another \
             job, is left from an earlier try, or asks for a port that another live context \
             holds{difference}",
            self.me.address.port(),
            applicant.address
        );
        tracing::warn!("refused a rank: {reason}");
        Reply::Refused(Refusal::Stranger(reason))
    }

    /// A context may not be open yet. A link to one that has closed is dropped, which tells its peer.
    fn deliver(&self, context: ContextId, peer: Rank, role: Role, socket: Socket) {
        if !self.protocol.has_left(context) {
            self.shared.links().insert((context, peer, role), socket.into_descriptor());
        }
        self.watch(context, Self::announce);
    }

    fn announce(watch: &Watch) {
        watch.has_mail.store(true, Release);
        watch.notify();
    }

    fn dial(&self, purpose: Purpose, peer: Rank) {
        let (shared, token, events, me) =
            (self.shared.clone(), self.token.clone(), self.events.clone(), self.me.rank);
        tokio::spawn(async move {
            let outcome = dial(&token, &shared.roster, me, peer, purpose).await;
            let _ = events.send(Event::Dialled(purpose, peer, outcome)).await;
        });
    }

    fn dialled(&mut self, purpose: Purpose, peer: Rank, outcome: Dialled) {
        match (purpose, outcome) {
            (Purpose::Follow, Dialled::Connected(socket)) if peer == self.hub.0 => {
                let input = move |order: Option<_>| {
                    order.map_or(Input::HubClosed(peer), |o| Input::Order(peer, o))
                };
                self.hub
                    .1
                    .open(socket, self.events.clone(), move |order| Event::Input(input(order)));
            }
            (Purpose::Follow, Dialled::Refused(_)) => self.handle(Input::HubClosed(peer)),
            // The protocol counts a hub's silence by itself.
            (Purpose::Follow, _) => {}
            (_, Dialled::Silent) => self.handle(Input::Accuse(peer)),
            (Purpose::Ping, _) => drop(self.pinged.remove(&peer)),
            (Purpose::Link(context), Dialled::Connected(socket)) => {
                self.deliver(context, peer, Role::Frames, socket)
            }
            (Purpose::Mail(context), Dialled::Connected(socket)) => {
                self.deliver(context, peer, Role::Mail(Direction::Outgoing), socket);
            }
            (Purpose::Link(context) | Purpose::Mail(context), Dialled::Refused(reason)) => {
                let cause = Cause::Unreachable { rank: peer, from: self.me.rank, reason };
                self.fail(context, cause);
            }
            (Purpose::Link(context) | Purpose::Mail(context), Dialled::Exhausted) => {
                let reason = "it has too many open files: raise `ulimit -n`".into();
                self.fail(context, Cause::Broken { rank: self.me.rank, reason });
            }
        }
    }

    fn fail(&mut self, context: ContextId, cause: Cause) {
        if let Some(from_call) =
            self.watches.get(&context).map(|watch| watch.finished.load(Relaxed))
        {
            self.handle(Input::Propose(Verdict { context, from_call, cause }));
        }
    }

    fn probe(&self, rank: Rank) {
        let (address, events) = (self.shared.roster.seats[rank.0].address, self.events.clone());
        tokio::spawn(async move {
            if has_exited(address).await {
                let _ = events.send(Event::Input(Input::FollowerClosed(rank))).await;
            }
        });
    }
}

#[cfg(test)]
#[path = "driver_tests.rs"]
mod tests;
