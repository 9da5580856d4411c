//! The ring between nodes: a reducing half that ends at each piece's home, and a gathering half
//! that starts there. With homes dealt in turn, each node sends `2(N − 1)/N` of the buffer.

use super::{
    Fault, Link,
    node::NodeStage,
    plan::Plan,
    poll::retry,
    schedule::{Agenda, Key, Progress, in_order},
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
    pub async fn send(&self, agenda: &mut Agenda) -> Result<(), Fault> {
        let Self { plan, progress, link, stage, .. } = *self;
        let next = plan.layout.after(plan.node(), 1);
        let steps = |piece| plan.sends(piece, plan.node()).filter(move |_| plan.owns(piece));
        for Key { piece, step, .. } in in_order(plan, agenda, steps) {
            if step > plan.ring_steps().start {
                progress.received.finished(plan.key(piece, step - 1)).await;
            } else if plan.reduces() {
                progress.collected.finished(plan.key(piece, 0)).await;
            }
            let to = plan.owner(piece, next);
            retry(|| stage.lend(piece, |own| link.send(to, own))).await?;
        }
        Ok(())
    }

    /// Adds a partial piece to this node's, or takes a complete one in its place.
    pub async fn receive(&self, agenda: &mut Agenda, scratch: &mut [u8]) -> Result<(), Fault> {
        let Self { plan, progress, link, stage, reducer } = *self;
        let (layout, nodes) = (plan.layout, plan.layout.node_count());
        let previous = layout.after(plan.node(), nodes - 1);
        let steps = |piece| plan.sends(piece, previous).filter(move |_| plan.owns(piece));
        for key @ Key { piece, step, .. } in in_order(plan, agenda, steps) {
            let from = plan.owner(piece, previous);
            if step < nodes {
                let partial = &mut scratch[..plan.pieces.range(piece).len()];
                retry(|| link.recv(from, partial)).await?;
                progress.collected.finished(plan.key(piece, 0)).await;
                let here = layout.ranks_on(plan.node()).len();
                let upstream = layout.ranks_across(layout.after(plan.home(piece), 1), step);
                stage.lend(piece, |own| reducer.merge(own, here, partial, upstream));
            } else {
                retry(|| stage.lend(piece, |own| link.recv(from, own))).await?;
            }
            progress.received.finish(key);
        }
        Ok(())
    }
}
