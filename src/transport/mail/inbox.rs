//! The receiver's end of a socket.

use super::{
    CHUNK, Descriptor, Header, LETTER, LETTER_BYTES, Label, Matching, OFFER, Offer, moved,
};
use crate::{element::DType, topology::Rank};
use bytemuck::bytes_of_mut;
use rustix::net::SendFlags;

const HEADER: usize = size_of::<Header>();

#[derive(Default)]
pub(super) struct Inbox {
    pub socket: Option<Descriptor>,
    /// Also after nonsense, which only a broken rank sends.
    pub closed: bool,
    pub answers: Vec<u8>,
    header: Header,
    letter: Vec<u8>,
    /// How much of the header and its letter has come.
    filled: usize,
    /// The message whose chunk is coming, and how much of that is left.
    chunk: Option<(u64, usize)>,
}

impl Inbox {
    /// Does what the socket allows without any message's memory.
    pub fn serve(&mut self, from: Rank, matching: &mut Matching) {
        while let Some(socket) = self.socket.as_ref().filter(|_| !self.answers.is_empty()) {
            match moved(rustix::net::send(socket, &self.answers, SendFlags::NOSIGNAL)) {
                Some(0) => break,
                sent => drop(self.answers.drain(..sent.unwrap_or(self.answers.len()))),
            }
        }
        while let Some(socket) =
            self.socket.as_ref().filter(|_| self.chunk.is_none() && !self.closed)
        {
            let rest = match self.filled.checked_sub(HEADER) {
                None => &mut bytes_of_mut(&mut self.header)[self.filled..],
                Some(done) => &mut self.letter[done..],
            };
            let wanted = rest.len();
            match moved(rustix::io::read(socket, rest)) {
                Some(0) => break,
                Some(read) => {
                    self.filled += read;
                    self.closed = read == wanted && self.digest(from, matching).is_none();
                }
                None => self.closed = true,
            }
        }
    }

    /// Acts on a whole header, or a whole letter. `None` if it makes no sense.
    fn digest(&mut self, from: Rank, matching: &mut Matching) -> Option<()> {
        let Header { id, tag, bytes, kind, dtype } = self.header;
        let bytes = bytes as usize;
        match kind {
            CHUNK if bytes > 0 => self.chunk = Some((id, bytes)),
            LETTER if bytes > LETTER_BYTES => return None,
            LETTER if self.filled < HEADER + bytes => {
                self.letter.resize(bytes, 0);
                return Some(());
            }
            LETTER | OFFER => {
                let label = Label { tag, dtype: *DType::ALL.get(dtype as usize)?, bytes };
                matching.arrive(
                    Offer { from, id, label },
                    (kind == LETTER).then(|| &self.letter[..bytes]),
                );
            }
            _ => return None,
        }
        self.filled = 0;
        Some(())
    }

    /// Gives how many of `bytes` were filled.
    pub fn read(&mut self, id: u64, bytes: &mut [u8]) -> usize {
        let (Some(socket), Some((_, left))) =
            (&self.socket, self.chunk.filter(|chunk| chunk.0 == id))
        else {
            return 0;
        };
        let len = left.min(bytes.len());
        let read = moved(rustix::io::read(socket, &mut bytes[..len]));
        self.closed |= read.is_none();
        let read = read.unwrap_or(0);
        self.chunk = (read < left).then_some((id, left - read));
        read
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::bytes_of;
    use std::{io::Write, os::unix::net::UnixStream};

    #[test]
    fn any_bytes_in_any_cuts_give_offers_or_close_the_inbox() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut sender, receiver) = UnixStream::pair().unwrap();
            receiver.set_nonblocking(true).unwrap();
            let socket = Descriptor::new(|| Ok(receiver.into())).ok();
            let (mut inbox, mut matching) =
                (Inbox { socket, ..Inbox::default() }, Matching::default());

            let letter: Vec<u8> = (0..rng.usize(..100)).map(|_| rng.u8(..)).collect();
            let header =
                Header { id: 1, tag: 7, bytes: letter.len() as u64, kind: LETTER, dtype: 5 };
            let [kind, dtype] = [rng.u32(..4), rng.u32(..14)];
            let wild = Header { bytes: rng.u64(..) >> rng.u32(..64), kind, dtype, ..header };
            let noise: Vec<u8> = (0..rng.usize(..200)).map(|_| rng.u8(..)).collect();
            for part in [bytes_of(&header), &letter, bytes_of(&wild), &noise]
                .concat()
                .chunks(rng.usize(8..60))
            {
                sender.write_all(part).unwrap();
                inbox.serve(Rank(1), &mut matching);
            }
            assert!(inbox.letter.len() <= LETTER_BYTES && (kind < 3 || inbox.closed));
            matching.expect(9, None, 7);
            assert_eq!(matching.take(9, |_, bytes| bytes.map(<[u8]>::to_vec)), Some(Some(letter)));
        }
    }
}
