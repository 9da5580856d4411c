//! The header that every frame has, on every link.

use crate::{op::Signature, topology::ContextId};
use bytemuck::{Pod, Zeroable};

const COLLECTIVE: u16 = 0;
/// Asks the peer to send nothing more on a channel, until it gets [`RESUME`].
pub(super) const PAUSE: u16 = 1;
pub(super) const RESUME: u16 = 2;
/// The kinds from this one on belong to the messages.
pub(crate) const FIRST_MESSAGE_KIND: u16 = 3;

/// From this size on, a frame's bytes count for more than its latency.
pub(super) const BULK_BYTES: usize = 16 << 10;
/// From this size on, lending a payload to a link costs less than having it copied.
pub(crate) const LOAN_BYTES: usize = 48 << 10;

/// The frames of one channel keep their order. Those of different channels do not block each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChannelId {
    pub context: ContextId,
    pub call: u64,
}

impl ChannelId {
    /// The messages of all contexts.
    pub(crate) const MESSAGES: Self = Self { context: ContextId::WORLD, call: u64::MAX };
}

/// Any bits are a header, since peers supply them.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub context: u64,
    /// In a collective's frame, these are its signature, which starts with the call's number.
    pub words: [u64; 3],
    /// The bytes of the payload that follows.
    pub len: u32,
    pub kind: u16,
    pub detail: u16,
}

impl Header {
    #[inline]
    pub(super) fn collective(context: ContextId, signature: Signature, len: usize) -> Self {
        let words = bytemuck::cast(signature);
        Self { context: context.0, words, len: len as u32, kind: COLLECTIVE, detail: 0 }
    }

    pub(super) fn notice(kind: u16, about: ChannelId) -> Self {
        Self { context: about.context.0, words: [about.call, 0, 0], len: 0, kind, detail: 0 }
    }

    #[inline]
    pub(super) fn signature(&self) -> Signature {
        bytemuck::cast(self.words)
    }

    /// The channel that the frame is on, or that a notice is about.
    #[inline]
    pub(super) fn channel(&self) -> ChannelId {
        if self.kind >= FIRST_MESSAGE_KIND {
            return ChannelId::MESSAGES;
        }
        ChannelId { context: ContextId(self.context), call: self.words[0] }
    }

    #[inline]
    pub(crate) fn payload_len(&self) -> usize {
        self.len as usize
    }
}
