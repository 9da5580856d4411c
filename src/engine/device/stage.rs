//! The node stage over NCCL. A device needs megabytes a launch, so it works on runs of chunks:
//!
//! | Stream | For each run |
//! | --- | --- |
//! | `comm` | reduces each chunk to its owner |
//! | `to_host` | copies this rank's chunks to pinned memory, where the ring takes them |
//! | `from_host` | copies them back, once the ring has completed them |
//! | `comm` | broadcasts each chunk from its owner |
//!
//! Every rank queues all of a round's reductions before its first broadcast, so the order is one.

use super::{
    gpu::Gpu,
    one_node::{math, widens},
};
use crate::{
    algorithms::{Algorithm, Hierarchy, Planner},
    cuda::{Group, Span, Staging, Stretch},
    element::Reducer,
    engine::{
        call::Call,
        executor::Executor,
        performer::Memory,
        poll::{both, retry, until},
    },
    error::Result,
    op::{Fault, Shape, Shares, Task},
    topology::{LocalRank, Topology},
    transport::Votes,
};
use std::{
    cell::{Cell, RefCell},
    ops::Range,
};

const RUN_BYTES: usize = 2 << 20;

impl Gpu {
    pub(super) fn can_pipeline(task: &Task<'_>, algorithm: &Algorithm) -> bool {
        matches!(task.shape, Shape::AllReduce | Shape::Broadcast(_))
            && matches!(algorithm, Algorithm::Hierarchy(_))
    }

    #[expect(clippy::await_holding_refcell_ref, reason = "a GPU has one call at a time")]
    pub(super) async fn pipelined(
        &self,
        call: &mut Call<'_, impl Votes>,
        task: &Task<'_>,
        input: Span<'_>,
        output: Span<'_>,
    ) -> Result<(), Fault> {
        let algorithm = call.agree(task).await?;
        let is_root = task.shape == Shape::Broadcast(call.topology.me);
        let data = if is_root { input } else { output };
        if task.has_input() && !is_root {
            self.comm.copy(output, input)?;
        }
        // Between nodes, the work is done in place, on the copy in pinned memory.
        let in_place = Task { input: Shares::NONE, output: Shares::Whole(data.bytes), ..*task };
        for round in in_place.each_round(call.topology) {
            let plan = algorithm.hierarchy(call.topology, round).expect("it can be pipelined");
            let plan = &plan.between_nodes();
            let mut pinned = self.host_output.borrow_mut();
            let stage = DeviceStage {
                gpu: self,
                topology: call.topology,
                channel: call.channel,
                plan,
                shape: task.shape,
                reducer: task.reducer,
                data,
                staging: RefCell::new(pinned.begin()),
                landed: Cell::new(0),
                finished: Cell::new(0),
            };
            let [node_stage, ..] = algorithm.stages();
            let mut executor =
                Executor::new(call.performer(task), plan, call.steps, algorithm.stages());
            let between_nodes = retry(|| {
                let mut staging = stage.staging.borrow_mut();
                let (start, output) = staging.lend();
                let output_start = stage.bytes(0..1).start + start;
                let memory = Memory {
                    input: &[],
                    output,
                    output_start,
                    ready_chunks: stage.landed.get(),
                    is_lent: false,
                };
                let attempt = executor.poll(memory);
                if stage.finished.replace(executor.finished) < executor.finished {
                    stage.channel.note_progress();
                }
                attempt
            });
            let inside_node = async {
                stage.run().await?;
                stage.channel.end_stage(node_stage);
                Ok(())
            };
            both(inside_node, between_nodes).await?;
        }
        Ok(())
    }
}

struct DeviceStage<'a, C> {
    gpu: &'a Gpu,
    topology: &'a Topology,
    channel: &'a C,
    plan: &'a Hierarchy<'a>,
    shape: Shape,
    reducer: Reducer,
    data: Span<'a>,
    /// It holds the round from its start.
    staging: RefCell<Staging<'a>>,
    /// The chunks before this one are in pinned memory, if this rank owns them.
    landed: Cell<usize>,
    /// The network is done with the chunks before this one.
    finished: Cell<usize>,
}

