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
    /// No block crosses from one lane into the next, and a stream keeps to a lane of its own if it can.
    /// So as many streams as there are lanes never wait for each other.
    lane_bytes: usize,
    /// The oldest comes first.
    blocks: Vec<Block<T>>,
}

fn overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

impl<T> Arena<T> {
    pub fn new(range: Range<usize>, lanes: usize) -> Self {
        Self { lane_bytes: range.len() / lanes, range, blocks: Vec::new() }
    }

    /// A block for which nothing has to be waited for, if there is one.
    pub fn try_take(&mut self, bytes: usize, stream: usize, user: &Arc<T>) -> Option<Range<usize>> {
        self.blocks.retain(|block| block.user.strong_count() > 0);
        let range = self.gap(bytes, stream, 0)?;
        self.blocks.push(Block { range: range.clone(), stream, user: Arc::downgrade(user) });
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
        let range = gaps.next().expect("no call needs more than a lane");
        let is_in_the_way =
            |block: &&Block<T>| block.stream != stream && overlap(&block.range, &range);
        let earlier = self.blocks.iter().filter(is_in_the_way);
        let earlier = earlier.filter_map(|block| block.user.upgrade()).collect();
        self.insert(range.clone(), stream, user);
        (range, earlier)
    }

    /// Room between other streams' blocks, if so many of the `oldest` are left out.
    fn gap(&self, bytes: usize, stream: usize, oldest: usize) -> Option<Range<usize>> {
        let taken = self.blocks[oldest..].iter().filter(|block| block.stream != stream);
        let lane = |position: usize| (position - self.range.start) / self.lane_bytes;
        let is_free = |range: &Range<usize>| {
            range.end <= self.range.end
                && lane(range.start) == lane(range.end.max(range.start + 1) - 1)
                && !taken.clone().any(|block| overlap(&block.range, range))
        };
        let preference = |range: &Range<usize>| {
            let mut beside =
                self.blocks.iter().filter(|block| lane(block.range.start) == lane(range.start));
            let is_shared = beside.clone().any(|block| block.stream != stream);
            (is_shared, beside.next().is_none(), range.start)
        };
        let ends = taken.clone().map(|block| block.range.end.next_multiple_of(ALIGNMENT));
        let starts = ends.chain(self.range.clone().step_by(self.lane_bytes));
        starts.map(|start| start..start + bytes).filter(is_free).min_by_key(preference)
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
        let mut arena = Arena::new(0..1024, 2);
        let [a, b, c, d, e] = ['a', 'b', 'c', 'd', 'e'].map(Arc::new);
        assert_eq!(arena.take(512, 1, &a), (0..512, vec![]));
        assert_eq!(arena.take(300, 1, &b), (0..300, vec![]));
        assert_eq!(arena.take(512, 2, &c), (512..1024, vec![]));
        assert_eq!(arena.try_take(1, 3, &d), None);
        assert_eq!(arena.take(400, 3, &d), (0..400, vec![a.clone(), b.clone()]));
        drop(c);
        assert_eq!(arena.try_take(512, 4, &e), Some(512..1024));
    }

    #[test]
    fn two_streams_never_wait_for_each_other() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut arena = Arena::new(0..8192, 2);
        let mut users = Vec::new();
        for _ in 0..2000 {
            users.retain(|_| rng.u8(..4) > 0);
            let user = Arc::new(());
            assert!(arena.take(rng.usize(1..=4096), rng.usize(..2), &user).1.is_empty());
            users.push(user);
        }
    }
}
