//! The frames of messages.

use crate::{
    element::DType,
    op::Operand,
    topology::ContextId,
    transport::{FIRST_MESSAGE_KIND, Header},
};
use std::fmt;

/// What one end of a message tells the other about NCCL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NcclUse {
    None,
    /// It would launch later messages on NCCL, if the two had a communicator.
    Offered,
    /// It has launched this one, so the other end must too.
    Launched,
}

/// What a send and its receive must agree on, apart from `nccl`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    pub tag: u64,
    pub dtype: DType,
    pub bytes: usize,
    pub nccl: NcclUse,
}

impl Label {
    #[inline]
    pub fn new<H>(tag: u64, buffer: &Operand<H>) -> Self {
        Self { tag, dtype: buffer.dtype, bytes: buffer.bytes, nccl: NcclUse::None }
    }

    #[inline]
    pub(super) fn agrees_with(self, other: Self) -> bool {
        Self { nccl: other.nccl, ..self } == other
    }
}

/// `10 × f32`
impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}", self.bytes / self.dtype.size(), self.dtype)
    }
}

/// `send` and `receive` are the ids that the two ends have for their transfers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Frame {
    /// The payload is the whole message.
    Eager {
        label: Label,
        send: u64,
    },
    Request {
        label: Label,
        send: u64,
    },
    /// Without `has_room`, the sender must also wait for credit.
    Clear {
        label: Label,
        receive: u64,
        has_room: bool,
    },
    /// The receiver has room for the bytes up to `end`.
    Credit {
        send: u64,
        end: usize,
    },
    Data {
        receive: u64,
        offset: usize,
    },
}

const EAGER: u16 = FIRST_MESSAGE_KIND;
const REQUEST: u16 = EAGER + 1;
const CLEAR: u16 = EAGER + 2;
const CLEAR_WITHOUT_ROOM: u16 = EAGER + 3;
const CREDIT: u16 = EAGER + 4;
const DATA: u16 = EAGER + 5;

impl Frame {
    #[inline]
    pub fn header(self, context: ContextId, payload_len: usize) -> Header {
        let labelled = |kind, label: Label, id| {
            (
                kind,
                [id, label.bytes as u64, label.tag],
                u16::from_le_bytes([label.dtype as u8, label.nccl as u8]),
            )
        };
        let (kind, words, detail) = match self {
            Self::Eager { label, send } => labelled(EAGER, label, send),
            Self::Request { label, send } => labelled(REQUEST, label, send),
            Self::Clear { label, receive, has_room: true } => labelled(CLEAR, label, receive),
            Self::Clear { label, receive, .. } => labelled(CLEAR_WITHOUT_ROOM, label, receive),
            Self::Credit { send, end } => (CREDIT, [send, end as u64, 0], 0),
            Self::Data { receive, offset } => (DATA, [receive, offset as u64, 0], 0),
        };
        Header { context: context.0, words, len: payload_len as u32, kind, detail }
    }

    /// Returns `None` for nonsense, which only a broken peer sends.
    #[inline]
    pub fn of(header: &Header) -> Option<Self> {
        let [id, size, tag] = header.words;
        let size = size as usize;
        let [dtype, nccl] = header.detail.to_le_bytes().map(usize::from);
        let nccl = *[NcclUse::None, NcclUse::Offered, NcclUse::Launched].get(nccl)?;
        let label = Label { tag, dtype: *DType::ALL.get(dtype)?, bytes: size, nccl };
        match (header.kind, header.payload_len()) {
            (EAGER, len) if len == size => Some(Self::Eager { label, send: id }),
            (REQUEST, 0) => Some(Self::Request { label, send: id }),
            (CLEAR, 0) => Some(Self::Clear { label, receive: id, has_room: true }),
            (CLEAR_WITHOUT_ROOM, 0) => Some(Self::Clear { label, receive: id, has_room: false }),
            (CREDIT, 0) => Some(Self::Credit { send: id, end: size }),
            (DATA, _) => Some(Self::Data { receive: id, offset: size }),
            _ => None,
        }
    }
}
