//! All-to-all, gather and scatter: every byte has one reader, so it goes there directly.

use super::{
    Board, Call, Fault, Lane, Link, Round, Shares, Trouble,
    poll::{both, retry, until},
};
use crate::topology::Rank;
use std::cell::Cell;

impl<L: Link, B: Board> Call<'_, L, B> {
    /// At step `s`, each rank sends to the one `s` places after it, so no rank has two senders.
    pub(super) async fn exchange(
        &self,
        round: Round<'_>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Fault> {
        let Self { layout, me, link, board, .. } = *self;
        let (ranks, piece) = (layout.world_size(), self.workspace.sizes.piece);
        let is_near = |rank| layout.node_of(rank) == layout.node_of(me);
        let steps_received = Cell::new(0);
        let send = async {
            for (step, to) in (1..ranks).map(|step| (step, Rank((me.0 + step) % ranks))) {
                // Many long flows at once overflow a link's queue, and then wait for timeouts.
                if round.width > piece && !is_near(to) {
                    until(|| steps_received.get() + 1 >= step).await;
                }
                for frame in input[round.input.range(to)].chunks(piece) {
                    retry(|| match is_near(to) {
                        true => board.post(Lane::To(layout.local_rank(to)), frame),
                        false => link.send(to, frame),
                    })
                    .await?;
                }
            }
            Ok(())
        };
        let receive = async {
            output[round.output.range(me)].copy_from_slice(&input[round.input.range(me)]);
            let lane = Lane::To(layout.local_rank(me));
            for from in (1..ranks).map(|step| Rank((me.0 + ranks - step) % ranks)) {
                for frame in output[round.output.range(from)].chunks_mut(piece) {
                    retry(|| match is_near(from) {
                        true => board.take(layout.local_rank(from), lane, frame),
                        false => link.recv(from, frame),
                    })
                    .await?;
                }
                steps_received.set(steps_received.get() + 1);
            }
            Ok(())
        };
        both(receive, send).await
    }

    /// Checks that each rank will send this one the count that it expects. `heard` is scratch.
    pub(crate) async fn compare_counts(
        &self,
        sent: &[usize],
        expected: &[usize],
        heard: &mut [usize],
    ) -> Result<(), Fault> {
        let width = size_of::<usize>();
        let view = Shares::Equal { each: width, ranks: sent.len() }.view(0, width);
        let round = Round { input: view, output: view, width };
        self.exchange(round, bytemuck::cast_slice(sent), bytemuck::cast_slice_mut(heard)).await?;
        let Some(from) = (0..sent.len()).find(|&rank| heard[rank] != expected[rank]) else {
            return Ok(());
        };
        let (me, sent, expected) = (self.me, heard[from], expected[from]);
        let sides = format!("sends {sent} elements to {me}, which expects {expected}");
        Err(Trouble::Disagreement(Rank(from), sides).into())
    }
}
