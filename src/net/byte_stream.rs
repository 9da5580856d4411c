//! What a link needs of a connection. Tests give it connections that exist only in memory.

use super::Statistics;
use std::io::{IoSlice, IoSliceMut};

/// Why nothing more will ever pass to or from a process.
#[derive(Clone, Debug)]
pub(crate) enum LinkError {
    /// It is gone, or has sent nonsense.
    Closed,
    /// It could not be called, for this reason.
    Unreachable(Box<str>),
    /// The fault is this process's own.
    Local(Box<str>),
    /// It is alive but cannot keep the link, for this reason.
    Remote(Box<str>),
}

/// One connection has ended. That says nothing of the process at its other end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Closed;

/// No method waits. Reads and writes return how many bytes have moved, and must be given some to move.
pub(crate) trait ByteStream: Send + Sync {
    /// If the parts `end_record`, the kernel adds no later write to their packets, which it would do
    /// whatever the limit on unsent bytes.
    fn write(&self, parts: &[IoSlice], end_record: bool) -> Result<usize, Closed>;

    /// Returns true once all that was written will arrive with no further call here.
    fn flush(&self) -> Result<bool, Closed> {
        Ok(true)
    }

    /// Fills the parts in order. What it does not fill is left unspecified.
    fn read(&self, parts: &mut [IoSliceMut]) -> Result<usize, Closed>;

    /// How many bytes reads are sure to give now.
    fn available(&self) -> usize;

    /// Whether anything has come that has not been read.
    fn has_unread(&self) -> bool {
        self.available() > 0
    }

    /// Whether some of that has left the socket, so that no event will tell of it.
    fn has_buffered(&self) -> bool {
        false
    }

    /// Has the other end's reads end after what has been written.
    fn finish(&self);

    /// Ends the connection both ways.
    fn close(&self);

    /// Whether the bytes cross a network, so that its delay, loss and rate are worth measuring.
    fn is_remote(&self) -> bool {
        false
    }

    fn statistics(&self) -> Statistics {
        Statistics::default()
    }

    /// Has writes wait while this much is unsent. With `None`, only the socket's buffer limits that.
    fn limit_unsent(&self, _bytes: Option<usize>) {}

    /// Whether all that was written has left this machine. If not, an event comes once it has, and the
    /// limit on unsent bytes must then be set again.
    fn has_sent_all(&self) -> bool {
        true
    }

    fn withstand_loss(&self) {}

    /// Has the kernel try again to send what the socket holds. Returns false if that is nothing.
    fn nudge(&self) -> bool {
        false
    }
}
