//! Opens the further connections that links ask for, and keeps track of the cards that do not work.

use super::{
    command::Command,
    dialling::{Dialled, Dialler},
    spawned::Spawned,
};
use crate::{
    bootstrap::{Ailment, Purpose, Reply},
    net::{ByteStream, DataStream, Hangups, Socket, encode},
    observe::log_aside,
    topology::ProcessId,
    transport::{FlowNews, Path},
};
use rustix::process::{Resource, getrlimit};
use std::{
    collections::HashMap,
    io::{self, IoSlice},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until, timeout},
};

/// The most that a process opens beyond each link's first, over all its links.
pub(super) const MAX_FLOWS: usize = 256;
/// A link tunes nothing while it waits for a flow.
const PATIENCE: Duration = Duration::from_secs(4);
const PATIENCE_TRIPS: u32 = 8;
/// A pair of cards that does not work is tested for this long, with pauses as long.
const TEST_PERIOD: Duration = Duration::from_secs(1);
/// A pair that falls silent again rests before it is tested, for twice as long each time. It may be
/// one that connects and then moves nothing.
const FIRST_REST: Duration = Duration::from_secs(4);
const LONGEST_REST: Duration = Duration::from_secs(600);

pub(super) enum FlowEvent {
    /// It has no outcome if nobody has answered.
    Dialled {
        generation: u64,
        card: usize,
        outcome: Option<Dialled>,
    },
    CardIsBack,
}

/// A pair of cards that has failed at some time.
struct Card {
    /// Whether it has yet to connect again. Only its first failure in that time gets a warning.
    is_down: bool,
    rests_until: Instant,
    next_rest: Duration,
    test: Option<Spawned>,
}

/// The flows of one link.
#[derive(Default)]
struct LinkFlows {
    generation: u64,
    first_card: usize,
    /// One for each flow that this generation has asked for.
    calls: Vec<Spawned>,
    cards: HashMap<usize, Card>,
}

pub(super) struct Flows {
    dialler: Dialler,
    hangups: Arc<Hangups>,
    events: mpsc::Sender<(ProcessId, FlowEvent)>,
    arrivals: mpsc::Receiver<(ProcessId, FlowEvent)>,
    by_peer: HashMap<ProcessId, LinkFlows>,
    /// How many more may be opened.
    allowance: usize,
}

impl Flows {
    pub fn new(dialler: Dialler, hangups: Arc<Hangups>) -> Self {
        // As many may come from the peers, and most descriptors are left for the program.
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let allowance = MAX_FLOWS.min((files / 8) as usize);
        let (events, arrivals) = mpsc::channel(64);
        Self { dialler, hangups, events, arrivals, by_peer: HashMap::new(), allowance }
    }

    pub async fn next_event(&mut self) -> (ProcessId, FlowEvent) {
        self.arrivals.recv().await.expect("this holds a sender")
    }

    /// Makes a connection ready to be any flow of the link to `peer`.
    pub fn adopt(&self, peer: ProcessId, socket: Socket) -> io::Result<Arc<DataStream>> {
        let stream = self.dialler.shared.links.adopt(socket.into_stream())?;
        self.hangups.watch(&stream, peer)?;
        Ok(stream)
    }

    /// The link has a new first flow, and no other.
    pub fn begin_generation(&mut self, peer: ProcessId, generation: u64, card: usize) -> Path {
        let cards = self.dialler.card_pairs(peer);
        let first_card = card % cards;
        let flows = self.by_peer.entry(peer).or_default();
        flows.generation = generation;
        flows.first_card = first_card;
        self.allowance += std::mem::take(&mut flows.calls).len();
        self.note_success(peer, first_card);
        let shared = Arc::downgrade(&self.dialler.shared);
        let tell = move |news| {
            if let Some(shared) = shared.upgrade() {
                shared.tell(Command::Flows(peer, generation, news));
            }
        };
        Path { generation, cards, first_card, tell: Box::new(tell) }
    }

    pub fn forget(&mut self, peer: ProcessId) {
        self.allowance += self.by_peer.remove(&peer).map_or(0, |flows| flows.calls.len());
    }

    /// Every pair of cards, with those that are down last.
    pub fn cards_by_promise(&self, peer: ProcessId) -> Vec<usize> {
        let mut cards: Vec<_> = (0..self.dialler.card_pairs(peer)).collect();
        cards.sort_by_key(|&card| self.card(peer, card).is_some_and(|card| card.is_down));
        cards
    }

    pub fn is_resting(&self, peer: ProcessId, card: usize) -> bool {
        let is_first = self.by_peer.get(&peer).is_some_and(|flows| flows.first_card == card);
        !is_first && self.card(peer, card).is_some_and(|card| Instant::now() < card.rests_until)
    }

    /// The link's own warning will name a silent pair of cards.
    pub fn note_ailment(&mut self, peer: ProcessId, ailment: Ailment) {
        if let Ailment::Silence { card } = ailment {
            let card = self.failed_card(peer, card);
            if card.rests_until.elapsed() > LONGEST_REST {
                card.next_rest = Duration::ZERO;
            }
            card.is_down = true;
            card.rests_until = Instant::now() + card.next_rest;
            card.next_rest = (2 * card.next_rest).clamp(FIRST_REST, LONGEST_REST);
        }
    }

