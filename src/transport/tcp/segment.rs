//! What comes before each stretch of a frame's payload on a flow.

use crate::transport::Header;
use bytemuck::{Pod, Zeroable};

pub(super) const SEGMENT_BYTES: usize = size_of::<Segment>();
/// In a segment's length, it says that one core could not write the frame fast enough.
const IS_SHARED: u32 = 1 << 31;

/// Any bits are a segment, since peers supply them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Segment {
    /// Its place among the segments that go this way on the link. It wraps round.
    pub number: u32,
    len_and_flag: u32,
    /// Of the whole frame.
    pub header: Header,
}

impl Segment {
    #[inline]
    pub(crate) fn new(number: u32, len: usize, header: Header) -> Self {
        Self { number, len_and_flag: len as u32, header }
    }

    /// Asks the reader to use several threads too.
    pub(super) fn shared(self) -> Self {
        Self { len_and_flag: self.len_and_flag | IS_SHARED, ..self }
    }

    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.len_and_flag & IS_SHARED != 0
    }

    /// The bytes of payload that follow.
    #[inline]
    pub(super) fn len(&self) -> usize {
        (self.len_and_flag & !IS_SHARED) as usize
    }
}
