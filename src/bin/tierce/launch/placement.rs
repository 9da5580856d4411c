//! Which ranks go where.

use super::{
    hostfile::{self, Entry, MAX_SLOTS},
    hostlist,
};
use std::{net::Ipv4Addr, path::Path};

/// The most ranks in a job.
const MAX_RANKS: usize = 16_384;

/// Runs of consecutive ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement(Vec<Run>);

#[derive(Clone, Debug, PartialEq)]
struct Run {
    /// `None` for this machine.
    host: Option<String>,
    /// For a node that is made on this machine.
    address: Option<Ipv4Addr>,
    /// `None` for one on each GPU, or else one.
    ranks: Option<usize>,
}

/// One rank's place.
pub(super) struct Slot {
    /// Among [`Placement::hosts`].
    pub host: usize,
    pub address: Option<Ipv4Addr>,
    pub local_rank: usize,
    pub local_world_size: usize,
}

impl Placement {
    fn here(counts: impl IntoIterator<Item = Option<usize>>) -> Self {
        let run =
            |(ranks, address): (_, u32)| Run { host: None, address: Some(address.into()), ranks };
        Self(counts.into_iter().zip(Ipv4Addr::LOCALHOST.to_bits()..).map(run).collect())
    }

    /// On this machine: so many ranks, or one on each GPU.
    pub fn one_node(ranks: Option<usize>) -> Self {
        Self::here([ranks])
    }

    /// One node, from a count such as `4`.
    pub fn from_count(text: &str) -> Result<Self, String> {
        let single = Self::from_layout(text).ok().filter(|placement| placement.0.len() == 1);
        single.ok_or_else(|| format!("expected a number of ranks from 1 to {MAX_SLOTS}"))
    }

    /// Nodes at 127.0.0.1, 127.0.0.2 and so on, from a list such as `4,2,1`.
    pub fn from_layout(text: &str) -> Result<Self, String> {
        let count = |text: &str| text.trim().parse().ok().filter(|n| (1..=MAX_SLOTS).contains(n));
        let counts: Option<Vec<usize>> = text.split(',').map(count).collect();
        let counts = counts.filter(|counts| counts.iter().sum::<usize>() <= MAX_SLOTS);
        counts.map(|counts| Self::here(counts.into_iter().map(Some))).ok_or_else(|| {
            format!("expected the ranks on each node, such as 4,2,1: at least 1 each, and at most {MAX_SLOTS} in all")
        })
    }

    /// From a list such as `a:4,b:2`. A host that is named several times has a rank for each.
    pub fn from_hosts(text: &str) -> Result<Self, String> {
        let entries = text
            .split(',')
            .map(|entry| hostfile::entry(entry.trim()))
            .collect::<Result<Vec<_>, _>>()?;
        let is_repeated = |name| entries.iter().filter(|entry| &entry.0 == name).nth(1).is_some();
        Self::from_entries(
            entries
                .iter()
                .map(|(name, count)| {
                    (name.clone(), count.or_else(|| is_repeated(name).then_some(1)))
                })
                .collect(),
        )
    }

    pub fn from_hostfile(path: &str) -> Result<Self, String> {
        Self::from_entries(hostfile::read(Path::new(path))?)
    }

