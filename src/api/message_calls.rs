//! The calls between two ranks.

use super::context::HeterParallelContext;
use crate::{
    element::{DType, Element},
    engine::Label,
    error::Result,
    op::{Buffer, BufferMut, Buffers, Kind},
};
use std::time::Duration;

/// What [`probe`](HeterParallelContext::probe) tells of a message that waits for its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender.
    pub from: usize,
    /// The tag.
    pub tag: u64,
    /// The number of elements.
    pub len: usize,
    pub(super) dtype: DType,
}

impl Envelope {
    /// Whether its elements are of type `T`.
    pub fn holds<T: Element>(&self) -> bool {
        self.dtype == T::DTYPE
    }
}

/// Messages arrive in order for each sender, receiver and tag. One that waits holds up no other and
/// no collective, and any threads may make these calls at once. A rank may send to itself.
///
/// # Errors
/// A peer that is no rank is refused, and the context stays usable. A receive of
/// another length or type than its message, a lost rank and the timeout each fail the context.
impl HeterParallelContext {
    /// Sends `data` with tag 0, and waits until rank `to` receives it.
    pub fn send<T: Element>(&self, data: &(impl Buffer<T> + ?Sized), to: usize) -> Result<()> {
        self.send_tagged(data, to, 0)
    }

    /// Fills `data` with the next message of tag 0 from rank `from`.
    pub fn recv<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        from: usize,
    ) -> Result<()> {
        self.recv_tagged(data, from, 0).map(drop)
    }

    /// As [`send`](Self::send), with a tag.
    pub fn send_tagged<T: Element>(
        &self,
        data: &(impl Buffer<T> + ?Sized),
        to: usize,
        tag: u64,
    ) -> Result<()> {
        self.run(Kind::Send { to, tag }, Buffers::input(data.input())).map(drop)
    }

    /// Fills `data` with the next message of this tag from a rank, or with `None` from any. Gives
    /// the sender.
    pub fn recv_tagged<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<usize> {
        let sender =
            self.run(Kind::Recv { from: from.into(), tag }, Buffers::output(data.output()))?;
        Ok(sender.unwrap_or_default())
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at once, so that a ring of them cannot
    /// deadlock.
    pub fn send_recv<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        to: usize,
        output: &mut (impl BufferMut<T> + ?Sized),
        from: usize,
    ) -> Result<()> {
        self.run(Kind::SendRecv { to, from }, Buffers::both(input.input(), output.output()))
            .map(drop)
    }

    /// Waits up to `limit` for a message that no receive has taken, and leaves it there. `None`
    /// stands for any sender, or any tag. As in a receive, a sender that has left is a lost rank.
    pub fn probe(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
        limit: Duration,
    ) -> Result<Option<Envelope>> {
        let found = self.inner.probe(from.into(), tag.into(), limit)?;
        Ok(found.map(|(from, Label { tag, dtype, bytes, .. })| Envelope {
            from: from.0,
            tag,
            len: bytes / dtype.size(),
            dtype,
        }))
    }
}
