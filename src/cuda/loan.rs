//! Lends a caller's device buffer to one of the library's streams.

use super::{Region, Span, Stream};

/// Unless it is [ended](Self::end), dropping it keeps the buffer's next users behind whatever that
/// stream has left to do.
pub(crate) struct Loan<'a> {
    region: &'a Region,
    /// It is `None` once the loan has ended.
    borrower: Option<Stream>,
}

impl<'a> Loan<'a> {
    pub(crate) fn new(region: &'a Region, borrower: &Stream) -> Self {
        Self { region, borrower: Some(borrower.clone()) }
    }

    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the buffer is borrowed until the loan ends, and then its stream waits.
        unsafe { Span::new(self.region.address, self.region.bytes) }
    }

    /// For a caller that has seen the work on the buffer end.
    pub(crate) fn end(mut self) {
        self.borrower = None;
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // A wait for work from outside a capture would break it.
        if let Some(borrower) = &self.borrower
            && !self.region.stream.is_capturing().unwrap_or(false)
        {
            let _ = self.region.stream.follow(borrower);
        }
    }
}
