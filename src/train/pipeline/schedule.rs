//! The order of one rank's tasks, which follows from the bounds of its own edges.
//!
//! It must not depend on what has arrived: the shards of a layer make collective calls inside their
//! tasks, so all of them need the same order.

use super::{Edge, graph::Task};

/// Gives each task with its micro-batch. Every task ticks once for each, but the learning rate
/// works only on its first tick, and optimize on its last.
pub(super) struct Schedule {
    edges: Vec<Edge>,
    tasks: &'static [Task],
    ticks: [usize; 4],
    micro_batches: usize,
}

impl Schedule {
    /// Runs `tasks` alone, and leaves out the edges to others.
    pub fn new(edges: &[Edge], tasks: &'static [Task], micro_batches: usize) -> Self {
        let runs = |task: usize| tasks.contains(&Task::ALL[task % 4]);
        let own = edges.iter().filter(|edge| edge.is_local() && runs(edge.from) && runs(edge.to));
        Self { edges: own.copied().collect(), tasks, ticks: [0; 4], micro_batches }
    }

    fn can_tick(&self, task: Task) -> bool {
        let allows = |&Edge { from, to, bound }: &Edge| {
            let from = from % 4;
            let to = to % 4;
            let waiting = self.ticks[from] - self.ticks[to];
            (to != task as usize || waiting > 0) && (from != task as usize || waiting < bound)
        };
        self.ticks[task as usize] < self.micro_batches && self.edges.iter().all(allows)
    }
}

impl Iterator for Schedule {
    type Item = (Task, usize);

    fn next(&mut self) -> Option<(Task, usize)> {
        loop {
            let task = *self.tasks.iter().find(|&&task| self.can_tick(task))?;
            let tick = self.ticks[task as usize];
            self.ticks[task as usize] += 1;
            match task {
                Task::LearningRate if tick > 0 => {}
                Task::Optimize if tick + 1 < self.micro_batches => {}
                _ => return Some((task, tick)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{Axis, GridShape, graph::edges_from},
        *,
    };
    use Task::*;

    fn order(
        shape: GridShape,
        rank: usize,
        tasks: &'static [Task],
        count: usize,
    ) -> Vec<(Task, usize)> {
        Schedule::new(&edges_from(shape, rank).unwrap(), tasks, count).collect()
    }

    fn shapes() -> impl Iterator<Item = (GridShape, usize)> {
        let shapes = (0..48).map(|i| GridShape::new(i / 12 + 1, i / 2 % 6 + 1, i % 2 + 1));
        shapes.flat_map(|shape| (1..=12).map(move |count| (shape, count)))
    }

    #[test]
    fn a_stage_warms_up_then_alternates_and_holds_no_more_than_its_bound() {
        for (shape, count) in shapes() {
            for rank in 0..shape.size() {
                let stage = shape.coordinate(rank, Axis::Pipeline).unwrap();
                let most = count.min(shape.degree(Axis::Pipeline) - stage);
                let mut expected = vec![(LearningRate, 0)];
                expected.extend((0..most).map(|i| (Forward, i)));
                expected.extend((most..count).flat_map(|i| [(Backward, i - most), (Forward, i)]));
                expected.extend((count - most..count).map(|i| (Backward, i)));
                expected.push((Optimize, count - 1));
                let found = order(shape, rank, &Task::ALL, count);
                assert_eq!(found, expected, "rank {rank} of {shape}");
                let live = found.iter().scan(0, |live, &(task, _)| {
                    *live = *live + usize::from(task == Forward) - usize::from(task == Backward);
                    Some(*live)
                });
                assert_eq!(live.max(), Some(most));
            }
        }
    }

    /// Runs ranks in a random order. A task waits for its edges between ranks, and for the other
    /// shards of its layer, as a collective in it would.
    fn ends(shape: GridShape, tasks: &'static [Task], count: usize, seed: u64) -> bool {
        let graph = shape.task_graph().unwrap();
        let mut random = fastrand::Rng::with_seed(seed);
        let remote: Vec<_> = graph.edges().iter().filter(|edge| !edge.is_local()).collect();
        let mut left: Vec<_> =
            (0..shape.size()).map(|rank| order(shape, rank, tasks, count)).collect();
        left.iter_mut().for_each(|order| order.reverse());
        let mut done = vec![0; 4 * shape.size()];
        let shards = shape.degree(Axis::Model);
        let mut layers: Vec<_> = (0..shape.size()).step_by(shards).map(|r| r..r + shards).collect();
        loop {
            random.shuffle(&mut layers);
            let can_run = |rank: usize| {
                let Some(&(task, tick)) = left[rank].last() else { return false };
                remote.iter().all(|edge| {
                    (edge.to != task.on(rank) || done[edge.from] > tick)
                        && (edge.from != task.on(rank) || tick < done[edge.to] + edge.bound)
                })
            };
            let Some(ranks) = layers.iter().find(|&ranks| ranks.clone().all(can_run)) else {
                return left.iter().all(Vec::is_empty);
            };
            let turn = left[ranks.start].last().copied();
            for rank in ranks.clone() {
                let own = left[rank].pop();
                assert_eq!(own, turn);
                done[own.unwrap().0.on(rank)] += 1;
            }
        }
    }

    #[test]
    fn no_order_of_ranks_deadlocks_in_training_or_in_evaluation() {
        for (seed, (shape, count)) in (0..).zip(shapes().chain(shapes())) {
            assert!(ends(shape, &Task::ALL, count, seed), "{shape}, {count}, seed {seed}");
            assert!(ends(shape, &[Forward], count, seed), "{shape}, {count}, seed {seed}");
        }
    }
}
