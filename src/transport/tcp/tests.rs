//! Links of several flows over sockets with little room, and the tuner on modelled paths.

use super::{
    Crew, FlowNews, POOL_BYTES, Path, Pool, TcpLink,
    tuner::{Sample, Tuner},
};
use crate::{
    net::{ByteStream, DataStream, Descriptor, LinkError},
    op::Signature,
    topology::{CHUNK_BYTES, ContextId},
    transport::{Header, link::Link},
};
use bytemuck::Zeroable;
use fastrand::Rng;
use std::{
    io::IoSliceMut,
    os::unix::net::UnixStream,
    sync::{Arc, mpsc},
    time::Duration,
};

pub(in crate::transport) fn streams(buffer_bytes: usize, encrypts: bool) -> [Arc<DataStream>; 2] {
    let ends = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
        socket.set_nonblocking(true).unwrap();
        let socket = Descriptor::new(|| Ok(socket.into())).unwrap();
        socket.set_send_buffer_size(buffer_bytes).unwrap();
        DataStream::new(socket)
    });
    if encrypts {
        DataStream::encrypt_pair(ends.each_ref());
    }
    ends.map(Arc::new)
}

pub(in crate::transport) fn path(cards: usize) -> (Path, mpsc::Receiver<FlowNews>) {
    let (sender, news) = mpsc::channel();
    let tell = Box::new(move |item| _ = sender.send(item));
    (Path { generation: 1, cards, first_card: 0, tell }, news)
}

fn frame(number: u64) -> (Header, Vec<u8>) {
    let mut rng = Rng::with_seed(number);
    let most = CHUNK_BYTES >> (3 * rng.u32(..4));
    let mut bytes = vec![0; rng.usize(..=most)];
    rng.fill(&mut bytes);
    (Header::collective(ContextId(7), Signature::zeroed().numbered(number), bytes.len()), bytes)
}

/// Both ends of a link, which carries numbered frames one way.
struct Pair {
    sender: TcpLink,
    receiver: TcpLink,
    news: mpsc::Receiver<FlowNews>,
    encrypts: bool,
    sent: u64,
    received: u64,
    arrived: Vec<u8>,
}

impl Pair {
    fn new(cards: usize, cores: usize, buffer_bytes: usize, encrypts: bool) -> Self {
        let [first, second] = streams(buffer_bytes, encrypts);
        let (forth, news) = path(cards);
        let link = |stream, path| {
            TcpLink::new(stream, path, Arc::new(Crew::new(cores)), Arc::new(Pool::new(POOL_BYTES)))
        };
        let sender = link(first, forth);
        let receiver = link(second, path(1).0);
        Self { sender, receiver, news, encrypts, sent: 0, received: 0, arrived: Vec::new() }
    }

    /// Returns false if no flow is wanted.
    fn open_flow(&mut self, buffer_bytes: usize) -> bool {
        let is_wanted = self.news.try_recv().is_ok();
        if is_wanted {
            let [outgoing, incoming] = streams(buffer_bytes, self.encrypts);
            self.receiver.add_incoming(incoming, 0);
            self.sender.add_outgoing(Some(outgoing), 0);
        }
        is_wanted
    }

    fn send(&mut self, more: bool) {
        let (header, payload) = frame(self.sent);
        self.sent += u64::from(self.sender.send(&header, &payload, more).unwrap());
    }

    fn receive(&mut self) -> Result<(), LinkError> {
        let Some(header) = self.receiver.peek()? else { return Ok(()) };
        let start = self.arrived.len();
        self.arrived.resize(header.payload_len(), 0);
        let read = self.receiver.read(start, &mut self.arrived[start..])?;
        self.arrived.truncate(start + read);
        if self.arrived.len() == header.payload_len() {
            assert!((header, std::mem::take(&mut self.arrived)) == frame(self.received));
            self.receiver.pop();
            self.received += 1;
        }
        Ok(())
    }

    /// Takes steps in any order, until so many frames have arrived.
    fn run_until(&mut self, frames: u64, rng: &mut Rng) {
        while self.received < frames {
            match rng.u8(..40) {
                0 => _ = self.open_flow(rng.usize(5_000..200_000)),
                1..15 if self.sent < frames => self.send(rng.bool()),
                15..25 => _ = self.sender.flush().unwrap(),
                _ => self.receive().unwrap(),
            }
        }
    }
}

#[test]
fn frames_keep_their_order_while_flows_of_unequal_room_are_added() {
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let cards = rng.usize(2..7);
        let mut pair = Pair::new(cards, 1, 10_000, seed % 2 == 0);
        pair.run_until(200, rng);
        assert_eq!(pair.sender.sender.writer.flow_count(), cards);
    }
}

#[test]
fn frames_that_several_threads_write_and_read_arrive_whole() {
    for seed in 0..6 {
        let rng = &mut Rng::with_seed(seed);
        let mut pair = Pair::new(rng.usize(2..7), 8, 200_000, seed == 0);
        pair.sender.sender.writer.share_among_threads();
        pair.run_until(200, rng);
    }
}

#[test]
fn all_that_was_sent_is_read_before_the_flows_are_seen_to_close() {
    let mut pair = Pair::new(3, 1, 100_000, false);
    pair.run_until(60, &mut Rng::with_seed(1));
    pair.send(false);
    while !pair.sender.flush().unwrap() {
        pair.receive().unwrap();
    }
    pair.sender = Pair::new(1, 1, 10_000, false).sender;
    pair.receiver.end(LinkError::Closed);
    let failure = std::iter::repeat_with(|| pair.receive()).find_map(Result::err);
    assert!(matches!(failure, Some(LinkError::Closed)));
    assert_eq!(pair.received, 61);
}

