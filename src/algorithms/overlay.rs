//! For buffers so small that only latency counts, any collective as an allreduce of its whole buffer.
//!
//! One that only moves data is a bitwise or, in which each rank gives zeros outside its own share. So
//! the fewest hops serve every collective, and none needs a barrier.

use super::{
    hierarchy::Hierarchy,
    scheme::Scheme,
    step::{Action, Area, Pipeline, Place, Planner, When},
};
use crate::{
    op::{Rounds, Shape},
    topology::Topology,
};

pub(super) struct Overlay<'a> {
    topology: &'a Topology,
    round: Rounds<'a>,
    /// Where the allreduce is done: in the output, if that has room for all of it.
    work: Place,
    all_reduce: Hierarchy<'a>,
}

impl<'a> Overlay<'a> {
    /// The scheme must make one chunk of the buffer.
    pub fn new(topology: &'a Topology, scheme: &'a Scheme, round: Rounds<'a>) -> Self {
        let input = round.input.shares.total();
        let output = round.output.shares.total();
        let area = if output >= input { Area::Output } else { Area::Scratch };
        let work = Place::new(area, 0..input.max(output));
        let whole = Rounds { shape: Shape::AllReduce, width: work.len, stride: work.len, ..round };
        let all_reduce = Hierarchy::new(topology, scheme, whole).in_place(work);
        Self { topology, round, work, all_reduce }
    }
}

impl Planner for Overlay<'_> {
    fn pipeline(&self) -> Pipeline {
        Pipeline::ONE_CHUNK
    }

    /// With one chunk, the steps go in the order given, whatever their times are.
    fn plan(&self, _: usize, mut step: impl FnMut(When, Action)) {
        let Self { topology, round, work, all_reduce } = self;
        let own = match round.shape {
            Shape::Broadcast(root) if root != topology.me => 0..0,
            Shape::AllGather => round.output.range(topology.me),
            _ => work.range(),
        };
        step(When::FIRST, Action::Clear(work.part(0..own.start)));
        step(When::FIRST, Action::Clear(work.part(own.end..work.len)));
        if round.input.shares.total() > 0 {
            let from = Place::new(Area::Input, 0..own.len());
            step(When::FIRST, Action::Copy { from, into: work.part(own) });
        }
        all_reduce.plan(0, &mut step);
        if round.shape == Shape::ReduceScatter {
            let from = work.part(round.input.range(topology.me));
            step(When::FIRST, Action::Copy { from, into: Place::output(round, topology.me) });
        }
    }

    fn scratch_bytes(&self) -> usize {
        if self.work.area == Area::Scratch { self.work.len } else { 0 }
    }

    fn stack_bytes(&self) -> usize {
        self.all_reduce.stack_bytes()
    }
}
