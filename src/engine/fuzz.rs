//! What a peer's bytes can reach on the data path.

use super::messages::{Label, NcclUse, Receive, Send, Table, Transfer};
use crate::{
    element::{Bytes, DType, Encoding, Wire},
    net::{DataStream, Descriptor, LinkError},
    op::{Signature, Trouble},
    topology::{ContextId, Layout, ProcessId, Rank},
    transport::{Channel, Group, JobChannel, Links, Pace, Path, Segment},
};
use bytemuck::{Zeroable, bytes_of, pod_read_unaligned};
use std::{io::Write, os::unix::net::UnixStream, sync::Arc, task::Poll};

const PEER: ProcessId = ProcessId(1);

/// Links to a peer that has sent some bytes, and will send no more. Its end is returned too.
fn links_after(bytes: &[u8]) -> (Arc<Links>, UnixStream) {
    let (mut theirs, ours) = UnixStream::pair().unwrap();
    theirs.write_all(&bytes[..bytes.len().min(64 << 10)]).unwrap();
    theirs.shutdown(std::net::Shutdown::Write).unwrap();
    ours.set_nonblocking(true).unwrap();
    let links = Links::new(ProcessId(0), &Layout::by_key(0..2), 1.0, drop).unwrap();
    let stream = DataStream::new(Descriptor::new(|| Ok(ours.into())).unwrap());
    let path = Path { generation: 1, cards: 1, first_card: 0, tell: Box::new(drop) };
    links.connect(PEER, links.adopt(stream).unwrap(), path);
    links.end(PEER, LinkError::Closed);
    (Arc::new(links), theirs)
}

/// Most bytes become zeros, so that contexts, ids and lengths are often valid.
fn thinned(bytes: &[u8]) -> Vec<u8> {
    let mut position = 0;
    let segment = |seed: &[u8]| {
        let mut header = [0; 40];
        for (&byte, place) in seed.iter().zip([36, 32, 8, 12, 16, 24, 38]) {
            header[place] = byte % if place == 36 { 10 } else { 2 };
        }
        header[36] = header[36].wrapping_add(seed[0] % 2 * 4);
        let len = header[32].into();
        let segment = Segment::data(position, 0, len, pod_read_unaligned(&header));
        position += (header.len() + len) as u32;
        [bytes_of(&segment), &vec![7; len]].concat()
    };
    bytes.chunks(7).flat_map(segment).collect()
}

/// As frames with their signatures, and as a payload in each wire format.
pub fn frames(bytes: &[u8]) {
    for bytes in [bytes, &thinned(bytes)] {
        let (links, _peer) = links_after(bytes);
        let group = Group::open(links, ContextId::WORLD, [ProcessId(0), PEER].into()).unwrap();
        let pace = Pace::default();
        let channel = JobChannel::new(&group, Signature::zeroed(), &pace, None);
        let fault = loop {
            if let Poll::Ready(Err(fault)) = channel.receive(Rank(1), &mut [0; 1]) {
                break fault;
            }
        };
        if let Trouble::Mismatch(_, theirs) = *fault {
            assert!(theirs.describe(true).starts_with("called"));
        }
    }
    let len = bytes.len() / 8 * 4;
    let of_f32 = Wire::ALL.map(|wire| Encoding::new(wire, DType::F32));
    for encoding in of_f32.into_iter().chain([DType::F16, DType::Bf16].map(Encoding::Int8)) {
        encoding.decode(&mut vec![0; len], &bytes[..encoding.encoded_len(len)]);
    }
}

/// As the frames of messages, to a process with sends and receives of every kind open.
pub fn messages(bytes: &[u8]) {
    for bytes in [bytes, &thinned(bytes)] {
        let (links, _peer) = links_after(bytes);
        let mut table = Table::new(links);
        table.open(ContextId::WORLD);
        let mut ids = Vec::new();
        for (tag, from) in [(0, Some(PEER)), (1, None), (1, Some(PEER))] {
            let label =
                Label { tag, dtype: DType::ALL[0], bytes: tag as usize, nccl: NcclUse::None };
            let send = Send::new(PEER, label, Some(&[0][..label.bytes]));
            let room = (tag == 0).then(|| Bytes::of(DType::U8, &mut []));
            let receive = Receive::new(from, label, room);
            ids.push(table.insert(Transfer::new(
                ContextId::WORLD,
                Some(send),
                Some(receive),
                true,
            )));
        }
        let pace = Pace::default();
        while table
            .probe(ContextId::WORLD, Some(PEER), Some(2), &pace)
            .is_ok_and(|found| found.is_none())
        {}
        for id in ids {
            assert!(table.remove(id).awaited().count() <= 2);
        }
    }
}
