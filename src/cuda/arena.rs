//! Shares a fixed amount of working memory among all the calls of a process.
//!
//! A call is given its block when it is queued, long before it runs. Calls on one stream run in turn,
//! so they share blocks freely. Calls on different streams get different blocks while there is room,
//! and only then does one have to wait for another.

use crate::element::overlap;
use std::{
    ops::Range,
    sync::{Arc, Weak},
};

/// Blocks start on multiples of this.
const ALIGNMENT: usize = 256;

/// Whom a block is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Tenant {
    pub context: usize,
    pub stream: usize,
}

struct Block<T: ?Sized> {
    range: Range<usize>,
    tenant: Tenant,
    /// The block is free once this is gone.
    user: Weak<T>,
}

pub(super) struct Arena<T: ?Sized> {
    /// No block crosses from one into the next, and a context keeps to one of its own if it can. So as
    /// many contexts as there are lanes never wait for each other.
    lanes: Vec<Range<usize>>,
    /// The oldest comes first.
    blocks: Vec<Block<T>>,
}

impl<T: ?Sized> Arena<T> {
    pub fn new(range: Range<usize>, lanes: usize) -> Self {
        let each = range.len() / lanes;
        Self {
            lanes: range.step_by(each).map(|start| start..start + each).collect(),
            blocks: Vec::new(),
        }
    }

    /// A block for which nothing has to be waited for, if there is one.
    pub fn try_take(
        &mut self,
        bytes: usize,
        tenant: Tenant,
        user: &Arc<T>,
    ) -> Option<Range<usize>> {
        self.blocks.retain(|block| block.user.strong_count() > 0);
        let range = self.gap(&self.lanes, bytes, tenant, 0)?;
        self.blocks.push(Block { range: range.clone(), tenant, user: Arc::downgrade(user) });
        Some(range)
    }

    /// A block, and the users that must have ended before it is touched.
    pub fn take(
        &mut self,
        bytes: usize,
        tenant: Tenant,
        user: &Arc<T>,
    ) -> (Range<usize>, Vec<Arc<T>>) {
        self.blocks.retain(|block| block.user.strong_count() > 0);
        let lanes = self.own_lane(tenant).map_or(&self.lanes[..], std::slice::from_ref);
        let mut gaps =
            (0..=self.blocks.len()).filter_map(|oldest| self.gap(lanes, bytes, tenant, oldest));
        let range = gaps.next().expect("no call needs more than a lane");
        let is_in_the_way =
            |block: &&Block<T>| block.tenant != tenant && overlap(&block.range, &range);
        let earlier = self.blocks.iter().filter(is_in_the_way);
        let earlier = earlier.filter_map(|block| block.user.upgrade()).collect();
        // A block inside the new one is forgotten, since the new user ends after that one's.
        self.blocks.retain(|block| block.range.start < range.start || block.range.end > range.end);
        self.blocks.push(Block { range: range.clone(), tenant, user: Arc::downgrade(user) });
        (range, earlier)
    }

    /// A lane that no other context is using, and if possible one that this one is.
    fn own_lane(&self, tenant: Tenant) -> Option<&Range<usize>> {
        let contexts = |lane: &Range<usize>| {
            let blocks = self.blocks.iter().filter(|block| overlap(&block.range, lane));
            Vec::from_iter(blocks.map(|block| block.tenant.context))
        };
        let own = self
            .lanes
            .iter()
            .filter(|lane| contexts(lane).iter().all(|&context| context == tenant.context));
        own.min_by_key(|lane| contexts(lane).is_empty())
    }

    /// The first room between other streams' blocks, if so many of the `oldest` are left out.
    fn gap(
        &self,
        lanes: &[Range<usize>],
        bytes: usize,
        tenant: Tenant,
        oldest: usize,
    ) -> Option<Range<usize>> {
        let taken = self.blocks[oldest..].iter().filter(|block| block.tenant != tenant);
        let is_free = |range: &Range<usize>| {
            lanes.iter().any(|lane| lane.start <= range.start && range.end <= lane.end)
                && !taken.clone().any(|block| overlap(&block.range, range))
        };
        let ends = taken.clone().map(|block| block.range.end.next_multiple_of(ALIGNMENT));
        let starts = ends.chain(lanes.iter().map(|lane| lane.start));
        starts.map(|start| start..start + bytes).filter(is_free).min_by_key(|range| range.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_waits_only_for_other_streams_and_only_when_there_is_no_room() {
        let mut arena = Arena::new(0..1024, 2);
        let [a, b, c, d, e] = ['a', 'b', 'c', 'd', 'e'].map(Arc::new);
        let of = |context| Tenant { context, stream: context };
        assert_eq!(arena.take(512, of(1), &a), (0..512, vec![]));
        assert_eq!(arena.take(300, of(1), &b), (0..300, vec![]));
        assert_eq!(arena.take(512, of(2), &c), (512..1024, vec![]));
        assert_eq!(arena.try_take(1, of(3), &d), None);
        assert_eq!(arena.take(400, of(3), &d), (0..400, vec![a.clone(), b.clone()]));
        drop(c);
        assert_eq!(arena.try_take(512, of(4), &e), Some(512..1024));
    }

    #[test]
    fn two_contexts_never_wait_for_each_other() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut arena = Arena::new(0..8192, 2);
        let mut users = Vec::new();
        for _ in 0..2000 {
            users.retain(|_| rng.u8(..4) > 0);
            let tenant = Tenant { context: rng.usize(..2), stream: rng.usize(..2) };
            let user = Arc::new(tenant.context);
            let (_, earlier) = arena.take(rng.usize(1..=4096), tenant, &user);
            assert!(earlier.iter().all(|other| *other == user));
            users.push(user);
        }
    }
}
