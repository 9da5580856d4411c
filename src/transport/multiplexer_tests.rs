//! Channels that share a socket with little room, in seeded orders.

use super::{
    ChannelId, Header, Multiplexer, Pace, Path,
    tcp::{Crew, TcpLink},
};
use crate::{
    net::{DataStream, Descriptor},
    op::Signature,
    topology::{CHUNK_BYTES, ContextId},
};
use bytemuck::Zeroable;
use fastrand::Rng;
use std::{
    os::unix::net::UnixStream,
    sync::{Arc, Mutex},
};

const CONTEXT: ContextId = ContextId(7);

fn pair() -> [Multiplexer<TcpLink>; 2] {
    <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
        socket.set_nonblocking(true).unwrap();
        let socket = Descriptor::new(|| Ok(socket.into())).unwrap();
        socket.set_send_buffer_size(10_000).unwrap();
        let open = Arc::new(Mutex::new([CONTEXT].into_iter().collect()));
        let path = Path { cards: 1, tell: Box::new(drop) };
        let link = TcpLink::new(Arc::new(DataStream(socket)), path, Arc::new(Crew::new(1)));
        Multiplexer::new(link, open)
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
        let [mut sender, mut receiver] = pair();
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
    let [mut sender, mut receiver] = pair();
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
