//! Runs a task: each of its rounds takes the short path, the pipeline or a direct exchange.

use super::{
    Board, Fault, Link, NodeStage, Plan, Progress, Round, Shape, Shares, Task, node::HostStage,
    poll::both, ring::Ring, schedule::Agenda, wire::Codec,
};
use crate::{
    element::{Reduce, Reducer},
    topology::{Layout, Rank, Sizes},
};
use std::cell::RefCell;

/// All the memory that the algorithms need, whatever the size of a buffer.
pub(crate) struct Workspace {
    pub sizes: Sizes,
    pub(super) scratch: Vec<u8>,
    /// Grows to one round, if a reduction ever has to leave its input alone.
    pub(super) spill: Vec<u8>,
    /// In a wire format, to send and to receive.
    frames: [Vec<u8>; 2],
    agendas: [Agenda; 4],
}

impl Workspace {
    pub(crate) fn new(layout: &Layout, sizes: Sizes) -> Self {
        // A loop looks ahead by no more than the steps trail, and takes two steps of a piece.
        let transfers = 2 * (sizes.lag * 2 * layout.node_count() + 1);
        let agendas = std::array::from_fn(|_| Agenda::with_capacity(transfers));
        let piece = || vec![0; if layout.node_count() > 1 { sizes.piece } else { sizes.short }];
        Self { sizes, scratch: piece(), spill: Vec::new(), frames: [piece(), piece()], agendas }
    }

    /// Only the pages that are then written take memory.
    pub(super) fn take_spill(&mut self, bytes: usize) -> Vec<u8> {
        let spill = std::mem::take(&mut self.spill);
        if spill.len() < bytes { vec![0; bytes] } else { spill }
    }
}

/// One rank's side of one collective.
pub(crate) struct Call<'a, L, B> {
    pub layout: &'a Layout,
    pub me: Rank,
    pub link: &'a L,
    pub board: &'a B,
    pub workspace: &'a mut Workspace,
}

impl<L: Link, B: Board> Call<'_, L, B> {
    /// Ends once every rank has entered a call with this signature.
    pub(crate) async fn barrier(&mut self) -> Result<(), Fault> {
        self.short_all_reduce(&mut [], &Reducer::overlay()).await
    }

    /// Does a task on host memory.
    pub(crate) async fn run(
        &mut self,
        task: &Task<'_, impl Reduce>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Fault> {
        self.agree(task).await?;
        if let Some(own) = task.seed(self.me) {
            output[own].copy_from_slice(input);
        }
        for round in task.rounds(&self.workspace.sizes, self.layout.world_size()) {
            self.round(task, round, input, output).await?;
        }
        Ok(())
    }

    /// Comes before the rounds. A rank whose result does not depend on all the others must still
    /// hear from them, or it could succeed in a call that they never made.
    pub(crate) async fn agree<R>(&mut self, task: &Task<'_, R>) -> Result<(), Fault> {
        let hears_from_all = match (task.shape, task.input, task.output) {
            (Shape::AllReduce, ..) => true,
            (Shape::Exchange, Shares::Equal { each, .. }, Shares::Equal { .. }) => each > 0,
            _ => task.is_short(&self.workspace.sizes),
        };
        if hears_from_all { Ok(()) } else { self.barrier().await }
    }

    /// One round on host memory.
    pub(crate) async fn round(
        &mut self,
        task: &Task<'_, impl Reduce>,
        round: Round<'_>,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Fault> {
        if task.shape == Shape::Exchange {
            return self.exchange(round, input, output).await;
        }
        if task.is_short(&self.workspace.sizes) {
            return self.short(task, input, output).await;
        }
        let plan = &Plan::new(self.layout, self.me, &self.workspace.sizes, task.shape, round);
        let input = (!task.shape.spreads() && !task.starts_in_output(self.me)).then_some(input);
        let spills = input.is_some() && self.layout.node_count() > 1;
        let mut spill =
            self.workspace.take_spill(usize::from(spills) * plan.count() * plan.longest_piece());
        let stage = HostStage {
            plan,
            board: self.board,
            reducer: &task.reducer,
            input,
            output: RefCell::new(output),
            spill: RefCell::new(&mut spill),
        };
        self.pipeline(task, plan, &stage).await?;
        self.workspace.spill = spill;
        Ok(())
    }

    /// Runs a node stage and the ring at once, on different pieces.
    pub(crate) async fn pipeline(
        &mut self,
        task: &Task<'_, impl Reduce>,
        plan: &Plan<'_>,
        stage: &impl NodeStage,
    ) -> Result<(), Fault> {
        let Workspace { scratch, frames, agendas: [posts, takes, sends, receives], .. } =
            self.workspace;
        let progress = &Progress::default();
        let inside_nodes = self.link.timed("node stage", stage.run(progress, [posts, takes]));
        if self.layout.node_count() == 1 {
            return inside_nodes.await;
        }
        let [outgoing, incoming] = frames.each_mut().map(|frame| Codec::new(task.wire, frame));
        let ring = Ring { plan, progress, link: self.link, stage, reducer: &task.reducer };
        let between_nodes = both(
            self.link.timed("ring out", ring.send(sends, outgoing)),
            self.link.timed("ring in", ring.receive(receives, incoming, scratch)),
        );
        both(inside_nodes, between_nodes).await
    }
}
