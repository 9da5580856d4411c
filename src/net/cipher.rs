//! Encrypts a connection's bytes as Noise messages, which are called records here.
//!
//! Each record follows its length in two bytes. Its nonce is its place in the stream, so one that is
//! changed, dropped, repeated or moved fails to open. That ends the connection.

use snow::TransportState;
use std::{
    io::{self, IoSlice, IoSliceMut},
    ops::Range,
};

const LENGTH_BYTES: usize = 2;
const TAG_BYTES: usize = 16;
/// Of plain text. A record is opened while it is still in the nearest cache.
const RECORD_BYTES: usize = 16 << 10;
/// The buffer for incoming records grows from the first size to the second, as reads fill it.
const INBOX_BYTES: Range<usize> = 1 << 10..8 * (LENGTH_BYTES + RECORD_BYTES + TAG_BYTES);
/// Each direction moves to a new key after so many records, far below the limits of AES-GCM.
const RECORDS_PER_KEY: u64 = 1 << 16;

/// Its memory only ever grows, so a warm call allocates nothing.
#[derive(Default)]
struct Queue {
    memory: Vec<u8>,
    filled: Range<usize>,
}

impl Queue {
    fn bytes(&self) -> &[u8] {
        &self.memory[self.filled.clone()]
    }

    /// Room for at least `len` bytes, after those that it holds.
    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.filled.start > 0 {
            self.memory.copy_within(self.filled.clone(), 0);
            self.filled = 0..self.filled.len();
        }
        if self.memory.len() < self.filled.end + len {
            self.memory.resize(self.filled.end + len, 0);
        }
        &mut self.memory[self.filled.end..]
    }
}

pub(super) struct Cipher {
    keys: TransportState,
    unsent: Queue,
    unopened: Queue,
    /// The plain text of a record for which the reader had no room.
    unread: Queue,
    inbox_bytes: usize,
}

impl Cipher {
    pub fn new(keys: TransportState) -> Self {
        Self {
            keys,
            unsent: Queue::default(),
            unopened: Queue::default(),
            unread: Queue::default(),
            inbox_bytes: INBOX_BYTES.start,
        }
    }

