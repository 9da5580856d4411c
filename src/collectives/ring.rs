//! The ring between nodes: a reducing half that ends at each piece's home, and a gathering half
//! that starts there. With homes dealt in turn, each node sends `(N − 1)/N` of the buffer in each.

use super::{
    Fault, Link, NodeStage, Plan, Progress,
    poll::retry,
    schedule::{Agenda, Key, in_order},
    wire::Codec,
};
use crate::element::Reduce;

/// One rank's part in the ring, for the pieces that it owns.
pub(super) struct Ring<'a, L, S, R> {
    pub plan: &'a Plan<'a>,
    pub progress: &'a Progress,
    pub link: &'a L,
    pub stage: &'a S,
    pub reducer: &'a R,
}

impl<L: Link, S: NodeStage, R: Reduce> Ring<'_, L, S, R> {
    /// Passes each piece to the next node, once it has come from the previous one.
    pub async fn send(&self, agenda: &mut Agenda, mut codec: Codec<'_>) -> Result<(), Fault> {
        let Self { plan, progress, link, stage, .. } = *self;
        let next = plan.layout.after(plan.node(), 1);
        let steps = |piece| plan.sends(piece, plan.node()).filter(move |_| plan.owns(piece));
        for Key { piece, step, .. } in in_order(plan, agenda, steps) {
            progress.collected(piece).await;
            if step > plan.ring_steps().start {
                progress.received(plan.key(piece, step - 1)).await;
            }
            let to = plan.owner(piece, next);
            retry(|| stage.lend(piece, |own| codec.send(link, to, own))).await?;
        }
        Ok(())
    }

    /// Adds a partial piece to this node's, or takes a complete one in its place.
    pub async fn receive(
        &self,
        agenda: &mut Agenda,
        mut codec: Codec<'_>,
        scratch: &mut [u8],
    ) -> Result<(), Fault> {
        let Self { plan, progress, link, stage, reducer } = *self;
        let (layout, nodes, previous) =
            (plan.layout, plan.layout.node_count(), plan.previous_node());
        let steps = |piece| plan.sends(piece, previous).filter(move |_| plan.owns(piece));
        for key @ Key { piece, step, .. } in in_order(plan, agenda, steps) {
            let from = plan.owner(piece, previous);
            progress.collected(piece).await;
            if step < nodes {
                let partial = &mut scratch[..plan.len(piece)];
                retry(|| codec.recv(link, from, partial)).await?;
                let here = layout.ranks_on(plan.node()).len();
                let upstream = layout.ranks_across(layout.after(plan.home(piece), 1), step);
                stage.lend(piece, |own| reducer.merge(own, here, partial, upstream));
                if step + 1 == nodes && plan.shape.spreads() {
                    stage.lend(piece, |own| codec.round(own));
                }
            } else {
                retry(|| stage.lend(piece, |own| codec.recv(link, from, own))).await?;
            }
            progress.receive(key);
        }
        Ok(())
    }
}
