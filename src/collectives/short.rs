//! The path with the fewest hops, for buffers so small that only latency counts.

use super::{
    Board, Call, Fault, Lane, Link, Shape, Task,
    poll::{both, retry},
};
use crate::{
    element::Reduce,
    topology::{LocalRank, Node},
};

const LEADER: LocalRank = LocalRank(0);

impl<L: Link, B: Board> Call<'_, L, B> {
    /// Every small collective is an allreduce, in which each rank hears from all the others.
    pub(super) async fn short(
        &mut self,
        task: &Task<'_, impl Reduce>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Fault> {
        let (me, in_output) = (self.me, task.starts_in_output(self.me));
        if task.shape.spreads() {
            // The overlay passes on one rank's bytes where the others give zeros.
            let own = if in_output { task.output.of(me) } else { 0..0 };
            output[..own.start].fill(0);
            output[own.end..].fill(0);
        }
        if task.shape.spreads() || in_output {
            return self.short_all_reduce(output, &task.reducer).await;
        }
        let mut spill = self.workspace.take_spill(input.len());
        let all = &mut spill[..input.len()];
        all.copy_from_slice(input);
        self.short_all_reduce(all, &task.reducer).await?;
        if task.shape == Shape::ReduceScatter {
            output.copy_from_slice(&all[task.input.of(me)]);
        }
        self.workspace.spill = spill;
        Ok(())
    }

    pub(crate) async fn short_all_reduce(
        &mut self,
        data: &mut [u8],
        reducer: &impl Reduce,
    ) -> Result<(), Fault> {
        let (layout, board) = (self.layout, self.board);
        let (me, ranks) =
            (layout.local_rank(self.me), layout.ranks_on(layout.node_of(self.me)).len());
        let fold = |lane, data: &mut [u8]| {
            board.take_each(lane, data.len(), |part| {
                reducer.fold(data, me.0, ranks, |i| part(LocalRank(i)));
            })
        };
        if ranks == 1 {
            self.recursive_doubling(data, reducer).await
        } else if layout.node_count() == 1 {
            retry(|| board.post(Lane::All, data)).await?;
            retry(|| fold(Lane::All, data)).await
        } else if me == LEADER {
            retry(|| fold(Lane::To(LEADER), data)).await?;
            self.recursive_doubling(data, reducer).await?;
            retry(|| board.post(Lane::All, data)).await
        } else {
            retry(|| board.post(Lane::To(LEADER), data)).await?;
            retry(|| board.take(LEADER, Lane::All, data)).await
        }
    }

    /// Among the nodes' leaders. A power of two of them take seats; the first few seats also stand
    /// for the node after theirs, which hands its data in and gets the result back.
    async fn recursive_doubling(
        &mut self,
        data: &mut [u8],
        reducer: &impl Reduce,
    ) -> Result<(), Fault> {
        let (layout, link) = (self.layout, self.link);
        let theirs = &mut self.workspace.scratch[..data.len()];
        let seats = 1 << layout.node_count().ilog2();
        let shared = layout.node_count() - seats;
        let node_at = |seat: usize| seat + seat.min(shared);
        let leader = |node: usize| layout.ranks_on(Node(node))[LEADER.0];
        let ranks = |first: usize, end: usize| layout.ranks_across(Node(first), end - first);

        let node = layout.node_of(self.me).0;
        let seat = if node < 2 * shared { node / 2 } else { node - shared };
        if node != node_at(seat) {
            retry(|| link.send(leader(node - 1), data)).await?;
            return retry(|| link.recv(leader(node - 1), data)).await;
        }
        if seat < shared {
            retry(|| link.recv(leader(node + 1), theirs)).await?;
            reducer.merge(data, ranks(node, node + 1), theirs, ranks(node + 1, node + 2));
        }
        for span in (0..seats.ilog2()).map(|round| 1 << round) {
            let partner = leader(node_at(seat ^ span));
            both(retry(|| link.send(partner, data)), retry(|| link.recv(partner, theirs))).await?;
            let covered = |seat: usize| {
                let first = seat & !(span - 1);
                ranks(node_at(first), node_at(first + span))
            };
            reducer.merge(data, covered(seat), theirs, covered(seat ^ span));
        }
        if seat < shared {
            retry(|| link.send(leader(node + 1), data)).await?;
        }
        Ok(())
    }
}