#[test]
fn a_peer_that_is_lost_with_frames_on_their_way_takes_no_room_from_the_others() {
    let pool = Arc::new(Pool::new(2 * CHUNK_BYTES));
    let payload = vec![7; CHUNK_BYTES];
    let header = Header::collective(ContextId(7), Signature::zeroed(), payload.len());
    let mut ended = Vec::new();
    for _ in 0..2 {
        let [near, far] = streams(100_000, false);
        let mut link = TcpLink::new(near, path(1).0, Arc::new(Crew::new(1)), pool.clone());
        let mut frames = 0;
        for _ in 0..1000 {
            frames += usize::from(link.send(&header, &payload, false).unwrap());
            far.read(&mut [IoSliceMut::new(&mut [0; 50_000])]).unwrap();
        }
        assert_eq!(frames, 3);
        link.end(LinkError::Closed);
        ended.push(link);
    }
}

/// A path that is always busy. Rates are in bytes a second.
#[derive(Clone, Copy)]
struct Route {
    link_rate: f64,
    flow_rate: f64,
    round_trip: Duration,
    /// The process's busy links, with this one.
    links: u32,
    /// What it lets through at once, early on.
    burst_bytes: u64,
}

const BUFFER_BYTES: usize = 4 << 20;
const LAN: Route = Route {
    link_rate: 125e6,
    flow_rate: f64::INFINITY,
    round_trip: Duration::from_micros(200),
    links: 1,
    burst_bytes: 0,
};

impl Route {
    /// Returns the tuner after so many seconds, and how many trials it has made.
    fn tuned(self, seconds: u32) -> (Tuner, usize) {
        let (path, news) = path(1);
        let mut tuner = Tuner::new(path, true);
        let period = Duration::from_millis(4);
        let mut open_flows = 1;
        let mut trials = 0;
        for tick in 1..=seconds * 250 {
            let flow_rate = self.flow_rate.min(BUFFER_BYTES as f64 / self.round_trip.as_secs_f64());
            // Flows that wait for each other do not reach the sum of their rates.
            let efficiency = if tuner.flows() > 1 { 0.58 } else { 1.0 };
            let rate = self.link_rate.min(flow_rate * tuner.flows() as f64 * efficiency);
            let burst_bytes = if tick == 10 { self.burst_bytes } else { 0 };
            let delivered_bytes = (rate * period.as_secs_f64()) as u64 + burst_bytes;
            let sample = Sample {
                delivered_bytes,
                busy: period,
                elapsed: period,
                process_busy: period * tick * self.links,
                has_drained: true,
                round_trip: self.round_trip,
                buffer_bytes: BUFFER_BYTES,
                has_lost: false,
            };
            tuner.accumulate(&sample);
            tuner.observe(sample, 4);
            for item in news.try_iter() {
                trials += usize::from(matches!(item, FlowNews::Tried { .. }));
                if matches!(item, FlowNews::Wanted { .. }) {
                    open_flows += 1;
                    tuner.note_answer(open_flows);
                }
            }
        }
        (tuner, trials)
    }
}

#[test]
fn a_full_link_keeps_one_flow_and_is_tried_ever_more_seldom() {
    let (tuner, trials) = LAN.tuned(600);
    assert_eq!((tuner.flows(), tuner.threads(), tuner.expects_loss()), (1, 1, false));
    assert!((3..9).contains(&trials), "{trials}");
}

#[test]
fn capped_flows_grow_until_they_fill_the_link() {
    assert_eq!(Route { flow_rate: LAN.link_rate / 2.0, ..LAN }.tuned(1).0.flows(), 4);
    assert_eq!(Route { flow_rate: LAN.link_rate / 8.0, ..LAN }.tuned(1).0.flows(), 16);
}

#[test]
fn an_early_burst_does_not_hide_a_cap() {
    assert_eq!(Route { flow_rate: 6e6, burst_bytes: 500_000, ..LAN }.tuned(1).0.flows(), 32);
}

#[test]
fn a_path_that_holds_more_than_a_socket_gets_flows_without_a_trial() {
    let (tuner, trials) = Route { round_trip: Duration::from_millis(80), ..LAN }.tuned(2);
    assert_eq!((tuner.flows(), trials, tuner.expects_loss()), (4, 0, true));
}

#[test]
fn a_link_that_competes_with_others_is_tried_late_and_must_gain_much() {
    let crowded = |flow_rate| Route { links: 3, flow_rate, ..LAN };
    assert_eq!(crowded(30e6).tuned(7).1, 0);
    assert_eq!(crowded(30e6).tuned(10).0.flows(), 4);
    assert_eq!(crowded(80e6).tuned(10).0.flows(), 1);
}

#[test]
fn a_pair_of_cards_that_has_failed_is_not_asked_for_again() {
    let (path, news) = path(3);
    let mut tuner = Tuner::new(path, true);
    tuner.note_failure(1);
    tuner.observe(Sample::default(), 1);
    assert_eq!(news.try_iter().collect::<Vec<_>>(), [2, 0].map(|card| FlowNews::Wanted { card }));
}

#[test]
fn a_link_that_one_core_cannot_fill_gets_threads() {
    assert_eq!(Route { link_rate: 12e9, flow_rate: 4e9, ..LAN }.tuned(1).0.threads(), 4);
}
