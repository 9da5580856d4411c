//! Whether buffers share memory. Each is given as the range of its bytes' addresses.

use std::ops::Range;

/// Whether two buffers share a byte, as no output may with any other buffer of its call.
#[inline]
pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// Whether any two of these buffers share a byte.
pub fn have_overlap(buffers: impl IntoIterator<Item = Range<usize>>) -> bool {
    let mut buffers: Vec<_> = buffers.into_iter().filter(|buffer| !buffer.is_empty()).collect();
    buffers.sort_unstable_by_key(|buffer| buffer.start);
    buffers.windows(2).any(|pair| overlap(&pair[0], &pair[1]))
}
