//! Lends callers' device buffers to the library's streams.

use super::{Region, Span, Stream};

/// Unless it is [ended](Self::end), dropping it keeps the buffers' next users behind whatever those
/// streams have left to do.
pub(crate) struct Loan<'a> {
    regions: Vec<&'a Region>,
    streams: Vec<Stream>,
}

impl<'a> Loan<'a> {
    pub(crate) fn new(regions: impl IntoIterator<Item = &'a Region>, streams: &[&Stream]) -> Self {
        let streams = streams.iter().map(|&stream| stream.clone()).collect();
        Self { regions: regions.into_iter().collect(), streams }
    }

    /// The buffers, in the order in which they were given.
    pub(crate) fn spans(&self) -> impl Iterator<Item = Span<'_>> + Clone {
        // SAFETY: the buffers are borrowed until the loan ends, and then their streams wait.
        self.regions.iter().map(|region| unsafe { Span::new(region.address, region.bytes) })
    }

    /// For a caller that has seen the work on the buffers end.
    pub(crate) fn end(mut self) {
        self.regions.clear();
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // A wait for work from outside a capture would break it.
        for region in self.regions.iter().filter(|r| !r.stream.is_capturing().unwrap_or(false)) {
            for stream in &self.streams {
                let _ = region.stream.follow(stream);
            }
        }
    }
}
