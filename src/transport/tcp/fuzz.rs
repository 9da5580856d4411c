//! What a peer's bytes can reach in a link: its decoder, its journal, and its changes of generation.

use super::{Crew, Path, Pool, Segment, TcpLink, segment::Kind};
use crate::{
    net::{ByteStream, Closed},
    sync::lock,
    topology::CHUNK_BYTES,
    transport::{Header, link::Link},
};
use bytemuck::{Zeroable, bytes_of};
use std::{
    collections::VecDeque,
    io::{IoSlice, IoSliceMut, Read},
    sync::{Arc, Mutex},
};

/// It takes all that is written, and gives what the input has put there.
#[derive(Default)]
struct Script(Mutex<VecDeque<u8>>);

impl ByteStream for Script {
    fn write(&self, parts: &[IoSlice], _: bool) -> Result<usize, Closed> {
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn read(&self, parts: &mut [IoSliceMut]) -> Result<usize, Closed> {
        let mut bytes = lock(&self.0);
        bytes.make_contiguous();
        bytes.read_vectored(parts).map_err(|_| Closed)
    }

    fn available(&self) -> usize {
        lock(&self.0).len()
    }

    fn finish(&self) {}

    fn close(&self) {
        lock(&self.0).clear();
    }
}

/// As a list of things that happen to a link, five bytes each. Lengths and positions are multiples of
/// 8, so that they are often valid.
pub fn link(bytes: &[u8]) {
    let path = |generation| Path { generation, cards: 1, first_card: 0, tell: Box::new(drop) };
    let header = |len: usize| Header { len: len as u32, ..Header::zeroed() };
    let mut flows = vec![Arc::new(Script::default())];
    let pool = Arc::new(Pool::new(CHUNK_BYTES));
    let mut link = TcpLink::new(flows[0].clone(), path(1), Arc::new(Crew::new(1)), pool);
    let payload = [7; 8 * 255];
    let mut filled = 0;
    for (index, &[action, numbers @ ..]) in bytes.as_chunks::<5>().0.iter().enumerate() {
        let [first, second, third, fourth] = numbers.map(|number| 8 * usize::from(number));
        let flow = flows[usize::from(action >> 4) % flows.len()].clone();
        let arrive = |bytes: &[u8]| lock(&flow.0).extend(bytes);
        match action % 16 {
            0 => arrive(&bytes[5 * index..][..(first / 8).min(bytes.len() - 5 * index)]),
            1 | 2 => {
                let segment = Segment::data(first as u32, second as u32, third, header(fourth));
                arrive(bytes_of(&if action % 2 == 0 { segment } else { segment.shared() }));
                arrive(&payload[..third]);
            }
            3 => {
                let kind = [Kind::Beat, Kind::Query, Kind::Farewell][third % 3];
                arrive(bytes_of(&Segment::notice(kind, first as u32, second as u32)));
            }
            4 => _ = link.send(&header(first), &payload[..first], second == 0),
            5 => _ = link.lend(&header(first), &payload[..first], second == 0),
            6 => link.repay(&payload, &payload[first..]),
            7 => {
                flows = vec![Arc::default()];
                link.reconnect(flows[0].clone(), path(link.generation() + 1));
            }
            8 if flows.len() < 4 => {
                flows.push(Arc::default());
                link.add_incoming(flows[flows.len() - 1].clone(), 0);
            }
            9 => _ = link.beat(),
            10 => _ = link.pump(),
            11 if first == 0 => link.leave(),
            _ => {
                let Ok(Some(next)) = link.peek() else { continue };
                assert!(next.payload_len() <= CHUNK_BYTES);
                filled += link.read(filled, &mut vec![0; next.payload_len() - filled]).unwrap_or(0);
                if filled == next.payload_len() {
                    link.pop();
                    filled = 0;
                }
            }
        }
    }
}
