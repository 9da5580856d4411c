//! Channels that share a socket with little room, in seeded orders.

use super::{
    ChannelId, Header, Multiplexer, Pace,
    tcp::{
        Crew, POOL_BYTES, Pool, TcpLink,
        tests::{path, streams},
    },
};
use crate::{
    op::Signature,
    topology::{CHUNK_BYTES, ContextId},
};
use bytemuck::Zeroable;
use fastrand::Rng;
use std::sync::{Arc, Mutex};

const CONTEXT: ContextId = ContextId(7);

fn pair(pool_bytes: usize) -> [Multiplexer<TcpLink>; 2] {
    streams(10_000, false).map(|stream| {
        let open = Arc::new(Mutex::new([CONTEXT].into_iter().collect()));
        let pool = Arc::new(Pool::new(pool_bytes));
        Multiplexer::new(TcpLink::new(stream, path(1).0, Arc::new(Crew::new(1)), pool), open)
    })
}

/// Both ends of one channel, which carries numbered frames of many lengths.
struct Flow {
    call: u64,
    sent: u64,
    sent_bytes: usize,
    received: u64,
    buffer: Vec<u8>,
}

impl Flow {
    fn new(call: u64) -> Self {
        Self { call, sent: 0, sent_bytes: 0, received: 0, buffer: Vec::new() }
    }

    fn frame(&self, number: u64) -> Vec<u8> {
        let mut rng = Rng::with_seed(self.call << 32 | number);
        let most = CHUNK_BYTES >> (4 * rng.u32(..4));
        let mut bytes = vec![0; rng.usize(..=most)];
        rng.fill(&mut bytes);
        bytes
    }

    fn header(&self, frame: &[u8]) -> Header {
        Header::collective(CONTEXT, Signature::zeroed().numbered(self.call), frame.len())
    }

    fn send(&mut self, link: &mut Multiplexer<TcpLink>, more: bool) {
        let frame = self.frame(self.sent);
        if link.send(&self.header(&frame), &frame, more, &Pace::default()).unwrap() {
            self.sent += 1;
            self.sent_bytes += frame.len();
        }
    }

    fn receive(&mut self, link: &mut Multiplexer<TcpLink>) {
        let channel = ChannelId { context: CONTEXT, call: self.call };
        let frame = self.frame(self.received);
        let header = self.header(&frame);
        self.buffer.resize(frame.len(), 0);
        // Some readers know what will come, as a collective's do, and some do not.
        if self.call % 2 == 1
            && !link.anticipate(&header, &mut self.buffer, &Pace::default()).unwrap()
        {
            return;
        }
        let Some(next) = link.peek(channel, &Pace::default()).unwrap() else { return };
        assert_eq!(next, header);
        if link.read(channel, &mut self.buffer, &Pace::default()).unwrap() {
            assert!(self.buffer == frame);
            self.received += 1;
        }
    }
}

#[test]
fn each_channel_keeps_its_order_however_senders_and_readers_take_turns() {
    for seed in 0..10 {
        let rng = &mut Rng::with_seed(seed);
        let [mut sender, mut receiver] = pair(POOL_BYTES);
        let mut flows = [1, 2, 3].map(Flow::new);
        while flows.iter().any(|flow| flow.received < 60) {
            let flow = &mut flows[rng.usize(..3)];
            match rng.u8(..4) {
                0 if flow.sent < 60 => flow.send(&mut sender, rng.bool()),
                1 => drop(sender.flush()),
                _ => flow.receive(&mut receiver),
            }
        }
    }
}

#[test]
fn a_channel_that_nobody_reads_blocks_no_other_and_takes_bounded_memory() {
    let [mut sender, mut receiver] = pair(POOL_BYTES);
    let [mut neglected, mut wanted] = [1, 2].map(Flow::new);
    while wanted.received < 500 {
        neglected.send(&mut sender, false);
        wanted.send(&mut sender, false);
        wanted.receive(&mut receiver);
    }
    assert!((1 << 20..3 << 20).contains(&neglected.sent_bytes), "{}", neglected.sent_bytes);

    let paused_at = neglected.sent;
    while neglected.received < paused_at + 10 {
        neglected.send(&mut sender, false);
        neglected.receive(&mut receiver);
    }
}

#[test]
fn a_sender_without_room_finds_its_acknowledgements_behind_frames_that_it_has_not_read() {
    let [mut first, mut second] = pair(0);
    let [mut forth, mut back] = [1, 1].map(Flow::new);
    for _ in 0..1_000_000 {
        if back.sent < 3 {
            back.send(&mut second, false);
        }
        forth.send(&mut first, false);
        forth.receive(&mut second);
        drop([first.flush(), second.flush()]);
        if forth.received == 60 {
            return;
        }
    }
    panic!("only {} frames have come", forth.received);
}
