//! Brings the ranks of a context to one view of their network's rates, with one small allreduce.

use super::call::Call;
use crate::{
    algorithms::contention,
    element::{DType, ReduceOp, Reducer},
    op::{Fault, Shape, Shares, Task},
    topology::{Estimates, Layout, MAX_RATED_NODES, Node, NodeSet, Rank},
    transport::Channel,
};

/// A node may be slow below this share of a fast one's rate. Equal ones can seem to differ by a third.
const SLOW: f32 = 0.55;
/// A node is what holds up the calls only if it is at most this much faster than they are.
const BOTTLENECK: f32 = 2.0;

/// The calls' bandwidth comes first, and then each node's rate out and its rate in.
pub(super) const MAX_FIGURES: usize = 1 + 2 * MAX_RATED_NODES;

/// What one rank has seen since the last survey. Rates are in bytes a second.
pub(super) struct Observations<F> {
    /// The size of the calls that have shown this bandwidth.
    pub call_bytes: usize,
    pub call_bandwidth: Option<f64>,
    /// The rate at which it has sent to a rank.
    pub link_rate: F,
}

/// Updates the call's estimates. All ranks conclude alike, from the highest of each figure. The rank
/// that comes last to a call waits for nobody, so its bandwidth is the true one.
pub(super) async fn survey(
    call: &mut Call<'_, impl Channel>,
    own: Observations<impl Fn(Rank) -> Option<f64>>,
    figures: &mut Vec<f32>,
) -> Result<(), Fault> {
    let topology = call.topology;
    let layout = &topology.layout;
    let rated = if layout.node_count() <= MAX_RATED_NODES { layout.node_count() } else { 0 };
    figures.clear();
    figures.resize(1 + 2 * rated, 0.0);
    figures[0] = own.call_bandwidth.unwrap_or(0.0) as f32;
    let peers = (0..layout.world_size()).map(Rank);
    for peer in peers.filter(|&peer| rated > 0 && topology.is_at_site(peer)) {
        // The node's other ranks send as much at the same time.
        let rate = (own.link_rate)(peer).unwrap_or(0.0) as f32 * topology.ranks_here().len() as f32;
        figures[1 + 2 * topology.node().0] += rate;
        figures[2 + 2 * layout.node_of(peer).0] += rate;
    }

    let reducer =
        Reducer::new(DType::F32, ReduceOp::Max, layout.world_size()).expect("f32 has an order");
    let whole = Shares::Whole(size_of_val(&figures[..]));
    let task = Task { reducer, ..Task::moving(Shape::AllReduce, Shares::NONE, whole) };
    call.run(&task, &[], bytemuck::cast_slice_mut(figures)).await?;
    let (bandwidth, directions) = figures.split_at_mut(1);
    if bandwidth[0].is_finite() && bandwidth[0] > 0.0 {
        call.estimates.measured_bytes = own.call_bytes;
        conclude(&mut call.estimates, layout, bandwidth[0], directions);
    }
    Ok(())
}

fn conclude(estimates: &mut Estimates, layout: &Layout, bandwidth: f32, directions: &mut [f32]) {
    // A slow node slows its neighbour's links in one direction, and its own in both.
    let nodes = directions.len() / 2;
    for node in 0..nodes {
        directions[node] = directions[2 * node].max(directions[2 * node + 1]);
    }
    let (rates, sorted) = directions.split_at_mut(nodes);
    sorted.copy_from_slice(rates);
    sorted.sort_unstable_by(f32::total_cmp);
    let fast = sorted.get(nodes * 3 / 4).copied().filter(|&rate| rate > 0.0);

    if layout.site_count() > 1 {
        estimates.between.bandwidth = Some(bandwidth.into());
        estimates.inside.bandwidth = fast.map(f64::from).or(estimates.inside.bandwidth);
    } else {
        estimates.inside.bandwidth = Some(bandwidth.into());
    }
    if let Some(fast) = fast {
        estimates.slow_nodes = slow_nodes(rates, fast, bandwidth);
    }
}

/// The nodes that are worth relieving of their share of the sums.
fn slow_nodes(rates: &[f32], fast: f32, call_bandwidth: f32) -> NodeSet {
    let mut slow = NodeSet::EMPTY;
    let mut slowest = fast;
    for (node, &rate) in rates.iter().enumerate() {
        if rate > 0.0 && rate < SLOW * fast && rate < BOTTLENECK * call_bandwidth {
            slow.insert(Node(node));
            slowest = slowest.min(rate);
        }
    }
    // These are the buffers that a node sends: each one now, and a fast one once it does the sums.
    let nodes = rates.len() as f32;
    let shared = 2.0 * (nodes - 1.0) / nodes;
    let taken_over = 1.0 + (nodes - 2.0) / (nodes - slow.len() as f32);
    let pays = nodes > 2.0
        && contention(rates.len() as f64 - 1.0) as f32 * taken_over / fast < shared / slowest;
    if pays { slow } else { NodeSet::EMPTY }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each node's rate out and then in, where calls have shown a bandwidth of 100.
    fn slow_among(directions: &[f32]) -> Vec<usize> {
        let nodes = directions.len() / 2;
        let mut estimates = Estimates::NOMINAL;
        conclude(&mut estimates, &Layout::by_key(0..nodes), 100.0, &mut directions.to_vec());
        assert_eq!(estimates.inside.bandwidth, Some(100.0));
        (0..nodes).filter(|&node| estimates.slow_nodes.contains(Node(node))).collect()
    }

    #[test]
    fn a_slow_node_is_told_from_its_neighbours_on_the_ring() {
        assert_eq!(slow_among(&[900.0, 800.0, 100.0, 900.0, 100.0, 100.0, 800.0, 100.0]), [2]);
    }

    #[test]
    fn no_node_is_relieved_unless_it_is_the_limit_and_others_can_do_better() {
        assert_eq!(slow_among(&[900.0, 900.0, 300.0, 300.0, 900.0, 900.0]), [0; 0]);
        assert_eq!(slow_among(&[900.0, 900.0, 100.0, 100.0]), [0; 0]);
        assert_eq!(slow_among(&[100.0, 110.0, 80.0, 70.0, 100.0, 90.0, 0.0, 0.0]), [0; 0]);
    }
}
