//! The route of a job of one node: each collective is NCCL's own, and no data touch the host.

use super::launch::{Launch, NodeReduction};
use crate::{
    cuda::{CALL_SCRATCH_BYTES, Conversion, Group, Move, Span},
    error::Result,
    op::{Shape, Shares, Task},
    topology::{GRAIN, LocalRank, Rank, Topology},
};

/// `is_plain` says whether NCCL can use the buffers where they lie.
pub(super) fn scratch_bytes(task: &Task, topology: &Topology, is_plain: bool) -> usize {
    match NodeReduction::of_task(task, topology) {
        Some(NodeReduction { before, .. }) if !is_plain || before != Conversion::COPY => {
            let padding = topology.world_size() * GRAIN;
            before.target_bytes(task.bytes() + padding).min(CALL_SCRATCH_BYTES)
        }
        _ => 0,
    }
}

impl Launch<'_> {
    pub fn on_one_node(&self) -> Result<()> {
        let Self { task, topology, .. } = self;
        let me = topology.me;
        let is_alone = topology.world_size() == 1;
        let reduction = NodeReduction::of_task(task, topology);
        match reduction {
            Some(reduction) if !self.output.is_plain() => return self.reduce_in_scratch(reduction),
            _ if is_alone => return self.keep_own_share(),
            Some(reduction) if reduction.before == Conversion::COPY => {
                return self.reduce_in_place(reduction);
            }
            Some(reduction) => return self.reduce_in_scratch(reduction),
            None => self.keep_own_share()?,
        }
        let received = |rank| self.output.span(task.output.of(rank));
        let mut everyone = (0..topology.world_size()).map(Rank);
        self.on_nccl(|group| match task.shape {
            Shape::Broadcast(root) => {
                group.broadcast(self.contribution().span(0..task.bytes()), self.local(root))
            }
            Shape::AllGather if matches!(task.output, Shares::Equal { .. }) => {
                group.all_gather(self.output.span(0..task.output.total()), received(me))
            }
            Shape::AllGather => {
                everyone.try_for_each(|root| group.broadcast(received(root), self.local(root)))
            }
            _ => self.exchange_in_node(group),
        })
    }

    fn local(&self, rank: Rank) -> LocalRank {
        self.topology.layout.local_rank(rank)
    }

    /// Copies what this rank would send to itself.
    pub fn keep_own_share(&self) -> Result<()> {
        let me = self.topology.me;
        let to = self.output.span(self.task.output.of(me));
        if !self.task.has_input() || to.bytes == 0 {
            return Ok(());
        }
        self.convert(Conversion::COPY, [Move { to, from: self.input.span(self.task.input.of(me)) }])
    }

    /// The shares of an exchange that pass between this rank and the others of its node.
    pub fn exchange_in_node(&self, group: &Group) -> Result<()> {
        let Self { task, topology, .. } = self;
        for &peer in topology.ranks_here().iter().filter(|&&peer| peer != topology.me) {
            group.send(self.input.span(task.input.of(peer)), self.local(peer))?;
            group.recv(self.output.span(task.output.of(peer)), self.local(peer))?;
        }
        Ok(())
    }

    fn reduce(
        &self,
        to: Span,
        from: Span,
        NodeReduction { math, .. }: NodeReduction,
    ) -> Result<()> {
        self.on_nccl(|group| match self.task.shape {
            Shape::ReduceScatter => group.reduce_scatter(to, from, math),
            shape => group.reduce(to, from, math, shape.root().map(|root| self.local(root))),
        })
    }

    fn reduce_in_place(&self, reduction: NodeReduction) -> Result<()> {
        let to = self.output.span(0..self.task.output.total());
        self.reduce(to, self.contribution().span(0..self.task.bytes()), reduction)?;
        self.convert_in_place(reduction.after, to)
    }

    fn convert_in_place(&self, conversion: Conversion, span: Span) -> Result<()> {
        if conversion == Conversion::COPY {
            return Ok(());
        }
        self.convert(conversion, [Move { to: span, from: span }])
    }

    /// Takes the same stretch of every share at a time.
    fn reduce_in_scratch(&self, reduction: NodeReduction) -> Result<()> {
        let Self { task, topology, scratch, .. } = self;
        let NodeReduction { before, mut after, .. } = reduction;
        let is_dealt = task.shape == Shape::ReduceScatter;
        let shares = if is_dealt { topology.world_size() } else { 1 };
        let own = if is_dealt { topology.local_rank().0 } else { 0 };
        let each = task.bytes() / shares;
        let stride = before.source_bytes(scratch.bytes / shares) / GRAIN * GRAIN;
        let in_place = if self.output.is_plain() {
            Conversion::COPY
        } else {
            std::mem::replace(&mut after, Conversion::COPY)
        };
        for start in (0..each).step_by(stride.max(1)) {
            let end = each.min(start + stride);
            let width = before.target_bytes(end - start);
            let room = |place: usize| scratch.slice(place * width..(place + 1) * width);
            let stretch = |place: usize| {
                let share = if is_dealt { topology.ranks_here()[place].0 } else { 0 };
                (share * each + start..share * each + end, room(place))
            };
            self.read(self.contribution(), before, (0..shares).map(stretch))?;
            self.reduce(room(own), scratch.slice(0..shares * width), reduction)?;
            if task.output.total() > 0 {
                self.convert_in_place(in_place, room(own))?;
                self.write(after, [(start..end, room(own))])?;
            }
        }
        Ok(())
    }
}
