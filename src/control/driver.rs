//! Runs the protocol over real sockets and a real clock, and connects the contexts' links.

use super::{
    handshake::{Failure, Token},
    job::Shared,
    message::{Applicant, Cause, ContextId, Fact, Hello, Purpose, Refusal, Reply, Status, Verdict},
    protocol::{Calls, Input, Output, Protocol, TICK},
    rendezvous::Formed,
    socket::{Socket, encode, unix_address},
    watch::Watch,
};
use crate::{error::Error, topology::Rank};
use serde::{Serialize, de::DeserializeOwned};
use std::{collections::HashMap, io, sync::Arc, time::Duration};
use tokio::{
    sync::mpsc,
    task::JoinHandle,
    time::{MissedTickBehavior, sleep, timeout},
};

/// From this rank's contexts.
pub(super) enum Command {
    Open(Arc<Watch>),
    Close(ContextId),
    Connect(ContextId, Rank),
    Propose(Verdict),
    Stop,
}

/// From the driver's own tasks.
enum Event {
    Input(Input),
    Dialled(Purpose, Rank, Result<Socket, Failure>),
}

/// A control connection. Writes never wait: what does not fit goes at a later tick.
#[derive(Default)]
struct Connection {
    open: Option<(Arc<Socket>, JoinHandle<()>)>,
    unsent: Vec<u8>,
}

impl Connection {
    fn send(&mut self, message: &impl Serialize) {
        encode(message, &mut self.unsent);
        self.flush();
    }

    /// A broken connection is left for its reader to report, after what the peer had sent.
    fn flush(&mut self) {
        if let Some((socket, _)) = self.open.as_ref().filter(|_| !self.unsent.is_empty()) {
            self.unsent.drain(..socket.write_now(&self.unsent).unwrap_or(0));
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.open.iter().for_each(|(_, reader)| reader.abort());
    }
}

impl Calls for HashMap<ContextId, Arc<Watch>> {
    fn status(&self, context: ContextId) -> Status {
        self.get(&context).map(|watch| watch.status()).unwrap_or_default()
    }

    fn has_slept(&self, context: ContextId) -> bool {
        self.get(&context).is_some_and(|watch| watch.has_slept())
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
    events: mpsc::Sender<Event>,
}

/// Serves the job until told to stop.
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
    let mut driver =
        Driver { shared, token, me, processes, protocol, watches, hub, followers, events: sender };
    let mut clock = tokio::time::interval_at(tokio::time::Instant::now() + TICK, TICK);
    clock.set_missed_tick_behavior(MissedTickBehavior::Skip);
    driver.carry_out();
    early.into_iter().for_each(|(socket, hello)| driver.greet(socket, hello));
    loop {
        tokio::select! {
            command = commands.recv() => match command {
                Some(Command::Stop) | None => return,
                Some(command) => driver.obey(command),
            },
            Some(event) = events.recv() => match event {
                Event::Input(input) => driver.handle(input),
                Event::Dialled(purpose, peer, result) => driver.dialled(purpose, peer, result),
            },
            Some((socket, hello)) = arrivals.recv() => driver.greet(socket, hello),
            _ = clock.tick() => {
                driver.followers.values_mut().chain([&mut driver.hub.1]).for_each(Connection::flush);
                driver.handle(Input::Tick);
            }
        }
    }
}

impl Driver {
    fn handle(&mut self, input: Input) {
        self.protocol.handle(input, &self.watches);
        self.carry_out();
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
                Output::Learn(Fact::Failed(verdict)) => {
                    self.watches
                        .get(&verdict.context)
                        .into_iter()
                        .for_each(|watch| watch.fail(&verdict));
                }
                Output::Learn(Fact::Gone(rank, _)) => {
                    self.shared.mark_gone(rank);
                    self.watches.values().for_each(|watch| watch.notify());
                }
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Open(watch) => {
                self.watches.insert(watch.context, watch.clone());
                // A link may have come between the context's first look for it and now.
                watch.notify();
                self.handle(Input::Open(watch.context, watch.members.clone()));
            }
            Command::Close(context) => {
                self.handle(Input::Close(context));
                self.watches.remove(&context);
                self.shared.links().retain(|link, _| link.0 != context);
            }
            Command::Connect(context, peer) => self.dial(Purpose::Link(context), peer),
            Command::Propose(verdict) => self.handle(Input::Propose(verdict)),
            Command::Stop => {}
        }
    }

