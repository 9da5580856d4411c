//! A call's input or output on the device, by the positions that its task gives to its bytes.

use crate::{
    cuda::{Conversion, Span},
    element::DType,
};
use std::ops::Range;

/// One buffer, or a list of them laid end to end, whose halves the task sees as `f32`.
#[derive(Clone, Copy)]
pub(super) struct Data<'a> {
    spans: &'a [Span<'a>],
    /// Where each span ends, for the task.
    ends: &'a [usize],
    /// Where the task begins, since a list has one for each bucket.
    start: usize,
    /// From the buffers' type to the task's, and back.
    pub widen: Conversion,
    pub narrow: Conversion,
}

/// What a [`Data`] borrows.
pub(super) struct Placement<'a> {
    spans: &'a [Span<'a>],
    ends: Vec<usize>,
    widen: Conversion,
    narrow: Conversion,
}

impl<'a> Placement<'a> {
    pub fn plain(spans: &'a [Span<'a>]) -> Self {
        Self::converted(spans, Conversion::COPY, Conversion::COPY)
    }

    /// Values are divided by `divisor` on their way in, and multiplied by it on their way out.
    pub fn widened(spans: &'a [Span<'a>], dtype: DType, divisor: f32) -> Self {
        let widen = Conversion::divide(dtype, dtype.widened(), divisor);
        Self::converted(spans, widen, Conversion::divide(dtype.widened(), dtype, divisor.recip()))
    }

    fn converted(spans: &'a [Span<'a>], widen: Conversion, narrow: Conversion) -> Self {
        let ends = spans.iter().scan(0, |end, span| {
            *end += widen.target_bytes(span.bytes);
            Some(*end)
        });
        Self { spans, ends: ends.collect(), widen, narrow }
    }

    pub fn from(&self, start: usize) -> Data<'_> {
        let Self { spans, ref ends, widen, narrow } = *self;
        Data { spans, ends, start, widen, narrow }
    }
}

impl<'a> Data<'a> {
    /// Whether it is one buffer, or none, which NCCL can use where it lies.
    pub fn is_plain(self) -> bool {
        self.spans.len() <= 1 && self.widen == Conversion::COPY
    }

    /// A range of one that is plain.
    pub fn span(self, range: Range<usize>) -> Span<'a> {
        self.parts(range).next().map_or(Span::default(), |(_, span)| span)
    }

    /// The memory that holds a range, each part with its own range from the start of that one.
    pub fn parts(self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, Span<'a>)> {
        let Range { start, end } = self.start + range.start..self.start + range.end;
        let first = self.ends.partition_point(|&span_end| span_end <= start);
        let spans = self.spans[first..].iter().zip(&self.ends[first..]);
        spans.map_while(move |(span, &span_end)| {
            let origin = span_end - self.widen.target_bytes(span.bytes);
            let part = start.max(origin)..end.min(span_end);
            let own = |position: usize| self.widen.source_bytes(position - origin);
            (origin < end).then(|| {
                (part.start - start..part.end - start, span.slice(own(part.start)..own(part.end)))
            })
        })
    }
}
