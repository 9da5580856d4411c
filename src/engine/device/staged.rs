//! Any task, through pinned memory a round at a time: to the algorithms, this rank is on the host.

use super::gpu::Gpu;
use crate::{
    cuda::{Span, Stretch},
    engine::call::Call,
    op::{Fault, Rounds, Shape, Task, View},
    topology::{ROUND_BYTES, Rank},
    transport::Votes,
};

fn stretches(view: View, ranks: impl Iterator<Item = Rank>) -> impl Iterator<Item = Stretch> {
    ranks.map(move |rank| (view.range(rank), view.within(ROUND_BYTES).range(rank).start))
}

impl Gpu {
    #[expect(clippy::await_holding_refcell_ref, reason = "a GPU has one call at a time")]
    pub(super) async fn staged(
        &self,
        call: &mut Call<'_, impl Votes>,
        task: &Task<'_>,
        input: Span<'_>,
        output: Span<'_>,
    ) -> Result<(), Fault> {
        let algorithm = call.agree(task).await?;
        let mut host_input = self.host_input.borrow_mut();
        let mut host_output = self.host_output.borrow_mut();
        let input_end = task.input.total().min(ROUND_BYTES);
        let output_end = task.output.total().min(ROUND_BYTES);
        let is_in_place =
            !task.has_input() && !matches!(task.shape, Shape::Broadcast(_) | Shape::Exchange);
        for round in task.each_round(call.topology) {
            let mut source = host_input.begin();
            let mut target = host_output.begin();
            if task.has_input() {
                let shares = stretches(round.input, task.input.holders());
                source.download(&self.comm, input, shares, input_end)?;
            }
            if is_in_place {
                let own = stretches(round.output, [call.topology.me].into_iter());
                target.download(&self.comm, output, own, output_end)?;
            } else {
                target.claim(output_end);
            }
            let has_landed = || Ok(target.has_landed(output_end)? && source.has_landed(input_end)?);
            self.wait_for(call.channel, has_landed).await?;

            let packed = Rounds {
                input: round.input.within(ROUND_BYTES),
                output: round.output.within(ROUND_BYTES),
                ..round
            };
            call.rounds(task, &algorithm, packed, source.lend().1, target.lend().1).await?;
            target.upload(
                &self.comm,
                output,
                stretches(round.output, task.output.holders()),
                output_end,
            )?;
        }
        Ok(())
    }
}
