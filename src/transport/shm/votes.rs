//! Tells a node's ranks whether each has brought device memory to its latest call, and whether one
//! has given up its work on the device. A process has an entry in its table for each live context.

use super::segment::{Segment, VoteEntry};
use crate::topology::ContextId;
use std::sync::atomic::{
    AtomicUsize,
    Ordering::{Relaxed, Release, SeqCst},
};

/// Set in the last vote of a rank that is about to abort NCCL.
const ABORTING: u64 = 1 << 63;
/// The mark of a free entry. A used one has the inverse of its context's id.
const FREE: u64 = 0;

pub(crate) struct Vote {
    pub call: u64,
    pub on_device: bool,
    pub is_aborting: bool,
}

pub(crate) struct VoteTables<'a> {
    segment: &'a Segment,
    me: usize,
}

impl<'a> VoteTables<'a> {
    #[inline]
    pub(super) fn new(segment: &'a Segment, me: usize) -> Self {
        Self { segment, me }
    }

    #[inline]
    pub fn cast(&self, entry: usize, context: ContextId, call: u64, on_device: bool) {
        let entry = &self.segment.votes(self.me)[entry];
        entry.vote.store(call << 1 | u64::from(on_device), Release);
        entry.context.store(!context.0, Release);
    }

    pub fn announce_abort(&self, entry: usize) {
        self.segment.votes(self.me)[entry].vote.fetch_or(ABORTING, SeqCst);
    }

    pub fn clear(&self, entry: usize) {
        self.segment.votes(self.me)[entry].context.store(FREE, SeqCst);
    }

    /// The latest vote of the process at `place`, unless it has not voted or has left the context.
    /// `hint` remembers where that was found.
    pub fn find(&self, place: usize, context: ContextId, hint: &AtomicUsize) -> Option<Vote> {
        let table = self.segment.votes(place);
        let is_it = |entry: &VoteEntry| entry.context.load(SeqCst) == !context.0;
        if !is_it(&table[hint.load(Relaxed)]) {
            hint.store(table.iter().position(is_it)?, Relaxed);
        }
        let entry = &table[hint.load(Relaxed)];
        let vote = entry.vote.load(SeqCst);
        // The entry may have passed to another context meanwhile.
        is_it(entry).then_some(Vote {
            call: (vote & !ABORTING) >> 1,
            on_device: vote & 1 == 1,
            is_aborting: vote & ABORTING != 0,
        })
    }
}
