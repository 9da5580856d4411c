//! Makes the links that carry data, keeps them alive, and gives a new connection to one that ails.
//!
//! Either end may call. One that gets no answer asks the other to, through the leader.

use super::{
    dialling::{Dialled, Dialler},
    flows::{FlowEvent, Flows},
    message::CallBack,
    outage::Outage,
    protocol::{Input, Periods},
    pumping::Pumping,
    spawned::Spawned,
};
use crate::{
    bootstrap::{Ailment, LinkRequest, Purpose, Reply},
    limits::{OUT_OF_FILES, spare_descriptor},
    net::{Hangups, LinkError, Socket},
    observe::log_aside,
    topology::ProcessId,
    transport::{FlowNews, Health, Links, SILENT_BEATS},
};
use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};
use tokio::sync::mpsc;

/// With so many more processes in a job, links beat once less often.
const PROCESSES_PER_BEAT: usize = 2048;

pub(super) enum Event {
    Dialled(ProcessId, Dialled),
    Flow(ProcessId, FlowEvent),
    Hangups(Vec<ProcessId>),
    PumpingDue,
}

#[derive(Default)]
struct LinkState {
    call: Option<Spawned>,
    /// What is wrong with the link, until a new connection has healed that.
    ailment: Option<Ailment>,
    /// Whether that is only the last ailment again, which has been reported.
    is_repeat: bool,
    outage: Outage,
    /// Why this end's call was refused, and whether the other end's was too.
    refusal: Option<String>,
    is_refused_there: bool,
    /// For how many beats in a row the link has worked, since this process began to leave.
    good_beats: u32,
}

pub(super) struct Linker {
    dialler: Dialler,
    links: Arc<Links>,
    flows: Flows,
    hangups: Arc<Hangups>,
    events: mpsc::Sender<Event>,
    arrivals: mpsc::Receiver<Event>,
    states: BTreeMap<ProcessId, LinkState>,
    /// Half of the highest generation that this process has proposed for any link.
    proposed: Arc<AtomicU64>,
    ticks: u32,
    beat_ticks: u32,
    timeout_beats: u32,
    pumping: Pumping,
    is_leaving: bool,
    /// For the protocol.
    pub inputs: VecDeque<Input>,
}

impl Linker {
    pub fn new(dialler: Dialler, hangups: Hangups) -> Self {
        let table = &dialler.shared.table;
        let periods = Periods::of(table.peer_timeout);
        let beat_ticks = periods.beat * (1 + table.peers.len() / PROCESSES_PER_BEAT) as u32;
        let (events, arrivals) = mpsc::channel(64);
        let hangups = Arc::new(hangups);
        Self {
            links: dialler.shared.links.clone(),
            flows: Flows::new(dialler.clone(), hangups.clone()),
            dialler,
            hangups,
            events,
            arrivals,
            states: BTreeMap::new(),
            proposed: Arc::default(),
            ticks: 0,
            beat_ticks,
            timeout_beats: periods.peer_timeout.div_ceil(beat_ticks).max(SILENT_BEATS),
            pumping: Pumping::new(),
            is_leaving: false,
            inputs: VecDeque::new(),
        }
    }

