//! One rank's side of one collective on host memory, over any channel.

use super::{
    executor::{Executor, poll_in_sequence},
    performer::{Lender, Performer},
    poll::retry,
    workspace::{StepMemory, room},
};
use crate::{
    algorithms::{Algorithm, Planner, select},
    element::Reduce,
    op::{Fault, Rounds, Shape, Shares, Task, Trouble},
    topology::{Estimates, Rank, Topology},
    transport::Channel,
};

pub(super) struct Call<'a, C> {
    pub topology: &'a Topology,
    pub estimates: Estimates,
    pub channel: &'a C,
    pub steps: &'a mut StepMemory,
}

impl<'a, C: Channel> Call<'a, C> {
    #[inline]
    pub fn performer<'b, R>(&self, task: &'b Task<R>) -> Performer<'b, C, R>
    where
        'a: 'b,
    {
        let Self { topology, channel, .. } = *self;
        Performer { topology, channel, reducer: &task.reducer, encodings: task.encodings }
    }

    pub async fn run(
        &mut self,
        task: &Task<'_, impl Reduce>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Fault> {
        let algorithm = self.agree(task).await?;
        self.rounds(task, &algorithm, task.all_rounds(self.topology), input, output).await
    }

    #[inline]
    pub fn select<R>(&self, task: &Task<'_, R>) -> Algorithm {
        select(self.topology, &self.estimates, task)
    }

    /// Comes before the rounds. It chooses their algorithm, and has a barrier if that needs one.
    pub async fn agree<R>(&mut self, task: &Task<'_, R>) -> Result<Algorithm, Fault> {
        let algorithm = self.select(task);
        if algorithm.needs_barrier(task) {
            let barrier = Task::barrier();
            let round = barrier.all_rounds(self.topology);
            self.rounds(&barrier, &self.select(&barrier), round, &[], &mut []).await?;
        }
        Ok(algorithm)
    }

    pub async fn rounds(
        &mut self,
        task: &Task<'_, impl Reduce>,
        algorithm: &Algorithm,
        rounds: Rounds<'_>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Fault> {
        let planner = algorithm.planner(self.topology, rounds);
        let performer = self.performer(task);
        let mut lender = Lender { channel: self.channel, input, output };
        if planner.pipeline().chunks > 1 {
            let mut executor = Executor::new(performer, &planner, self.steps, algorithm.stages());
            return retry(|| executor.poll(lender.memory())).await;
        }
        let StepMemory { sequence, buffers, .. } = &mut *self.steps;
        sequence.clear();
        // A warm call may come here for the first time, if the direct path took all before it. So
        // every call, and first the join, makes room for any of those.
        sequence.reserve(2 * self.topology.ranks_here().len() + 1);
        room(&mut buffers.partial, self.topology.sizes.short);
        planner.plan(0, |_, action| {
            performer.prepare(action);
            sequence.push(action);
        });
        buffers.prepare(&planner);
        let mut actions = &sequence[..];
        retry(|| poll_in_sequence(&performer, &mut actions, &mut lender.memory(), buffers)).await
    }

    /// Checks that each rank will send this one the count that it expects. No signature can hold
    /// every pair's count.
    pub async fn compare_counts(
        &mut self,
        sent: &[usize],
        expected: &[usize],
        heard: &mut Vec<usize>,
    ) -> Result<(), Fault> {
        heard.resize(sent.len(), 0);
        let shares = Shares::Equal { each: size_of::<usize>(), ranks: sent.len() };
        let task = Task::moving(Shape::Exchange, shares, shares);
        self.run(&task, bytemuck::cast_slice(sent), bytemuck::cast_slice_mut(heard)).await?;
        let Some(from) = (0..sent.len()).find(|&rank| heard[rank] != expected[rank]) else {
            return Ok(());
        };
        let me = self.topology.me;
        let sides =
            format!("sends {} elements to {me}, which expects {}", heard[from], expected[from]);
        Err(Trouble::Disagreement(Rank(from), sides).into())
    }
}
