//! One call's send, its receive, or both.

use super::frame::Label;
use crate::{
    element::Bytes,
    net::LinkError,
    topology::{ContextId, ProcessId},
};
use slotmap::{Key, KeyData, new_key_type};

new_key_type! {
    pub(crate) struct TransferId;
}

impl TransferId {
    #[inline]
    pub(super) fn to_wire(self) -> u64 {
        self.data().as_ffi()
    }

    #[inline]
    pub(super) fn from_wire(id: u64) -> Self {
        KeyData::from_ffi(id).into()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Half {
    Send,
    Receive,
}

/// What the other end of a matched message does about NCCL.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Counterpart {
    Plain,
    Offering,
    /// It has launched, and this end had not. So many such messages have come before it in that context,
    /// with that peer and in that direction.
    Ahead(u32),
}

/// How far one half of a transfer has come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// It needs more frames from its peer.
    Listening,
    /// It only has frames to send.
    Sending,
    /// Its last frames may be in the link's backlog.
    Flushing,
    Done,
}

/// The part of a message that is in host memory now. On the host, that is all of it.
pub(super) struct Window<B> {
    pub start: usize,
    pub bytes: B,
}

pub(crate) struct Send {
    pub(super) peer: ProcessId,
    pub(super) label: Label,
    pub(super) stage: Stage,
    pub(super) window: Option<Window<&'static [u8]>>,
    /// Whether its eager frame or its request has gone.
    pub(super) is_announced: bool,
    /// How much of the peer's allowance for eager bytes it holds.
    pub(super) allowance: usize,
    /// The receiver's id, once that has cleared it.
    pub(super) receive: Option<u64>,
    pub(super) credit: usize,
    pub(super) sent: usize,
    /// Whether it is among the peer's streams.
    pub(super) is_streaming: bool,
    /// Whether its window stays for as long as it does, and whether it has lent some of that to the link.
    pub(super) is_on_host: bool,
    pub(super) has_lent: bool,
    pub(super) counterpart: Counterpart,
}

pub(crate) struct Receive {
    /// `None` stands for any process, until a message has matched.
    pub(super) peer: Option<ProcessId>,
    pub(super) label: Label,
    pub(super) stage: Stage,
    pub(super) window: Option<Window<Bytes<'static>>>,
    pub(super) is_on_host: bool,
    /// The sender's id, once its message has matched.
    pub(super) send: Option<u64>,
    pub(super) is_clear_queued: bool,
    pub(super) is_clear_sent: bool,
    pub(super) received: usize,
    /// An eager message that has come before there was a window for it.
    pub(super) parked: Option<Vec<u8>>,
    pub(super) counterpart: Counterpart,
}

pub(crate) enum Failure {
    Link(ProcessId, LinkError),
    Mismatch { from: ProcessId, sent: Label, expected: Label },
}

pub(crate) struct Transfer {
    pub(super) context: ContextId,
    pub(super) send: Option<Send>,
    pub(super) receive: Option<Receive>,
    /// Whether its success goes into the table's list, since no thread polls this very transfer.
    pub(super) is_reported: bool,
    pub failure: Option<Box<Failure>>,
    /// Whether a frame of it has moved since this was last taken.
    pub has_moved: bool,
}

impl Send {
    /// Without `bytes`, they will be lent a window at a time.
    #[inline]
    pub fn new(peer: ProcessId, label: Label, bytes: Option<&'static [u8]>) -> Self {
        Self {
            peer,
            label,
            stage: Stage::Listening,
            window: bytes.map(|bytes| Window { start: 0, bytes }),
            is_announced: false,
            allowance: 0,
            receive: None,
            credit: 0,
            sent: 0,
            is_streaming: false,
            is_on_host: bytes.is_some(),
            has_lent: false,
            counterpart: Counterpart::Plain,
        }
    }

    /// The bytes that could go now.
    #[inline]
    pub(super) fn ready(&self) -> &'static [u8] {
        let Some(Window { start, bytes }) = self.window.as_ref().filter(|_| self.is_announced)
        else {
            return &[];
        };
        let rest = &bytes[self.sent - start..];
        &rest[..rest.len().min(self.credit.saturating_sub(self.sent))]
    }

    /// The memory from which it has lent.
    #[inline]
    pub(super) fn lent(&self) -> Option<&'static [u8]> {
        self.window.as_ref().filter(|_| self.has_lent).map(|window| window.bytes)
    }

    /// The stage that its frames so far put it in.
    #[inline]
    pub(super) fn due_stage(&self) -> Stage {
        if self.receive.is_none() || self.credit.max(self.sent) < self.label.bytes {
            Stage::Listening
        } else if !self.is_announced || self.sent < self.label.bytes {
            Stage::Sending
        } else {
            Stage::Flushing
        }
    }
}

impl Receive {
    /// Without `bytes`, they will be lent a window at a time.
    #[inline]
    pub fn new(peer: Option<ProcessId>, label: Label, bytes: Option<Bytes<'static>>) -> Self {
        Self {
            peer,
            label,
            stage: Stage::Listening,
            is_on_host: bytes.is_some(),
            window: bytes.map(|bytes| Window { start: 0, bytes }),
            send: None,
            is_clear_queued: false,
            is_clear_sent: false,
            received: 0,
            parked: None,
            counterpart: Counterpart::Plain,
        }
    }

    /// Where `len` bytes go that start at `offset`, if those are the next and there is room for them.
    #[inline]
    pub(super) fn room(&mut self, offset: usize, len: usize) -> Option<&mut [u8]> {
        let Window { start, bytes } = self.window.as_mut().filter(|_| offset == self.received)?;
        bytes.0.get_mut(offset - *start..)?.get_mut(..len)
    }

    #[inline]
    pub(super) fn due_stage(&self) -> Stage {
        if self.send.is_none() || self.received < self.label.bytes {
            Stage::Listening
        } else if !self.is_clear_sent {
            Stage::Sending
        } else {
            Stage::Flushing
        }
    }
}

impl Transfer {
    #[inline]
    pub fn new(
        context: ContextId,
        send: Option<Send>,
        receive: Option<Receive>,
        is_reported: bool,
    ) -> Self {
        Self { context, send, receive, is_reported, failure: None, has_moved: false }
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.send.as_ref().is_none_or(|send| send.stage == Stage::Done)
            && self.receive.as_ref().is_none_or(|receive| receive.stage == Stage::Done)
    }

    pub fn sender(&self) -> Option<ProcessId> {
        self.receive.as_ref()?.peer
    }

    /// The name and the peer of each half that still needs its peer.
    pub fn awaited(&self) -> impl Iterator<Item = (&'static str, Option<ProcessId>)> {
        let receive = self.receive.iter().filter(|receive| {
            receive.stage != Stage::Done && !(receive.parked.is_some() && receive.is_clear_sent)
        });
        let send = self.send.iter().filter(|send| send.stage != Stage::Done);
        receive
            .map(|receive| ("recv", receive.peer))
            .chain(send.map(|send| ("send", Some(send.peer))))
    }
}