    /// Inside an allocation, its nodes, with the tasks that were asked for on each.
    pub fn from_slurm() -> Option<Result<Self, String>> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let list = variable("SLURM_JOB_NODELIST").or(variable("SLURM_NODELIST"))?;
        // Where no tasks were asked for, Slurm lists one for each core.
        let has_tasks =
            ["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"].into_iter().find_map(variable).is_some();
        let tasks = variable("SLURM_TASKS_PER_NODE")
            .filter(|_| has_tasks)
            .or(variable("SLURM_NTASKS_PER_NODE"));
        Some(Self::from_allocation(&list, tasks.as_deref()))
    }

    /// `tasks` is such as `4(x2),1`. Its last count holds for any further nodes.
    fn from_allocation(list: &str, tasks: Option<&str>) -> Result<Self, String> {
        let hosts = hostlist::expand(list).ok_or_else(|| {
            format!("SLURM_JOB_NODELIST is {list:?}: expected a list such as gpu[01-04]")
        })?;
        let mut counts = Vec::new();
        for part in tasks.iter().flat_map(|tasks| tasks.trim().split(',')) {
            let (count, times) = part.trim_end_matches(')').split_once("(x").unwrap_or((part, "1"));
            let (Ok(count @ 1..), Ok(times)) = (count.parse::<usize>(), times.parse::<usize>())
            else {
                return Err(format!(
                    "SLURM_TASKS_PER_NODE has {part:?}: expected a count such as 4 or 4(x2)"
                ));
            };
            counts.extend(std::iter::repeat_n(count.min(MAX_RANKS + 1), times.min(hosts.len())));
        }
        let entry = |(i, name): (usize, &String)| {
            Ok((hostfile::host(name)?, counts.get(i).or(counts.last()).copied()))
        };
        Self::from_entries(hosts.iter().enumerate().map(entry).collect::<Result<_, String>>()?)
    }

    fn from_entries(entries: Vec<Entry>) -> Result<Self, String> {
        let ranks: usize = entries.iter().map(|entry| entry.1.unwrap_or(1)).sum();
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(format!("it lists {ranks} ranks: expected 1 to {MAX_RANKS}"));
        }
        Ok(Self(
            entries
                .into_iter()
                .map(|(host, ranks)| Run { host: Some(host), address: None, ranks })
                .collect(),
        ))
    }

    /// In order of first appearance, each with whether its GPUs decide its ranks.
    pub(super) fn hosts(&self) -> Vec<(Option<&str>, bool)> {
        let mut seen = std::collections::HashSet::new();
        let first = self.0.iter().filter(|run| seen.insert(&run.host));
        first.map(|run| (run.host.as_deref(), run.ranks.is_none())).collect()
    }

    /// In rank order, given each host's GPUs.
    pub(super) fn slots(&self, gpus: impl Fn(usize) -> usize) -> Vec<Slot> {
        let hosts: std::collections::HashMap<_, _> =
            self.hosts().into_iter().map(|host| host.0).zip(0..).collect();
        let mut slots = Vec::new();
        let mut sizes = std::collections::HashMap::<_, usize>::new();
        for Run { host, address, ranks } in &self.0 {
            let host = hosts[&host.as_deref()];
            let address = *address;
            let size = sizes.entry((host, address)).or_default();
            let before =
                std::mem::replace(size, *size + ranks.unwrap_or_else(|| gpus(host).max(1)));
            slots.extend((before..*size).map(|local_rank| Slot {
                host,
                address,
                local_rank,
                local_world_size: 0,
            }));
        }
        slots.iter_mut().for_each(|slot| slot.local_world_size = sizes[&(slot.host, slot.address)]);
        slots
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(placement: Result<Placement, String>) -> String {
        let slots = placement.unwrap().slots(|host| [0, 3][host % 2]);
        slots
            .iter()
            .map(|s| format!("{}:{}/{} ", s.host, s.local_rank, s.local_world_size))
            .collect()
    }

    #[test]
    fn ranks_follow_the_list_and_a_bare_host_gets_one_for_each_gpu() {
        assert_eq!(places(Placement::from_hosts("a, b:2,A")), "0:0/2 1:0/2 1:1/2 0:1/2 ");
        assert_eq!(places(Placement::from_hosts("a,b")), "0:0/1 1:0/3 1:1/3 1:2/3 ");
        assert_eq!(
            places(Placement::from_allocation("n[1-3]", Some("2(x2),1"))),
            "0:0/2 0:1/2 1:0/2 1:1/2 2:0/1 "
        );
    }
}