    pub async fn next_event(&mut self) -> Event {
        tokio::select! {
            Some(event) = self.arrivals.recv() => event,
            (peer, event) = self.flows.next_event() => Event::Flow(peer, event),
            peers = self.hangups.next() => Event::Hangups(peers),
            () = self.pumping.due(), if !self.pumping.is_empty() => Event::PumpingDue,
        }
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Dialled(peer, dialled) => self.dialled(peer, dialled),
            Event::Flow(peer, event) => {
                // A new generation asks for its flows afresh.
                if self.flows.handle(peer, event) && self.health(peer) == Some(Health::Well) {
                    self.call(peer, true);
                }
            }
            Event::Hangups(peers) => {
                for peer in peers {
                    self.links.drain(peer);
                    self.examine(peer);
                }
            }
            Event::PumpingDue => self.pump(),
        }
    }

    /// A call needs a link that does not exist yet.
    pub fn make_link(&mut self, peer: ProcessId) {
        self.states.entry(peer).or_default();
        self.examine(peer);
    }

    pub fn hear_flows(&mut self, peer: ProcessId, generation: u64, news: FlowNews) {
        self.flows.hear(peer, generation, news);
    }

    pub fn call_back(&mut self, peer: ProcessId, request: CallBack) {
        let is_member = peer.0 < self.links.process_count() && peer != self.links.me;
        if is_member && !self.is_severed(peer) && self.generation(peer) <= request.generation {
            self.states.entry(peer).or_default().is_refused_there = request.is_refused;
            if !self.give_up_if_refused(peer) {
                self.call(peer, true);
            }
        }
    }

    /// The process is gone. If it is this one, all its links end.
    pub fn sever(&mut self, process: ProcessId) {
        let is_concerned = |peer: &ProcessId| process == self.links.me || process == *peer;
        for peer in Vec::from_iter(self.states.keys().copied().filter(is_concerned)) {
            // A link's first call may have been answered just before the peer ended.
            if self.health(peer).is_some() || self.states[&peer].call.is_none() {
                self.end(peer, LinkError::Closed);
            }
        }
    }

    /// Answers a call for one of the purposes that concern links.
    pub fn accept(&mut self, peer: ProcessId, purpose: Purpose, socket: Socket) {
        match purpose {
            _ if self.is_severed(peer) => socket.send_now(&Reply::GivenUp),
            // The listener needs its last descriptor back, to answer the next caller.
            Purpose::Link(_) if self.generation(peer) == 0 && spare_descriptor().is_none() => {
                socket.send_now(&Reply::OutOfFiles);
                self.end(peer, LinkError::Local(OUT_OF_FILES.into()));
            }
            Purpose::Link(request) if request.generation > self.generation(peer) => {
                socket.send_now(&Reply::Welcome);
                self.connect(peer, socket, request);
            }
            Purpose::Flow { generation, card } => self.flows.accept(peer, generation, card, socket),
            Purpose::CardTest(card) if !self.flows.is_resting(peer, card) => {
                socket.send_now(&Reply::Welcome)
            }
            _ => socket.send_now(&Reply::Busy),
        }
    }

    pub fn tick(&mut self) {
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(self.beat_ticks) {
            let mut next = self.states.keys().next().copied();
            while let Some(peer) = next {
                self.beat(peer);
                next = self.states.range(ProcessId(peer.0 + 1)..).next().map(|(&peer, _)| peer);
            }
        }
    }

    /// Has every link tell its peer that this process is leaving.
    pub fn leave(&mut self) {
        self.is_leaving = true;
        for (&peer, state) in &mut self.states {
            state.good_beats = 0;
            if self.links.tend(peer, |link| link.leave()).is_some() {
                self.pumping.add(peer);
            }
        }
        self.pump();
    }

    /// Whether every peer has then read all that it was sent, or has shown that it never will.
    pub fn has_delivered(&self) -> bool {
        self.pumping.is_empty()
    }

    fn beat(&mut self, peer: ProcessId) {
        if self.links.tend(peer, |link| link.has_peer_left()) == Some(true) {
            self.links.drain(peer);
        }
        let has_worked = self.links.tend(peer, |link| link.beat()) == Some(true);
        let is_ended = self.health(peer) == Some(Health::Ended);
        let state = self.states.entry(peer).or_default();
        state.good_beats = if has_worked { state.good_beats.saturating_add(1) } else { 0 };
        if has_worked || is_ended {
            state.outage = Outage::default();
        } else {
            state.outage.count_beat();
        }
        if let Some(loss) = state.outage.verdict(self.links.me, self.timeout_beats) {
            self.inputs.push_back(Input::Accuse(peer, loss));
        }
        if state.call.is_some() && !is_ended {
            self.ask_for_call_back(peer);
        }
        self.examine(peer);
    }

    /// Gets the link a new connection if it needs one.
    fn examine(&mut self, peer: ProcessId) {
        if self.is_severed(peer) {
            return self.end(peer, LinkError::Closed);
        }
        let health = self.health(peer);
        let Some(state) = self.states.get_mut(&peer).filter(|state| state.call.is_none()) else {
            return;
        };
        let ailment = match health {
            Some(Health::Well | Health::Ended) => return state.ailment = None,
            Some(Health::Broken) => Some(Ailment::Reset),
            Some(Health::Silent { card }) => Some(Ailment::Silence { card }),
            None => None,
        };
        if let Some(ailment) = ailment.filter(|_| state.ailment.is_none()) {
            state.ailment = Some(ailment);
            state.is_repeat = !state.outage.note(ailment);
            if state.is_repeat && state.outage.has_become_blocked() {
                log_aside!(
                    WARN,
                    "{} connects, but then moves nothing: large packets may be dropped, so check the MTU along that path",
                    self.name(peer, 0)
                );
            }
            self.flows.note_ailment(peer, ailment);
        }
        self.call(peer, false);
    }

    /// Unless it `is_forced`, the call is dropped if the link recovers by itself.
    fn call(&mut self, peer: ProcessId, is_forced: bool) {
        if !self.dialler.may_reach(peer) {
            return self.ask_for_call_back(peer);
        }
        let replaces = self.generation(peer);
        let state = self.states.entry(peer).or_default();
        let ailment = state.ailment.filter(|_| !state.is_repeat);
        let links = self.links.clone();
        let proposed = self.proposed.clone();
        let purpose = move |card| {
            let is_needed = links.tend(peer, |link| {
                link.generation() == replaces && (is_forced || link.health() != Health::Well)
            });
            let half = proposed.load(Relaxed).max(replaces / 2) + 1;
            proposed.store(half, Relaxed);
            // The two ends never propose the same generation.
            let generation = 2 * half + u64::from(links.me > peer);
            let request = LinkRequest { generation, replaces, card, ailment };
            (is_needed != Some(false)).then_some(Purpose::Link(request))
        };
        let dialler = self.dialler.clone();
        let cards = self.flows.cards_by_promise(peer);
        let call = async move { Event::Dialled(peer, dialler.call(peer, cards, purpose).await) };
        state.call.get_or_insert_with(|| Spawned::spawn(&self.events, call));
    }

    fn ask_for_call_back(&mut self, peer: ProcessId) {
        if self.dialler.is_reached_by(peer) || !self.dialler.reaches(peer) {
            let is_refused = self.states.get(&peer).is_some_and(|state| state.refusal.is_some());
            let request = CallBack { generation: self.generation(peer), is_refused };
            self.inputs.push_back(Input::CallBack(peer, request));
        }
    }

    fn dialled(&mut self, peer: ProcessId, dialled: Dialled) {
        let Some(state) = self.states.get_mut(&peer) else { return };
        state.call = None;
        match dialled {
            Dialled::Connected(socket, Purpose::Link(request)) => {
                if request.generation > self.generation(peer) {
                    self.connect(peer, socket, request);
                }
            }
            Dialled::Connected(..) | Dialled::Unneeded => {}
            Dialled::Exhausted => return self.end(peer, LinkError::Local(OUT_OF_FILES.into())),
            Dialled::PeerExhausted => {
                return self.end(peer, LinkError::Remote(OUT_OF_FILES.into()));
            }
            Dialled::GivenUp => return,
            // If the peer has ended, the leader will say so. The next beat calls again.
            Dialled::Refused(reason) => {
                if state.refusal.replace(reason).is_none() {
                    self.ask_for_call_back(peer);
                }
                if !self.give_up_if_refused(peer) && !self.is_severed(peer) {
                    return;
                }
            }
        }
        self.examine(peer);
    }

    /// A link that has never connected ends if both its ends are alive and have been refused.
    fn give_up_if_refused(&mut self, peer: ProcessId) -> bool {
        let state = &self.states[&peer];
        let is_hopeless = state.is_refused_there && self.health(peer).is_none();
        let Some(reason) = state.refusal.clone().filter(|_| is_hopeless) else { return false };
        self.end(peer, LinkError::Unreachable(reason.into()));
        true
    }

    fn connect(&mut self, peer: ProcessId, socket: Socket, request: LinkRequest) {
        let stream = match self.flows.adopt(peer, socket) {
            Ok(stream) => stream,
            Err(cause) => {
                let reason = format!("it cannot watch a socket: {cause}");
                return self.end(peer, LinkError::Local(reason.into()));
            }
        };
        let replaced = self.generation(peer);
        let state = self.states.entry(peer).or_default();
        let theirs = request.ailment.filter(|_| request.replaces == replaced);
        let own = state.ailment.take();
        let ailment = theirs.or(own.filter(|_| !state.is_repeat));
        state.is_repeat = false;
        state.refusal = None;
        state.is_refused_there = false;
        state.outage.note_connection();
        if let Some(ailment) = theirs.filter(|_| own.is_none()) {
            self.flows.note_ailment(peer, ailment);
        }
        let path = self.flows.begin_generation(peer, request.generation, request.card);
        if let Some(ailment) = ailment {
            self.report_healing(peer, ailment, path.first_card);
        } else if replaced == 0 {
            let address = self.dialler.shared.table.peers[peer.0].address;
            log_aside!(
                DEBUG,
                "linked to rank {} ({address}) over TCP: they share no memory",
                peer.0
            );
        }
        self.links.connect(peer, stream, path);
        if self.is_leaving {
            self.links.tend(peer, |link| link.leave());
        }
        self.pumping.add(peer);
    }

    fn report_healing(&self, peer: ProcessId, ailment: Ailment, new_card: usize) {
        self.links.count_heal(peer);
        match ailment {
            Ailment::Reset => log_aside!(WARN, "{} was reset, and has healed", self.name(peer, 0)),
            Ailment::Silence { card } if card == new_card => {
                log_aside!(WARN, "{} fell silent, and has healed", self.name(peer, card))
            }
            Ailment::Silence { card } => log_aside!(
                WARN,
                "{} fell silent, and has healed through {}",
                self.name(peer, card),
                self.dialler.shared.table.peers[peer.0].card(new_card)
            ),
        }
    }

    fn end(&mut self, peer: ProcessId, error: LinkError) {
        self.links.end(peer, error);
        self.flows.forget(peer);
        if self.health(peer).is_some() {
            self.states.insert(peer, LinkState::default());
        } else {
            self.states.remove(&peer);
        }
    }

    fn pump(&mut self) {
        self.pumping.run(|peer| {
            if self.is_leaving {
                self.links.drain(peer);
            }
            // A peer that is well acknowledges at once, unless its calls have stopped reading long ago.
            let is_deaf =
                self.states.get(&peer).is_none_or(|state| state.good_beats > SILENT_BEATS);
            let is_done = self.links.tend(peer, |link| {
                let is_idle = link.pump();
                if self.is_leaving { link.is_delivered() || is_deaf } else { is_idle }
            });
            is_done == Some(false)
        });
    }

    /// `the link from rank 0 (10.0.0.1) to rank 5 (10.0.0.9:40112)`
    fn name(&self, peer: ProcessId, card: usize) -> String {
        let me = self.links.me;
        let [own, other] = [me, peer].map(|end| self.dialler.shared.table.peers[end.0].card(card));
        format!("the link from rank {} ({}) to rank {} ({other})", me.0, own.ip(), peer.0)
    }

    fn is_severed(&self, peer: ProcessId) -> bool {
        self.dialler.shared.is_gone(peer) || self.dialler.shared.is_gone(self.links.me)
    }

    fn health(&self, peer: ProcessId) -> Option<Health> {
        self.links.tend(peer, |link| link.health())
    }

    /// It is 0 until the link has connected.
    fn generation(&self, peer: ProcessId) -> u64 {
        self.links.tend(peer, |link| link.generation()).unwrap_or(0)
    }
}
