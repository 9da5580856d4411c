//! One rank's side of one collective on host memory, over any channel.

use super::{
    executor::{Executor, poll_in_sequence},
    performer::{Memory, Performer},
    poll::retry,
    workspace::{StepMemory, room},
};
use crate::{
    algorithms::{Algorithm, Planner, select},
    element::Reduce,
    op::{Fault, Round, Shape, Shares, Task, Trouble},
    topology::{Rank, Topology},
    transport::Channel,
};

pub(super) struct Call<'a, C> {
    pub topology: &'a Topology,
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
        Performer { topology, channel, reducer: &task.reducer, wire: task.wire }
    }

    pub async fn run(
        &mut self,
        task: &Task<'_, impl Reduce>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Fault> {
        let algorithm = self.agree(task).await?;
        for round in task.rounds(self.topology) {
            self.round(task, algorithm, round, input, output).await?;
        }
        Ok(())
    }

    /// Comes before the rounds. It chooses their algorithm, and has a barrier if that needs one.
    pub async fn agree<R>(&mut self, task: &Task<'_, R>) -> Result<Algorithm, Fault> {
        let algorithm = select(self.topology, task);
        if algorithm.needs_barrier(task) {
            let barrier = Task::barrier();
            let algorithm = select(self.topology, &barrier);
            self.round(&barrier, algorithm, barrier.round(0, 0), &[], &mut []).await?;
        }
        Ok(algorithm)
    }

    pub async fn round(
        &mut self,
        task: &Task<'_, impl Reduce>,
        algorithm: Algorithm,
        round: Round<'_>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Fault> {
        let planner = algorithm.planner(self.topology, round);
        let performer = self.performer(task);
        if planner.pipeline().chunks > 1 {
            let mut executor = Executor::new(performer, &planner, self.steps, algorithm.stages());
            return retry(|| executor.poll(Memory::whole(input, output))).await;
        }
        let mut memory = Memory::whole(input, output);
        let StepMemory { sequence, buffers, .. } = &mut *self.steps;
        sequence.clear();
        // A warm call may come here for the first time, if the direct path took all before it. So
        // every call, and first the join, makes room for any of those.
        sequence.reserve(2 * self.topology.ranks_here().len() + 1);
        room(&mut buffers.partial, self.topology.sizes.short);
        planner.plan(0, |_, action| sequence.push(action));
        buffers.is_encoded = false;
        room(&mut buffers.scratch, planner.scratch_bytes());
        let mut actions = &sequence[..];
        retry(|| poll_in_sequence(&performer, &mut actions, &mut memory, buffers)).await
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
