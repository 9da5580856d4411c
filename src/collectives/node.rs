//! The stages inside a node: each piece is reduced to its owner, and published once it is complete.

use super::{
    Board, Fault, Lane,
    plan::Plan,
    poll::{both, retry},
    schedule::{Agenda, Key, Progress, in_order},
};
use crate::{element::Reduce, topology::LocalRank};
use std::cell::RefCell;

/// The first and the last step of a [`Plan`], which run beside the ring.
pub(super) trait NodeStage {
    /// Moves [`Progress::collected`] on, and follows the ring's progress.
    async fn run(&self, agendas: [&mut Agenda; 2]) -> Result<(), Fault>;

    /// Lends the ring a piece that this rank owns.
    fn lend<T>(&self, piece: usize, borrow: impl FnOnce(&mut [u8]) -> T) -> T;
}

/// The node stage for host memory. Owners work in the caller's buffer, so nothing is staged.
pub(super) struct HostStage<'a, B, R> {
    pub plan: &'a Plan<'a>,
    pub progress: &'a Progress,
    pub board: &'a B,
    pub reducer: &'a R,
    pub data: RefCell<&'a mut [u8]>,
}

impl<B: Board, R: Reduce> HostStage<'_, B, R> {
    fn owner(&self, piece: usize) -> LocalRank {
        self.plan.layout.local_rank(self.plan.owner(piece, self.plan.node()))
    }

    /// Sends contributions to the others' pieces, and the results of this rank's own.
    async fn post(&self, agenda: &mut Agenda) -> Result<(), Fault> {
        let Self { plan, progress, board, .. } = *self;
        let previous = plan.layout.after(plan.node(), plan.layout.node_count() - 1);
        let steps = |piece| match plan.owns(piece) {
            true => Some(plan.last_step()),
            false => plan.reduces().then_some(0),
        };
        for Key { piece, step, .. } in in_order(plan, agenda, steps) {
            let lane = if step == 0 { Lane::To(self.owner(piece)) } else { Lane::All };
            if lane == Lane::All {
                if let Some(arrival) = plan.sends(piece, previous).last() {
                    progress.received.finished(plan.key(piece, arrival)).await;
                } else if plan.reduces() {
                    progress.collected.finished(plan.key(piece, 0)).await;
                }
            }
            retry(|| self.lend(piece, |bytes| board.post(lane, bytes))).await?;
        }
        Ok(())
    }

    /// Reduces contributions to this rank's pieces, and copies the results of the others'.
    async fn take(&self, agenda: &mut Agenda, ranks: usize) -> Result<(), Fault> {
        let Self { plan, progress, board, reducer, .. } = *self;
        let me = plan.layout.local_rank(plan.me);
        let steps = |piece| match plan.owns(piece) {
            true => plan.reduces().then_some(0),
            false => Some(plan.last_step()),
        };
        for key @ Key { piece, step, .. } in in_order(plan, agenda, steps) {
            let take = |own: &mut [u8]| match step {
                0 => board.take_each(Lane::To(me), own.len(), |part| {
                    reducer.fold(own, me.0, ranks, |i| part(LocalRank(i)));
                }),
                _ => board.take(self.owner(piece), Lane::All, own),
            };
            retry(|| self.lend(piece, take)).await?;
            progress.collected.finish(key);
        }
        Ok(())
    }
}

impl<B: Board, R: Reduce> NodeStage for HostStage<'_, B, R> {
    async fn run(&self, [posts, takes]: [&mut Agenda; 2]) -> Result<(), Fault> {
        match self.plan.layout.ranks_on(self.plan.node()).len() {
            1 => {
                self.progress.collected.finish(self.plan.key(self.plan.pieces.count(), 0));
                Ok(())
            }
            ranks => both(self.take(takes, ranks), self.post(posts)).await,
        }
    }

    fn lend<T>(&self, piece: usize, borrow: impl FnOnce(&mut [u8]) -> T) -> T {
        borrow(&mut self.data.borrow_mut()[self.plan.pieces.range(piece)])
    }
}
