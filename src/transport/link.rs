//! What a transport provides: frames to and from one process, in order, without ever waiting.

use super::{ChannelId, Header};
use crate::net::LinkError;

pub(crate) trait Link: Send {
    /// The most payload in a frame.
    fn max_payload(&self) -> usize;

    /// Whether a wait for this link may be long and steady, so that spinning would waste a core.
    fn crosses_network(&self) -> bool {
        false
    }

    /// Takes a whole frame, or returns false if there is no room. Once the peer has read all earlier
    /// frames, there is room. With `more`, the link may hold it back until the next send or flush.
    fn send(&mut self, header: &Header, payload: &[u8], more: bool) -> Result<bool, LinkError>;

    /// As `send`, but the link may count on the payload staying as it is, in place of a copy. The caller
    /// must [`repay`](Self::repay) it before it changes or frees it, and soon once the link is recalling.
    fn lend(&mut self, header: &Header, payload: &[u8], more: bool) -> Result<bool, LinkError> {
        self.send(header, payload, more)
    }

    /// Whether the link still counts on some of these bytes.
    fn is_lent(&mut self, _part: &[u8]) -> bool {
        false
    }

    /// Whether it can send nothing until its loans are repaid.
    fn is_recalling(&self) -> bool {
        false
    }

    /// Ends the loans from `memory` that have some of `part`, by copying what is still needed.
    fn repay(&mut self, _memory: &[u8], _part: &[u8]) {}

    /// Returns true once the frames taken so far will arrive with no further call here.
    fn flush(&mut self) -> Result<bool, LinkError> {
        Ok(true)
    }

    /// Whether the channel's large frames have left this machine, or another's are waiting behind them.
    /// A process that ends without a word would otherwise lose them, since the peer's acknowledgement
    /// then resets the connection.
    fn has_dispatched(&mut self, _: ChannelId) -> bool {
        true
    }

    /// Whether a frame was refused, and room for it must come as news from the peer. That news may be
    /// behind the peer's own frames.
    fn awaits_acknowledgement(&mut self) -> bool {
        false
    }

    /// The header of the next frame, once that has come. Its length is at most `max_payload`.
    fn peek(&mut self) -> Result<Option<Header>, LinkError>;

    /// May come before `peek`, from a reader that expects the next frame to have this header. It
    /// lets the link put the payload straight into `room`, which is left unspecified if another
    /// frame comes. Returns how much of the payload is there, or `None` if nothing has come.
    fn anticipate(&mut self, _: &Header, _room: &mut [u8]) -> Result<Option<usize>, LinkError> {
        Ok(Some(0))
    }

    /// Copies that frame's payload from `offset` on into `rest`, as far as it has come, and returns
    /// how many bytes that was. Each call must go on from where the last one ended.
    fn read(&mut self, offset: usize, rest: &mut [u8]) -> Result<usize, LinkError>;

    /// Whether all that had come has been read, so that `peek` would need a system call.
    fn is_drained(&self) -> bool {
        false
    }

    /// Moves on from that frame, which must have been read to its end.
    fn pop(&mut self);
}
