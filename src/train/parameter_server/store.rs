//! One server's blocks, with the optimizer's state for each.

use super::{
    Optimizer,
    optimizer::{Update, apply},
    protocol::Cluster,
};
use std::{hint::black_box, iter::repeat_n, ops::Range, sync::Arc};

pub(super) struct Store {
    pub optimizer: Optimizer,
    /// How many updates each parameter has had.
    pub steps: Vec<u64>,
    /// Empty for those of other servers.
    blocks: Vec<Held>,
}

#[derive(Default)]
struct Held {
    /// A pull sends these where they lie. An update copies them only if one is still doing so.
    values: Arc<[f32]>,
    states: [Vec<f32>; 2],
}

impl Store {
    pub fn new(cluster: &Cluster, optimizer: Optimizer) -> Self {
        let states = optimizer.names().1.len();
        // Written out, so that the memory is there. Left to the first update, each new row of a
        // large table would cost page faults.
        let zeros = |len| repeat_n(black_box(0.0), len);
        let hold = |len| Held {
            values: zeros(len).collect(),
            states: [0, 1].map(|state| zeros(if state < states { len } else { 0 }).collect()),
        };
        let blocks = cluster.plan.blocks.iter().map(|block| match cluster.own_server() {
            Some(server) if server == block.server => hold(block.elements.len()),
            _ => Held::default(),
        });
        Self { optimizer, steps: vec![0; cluster.plan.cuts.len()], blocks: blocks.collect() }
    }

    pub fn values(&self, block: usize) -> &Arc<[f32]> {
        &self.blocks[block].values
    }

    /// Layer 0 is the values, and the states follow.
    pub fn layer(&self, block: usize, layer: usize) -> &[f32] {
        let Held { values, states } = &self.blocks[block];
        layer.checked_sub(1).map_or(values, |state| &states[state])
    }

    pub fn layer_mut(&mut self, block: usize, layer: usize) -> &mut [f32] {
        let Held { values, states } = &mut self.blocks[block];
        layer.checked_sub(1).map_or_else(|| Arc::make_mut(values), |state| &mut states[state])
    }

    /// Counts a step of the parameter.
    pub fn next_update(&mut self, parameter: usize, rate: f32) -> Update {
        self.steps[parameter] = self.steps[parameter].saturating_add(1);
        self.optimizer.at(rate, self.steps[parameter])
    }

    pub fn update(&mut self, block: usize, range: Range<usize>, update: &Update, gradient: &[f32]) {
        let Held { values, states } = &mut self.blocks[block];
        let states =
            states.each_mut().map(|state| state.get_mut(range.clone()).unwrap_or_default());
        apply(update, &mut Arc::make_mut(values)[range], states, gradient);
    }
}