    pub fn hear(&mut self, peer: ProcessId, generation: u64, news: FlowNews) {
        match news {
            _ if !self.is_current(peer, generation) => {}
            FlowNews::Wanted { card } => self.open(peer, generation, card),
            FlowNews::Outgrown { flows } => log_aside!(
                DEBUG,
                "sending to rank {} on {flows} flows, since the path holds more than fewer sockets do",
                peer.0
            ),
            FlowNews::Tried { tried, rate, rate_before, kept } => log_aside!(
                DEBUG,
                "sending to rank {} on {kept} flows, since {tried} carried {:.3} Gbit/s and fewer {:.3}",
                peer.0,
                rate * 8e-9,
                rate_before * 8e-9
            ),
        }
    }

    pub fn accept(&self, peer: ProcessId, generation: u64, card: usize, socket: Socket) {
        if !self.is_current(peer, generation) || self.is_resting(peer, card) {
            return socket.send_now(&Reply::Busy);
        }
        if let Ok(stream) = self.adopt(peer, socket) {
            let card = card % self.dialler.card_pairs(peer);
            self.dialler.shared.links.add_incoming_flow(peer, stream.clone(), card);
            let mut welcome = Vec::new();
            encode(&Reply::Welcome, &mut welcome);
            let _ = stream.write(&[IoSlice::new(&welcome)], false);
        }
    }

    /// Returns true if a pair of cards works again.
    pub fn handle(&mut self, peer: ProcessId, event: FlowEvent) -> bool {
        let FlowEvent::Dialled { generation, card, outcome } = event else { return true };
        if !self.is_current(peer, generation) {
            return false;
        }
        let stream = match outcome {
            Some(Dialled::Connected(socket, _)) => {
                self.adopt(peer, socket).map_err(|cause| cause.to_string())
            }
            Some(Dialled::Refused(reason)) => Err(reason),
            Some(Dialled::Exhausted) => Err("this process has too many open files".into()),
            _ => Err("it does not answer".into()),
        };
        match &stream {
            Ok(_) => self.note_success(peer, card),
            Err(problem) => self.note_failure(peer, card, problem),
        }
        self.dialler.shared.links.add_outgoing_flow(peer, stream.ok(), card);
        false
    }

    fn open(&mut self, peer: ProcessId, generation: u64, card: usize) {
        let is_resting = self.is_resting(peer, card);
        if is_resting {
            self.test_until_back(peer, card);
        }
        if is_resting || self.allowance == 0 || !self.dialler.may_reach(peer) {
            return self.dialler.shared.links.add_outgoing_flow(peer, None, card);
        }
        self.allowance -= 1;
        let dialler = self.dialler.clone();
        let call = Spawned::spawn(&self.events, async move {
            let patience = PATIENCE + PATIENCE_TRIPS * dialler.round_trip();
            let call = dialler.call(peer, vec![card], |_| Some(Purpose::Flow { generation, card }));
            let outcome = timeout(patience, call).await.ok();
            (peer, FlowEvent::Dialled { generation, card, outcome })
        });
        self.by_peer.entry(peer).or_default().calls.push(call);
    }

    fn note_success(&mut self, peer: ProcessId, number: usize) {
        let flows = self.by_peer.get_mut(&peer);
        if let Some(card) = flows.and_then(|flows| flows.cards.get_mut(&number)) {
            card.is_down = false;
            if card.test.take().is_some() {
                let address = self.dialler.shared.table.peers[peer.0].card(number);
                log_aside!(INFO, "using the card at {address} of rank {} again", peer.0);
            }
        }
    }

    fn note_failure(&mut self, peer: ProcessId, card: usize, problem: &str) {
        let address = self.dialler.shared.table.peers[peer.0].card(card);
        if self.by_peer[&peer].first_card == card {
            return log_aside!(
                DEBUG,
                "cannot open a further flow to rank {} ({address}): {problem}",
                peer.0
            );
        }
        if !std::mem::replace(&mut self.failed_card(peer, card).is_down, true) {
            log_aside!(
                WARN,
                "cannot use the card at {address} of rank {}, from TIERCE_IFACE: {problem}",
                peer.0
            );
        }
        self.test_until_back(peer, card);
    }

    fn test_until_back(&mut self, peer: ProcessId, number: usize) {
        let dialler = self.dialler.clone();
        let events = self.events.clone();
        let card = self.failed_card(peer, number);
        let start = card.rests_until;
        card.test = Some(Spawned::spawn(&events, async move {
            sleep_until(start).await;
            let limit = TEST_PERIOD + PATIENCE_TRIPS * dialler.round_trip();
            let test = || dialler.call(peer, vec![number], |_| Some(Purpose::CardTest(number)));
            while !matches!(timeout(limit, test()).await, Ok(Dialled::Connected(..))) {
                sleep(TEST_PERIOD).await;
            }
            (peer, FlowEvent::CardIsBack)
        }));
    }

    fn is_current(&self, peer: ProcessId, generation: u64) -> bool {
        self.by_peer.get(&peer).is_some_and(|flows| flows.generation == generation)
    }

    fn card(&self, peer: ProcessId, card: usize) -> Option<&Card> {
        self.by_peer.get(&peer)?.cards.get(&card)
    }

    fn failed_card(&mut self, peer: ProcessId, card: usize) -> &mut Card {
        self.by_peer.entry(peer).or_default().cards.entry(card).or_insert_with(|| Card {
            is_down: false,
            rests_until: Instant::now(),
            next_rest: Duration::ZERO,
            test: None,
        })
    }
}
