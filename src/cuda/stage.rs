//! The node stage over NCCL. A device needs megabytes a launch, so it works on runs of pieces:
//!
//! | Stream | For each run |
//! | --- | --- |
//! | `comm` | reduces each piece to its owner |
//! | `to_host` | copies this rank's pieces to pinned memory, where the ring takes them |
//! | `from_host` | copies them back, once the ring has completed them |
//! | `comm` | broadcasts each piece from its owner |
//!
//! Every rank queues all of a round's reductions before its first broadcast, so the order is one.

use super::{
    Gpu, LiveCall, Span,
    memory::Stretch,
    nccl::Group,
    one_node::{math, widens},
};
use crate::{
    collectives::{Agenda, Fault, NodeStage, Plan, Progress, Shape, Task, both},
    element::Reducer,
    error::Result,
    topology::{LocalRank, Sizes},
    transport::{ActiveBoard, Peers},
};
use std::ops::Range;

const RUN_BYTES: usize = 2 << 20;

impl Gpu {
    pub(super) fn can_pipeline(task: &Task<'_, Reducer>, sizes: &Sizes) -> bool {
        matches!(task.shape, Shape::AllReduce | Shape::Broadcast(_)) && !task.is_short(sizes)
    }

    pub(super) async fn pipelined<P: Peers>(
        &self,
        call: &mut LiveCall<'_, P>,
        task: &Task<'_, Reducer>,
        input: Span,
        data: Span,
    ) -> Result<(), Fault> {
        call.agree(task).await?;
        if task.seed(call.me).is_some() {
            self.comm.copy(data, input)?;
        }
        let (layout, sizes) = (call.layout, call.workspace.sizes);
        for round in task.rounds(&sizes, layout.world_size()) {
            let plan = &Plan::new(layout, call.me, &sizes, task.shape, round);
            let ranks = layout.ranks_on(plan.node()).len();
            let stage = DeviceStage {
                gpu: self,
                board: call.board,
                plan,
                reducer: task.reducer,
                data,
                ranks,
            };
            call.pipeline(task, plan, &stage).await?;
        }
        Ok(())
    }
}

struct DeviceStage<'a, P> {
    gpu: &'a Gpu,
    board: &'a ActiveBoard<'a, P>,
    plan: &'a Plan<'a>,
    reducer: Reducer,
    data: Span,
    /// On this node.
    ranks: usize,
}

/// Consecutive pieces that take one NCCL operation.
enum Batch {
    /// An equal piece for each rank in turn, with this rank's.
    Even {
        all: Range<usize>,
        own: Range<usize>,
    },
    Rooted(Range<usize>, LocalRank),
}

