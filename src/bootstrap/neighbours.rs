//! What the ranks of one machine share: its cores, and memory.

use super::{machine::Machine, message::Peer};
use crate::{
    net::random,
    topology::{Layout, Node},
    transport::shared_memory_bytes,
};
use std::collections::{HashMap, HashSet};

/// By rank. Ranks share the cores of their machine, and the quota of their container if it has one.
pub(super) fn cores_per_rank(machines: &[&Machine]) -> Vec<f32> {
    let mut kernels = HashMap::<u64, (usize, HashSet<u16>)>::new();
    let mut containers = HashMap::<(u64, u64), usize>::new();
    for machine in machines {
        let (ranks, cores) = kernels.entry(machine.kernel).or_default();
        *ranks += 1;
        cores.extend(&machine.cores);
        *containers.entry((machine.kernel, machine.control_group)).or_default() += 1;
    }
    let share = |machine: &&Machine| {
        let (ranks, cores) = &kernels[&machine.kernel];
        let of_machine = cores.len() as f32 / *ranks as f32;
        let inside = containers[&(machine.kernel, machine.control_group)];
        machine.quota.map_or(of_machine, |quota| of_machine.min(quota as f32 / inside as f32))
    };
    machines.iter().map(share).collect()
}

/// Shared memory counts as a file for the rank that makes it. Where `ulimit -f` forbids its size, this
/// halves the sets of ranks that share memory until it fits.
pub(super) fn fit_shared_memory(peers: &mut [Peer], machines: &[&Machine]) {
    loop {
        let layout = Layout::by_key(peers.iter().map(Peer::memory_key));
        let sets = (0..layout.node_count()).map(|node| layout.ranks_on(Node(node)));
        let mut too_large = sets
            .filter(|ranks| {
                let limit = machines[ranks[0].0].file_size_limit.unwrap_or(u64::MAX);
                ranks.len() > 1 && shared_memory_bytes(ranks.len(), &layout) > limit
            })
            .peekable();
        if too_large.peek().is_none() {
            return;
        }
        for ranks in too_large {
            let domain = random();
            for rank in &ranks[ranks.len() / 2..] {
                peers[rank.0].memory_domain = domain;
            }
        }
    }
}

#[test]
fn containers_with_quotas_crowd_a_machine_only_when_their_ranks_do() {
    let machine = |control_group, quota| Machine {
        cores: (0..8).collect(),
        control_group,
        quota,
        ..Machine::default()
    };
    let shares = |machines: &[Machine]| cores_per_rank(&Vec::from_iter(machines));
    assert_eq!(shares(&[1, 2, 3, 4].map(|own| machine(own, Some(1)))), [1.0; 4]);
    assert_eq!(shares(&[1, 1, 2].map(|own| machine(own, Some(1)))), [0.5, 0.5, 1.0]);
    assert_eq!(shares(&[1, 2, 3, 4].map(|own| machine(own, Some(4)))), [2.0; 4]);
    assert_eq!(shares(&[(); 16].map(|()| machine(1, None))), [0.5; 16]);
}
