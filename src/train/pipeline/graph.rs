//! The tasks of a step, and the bounded edges between them: a pure function of the grid.

use super::{Axis, GridShape};
use crate::Result;
use std::fmt::{self, Write};

/// The bound of every edge but that from a stage's forward to its own backward.
const BOUND: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    LearningRate,
    Forward,
    Backward,
    Optimize,
}

impl Task {
    pub const ALL: [Self; 4] = [Self::LearningRate, Self::Forward, Self::Backward, Self::Optimize];

    pub fn name(self) -> &'static str {
        ["learning rate", "forward", "backward", "optimize"][self as usize]
    }

    /// Its number in the graph.
    pub fn on(self, rank: usize) -> usize {
        4 * rank + self as usize
    }
}

/// One task's results on their way to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edge {
    /// The task that makes them.
    pub from: usize,
    /// The task that takes them.
    pub to: usize,
    /// How many may wait to be taken.
    pub bound: usize,
}

impl Edge {
    pub(super) fn is_local(&self) -> bool {
        self.from / 4 == self.to / 4
    }
}

/// Each rank has four tasks, numbered `4 × rank + i`: learning rate, forward, backward and optimize.
///
/// The edge from a stage's forward to its own backward holds as many results as there are stages
/// from that one on. That makes the schedule one-forward-one-backward. It prints as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskGraph {
    ranks: usize,
    edges: Vec<Edge>,
}

/// The edges that leave a rank's tasks.
pub(super) fn edges_from(shape: GridShape, rank: usize) -> Result<Vec<Edge>> {
    use Task::*;
    let stages_left = shape.degree(Axis::Pipeline) - shape.coordinate(rank, Axis::Pipeline)?;
    let (previous, next) = shape.neighbours(rank, Axis::Pipeline)?;
    let edge = |from: Task, to, bound| Edge { from: from.on(rank), to, bound };
    let mut edges = vec![
        edge(LearningRate, Forward.on(rank), BOUND),
        edge(Forward, Backward.on(rank), stages_left),
        edge(Backward, Optimize.on(rank), BOUND),
    ];
    edges.extend(next.map(|next| edge(Forward, Forward.on(next), BOUND)));
    edges.extend(previous.map(|previous| edge(Backward, Backward.on(previous), BOUND)));
    Ok(edges)
}

impl TaskGraph {
    pub(super) fn new(shape: GridShape) -> Result<Self> {
        shape.check(0)?;
        let each = (0..shape.size()).map(|rank| edges_from(shape, rank));
        Ok(Self { ranks: shape.size(), edges: each.collect::<Result<Vec<_>>>()?.concat() })
    }

    /// In the order of the ranks that they leave.
    pub fn edges(&self) -> &[Edge] {
        &self.edges
    }

    /// In Graphviz's language, for `dot -Tsvg`.
    pub fn to_graphviz(&self) -> String {
        let mut text = String::from("digraph step {\n    rankdir=LR\n    node [shape=box]\n");
        for rank in 0..self.ranks {
            let node = |task: Task| format!("{0} [label=\"{0}: {1}\"]", task.on(rank), task.name());
            let nodes = Task::ALL.map(node).join("; ");
            let _ =
                writeln!(text, "    subgraph cluster_{rank} {{ label=\"rank {rank}\"; {nodes} }}");
        }
        for edge @ Edge { from, to, bound } in &self.edges {
            let style = if edge.is_local() { "" } else { ", style=dashed, constraint=false" };
            let _ = writeln!(text, "    {from} -> {to} [xlabel={bound}{style}]");
        }
        text + "}\n"
    }
}

impl fmt::Display for Edge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}→{}:{}", self.from, self.to, self.bound)
    }
}

impl fmt::Display for TaskGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (rank, edges) in self.edges.chunk_by(|a, b| a.from / 4 == b.from / 4).enumerate() {
            write!(f, "rank {rank}:")?;
            edges.iter().try_for_each(|edge| write!(f, "  {edge}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}

impl GridShape {
    /// The tasks of a training step on this grid, and the edges between them.
    pub fn task_graph(self) -> Result<TaskGraph> {
        TaskGraph::new(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_stages_print_as_text_and_for_graphviz() {
        let graph = GridShape::new(1, 3, 1).task_graph().unwrap();
        assert_eq!(
            graph.to_string(),
            "rank 0:  0→1:2  1→2:3  2→3:2  1→5:2\n\
             rank 1:  4→5:2  5→6:2  6→7:2  5→9:2  6→2:2\n\
             rank 2:  8→9:2  9→10:1  10→11:2  10→6:2\n"
        );
        let dot = graph.to_graphviz();
        assert!(dot.contains("9 -> 10 [xlabel=1]") && dot.contains("6 [label=\"6: backward\"]"));
        assert_eq!(dot.matches("->").count(), 13);
    }
}
