//! Both ends of a link, over connections in memory that a seed resets, stalls and delays at any byte.

use super::{Crew, FlowNews, Health, Path, Pool, TcpLink, tests::path};
use crate::{
    net::{ByteStream, Closed},
    op::Signature,
    sync::lock,
    topology::{CHUNK_BYTES, ContextId},
    transport::{Header, link::Link},
};
use bytemuck::Zeroable;
use fastrand::Rng;
use std::{
    collections::VecDeque,
    io::{IoSlice, IoSliceMut, Read},
    sync::{Arc, LazyLock, Mutex, mpsc},
};

const CARDS: usize = 3;

/// One direction of a connection.
#[derive(Default)]
struct Pipe {
    bytes: VecDeque<u8>,
    /// How many of those the reader can have.
    arrived: usize,
    is_finished: bool,
    /// Whether its reader knows that the connection has ended. It can then write no more either.
    is_reset: bool,
}

#[derive(Default)]
struct Connection {
    /// By their readers.
    pipes: [Pipe; 2],
    room: usize,
    /// It delivers nothing more, not even the news of a reset.
    is_stalled: bool,
}

impl Connection {
    fn deliver(&mut self, to: usize, bytes: usize) {
        if self.is_stalled {
            return;
        }
        let has_ended = self.pipes[1 - to].is_reset;
        let pipe = &mut self.pipes[to];
        pipe.is_reset |= has_ended;
        if !pipe.is_reset {
            pipe.arrived = pipe.bytes.len().min(pipe.arrived + bytes);
        }
    }
}

struct End(Arc<Mutex<Connection>>, usize);

impl ByteStream for End {
    fn write(&self, parts: &[IoSlice], _: bool) -> Result<usize, Closed> {
        let Connection { pipes, room, .. } = &mut *lock(&self.0);
        assert!(!pipes[1 - self.1].is_finished);
        if pipes[self.1].is_reset {
            return Err(Closed);
        }
        let bytes = &mut pipes[1 - self.1].bytes;
        let before = bytes.len();
        for part in parts {
            bytes.extend(&part[..part.len().min(*room - bytes.len())]);
        }
        Ok(bytes.len() - before)
    }

    fn read(&self, parts: &mut [IoSliceMut]) -> Result<usize, Closed> {
        let pipe = &mut lock(&self.0).pipes[self.1];
        if pipe.arrived == 0 && (pipe.is_reset || pipe.is_finished && pipe.bytes.is_empty()) {
            return Err(Closed);
        }
        let before = pipe.arrived;
        for part in parts {
            let len = part.len().min(pipe.arrived);
            pipe.bytes.read_exact(&mut part[..len]).unwrap();
            pipe.arrived -= len;
        }
        Ok(before - pipe.arrived)
    }

    fn available(&self) -> usize {
        lock(&self.0).pipes[self.1].arrived
    }

    fn finish(&self) {
        lock(&self.0).pipes[1 - self.1].is_finished = true;
    }

    fn close(&self) {
        panic!("neither end sends nonsense");
    }
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.0).pipes[self.1].is_reset = true;
    }
}

type Frame = (Header, &'static [u8]);

fn frames(rng: &mut Rng) -> Vec<Frame> {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; 2 * CHUNK_BYTES];
        Rng::with_seed(0).fill(&mut bytes);
        bytes
    });
    let largest = if rng.u8(..16) == 0 { CHUNK_BYTES } else { 50_000 };
    let frame = |number| {
        let most = rng.choice([0, 100, 10_000, largest]).unwrap();
        let payload = &BYTES[rng.usize(..CHUNK_BYTES)..][..rng.usize(..=most)];
        let signature = Signature::zeroed().numbered(number);
        (Header::collective(ContextId(7), signature, payload.len()), payload)
    };
    (0..12).map(frame).collect()
}

/// A process, with the part of its control thread that serves one link.
struct Process {
    link: TcpLink<End>,
    news: mpsc::Receiver<FlowNews>,
    frames: Vec<Frame>,
    sent: usize,
    lent: VecDeque<Vec<u8>>,
    received: usize,
    /// The payload of the frame that is arriving, and how much of it has.
    room: Vec<u8>,
    filled: usize,
    /// Its call that the other end has accepted, whose answer is still on its way.
    call: Option<(u64, Arc<End>)>,
    proposed: u64,
    leaves: bool,
}

impl Process {
    fn reconnect(&mut self, generation: u64, end: Arc<End>) {
        if generation > self.link.generation() {
            let (path, news) = path(CARDS);
            self.news = news;
            self.link.reconnect(end, Path { generation, ..path });
        }
    }

    fn send(&mut self, more: bool, lends: bool) {
        if let Some((header, payload)) = self.frames.get(self.sent) {
            let is_taken = if lends {
                self.lent.push_back(payload.to_vec());
                self.link.lend(header, &self.lent[self.lent.len() - 1], more)
            } else {
                self.link.send(header, payload, more)
            };
            self.sent += usize::from(is_taken.unwrap());
        }
    }

    /// Uses the oldest buffer that it has lent for something else.
    fn take_back(&mut self) {
        if let Some(mut buffer) = self.lent.pop_front() {
            self.link.repay(&buffer, &buffer);
            buffer.fill(0);
        }
    }

