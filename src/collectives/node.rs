//! The stages inside a node: each piece is reduced to its owner, and published once it is complete.

use super::{
    Board, Fault, Lane, Plan, Progress,
    poll::{both, pause, retry},
    schedule::{Agenda, Key, in_order},
};
use crate::{element::Reduce, topology::LocalRank};
use std::cell::RefCell;

/// The first and the last step of a [`Plan`], which run beside the ring.
pub(crate) trait NodeStage {
    /// Tells `progress` which pieces the ring may have, and publishes those that it has completed.
    async fn run(&self, progress: &Progress, agendas: [&mut Agenda; 2]) -> Result<(), Fault>;

    /// Lends the ring a piece that this rank owns, once it has been collected.
    fn lend<T>(&self, piece: usize, borrow: impl FnOnce(&mut [u8]) -> T) -> T;
}

/// The node stage for host memory. Owners work in the caller's output where they may.
pub(super) struct HostStage<'a, B, R> {
    pub plan: &'a Plan<'a>,
    pub board: &'a B,
    pub reducer: &'a R,
    /// This rank's contribution, unless that is in the output.
    pub input: Option<&'a [u8]>,
    pub output: RefCell<&'a mut [u8]>,
    /// For partial results that are bound for another node's output.
    pub spill: RefCell<&'a mut [u8]>,
}

impl<B: Board, R: Reduce> HostStage<'_, B, R> {
    fn contribution(&self, piece: usize) -> Option<&[u8]> {
        Some(&self.input?[self.plan.range(piece, &self.plan.round.input)])
    }

    fn start_from_input(&self, piece: usize, own: &mut [u8]) {
        self.contribution(piece).into_iter().for_each(|bytes| own.copy_from_slice(bytes));
    }

    /// Sends contributions to the others' pieces, and the results of this rank's own.
    async fn post(&self, progress: &Progress, agenda: &mut Agenda) -> Result<(), Fault> {
        let Self { plan, board, .. } = *self;
        let steps = |piece| match plan.owns(piece) {
            true => plan.shape.spreads().then(|| plan.last_step()),
            false => plan.shape.reduces().then_some(0),
        };
        for Key { piece, step, .. } in in_order(plan, agenda, steps) {
            let lane = if step == 0 { Lane::To(plan.local_owner(piece)) } else { Lane::All };
            if lane == Lane::All {
                progress.completed(plan, piece).await;
            }
            retry(|| match self.contribution(piece) {
                Some(bytes) => board.post(lane, bytes),
                None => self.lend(piece, |bytes| board.post(lane, bytes)),
            })
            .await?;
        }
        Ok(())
    }

    /// Reduces contributions to this rank's pieces, and copies the results of the others'.
    async fn take(
        &self,
        progress: &Progress,
        agenda: &mut Agenda,
        ranks: usize,
    ) -> Result<(), Fault> {
        let Self { plan, board, reducer, .. } = *self;
        let me = plan.layout.local_rank(plan.me);
        let steps = |piece| match plan.owns(piece) {
            true => plan.shape.reduces().then_some(0),
            false => plan.shape.spreads().then(|| plan.last_step()),
        };
        for Key { piece, step, .. } in in_order(plan, agenda, steps) {
            let take = |own: &mut [u8]| match step {
                0 => board.take_each(Lane::To(me), own.len(), |part| {
                    self.start_from_input(piece, own);
                    reducer.fold(own, me.0, ranks, |i| part(LocalRank(i)));
                    progress.collect_before(piece + 1);
                }),
                _ => board.take(plan.local_owner(piece), Lane::All, own),
            };
            retry(|| self.lend(piece, take)).await?;
        }
        Ok(())
    }
}

impl<B: Board, R: Reduce> NodeStage for HostStage<'_, B, R> {
    async fn run(
        &self,
        progress: &Progress,
        [posts, takes]: [&mut Agenda; 2],
    ) -> Result<(), Fault> {
        let ranks = self.plan.layout.ranks_on(self.plan.node()).len();
        if !self.plan.shape.reduces() || ranks == 1 && self.input.is_none() {
            progress.collect_before(self.plan.count());
        }
        if ranks > 1 {
            return both(self.take(progress, takes, ranks), self.post(progress, posts)).await;
        }
        for piece in (0..self.plan.count()).take_while(|_| self.input.is_some()) {
            self.lend(piece, |own| self.start_from_input(piece, own));
            progress.collect_before(piece + 1);
            pause(self.board).await;
        }
        Ok(())
    }

    fn lend<T>(&self, piece: usize, borrow: impl FnOnce(&mut [u8]) -> T) -> T {
        let plan = self.plan;
        if self.input.is_none() || plan.anchor(piece) == Some(plan.me) {
            borrow(&mut self.output.borrow_mut()[plan.range(piece, &plan.round.output)])
        } else {
            borrow(&mut self.spill.borrow_mut()[piece * plan.longest_piece()..][..plan.len(piece)])
        }
    }
}
