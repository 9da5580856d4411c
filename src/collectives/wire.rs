//! Moves the ring's pieces in a wire format.

use super::{Link, Step};
use crate::{element::Wire, topology::Rank};
use std::task::{Poll, ready};

/// One direction of the ring.
pub(super) struct Codec<'a> {
    wire: Wire,
    frame: &'a mut [u8],
    /// Whether `frame` holds a piece that is still on its way.
    encoded: bool,
}

impl<'a> Codec<'a> {
    pub fn new(wire: Wire, frame: &'a mut [u8]) -> Self {
        Self { wire, frame, encoded: false }
    }

    pub fn send(&mut self, link: &impl Link, to: Rank, piece: &[u8]) -> Step {
        if self.wire == Wire::Exact {
            return link.send(to, piece);
        }
        let frame = &mut self.frame[..self.wire.encoded_len(piece.len())];
        if !self.encoded {
            self.wire.encode(frame, piece);
        }
        let step = link.send(to, frame);
        self.encoded = step.is_pending();
        step
    }

    pub fn recv(&mut self, link: &impl Link, from: Rank, piece: &mut [u8]) -> Step {
        if self.wire == Wire::Exact {
            return link.recv(from, piece);
        }
        let frame = &mut self.frame[..self.wire.encoded_len(piece.len())];
        ready!(link.recv(from, frame))?;
        self.wire.decode(piece, frame);
        Poll::Ready(Ok(()))
    }

    /// Gives a complete piece the value that the other nodes will decode. Encoding that value again
    /// loses nothing more, so it reaches every node unchanged.
    pub fn round(&mut self, piece: &mut [u8]) {
        if self.wire != Wire::Exact {
            let frame = &mut self.frame[..self.wire.encoded_len(piece.len())];
            self.wire.encode(frame, piece);
            self.wire.decode(piece, frame);
        }
    }
}