impl<P: Peers> DeviceStage<'_, P> {
    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let count = self.plan.count();
        let step = RUN_BYTES.div_ceil(self.plan.longest_piece()).next_multiple_of(self.ranks);
        (0..count).step_by(step).map(move |first| first..count.min(first + step))
    }

    /// In the buffer.
    fn bytes(&self, pieces: Range<usize>) -> Range<usize> {
        let range = |piece| self.plan.range(piece, &self.plan.round.output);
        range(pieces.start).start..range(pieces.end - 1).end
    }

    /// Pinned memory holds the round from its start.
    fn stretch(&self, piece: usize) -> Stretch {
        let range = self.bytes(piece..piece + 1);
        (range.clone(), range.start - self.bytes(0..1).start)
    }

    fn owned(&self, run: Range<usize>) -> impl Iterator<Item = usize> {
        run.filter(|&piece| self.plan.owns(piece))
    }

    fn batches(&self, mut run: Range<usize>) -> impl Iterator<Item = Batch> {
        let (plan, me) = (self.plan, self.plan.layout.local_rank(self.plan.me).0);
        std::iter::from_fn(move || {
            let first = run.clone().next()?;
            let in_turn =
                |i| plan.local_owner(first + i).0 == i && plan.len(first + i) == plan.len(first);
            if run.len() >= self.ranks && (0..self.ranks).all(in_turn) {
                run.start += self.ranks;
                let own = self.bytes(first + me..first + me + 1);
                return Some(Batch::Even { all: self.bytes(first..run.start), own });
            }
            let root = plan.local_owner(first);
            run.start += run.clone().take_while(|&piece| plan.local_owner(piece) == root).count();
            Some(Batch::Rooted(self.bytes(first..run.start), root))
        })
    }

    async fn reduce(&self, run: Range<usize>) -> Result<(), Fault> {
        let bytes = self.bytes(run.clone());
        let data = self.data.slice(bytes.clone());
        // `memory` holds the run, perhaps widened.
        let sum = |group: &Group, memory: Span| {
            let factor = if widens(self.reducer) { 2 } else { 1 };
            let offset = |position: usize| (position - bytes.start) * factor;
            let at = |range: Range<usize>| memory.slice(offset(range.start)..offset(range.end));
            self.batches(run.clone()).try_for_each(|batch| match batch {
                Batch::Even { all, own } => {
                    group.reduce_scatter(at(own), at(all), math(self.reducer))
                }
                Batch::Rooted(range, root) => {
                    group.reduce(at(range.clone()), at(range), math(self.reducer), Some(root))
                }
            })
        };
        if widens(self.reducer) {
            let halves = (self.reducer.dtype, self.ranks);
            self.gpu.mean_of_halves(self.board, halves, Some(data), data, sum).await
        } else {
            self.gpu.launch(self.board, |group| sum(group, data)).await
        }
    }

    fn broadcast(&self, group: &Group, run: Range<usize>) -> Result<()> {
        self.batches(run).try_for_each(|batch| match batch {
            Batch::Even { all, own } => {
                group.all_gather(self.data.slice(all), self.data.slice(own))
            }
            Batch::Rooted(range, root) => group.broadcast(self.data.slice(range), root),
        })
    }
}

impl<P: Peers> NodeStage for DeviceStage<'_, P> {
    async fn run(&self, progress: &Progress, _: [&mut Agenda; 2]) -> Result<(), Fault> {
        let Gpu { comm, to_host, from_host, host_output: pinned, .. } = self.gpu;
        let (plan, reduces) = (self.plan, self.plan.shape.reduces());
        let is_root = plan.shape == Shape::Broadcast(plan.me);
        let stretches = |run| self.owned(run).map(|piece| self.stretch(piece));
        let mut landings = Vec::new();
        for run in self.runs() {
            if reduces && self.ranks > 1 {
                self.reduce(run.clone()).await?;
            }
            // Even with nothing to copy: the last round's pieces must first leave pinned memory.
            to_host.follow(comm)?;
            if reduces || is_root {
                pinned.download(to_host, self.data, stretches(run))?;
            }
            landings.push(to_host.mark()?);
        }
        let collect = async {
            for (run, landed) in self.runs().zip(landings) {
                self.gpu.wait(self.board, landed).await?;
                progress.collect_before(run.end);
            }
            Ok(())
        };
        let publish = async {
            for run in self.runs() {
                for piece in self.owned(run.clone()) {
                    progress.completed(plan, piece).await;
                }
                if !is_root {
                    pinned.upload(from_host, self.data, stretches(run.clone()))?;
                    comm.follow(from_host)?;
                }
                self.gpu.launch(self.board, |group| self.broadcast(group, run)).await?;
            }
            Ok(())
        };
        both(collect, publish).await
    }

    fn lend<T>(&self, piece: usize, borrow: impl FnOnce(&mut [u8]) -> T) -> T {
        let (range, start) = self.stretch(piece);
        // SAFETY: a collected piece has landed. It is copied back only once complete, and from
        // then on the ring only reads it. Borrows do not nest.
        borrow(unsafe { self.gpu.host_output.lend(start..start + range.len()) })
    }
}
