//! Shares a fixed amount of working memory among all the calls of a process.
//!
//! A call is given its block when it is queued, long before it runs. Calls on one stream run in turn,
//! so they share blocks freely. Calls on different streams get different blocks while there is room,
//! and only then does one have to wait for another.

use std::{
    ops::Range,
    sync::{Arc, Weak},
};

/// Blocks start on multiples of this.
const ALIGNMENT: usize = 256;

struct Block<T> {
    range: Range<usize>,
    stream: usize,
    /// The block is free once this is gone.
    user: Weak<T>,
}

pub(super) struct Arena<T> {
    range: Range<usize>,
    /// The oldest comes first.
    blocks: Vec<Block<T>>,
}

fn overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

impl<T> Arena<T> {
    pub fn new(range: Range<usize>) -> Self {
        Self { range, blocks: Vec::new() }
    }

    /// A block for which nothing has to be waited for, if there is one.
    pub fn try_take(&mut self, bytes: usize, stream: usize, user: &Arc<T>) -> Option<Range<usize>> {
        self.blocks.retain(|block| block.user.strong_count() > 0);
        let range = self.gap(bytes, stream, 0)?;
        self.insert(range.clone(), stream, user);
        Some(range)
    }

    /// A block, and the users that must have ended before it is touched.
    pub fn take(
        &mut self,
        bytes: usize,
        stream: usize,
        user: &Arc<T>,
    ) -> (Range<usize>, Vec<Arc<T>>) {
        self.blocks.retain(|block| block.user.strong_count() > 0);
        let mut gaps = (0..=self.blocks.len()).filter_map(|oldest| self.gap(bytes, stream, oldest));
        let range = gaps.next().expect("no call needs more than the whole arena");
        let is_in_the_way =
            |block: &&Block<T>| block.stream != stream && overlap(&block.range, &range);
        let earlier = self.blocks.iter().filter(is_in_the_way);
        let earlier = earlier.filter_map(|block| block.user.upgrade()).collect();
        self.insert(range.clone(), stream, user);
        (range, earlier)
    }

    /// The first room between other streams' blocks, if so many of the `oldest` are left out.
    fn gap(&self, bytes: usize, stream: usize, oldest: usize) -> Option<Range<usize>> {
        let taken = self.blocks[oldest..].iter().filter(|block| block.stream != stream);
        let ends = taken.clone().map(|block| block.range.end.next_multiple_of(ALIGNMENT));
        let is_free = |range: &Range<usize>| {
            range.end <= self.range.end && !taken.clone().any(|block| overlap(&block.range, range))
        };
        let candidates = ends.chain([self.range.start]).map(|start| start..start + bytes);
        candidates.filter(is_free).min_by_key(|range| range.start)
    }

    /// A block inside the new one is forgotten, since the new user ends after that one's.
    fn insert(&mut self, range: Range<usize>, stream: usize, user: &Arc<T>) {
        self.blocks.retain(|block| block.range.start < range.start || block.range.end > range.end);
        self.blocks.push(Block { range, stream, user: Arc::downgrade(user) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_waits_only_for_other_streams_and_only_when_there_is_no_room() {
        let mut arena = Arena::new(0..1024);
        let [a, b, c, d, e] = ['a', 'b', 'c', 'd', 'e'].map(Arc::new);
        assert_eq!(arena.take(512, 1, &a), (0..512, vec![]));
        assert_eq!(arena.take(300, 1, &b), (0..300, vec![]));
        assert_eq!(arena.take(512, 2, &c), (512..1024, vec![]));
        assert_eq!(arena.try_take(1, 3, &d), None);
        assert_eq!(arena.take(400, 3, &d), (0..400, vec![a.clone(), b.clone()]));
        drop(c);
        assert_eq!(arena.try_take(512, 4, &e), Some(512..1024));
    }
}
