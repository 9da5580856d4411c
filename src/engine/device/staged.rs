//! The route that any task can take: through pinned memory, a round at a time. To the algorithms,
//! this rank is then on the host.

use super::{
    launch::{Launch, Stretch},
    proxy::Proxy,
};
use crate::{
    cuda::{Conversion, Flight, Span},
    engine::{call::Call, poll::retry},
    error::Result,
    op::{Fault, Rounds, Shape, Task, View},
    topology::{ROUND_BYTES, Rank},
    transport::Votes,
};

#[derive(Clone, Copy)]
pub(super) struct Staged {
    /// For an exchange, whether the shares that stay in the node also stay on its devices.
    pub skips_node: bool,
}

/// Where the output starts in pinned memory, after the input.
fn output_start(task: &Task) -> usize {
    task.input.total().min(ROUND_BYTES).next_multiple_of(256)
}

fn stretches<'a>(
    view: View,
    room: Span<'a>,
    ranks: impl Iterator<Item = Rank>,
) -> impl Iterator<Item = Stretch<'a>> {
    let ranks = ranks.filter(move |&rank| !view.range(rank).is_empty());
    ranks.map(move |rank| (view.range(rank), room.slice(view.within(ROUND_BYTES).range(rank))))
}

impl Staged {
    pub fn pinned_bytes(task: &Task) -> usize {
        output_start(task) + task.output.total().min(ROUND_BYTES)
    }

    pub fn queue(self, launch: &Launch, flight: &Flight) -> Result<()> {
        let Launch { task, topology, pinned, .. } = launch;
        let target = pinned.slice(output_start(task)..Self::pinned_bytes(task));
        let is_staged = |&rank: &Rank| !(self.skips_node && topology.is_near(rank));
        let is_in_place =
            !task.has_input() && !matches!(task.shape, Shape::Broadcast(_) | Shape::Exchange);
        for (number, round) in task.each_round(topology).enumerate() {
            let sent = stretches(round.input, *pinned, task.input.holders().filter(is_staged));
            launch.read(launch.input, Conversion::COPY, sent)?;
            if is_in_place {
                let own = stretches(round.output, target, [topology.me].into_iter());
                launch.read(launch.output, Conversion::COPY, own)?;
            }
            if self.skips_node && number == 0 {
                flight.signal()?;
                launch.keep_own_share()?;
                launch.on_nccl(|group| launch.exchange_in_node(group))?;
                flight.wait()?;
            } else {
                flight.signal_and_wait()?;
            }
            let received = stretches(round.output, target, task.output.holders().filter(is_staged));
            launch.write(Conversion::COPY, received)?;
        }
        Ok(())
    }

    #[allow(unsafe_code)]
    pub async fn serve<C: Votes>(
        self,
        call: &mut Call<'_, C>,
        task: &Task<'_>,
        proxy: &mut Proxy<'_, C>,
    ) -> Result<(), Fault> {
        let mut algorithm = call.agree(task).await?;
        if self.skips_node {
            algorithm = algorithm.exchange_between_nodes();
        }
        for round in task.each_round(call.topology) {
            retry(|| proxy.poll_signal()).await?;
            let packed = Rounds {
                input: round.input.within(ROUND_BYTES),
                output: round.output.within(ROUND_BYTES),
                ..round
            };
            // SAFETY: the device touches none of the memory between that signal and this release.
            let pinned = unsafe { proxy.flight.pinned_bytes() };
            let (input, output) = pinned.split_at_mut(output_start(task));
            call.rounds(task, &algorithm, packed, input, output).await?;
            proxy.release();
        }
        Ok(())
    }
}
