//! The control connections of a process: to its leader, and from its followers.
//!
//! One that ends is made again. Only a farewell, or a port that refuses, shows that a process has
//! ended. A follower calls its leader, unless NAT or a firewall is in the way, and then the leader calls.

use super::{
    dialling::{Dialled, Dialler},
    message::{Directive, Report},
    protocol::Input,
    spawned::Spawned,
};
use crate::{
    bootstrap::{Purpose, Reply},
    net::{Connection, Heard, Socket},
    observe::log_aside,
    topology::ProcessId,
};
use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};
use tokio::{sync::mpsc, time::sleep};

/// The port of a hidden process cannot be tried. If it closes its connection, and there is no new one
/// within this time and a few round trips, it is taken to have ended.
const HIDDEN_GRACE: Duration = Duration::from_millis(500);

/// The number tells a connection from earlier ones with the same process.
pub(super) enum Event {
    FromLeader(ProcessId, u64, Heard<Directive>),
    FromFollower(ProcessId, u64, Heard<Report>),
    LeaderDialled(ProcessId, Dialled),
    FollowerDialled(ProcessId, Dialled),
    GraceEnded(ProcessId, u64),
}

#[derive(Default)]
struct Contact {
    connection: Option<Connection>,
    /// Of the latest connection.
    number: u64,
    has_had_farewell: bool,
    call: Option<Spawned>,
    grace: Option<Spawned>,
}

pub(super) struct Connections {
    dialler: Dialler,
    events: mpsc::Sender<Event>,
    leader: ProcessId,
    /// With the leader and the followers. The leader comes before this process, and they come after it.
    contacts: HashMap<ProcessId, Contact>,
    opened: u64,
    /// Once this process is leaving, those that have yet to hear so.
    untold: Option<HashSet<ProcessId>>,
}

impl Connections {
    pub fn new(dialler: Dialler, events: mpsc::Sender<Event>) -> Self {
        let leader = dialler.shared.links.me;
        Self { dialler, events, leader, contacts: HashMap::new(), opened: 0, untold: None }
    }

    pub fn follow(&mut self, leader: ProcessId) {
        log_aside!(DEBUG, "following rank {}, the lowest not known to be gone", leader.0);
        self.dismiss(self.leader);
        self.leader = leader;
        self.call_leader();
    }

    pub fn call_leader(&mut self) {
        let leader = self.leader;
        if leader != self.dialler.shared.links.me && self.dialler.reaches(leader) {
            self.call(leader, Purpose::Follow, Event::LeaderDialled);
        }
    }

    pub fn probe(&mut self, follower: ProcessId) {
        if !self.dialler.is_reached_by(follower) {
            self.call(follower, Purpose::Lead, Event::FollowerDialled);
        } else if self.dialler.reaches(follower) {
            self.call(follower, Purpose::Ping, Event::FollowerDialled);
        }
    }

    pub fn dismiss(&mut self, process: ProcessId) {
        self.contacts.remove(&process);
        if let Some(untold) = &mut self.untold {
            untold.remove(&process);
        }
    }

    pub fn report(&mut self, report: &Report) {
        if let Some(connection) = self.connection(self.leader) {
            connection.send(report);
        }
    }

    pub fn direct(&mut self, to: ProcessId, directive: &Directive) {
        if let Some(connection) = self.connection(to) {
            connection.send(directive);
        }
    }

    pub fn flush(&mut self) {
        let connections = self.contacts.values_mut().flat_map(|contact| &mut contact.connection);
        connections.for_each(Connection::flush);
    }

    pub fn accept_follower(&mut self, follower: ProcessId, socket: Socket) -> Input {
        socket.send_now(&Reply::Welcome);
        self.open(follower, socket, Event::FromFollower);
        Input::Followed(follower)
    }

    /// This process may not have noticed yet that the caller is its leader.
    pub fn accept_leader(&mut self, leader: ProcessId, socket: Socket) -> Option<Input> {
        if leader != self.leader {
            socket.send_now(&Reply::Busy);
            return None;
        }
        socket.send_now(&Reply::Welcome);
        self.open(leader, socket, Event::FromLeader);
        Some(Input::Following(leader))
    }

