//! The sender's end of a socket.

use super::{CHUNK, Descriptor, Header, moved};
use bytemuck::bytes_of;
use rustix::net::{SendFlags, sendmsg};
use std::{collections::HashSet, io::IoSlice};

/// Between chunks, other messages get their turn.
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Outbox {
    pub socket: Option<Descriptor>,
    pub closed: bool,
    pub answered: HashSet<u64>,
    /// Goes out before the current chunk's bytes.
    ahead: Vec<u8>,
    /// The message whose chunk is going out, and how much of that is left.
    chunk: Option<(u64, usize)>,
    /// Goes out after them.
    behind: Vec<u8>,
    answer: [u8; 8],
    answer_len: usize,
}

impl Outbox {
    pub fn queue(&mut self, header: Header, letter: &[u8]) {
        self.behind.extend(bytes_of(&header));
        self.behind.extend(letter);
        self.send(&[]);
    }

    /// Does what the socket allows without any message's memory.
    pub fn serve(&mut self) {
        while let Some(socket) = &self.socket {
            let Some(read) = moved(rustix::io::read(socket, &mut self.answer[self.answer_len..]))
            else {
                self.closed = true;
                return;
            };
            if read == 0 {
                break;
            }
            self.answer_len = (self.answer_len + read) % self.answer.len();
            if self.answer_len == 0 {
                self.answered.insert(u64::from_le_bytes(self.answer));
            }
        }
        self.send(&[]);
    }

    /// Gives how many of `bytes` went.
    pub fn write(&mut self, id: u64, bytes: &[u8]) -> usize {
        if self.chunk.is_none() {
            let len = bytes.len().min(CHUNK_BYTES);
            self.ahead.append(&mut self.behind);
            self.ahead.extend(bytes_of(&Header {
                id,
                bytes: len as u64,
                kind: CHUNK,
                ..Header::default()
            }));
            self.chunk = Some((id, len));
        }
        let Some((_, left)) = self.chunk.filter(|chunk| chunk.0 == id) else { return 0 };
        let written = self.send(&bytes[..left]);
        self.chunk = (written < left).then_some((id, left - written));
        if self.chunk.is_none() {
            self.send(&[]);
        }
        written
    }

    /// Sends what is ahead, and then as much of `payload` as fits, which it gives.
    fn send(&mut self, payload: &[u8]) -> usize {
        if self.chunk.is_none() {
            self.ahead.append(&mut self.behind);
        }
        while let Some(socket) =
            self.socket.as_ref().filter(|_| self.ahead.len() + payload.len() > 0)
        {
            let parts = [IoSlice::new(&self.ahead), IoSlice::new(payload)];
            let sent = moved(sendmsg(socket, &parts, &mut Default::default(), SendFlags::NOSIGNAL));
            // A broken socket is left for `serve` to find, after the answers that it still holds.
            let Some(sent @ 1..) = sent else { break };
            let of_payload = sent.saturating_sub(self.ahead.len());
            self.ahead.drain(..sent - of_payload);
            if of_payload > 0 {
                return of_payload;
            }
        }
        0
    }
}
