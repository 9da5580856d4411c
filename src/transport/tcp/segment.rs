//! What a flow carries: stretches of frames, and notices about the link itself.
//!
//! A position counts the bytes of all the frames that have gone one way on a link. A frame's header
//! counts as coming after its payload. Positions wrap round, and outlive connections.

use crate::transport::Header;
use bytemuck::{Pod, Zeroable};

pub(super) const SEGMENT_BYTES: usize = size_of::<Segment>();
pub(super) const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Payload follows.
    Data,
    /// The same, and one core could not write the frame fast enough. The reader should use several too.
    SharedData,
    /// It only acknowledges, and shows that the flow is alive.
    Beat,
    /// It asks for an acknowledgement as soon as the reader is at its position.
    Query,
    /// The same, from a writer that will send nothing more, and wants nothing more.
    Farewell,
}

/// Any bits are a segment, since peers supply them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Segment {
    /// Of its first byte of payload.
    pub(super) position: u32,
    /// How far its writer has read the other way. Only the first flow's count.
    pub(super) acknowledged: u32,
    len: u32,
    kind: u32,
    /// Of the whole frame.
    pub(super) header: Header,
}

impl Segment {
    #[inline]
    pub(crate) fn data(position: u32, acknowledged: u32, len: usize, header: Header) -> Self {
        Self { position, acknowledged, len: len as u32, kind: Kind::Data as u32, header }
    }

    pub(super) fn notice(kind: Kind, position: u32, acknowledged: u32) -> Self {
        Self { position, acknowledged, kind: kind as u32, ..Self::zeroed() }
    }

    /// The same frame's segment that starts `offset` bytes further on.
    #[inline]
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        Self { position: self.position.wrapping_add(offset as u32), len: len as u32, ..self }
    }

    pub(super) fn shared(self) -> Self {
        Self { kind: Kind::SharedData as u32, ..self }
    }

    /// Returns `None` for nonsense.
    #[inline]
    pub(super) fn kind(&self) -> Option<Kind> {
        use Kind::*;
        [Data, SharedData, Beat, Query, Farewell].get(self.kind as usize).copied()
    }

    /// The bytes of payload that follow.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len as usize
    }
}
