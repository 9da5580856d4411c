//! A job of one node: each collective is NCCL's own, and never touches the host.

use super::gpu::{Gpu, WIDE_BYTES};
use crate::{
    cuda::{Group, Math, Span},
    element::{DType, ReduceOp, Reducer},
    engine::call::Call,
    error::Result,
    op::{Fault, Shape, Shares, Task},
    topology::{LocalRank, Rank},
    transport::Votes,
};

impl Gpu {
    pub(super) async fn on_one_node(
        &self,
        call: &Call<'_, impl Votes>,
        task: &Task<'_>,
        input: Span<'_>,
        output: Span<'_>,
    ) -> Result<(), Fault> {
        let channel = call.channel;
        let me = call.topology.me;
        let ranks = call.topology.layout.world_size();
        let local = |rank: Rank| call.topology.layout.local_rank(rank);
        let everyone = || (0..ranks).map(Rank);
        let sent = |rank| input.slice(task.input.of(rank));
        let received = |rank| output.slice(task.output.of(rank));
        let own = if task.has_input() { sent(me) } else { received(me) };
        let keeps_a_copy = ranks == 1 || !task.shape.reduces();
        if task.has_input() && received(me).bytes > 0 && keeps_a_copy {
            self.comm.copy(received(me), own)?;
        }
        match task.shape {
            _ if ranks == 1 => Ok(()),
            Shape::AllReduce => self.reduce(call, task.reducer, output, own, None).await,
            Shape::Reduce(root) => self.reduce(call, task.reducer, output, own, Some(root)).await,
            Shape::ReduceScatter if widens(task.reducer) => {
                for root in everyone() {
                    self.reduce(call, task.reducer, output, sent(root), Some(root)).await?;
                }
                Ok(())
            }
            Shape::ReduceScatter => {
                self.launch(channel, |group| {
                    group.reduce_scatter(output, input, math(task.reducer))
                })
                .await?;
                Ok(self.finish_mean(task.reducer, output, ranks)?)
            }
            Shape::Broadcast(root) => {
                self.launch(channel, |group| group.broadcast(own, local(root))).await
            }
            Shape::AllGather if matches!(task.output, Shares::Equal { .. }) => {
                self.launch(channel, |group| group.all_gather(output, received(me))).await
            }
            Shape::AllGather => {
                let each = |group: &Group| {
                    everyone().try_for_each(|root| group.broadcast(received(root), local(root)))
                };
                self.launch(channel, each).await
            }
            Shape::Exchange => {
                let with = |group: &Group, peer| {
                    group.send(sent(peer), local(peer))?;
                    group.recv(received(peer), local(peer))
                };
                let peers = || everyone().filter(|&peer| peer != me);
                self.launch(channel, |group| peers().try_for_each(|peer| with(group, peer))).await
            }
        }
    }

    /// To `root`, or to all.
    async fn reduce(
        &self,
        call: &Call<'_, impl Votes>,
        reducer: Reducer,
        to: Span<'_>,
        from: Span<'_>,
        root: Option<Rank>,
    ) -> Result<(), Fault> {
        let channel = call.channel;
        let ranks = call.topology.layout.world_size();
        let math = math(reducer);
        let gets_result = root.is_none_or(|root| root == call.topology.me);
        let root: Option<LocalRank> = root.map(|root| call.topology.layout.local_rank(root));
        if !widens(reducer) {
            self.launch(channel, |group| group.reduce(to, from, math, root)).await?;
            if gets_result {
                self.finish_mean(reducer, to, ranks)?;
            }
            return Ok(());
        }
        for start in (0..from.bytes).step_by(WIDE_BYTES / 2) {
            let stretch = start..from.bytes.min(start + WIDE_BYTES / 2);
            let to = gets_result.then(|| to.slice(stretch.clone()));
            let from = from.slice(stretch);
            let sum = |group: &Group, wide: Span| group.reduce(wide, wide, math, root);
            self.mean_of_halves(channel, (reducer.dtype, ranks), to, from, sum).await?;
        }
        Ok(())
    }

    fn finish_mean(&self, reducer: Reducer, sums: Span<'_>, ranks: usize) -> Result<()> {
        let sums = (reducer.dtype, sums);
        if reducer.op == ReduceOp::Avg {
            self.kernels.scale(&self.comm, sums, sums, ranks as f32)
        } else {
            Ok(())
        }
    }

    /// Has `sum` add up a node's halves as `f32`, scaled as on the host, and narrows their mean.
    pub(super) async fn mean_of_halves(
        &self,
        channel: &impl Votes,
        (dtype, ranks): (DType, usize),
        to: Option<Span<'_>>,
        from: Span<'_>,
        sum: impl FnOnce(&Group, Span) -> Result<()>,
    ) -> Result<(), Fault> {
        let wide = self.wide.span().slice(0..2 * from.bytes);
        let power = ranks.next_power_of_two() as f32;
        self.kernels.scale(&self.comm, (DType::F32, wide), (dtype, from), power)?;
        self.launch(channel, |group| sum(group, wide)).await?;
        if let Some(to) = to {
            self.kernels.scale(
                &self.comm,
                (dtype, to),
                (DType::F32, wide),
                ranks as f32 / power,
            )?;
        }
        Ok(())
    }
}

pub(super) fn widens(reducer: Reducer) -> bool {
    reducer.op == ReduceOp::Avg && reducer.dtype.is_half()
}

pub(super) fn math(reducer: Reducer) -> Math {
    Math::of(reducer.dtype, reducer.op).expect("what NCCL lacks is staged")
}