    /// A new socket has room for a reply, so it is written without waiting.
    fn greet(&mut self, socket: Socket, hello: Hello) {
        let mut reply = Connection::default();
        let member = match hello {
            Hello::Member { job, rank, purpose } => {
                let known = job == self.shared.roster.job && rank.0 < self.me.world_size;
                if known && rank != self.me.rank { Ok((rank, purpose)) } else { Err(Reply::Later) }
            }
            Hello::Join(applicant) => Err(self.turn_away(&applicant)),
        };
        encode(member.as_ref().err().unwrap_or(&Reply::Welcome), &mut reply.unsent);
        let _ = socket.write_now(&reply.unsent);
        match member {
            Ok((rank, Purpose::Link(context))) => self.deliver(context, rank, socket),
            Ok((rank, Purpose::Follow)) => {
                let open = self.read(
                    socket,
                    move |report| Input::Report(rank, report),
                    Input::FollowerClosed(rank),
                );
                self.followers
                    .insert(rank, Connection { open: Some(open), unsent: Vec::with_capacity(256) });
                self.handle(Input::Followed(rank));
            }
            Err(_) => {}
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

    fn deliver(&self, context: ContextId, peer: Rank, socket: Socket) {
        self.shared.links().insert((context, peer), socket.into_fd());
        self.watches.get(&context).into_iter().for_each(|watch| watch.notify());
    }

    fn read<M: DeserializeOwned + Send + 'static>(
        &self,
        socket: Socket,
        input: impl Fn(M) -> Input + Send + 'static,
        closed: Input,
    ) -> (Arc<Socket>, JoinHandle<()>) {
        let (socket, events) = (Arc::new(socket), self.events.clone());
        let reader = socket.clone();
        let task = tokio::spawn(async move {
            let mut buffer = Vec::with_capacity(256);
            while let Ok(message) = reader.receive(&mut buffer).await {
                let _ = events.send(Event::Input(input(message))).await;
            }
            let _ = events.send(Event::Input(closed)).await;
        });
        (socket, task)
    }

    /// Every rank listens before it joins, so a refusal is final. Other failures are tried again.
    fn dial(&self, purpose: Purpose, peer: Rank) {
        let (roster, token, events) =
            (&self.shared.roster, self.token.clone(), self.events.clone());
        let (seat, own) = (roster.seats[peer.0].clone(), &roster.seats[self.me.rank.0]);
        let local = matches!(purpose, Purpose::Link(_)) && seat.memory_key() == own.memory_key();
        let hello = Hello::Member { job: roster.job, rank: self.me.rank, purpose };
        // Longer than a silent rank takes to be noticed, which is the better diagnosis.
        let patience = roster.peer_timeout + Duration::from_millis(1500);
        tokio::spawn(async move {
            let mut problem = io::Error::from(io::ErrorKind::TimedOut);
            let attempts = async {
                let address =
                    if local { unix_address(seat.unix_name)? } else { seat.address.into() };
                loop {
                    match token.ask(&address, &hello).await {
                        Ok((socket, Reply::Welcome)) => return Ok(socket),
                        Ok(_) => return Err(io::Error::other("another job holds its port").into()),
                        Err(Failure::Io(cause))
                            if cause.kind() != io::ErrorKind::ConnectionRefused =>
                        {
                            problem = cause
                        }
                        Err(failure) => return Err(failure),
                    }
                    sleep(Duration::from_millis(10)).await;
                }
            };
            let result = timeout(patience, attempts).await.unwrap_or_else(|_| Err(problem.into()));
            let _ = events.send(Event::Dialled(purpose, peer, result)).await;
        });
    }

    fn dialled(&mut self, purpose: Purpose, peer: Rank, result: Result<Socket, Failure>) {
        match (purpose, result) {
            (Purpose::Follow, Ok(socket)) if peer == self.hub.0 => {
                self.hub.1.open = Some(self.read(
                    socket,
                    move |order| Input::Order(peer, order),
                    Input::HubClosed(peer),
                ));
                self.hub.1.unsent.reserve(256);
                self.hub.1.flush();
            }
            (Purpose::Follow, _) => self.handle(Input::HubClosed(peer)),
            (Purpose::Link(context), Ok(socket)) => self.deliver(context, peer, socket),
            (Purpose::Link(context), Err(failure)) => {
                let cause = Cause::Unreachable {
                    rank: peer,
                    from: self.me.rank,
                    reason: failure.to_string(),
                };
                let from_call = self.watches.status(context).entered.saturating_sub(1);
                self.handle(Input::Propose(Verdict { context, from_call, cause }));
            }
        }
    }

    fn probe(&self, rank: Rank) {
        let (address, events) =
            (self.shared.roster.seats[rank.0].address.into(), self.events.clone());
        tokio::spawn(async move {
            let answer = timeout(Duration::from_secs(1), Socket::connect(&address)).await;
            if matches!(answer, Ok(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused)
            {
                let _ = events.send(Event::Input(Input::FollowerClosed(rank))).await;
            }
        });
    }
}

#[cfg(test)]
#[path = "driver_tests.rs"]
mod tests;