    /// Takes all of `parts`, unless earlier records are still waiting for `send` to take them.
    pub fn write(
        &mut self,
        parts: &[IoSlice],
        mut send: impl FnMut(&[u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.flush(&mut send)?;
        parts.iter().flat_map(|part| part.chunks(RECORD_BYTES)).for_each(|text| self.seal(text));
        match self.flush(send) {
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(cause),
            _ => Ok(parts.iter().map(|part| part.len()).sum()),
        }
    }

    pub fn flush(&mut self, mut send: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        while !self.unsent.filled.is_empty() {
            self.unsent.filled.start += send(self.unsent.bytes())?;
        }
        Ok(())
    }

    /// Fills `parts` for as long as `receive` brings more. An error that comes after some bytes is
    /// met again by the next read.
    pub fn read(
        &mut self,
        parts: &mut [IoSliceMut],
        mut receive: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut done = 0;
        for part in parts {
            let mut room = &mut **part;
            while !room.is_empty() {
                match self.read_some(room, &mut receive) {
                    Ok(read @ 1..) => {
                        done += read;
                        room = &mut room[read..];
                    }
                    outcome => return if done > 0 { Ok(done) } else { outcome },
                }
            }
        }
        Ok(done)
    }

    /// Whether a read would give something, even if nothing more were to come.
    pub fn has_unread(&self) -> bool {
        !self.unread.filled.is_empty() || self.whole_record().is_some()
    }

    fn seal(&mut self, text: &[u8]) {
        let room = self.unsent.room(LENGTH_BYTES + text.len() + TAG_BYTES);
        let (length, record) = room.split_at_mut(LENGTH_BYTES);
        let len = self.keys.write_message(text, record).expect("a record is short enough");
        length.copy_from_slice(&(len as u16).to_be_bytes());
        self.unsent.filled.end += LENGTH_BYTES + len;
        if self.keys.sending_nonce().is_multiple_of(RECORDS_PER_KEY) {
            self.keys.rekey_outgoing();
        }
    }

    /// The length of the next record, once that has come.
    fn next_len(&self) -> Option<usize> {
        Some(u16::from_be_bytes(*self.unopened.bytes().first_chunk()?).into())
    }

    /// The same, once all of the record has.
    fn whole_record(&self) -> Option<usize> {
        self.next_len().filter(|len| LENGTH_BYTES + len <= self.unopened.filled.len())
    }

    /// Returns 0 at the end of the stream.
    fn read_some(
        &mut self,
        room: &mut [u8],
        receive: &mut impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        while self.unread.filled.is_empty() {
            if self.next_len().is_some_and(|len| len <= TAG_BYTES || len > RECORD_BYTES + TAG_BYTES)
            {
                return Err(forgery());
            }
            let Some(len) = self.whole_record() else {
                if self.fill(receive)? == 0 {
                    return Ok(0);
                }
                continue;
            };
            // A record is opened in place, so it needs room for its tag too.
            if room.len() >= len {
                return open(&mut self.keys, &mut self.unopened, len, room);
            }
            let room = self.unread.room(len);
            self.unread.filled.end += open(&mut self.keys, &mut self.unopened, len, room)?;
        }
        let len = room.len().min(self.unread.filled.len());
        room[..len].copy_from_slice(&self.unread.bytes()[..len]);
        self.unread.filled.start += len;
        Ok(len)
    }

    fn fill(
        &mut self,
        receive: &mut impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let room = self.unopened.room(self.inbox_bytes - self.unopened.filled.len());
        let read = receive(room)?;
        if read == room.len() {
            self.inbox_bytes = INBOX_BYTES.end.min(8 * self.inbox_bytes);
        }
        self.unopened.filled.end += read;
        Ok(read)
    }
}

/// A record that fails stays where it is, so nothing after it is ever read.
fn open(
    keys: &mut TransportState,
    records: &mut Queue,
    len: usize,
    room: &mut [u8],
) -> io::Result<usize> {
    let record = &records.bytes()[LENGTH_BYTES..][..len];
    let opened = keys.read_message(record, room).map_err(|_| forgery())?;
    records.filled.start += LENGTH_BYTES + len;
    if keys.receiving_nonce().is_multiple_of(RECORDS_PER_KEY) {
        keys.rekey_incoming();
    }
    Ok(opened)
}

fn forgery() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its bytes were changed on the way")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::noise;
    use fastrand::Rng;
    use std::io::{Read, Write};

    fn sealed(cipher: &mut Cipher, text: &[u8]) -> Vec<u8> {
        let mut wire = Vec::new();
        assert_eq!(cipher.write(&[IoSlice::new(text)], |b| wire.write(b)).unwrap(), text.len());
        wire
    }

    /// What comes out before the stream ends or fails, when it is read in pieces of any size.
    fn opened(cipher: &mut Cipher, mut wire: &[u8], rng: &mut Rng) -> Vec<u8> {
        let mut text = Vec::new();
        loop {
            let mut room = vec![0; 1 << rng.u32(..17)];
            let receive = |room: &mut [u8]| (&mut wire).take(1 << rng.u32(..18)).read(room);
            match cipher.read(&mut [IoSliceMut::new(&mut room)], receive) {
                Ok(read @ 1..) => text.extend(&room[..read]),
                _ => return text,
            }
        }
    }

    #[test]
    fn only_the_records_before_a_changed_or_repeated_one_are_read() {
        for seed in 0..200 {
            let rng = &mut Rng::with_seed(seed);
            let [mut sender, mut receiver] = noise::pair().map(Cipher::new);
            let [first, second] = [100_000, RECORD_BYTES]
                .map(|most| Vec::from_iter((0..rng.usize(1..most)).map(|_| rng.u8(..))));
            let good = sealed(&mut sender, &first);
            let mut bad = sealed(&mut sender, &second);
            if rng.bool() {
                let places = if rng.bool() { LENGTH_BYTES } else { bad.len() };
                bad[rng.usize(..places)] ^= 1 << rng.u32(..8);
            } else {
                bad = [&good[..], &bad].concat();
            }
            let wire = [good, bad, sealed(&mut sender, &first)].concat();
            assert!(opened(&mut receiver, &wire, rng) == first, "seed {seed}");
        }
    }

    #[test]
    fn both_ends_move_to_new_keys_together() {
        let [mut sender, mut receiver] = noise::pair().map(Cipher::new);
        let text: Vec<_> = (0..RECORDS_PER_KEY + 9).map(|count| count as u8).collect();
        let wire: Vec<_> = text.iter().flat_map(|&byte| sealed(&mut sender, &[byte])).collect();
        assert!(opened(&mut receiver, &wire, &mut Rng::with_seed(1)) == text);
    }
}
