//! The collectives: each picks the short path or the pipeline, by its size.

use super::{
    Board, Fault, Link,
    node::{HostStage, NodeStage},
    plan::{Plan, Shape},
    poll::both,
    ring::Ring,
    schedule::{Agenda, Progress},
};
use crate::{
    element::{Reduce, Reducer},
    topology::{Layout, Rank, Sizes},
};
use std::cell::RefCell;

/// All the memory that the algorithms need, whatever the size of a buffer.
pub(crate) struct Workspace {
    sizes: Sizes,
    pub(super) scratch: Vec<u8>,
    agendas: [Agenda; 4],
}

impl Workspace {
    pub(crate) fn new(layout: &Layout, sizes: Sizes) -> Self {
        // A loop looks ahead by no more than the steps trail, and takes two steps of a piece.
        let transfers = 2 * (sizes.lag * 2 * layout.node_count() + 1);
        let agendas = std::array::from_fn(|_| Agenda::with_capacity(transfers));
        Self { sizes, scratch: vec![0; sizes.piece], agendas }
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

    pub(crate) async fn all_reduce(
        &mut self,
        data: &mut [u8],
        reducer: &impl Reduce,
    ) -> Result<(), Fault> {
        if data.len() <= self.workspace.sizes.short {
            self.short_all_reduce(data, reducer).await
        } else {
            self.pipeline(Shape::AllReduce, data, reducer).await
        }
    }

    /// The root hears from every rank too, or it could succeed in a call that others never made.
    pub(crate) async fn broadcast(&mut self, data: &mut [u8], root: Rank) -> Result<(), Fault> {
        if data.len() <= self.workspace.sizes.short {
            if self.me != root {
                data.fill(0);
            }
            self.short_all_reduce(data, &Reducer::overlay()).await
        } else {
            self.barrier().await?;
            self.pipeline(Shape::Broadcast { root }, data, &Reducer::overlay()).await
        }
    }

    /// Runs the node stage and the ring at once, on different pieces.
    async fn pipeline(
        &mut self,
        shape: Shape,
        data: &mut [u8],
        reducer: &impl Reduce,
    ) -> Result<(), Fault> {
        let Workspace { sizes, scratch, agendas: [posts, takes, sends, receives] } = self.workspace;
        let plan = &Plan::new(self.layout, self.me, sizes, shape, data.len());
        let progress = &Progress::default();
        let stage =
            &HostStage { plan, progress, board: self.board, reducer, data: RefCell::new(data) };
        if self.layout.node_count() == 1 {
            return stage.run([posts, takes]).await;
        }
        let ring = Ring { plan, progress, link: self.link, stage, reducer };
        let between_nodes = both(ring.send(sends), ring.receive(receives, scratch));
        both(stage.run([posts, takes]), between_nodes).await
    }
}
