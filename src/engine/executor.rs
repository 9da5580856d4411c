//! Runs a planner's steps in key order, as their frames allow.

use super::{
    performer::{Memory, Performer},
    workspace::{Progress, Step, StepBuffers, StepMemory},
};
use crate::{
    algorithms::{Action, Key, Pipeline, Planner, When},
    element::Reduce,
    op::Attempt,
    topology::COALESCED_BYTES,
    transport::Channel,
};
use std::task::Poll;

/// A poll goes round the queues at most this often. Its caller then wakes other processes, and
/// sees an abort even while data flow.
const STEPS_PER_POLL: usize = 8;

/// Chunks this small are taken many at a time, so that those for one peer can share a packet.
const SMALL_STEPS: usize = 32;

/// Each is served in key order, and none holds up another.
#[derive(Clone, Copy)]
enum Queue {
    NearSends,
    FarSends,
    Local,
    FarReceives,
    NearReceives,
}

/// The queues of each stage in the timeline.
const STAGES: [&[Queue]; 3] =
    [&[Queue::NearSends, Queue::NearReceives], &[Queue::FarSends], &[Queue::FarReceives]];

/// Does the `actions` of a single chunk one after another, and leaves those that have to wait.
pub(super) fn poll_in_sequence<C: Channel, R: Reduce>(
    performer: &Performer<C, R>,
    actions: &mut &[Action],
    memory: &mut Memory,
    buffers: &mut StepBuffers,
) -> Attempt {
    while let [action, later @ ..] = *actions {
        if performer.perform(*action, memory, buffers)?.is_pending() {
            actions.iter().for_each(|&action| performer.anticipate(action));
            return Poll::Pending;
        }
        *actions = later;
    }
    Poll::Ready(Ok(()))
}

pub(super) struct Executor<'a, C, R, P> {
    performer: Performer<'a, C, R>,
    planner: &'a P,
    pipeline: Pipeline,
    steps: &'a mut StepMemory,
    /// The chunks before this one have all their steps done.
    pub finished: usize,
    /// The least key of the chunks that have yet to be planned, if there are any.
    horizon: Option<Key>,
    /// How many steps of a queue are tried in a row, at least.
    least_steps: usize,
    /// The names of the stages in the timeline, and whether each has steps and has not yet ended.
    stages: [(&'static str, bool); 3],
}

impl<'a, C: Channel, R: Reduce, P: Planner> Executor<'a, C, R, P> {
    pub fn new(
        performer: Performer<'a, C, R>,
        planner: &'a P,
        steps: &'a mut StepMemory,
        stages: [&'static str; 3],
    ) -> Self {
        // A failed call may have left anything here.
        steps.queues.iter_mut().for_each(|queue| queue.clear());
        steps.progress.clear();
        steps.buffers.prepare(planner);
        // How full the queues get depends on timing, so they get all their room now.
        let pipeline = planner.pipeline();
        let most_steps = 4 * (pipeline.window + performer.topology.layout.node_count());
        steps.queues.iter_mut().for_each(|queue| queue.reserve(most_steps));
        steps.progress.reserve(pipeline.window);
        performer.channel.begin_round();
        let least_steps = if planner.longest_frame() <= COALESCED_BYTES { SMALL_STEPS } else { 1 };
        let stages = stages.map(|name| (name, false));
        Self {
            performer,
            planner,
            pipeline,
            steps,
            finished: 0,
            horizon: None,
            least_steps,
            stages,
        }
    }

    pub fn poll(&mut self, mut memory: Memory) -> Attempt {
        let mut is_stalled = [false; 5];
        for _ in 0..STEPS_PER_POLL {
            self.plan_ahead();
            let mut has_stepped = false;
            for (queue, is_stalled) in is_stalled.iter_mut().enumerate() {
                // Taking all that has come before sending more keeps the bytes in flight in the cache.
                let most = if queue >= Queue::FarReceives as usize { STEPS_PER_POLL } else { 1 };
                for _ in 0..most.max(self.least_steps) {
                    let Some(step) = self.next_step(queue, &memory).filter(|_| !*is_stalled) else {
                        break;
                    };
                    let buffers = &mut self.steps.buffers;
                    *is_stalled =
                        self.performer.perform(step.action, &mut memory, buffers)?.is_pending();
                    if !*is_stalled {
                        self.steps.queues[queue].pop();
                        self.steps.progress[step.key.chunk - self.finished].done += 1;
                        has_stepped = true;
                    }
                }
            }
            if !has_stepped {
                break;
            }
        }
        self.plan_ahead();
        self.end_stages();
        if self.finished == self.pipeline.chunks { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn planned(&self) -> usize {
        self.finished + self.steps.progress.len()
    }

    /// Moves the window past the chunks that are finished, and plans those that come into it.
    fn plan_ahead(&mut self) {
        loop {
            while self.steps.progress.front().is_some_and(|chunk| chunk.done == chunk.steps) {
                self.steps.progress.pop_front();
                self.finished += 1;
            }
            if self.planned() == self.pipeline.chunks.min(self.finished + self.pipeline.window) {
                return;
            }
            self.plan_next();
        }
    }

    fn plan_next(&mut self) {
        let chunk = self.planned();
        let topology = self.performer.topology;
        let mut index = 0;
        self.planner.plan(chunk, |when, action| {
            self.performer.prepare(action);
            let (queue, stage) = match action {
                Action::Send { to, .. } if !topology.is_near(to) => (Queue::FarSends, Some(1)),
                Action::Send { .. } | Action::Multicast { .. } => (Queue::NearSends, Some(0)),
                Action::Receive { from, .. } if topology.is_near(from) => {
                    (Queue::NearReceives, Some(0))
                }
                Action::Fold { .. } => (Queue::NearReceives, Some(0)),
                Action::Receive { .. } | Action::Merge { .. } | Action::Combine { .. } => {
                    (Queue::FarReceives, Some(2))
                }
                Action::Copy { .. } | Action::Clear(_) | Action::Quantize { .. } => {
                    (Queue::Local, None)
                }
            };
            let key = self.pipeline.key(chunk, when);
            self.steps.queues[queue as usize].push(Step { key, index, action });
            index += 1;
            if let Some(stage) = stage {
                self.stages[stage].1 = true;
            }
        });
        self.steps.progress.push_back(Progress { done: 0, steps: index });
        self.horizon =
            (chunk + 1 < self.pipeline.chunks).then(|| self.pipeline.key(chunk + 1, When::FIRST));
    }

    /// The first step of a queue, if it may be tried. No chunk that has yet to be planned may have a
    /// step that comes before it.
    fn next_step(&self, queue: usize, memory: &Memory) -> Option<Step> {
        let step = self.steps.queues[queue].peek()?;
        let is_first = self.horizon.is_none_or(|horizon| step.key < horizon);
        let is_due = self.steps.progress[step.key.chunk - self.finished].done == step.index;
        (is_first && is_due && step.key.chunk < memory.ready_chunks).then_some(*step)
    }

    fn end_stages(&mut self) {
        if self.planned() < self.pipeline.chunks {
            return;
        }
        for ((name, is_open), queues) in self.stages.iter_mut().zip(STAGES) {
            if *is_open && queues.iter().all(|&queue| self.steps.queues[queue as usize].is_empty())
            {
                *is_open = false;
                self.performer.channel.end_stage(name);
            }
        }
    }
}