    fn receive(&mut self, (header, payload): Frame, anticipates: bool) {
        self.room.resize(payload.len(), 0);
        if anticipates && self.filled == 0 {
            let Some(placed) = self.link.anticipate(&header, &mut self.room).unwrap() else {
                return;
            };
            self.filled = placed;
        }
        let Some(next) = self.link.peek().unwrap() else { return };
        assert_eq!(next, header);
        self.filled += self.link.read(self.filled, &mut self.room[self.filled..]).unwrap();
        if self.filled == payload.len() {
            assert!(self.room == payload);
            self.link.pop();
            self.received += 1;
            self.filled = 0;
        }
    }
}

struct Simulation {
    rng: Rng,
    processes: [Process; 2],
    connections: Vec<Arc<Mutex<Connection>>>,
    faults: usize,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut connections = Vec::new();
        let processes = connect(&mut rng, &mut connections).map(|end| {
            let (path, news) = path(CARDS);
            let pool = Pool::new(rng.usize(..3) * CHUNK_BYTES);
            Process {
                link: TcpLink::new(end, path, Arc::new(Crew::new(1)), Arc::new(pool)),
                news,
                frames: frames(&mut rng),
                sent: 0,
                lent: VecDeque::new(),
                received: 0,
                room: Vec::new(),
                filled: 0,
                call: None,
                proposed: 0,
                leaves: rng.bool(),
            }
        });
        Self { faults: rng.usize(1..12), rng, processes, connections }
    }

    /// Every frame has come, and each end knows that its own have.
    fn is_done(&self) -> bool {
        self.processes.iter().all(|p| p.received == p.frames.len() && p.link.is_delivered())
    }

    fn step(&mut self) {
        let Self { rng, processes, connections, faults } = self;
        connections.retain(|connection| Arc::strong_count(connection) > 1);
        let me = rng.usize(..2);
        let [own, other] = processes.get_disjoint_mut([me, 1 - me]).unwrap();
        let connection = rng.choice(connections.iter()).unwrap().clone();
        match rng.u8(..100) {
            0 if *faults > 0 => {
                *faults -= 1;
                let connection = &mut *lock(&connection);
                let pipe = &mut connection.pipes[me];
                connection.is_stalled |= rng.u8(..3) == 0;
                pipe.is_reset |= !connection.is_stalled || rng.bool();
                // A relay on the way can lose bytes that its kernel has acknowledged.
                if pipe.is_reset {
                    pipe.arrived = rng.usize(..=pipe.arrived);
                }
            }
            1 => _ = own.link.beat(),
            2..6 => _ = own.link.pump(),
            6..10 if own.call.is_none() => {
                if matches!(own.link.health(), Health::Broken | Health::Silent { .. }) {
                    own.proposed = own.proposed.max(own.link.generation() / 2) + 1;
                    let generation = 2 * own.proposed + me as u64;
                    let ends = connect(rng, connections);
                    other.reconnect(generation, ends[1 - me].clone());
                    own.call = Some((generation, ends[me].clone()));
                }
            }
            6..14 => {
                if let Some((generation, end)) = own.call.take() {
                    own.reconnect(generation, end);
                }
            }
            14..18 if own.link.generation() == other.link.generation() => {
                if let Ok(FlowNews::Wanted { card }) = own.news.try_recv() {
                    let [outgoing, incoming] = connect(rng, connections);
                    other.link.add_incoming(incoming, card);
                    own.link.add_outgoing(Some(outgoing), card);
                }
            }
            18..27 => own.send(rng.bool(), rng.u8(..4) == 0),
            27 if own.link.is_recalling() || rng.u8(..4) == 0 => own.take_back(),
            28..34 if !own.link.has_peer_left() => _ = own.link.flush().unwrap(),
            34..55 if own.received < other.frames.len() => {
                own.receive(other.frames[own.received], rng.bool())
            }
            34..40 if own.leaves && own.sent == own.frames.len() => own.link.leave(),
            _ => {
                let most = 1 << rng.u32(4..20);
                lock(&connection).deliver(me, rng.usize(..most));
            }
        }
    }
}

fn connect(rng: &mut Rng, all: &mut Vec<Arc<Mutex<Connection>>>) -> [Arc<End>; 2] {
    let room = rng.usize(2_000..100_000);
    let connection = Arc::new(Mutex::new(Connection { room, ..Connection::default() }));
    all.push(connection.clone());
    [0, 1].map(|end| Arc::new(End(connection.clone(), end)))
}

#[test]
fn no_frame_is_lost_doubled_or_held_up_whatever_happens_to_the_flows() {
    let mut generations = 0;
    for seed in 0..10_000 {
        let mut simulation = Simulation::new(seed);
        let mut steps = 0;
        while !simulation.is_done() {
            simulation.step();
            steps += 1;
            assert!(steps < 1_000_000, "seed {seed} hangs");
        }
        for process in &mut simulation.processes {
            assert!(!matches!(process.link.peek(), Ok(Some(_))), "seed {seed}");
            generations += process.proposed;
        }
    }
    assert!(generations > 30_000, "{generations}");
}