    pub fn handle(&mut self, event: Event) -> Option<Input> {
        match event {
            Event::FromLeader(leader, number, heard) => match self.hear(leader, number, heard)? {
                Heard::Message(directive) => Some(Input::Directive(leader, directive)),
                Heard::Farewell => Some(Input::LeaderEnded(leader)),
                Heard::Closed | Heard::Broken => {
                    self.call_leader();
                    None
                }
            },
            Event::FromFollower(from, number, heard) => match self.hear(from, number, heard)? {
                Heard::Message(report) => Some(Input::Report(from, report)),
                Heard::Farewell => Some(Input::FollowerEnded(from)),
                Heard::Closed | Heard::Broken => Some(Input::Disconnected(from)),
            },
            Event::LeaderDialled(leader, dialled) => {
                self.contacts.get_mut(&leader)?.call = None;
                match dialled {
                    Dialled::Connected(socket, _) => {
                        self.open(leader, socket, Event::FromLeader);
                        Some(Input::Following(leader))
                    }
                    Dialled::Refused(_) => Some(Input::LeaderEnded(leader)),
                    _ => None,
                }
            }
            Event::FollowerDialled(follower, dialled) => {
                self.contacts.get_mut(&follower)?.call = None;
                match dialled {
                    Dialled::Connected(socket, Purpose::Lead) => {
                        self.open(follower, socket, Event::FromFollower);
                        Some(Input::Followed(follower))
                    }
                    Dialled::Refused(_) => Some(Input::FollowerEnded(follower)),
                    Dialled::GivenUp => Some(Input::FollowerVanished(follower)),
                    _ => None,
                }
            }
            Event::GraceEnded(process, number) => {
                self.contacts.get(&process).filter(|contact| contact.number == number)?;
                Some(if process == self.leader {
                    Input::LeaderVanished(process)
                } else {
                    Input::FollowerVanished(process)
                })
            }
        }
    }

    /// Says farewell on every connection that has not had one. Returns true once all have heard it.
    pub fn say_farewell(&mut self) -> bool {
        let untold = self.untold.get_or_insert_with(|| {
            let is_in_touch =
                |process: &ProcessId| *process == self.leader || self.contacts[process].number > 0;
            self.contacts.keys().copied().filter(is_in_touch).collect()
        });
        for process in &*untold {
            if let Some(Contact { connection: Some(connection), has_had_farewell, .. }) =
                self.contacts.get_mut(process)
                && !std::mem::replace(has_had_farewell, true)
            {
                connection.send_farewell();
            }
        }
        untold.is_empty()
    }

    /// Returns what was heard, unless it needs no further action.
    fn hear<M>(&mut self, process: ProcessId, number: u64, heard: Heard<M>) -> Option<Heard<M>> {
        let contact = self.contacts.get_mut(&process).filter(|contact| contact.number == number)?;
        match heard {
            Heard::Message(_) => return Some(heard),
            Heard::Closed if contact.has_had_farewell => {
                self.dismiss(process);
                return None;
            }
            Heard::Closed if !self.dialler.reaches(process) => {
                let grace = HIDDEN_GRACE + 8 * self.dialler.round_trip();
                contact.grace = Some(Spawned::spawn(&self.events, async move {
                    sleep(grace).await;
                    Event::GraceEnded(process, number)
                }));
            }
            _ => {}
        }
        contact.connection = None;
        Some(heard)
    }

    fn connection(&mut self, process: ProcessId) -> Option<&mut Connection> {
        self.contacts.get_mut(&process)?.connection.as_mut()
    }

    fn call(&mut self, peer: ProcessId, purpose: Purpose, event: fn(ProcessId, Dialled) -> Event) {
        let dialler = self.dialler.clone();
        let call = async move { event(peer, dialler.call_for(peer, purpose).await) };
        let contact = self.contacts.entry(peer).or_default();
        contact.call.get_or_insert_with(|| Spawned::spawn(&self.events, call));
    }

    fn open<M: serde::de::DeserializeOwned + Send + 'static>(
        &mut self,
        process: ProcessId,
        socket: Socket,
        event: fn(ProcessId, u64, Heard<M>) -> Event,
    ) {
        self.opened += 1;
        let number = self.opened;
        let event = move |heard| event(process, number, heard);
        let connection = Some(Connection::open(socket, self.events.clone(), event));
        let earlier =
            self.contacts.insert(process, Contact { connection, number, ..Contact::default() });
        if earlier.is_some_and(|earlier| earlier.number > 0) {
            log_aside!(INFO, "made a new control connection with rank {}", process.0);
        }
    }
}
