//! Any task, through pinned memory a round at a time: to the algorithms, this rank is on the host.

use super::{Gpu, LiveCall, Span, memory::Stretch};
use crate::{
    collectives::{Fault, Round, Task, View},
    element::Reducer,
    topology::{ROUND_BYTES, Rank},
    transport::Peers,
};

fn stretches(view: View, ranks: impl Iterator<Item = Rank>) -> impl Iterator<Item = Stretch> {
    ranks.map(move |rank| (view.range(rank), view.within(ROUND_BYTES).range(rank).start))
}

impl Gpu {
    pub(super) async fn staged<P: Peers>(
        &self,
        call: &mut LiveCall<'_, P>,
        task: &Task<'_, Reducer>,
        input: Span,
        output: Span,
    ) -> Result<(), Fault> {
        let Self { comm, host_input, host_output, .. } = self;
        call.agree(task).await?;
        if let Some(own) = task.seed(call.me) {
            comm.copy(output.slice(own), input)?;
        }
        for round in task.rounds(&call.workspace.sizes, call.layout.world_size()) {
            if task.starts_in_output(call.me) {
                host_output.download(
                    comm,
                    output,
                    stretches(round.output, [call.me].into_iter()),
                )?;
            } else {
                host_input.download(comm, input, stretches(round.input, task.input.holders()))?;
            }
            self.wait(call.board, comm.mark()?).await?;
            // SAFETY: every copy so far is complete, and the next is queued after these borrows end.
            let [source, target] = [(host_input, task.input), (host_output, task.output)]
                .map(|(memory, shares)| unsafe { memory.lend(0..shares.total().min(ROUND_BYTES)) });
            let [input, result] = [round.input, round.output].map(|view| view.within(ROUND_BYTES));
            call.round(task, Round { input, output: result, ..round }, source, target).await?;
            host_output.upload(comm, output, stretches(round.output, task.output.holders()))?;
        }
        Ok(())
    }
}