/// Consecutive chunks that take one NCCL operation.
enum Batch {
    /// An equal chunk for each rank in turn, with this rank's.
    Even {
        all: Range<usize>,
        own: Range<usize>,
    },
    Rooted(Range<usize>, LocalRank),
}

impl<C: Votes> DeviceStage<'_, C> {
    /// On this node.
    fn ranks(&self) -> usize {
        self.topology.ranks_here().len()
    }

    fn local_owner(&self, chunk: usize) -> LocalRank {
        self.topology.layout.local_rank(self.plan.owner_here(chunk))
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let count = self.plan.pipeline().chunks;
        let step = RUN_BYTES.div_ceil(self.plan.longest_chunk()).next_multiple_of(self.ranks());
        (0..count).step_by(step).map(move |first| first..count.min(first + step))
    }

    /// In the buffer.
    fn bytes(&self, chunks: Range<usize>) -> Range<usize> {
        self.plan.range(chunks.start).start..self.plan.range(chunks.end - 1).end
    }

    /// This rank's chunks of a run.
    fn stretches(&self, run: Range<usize>) -> impl Iterator<Item = Stretch> {
        let owned = run.filter(|&chunk| self.plan.owner_here(chunk) == self.topology.me);
        owned.map(|chunk| {
            (self.plan.range(chunk), self.plan.range(chunk).start - self.plan.range(0).start)
        })
    }

    /// Where a run ends in pinned memory.
    fn end_of(&self, run: &Range<usize>) -> usize {
        self.bytes(0..run.end).len()
    }

    fn batches(&self, mut run: Range<usize>) -> impl Iterator<Item = Batch> {
        let me = self.topology.local_rank().0;
        let len = |chunk| self.plan.range(chunk).len();
        std::iter::from_fn(move || {
            let first = run.clone().next()?;
            let in_turn = |i| self.local_owner(first + i).0 == i && len(first + i) == len(first);
            if run.len() >= self.ranks() && (0..self.ranks()).all(in_turn) {
                run.start += self.ranks();
                let own = self.bytes(first + me..first + me + 1);
                return Some(Batch::Even { all: self.bytes(first..run.start), own });
            }
            let root = self.local_owner(first);
            run.start += run.clone().take_while(|&chunk| self.local_owner(chunk) == root).count();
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
            let halves = (self.reducer.dtype, self.ranks());
            self.gpu.mean_of_halves(self.channel, halves, Some(data), data, sum).await
        } else {
            self.gpu.launch(self.channel, |group| sum(group, data)).await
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

    async fn run(&self) -> Result<(), Fault> {
        let Gpu { comm, to_host, from_host, .. } = self.gpu;
        let is_root = self.shape == Shape::Broadcast(self.topology.me);
        let has_data = self.shape.reduces() || is_root;
        for run in self.runs() {
            if self.shape.reduces() && self.ranks() > 1 {
                self.reduce(run.clone()).await?;
            }
            to_host.follow(comm)?;
            let stretches = self.stretches(run.clone()).filter(|_| has_data);
            self.staging.borrow_mut().download(to_host, self.data, stretches, self.end_of(&run))?;
        }
        let collect = async {
            for run in self.runs() {
                let has_landed = || self.staging.borrow_mut().has_landed(self.end_of(&run));
                self.gpu.wait_for(self.channel, has_landed).await?;
                self.landed.set(run.end);
            }
            Ok(())
        };
        let publish = async {
            for run in self.runs() {
                until(|| self.finished.get().min(self.landed.get()) >= run.end).await;
                if !is_root {
                    let mut staging = self.staging.borrow_mut();
                    let stretches = self.stretches(run.clone());
                    comm.wait(staging.upload(
                        from_host,
                        self.data,
                        stretches,
                        self.end_of(&run),
                    )?)?;
                }
                self.gpu.launch(self.channel, |group| self.broadcast(group, run)).await?;
            }
            Ok(())
        };
        both(collect, publish).await
    }
}
