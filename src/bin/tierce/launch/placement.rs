//! Which ranks go where.

use super::{
    host::Host,
    hostfile::{self, Entry, MAX_RANKS, MAX_SLOTS},
    hostlist,
    protocol::Facts,
};
use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
    path::Path,
};

#[derive(Clone, Debug)]
pub struct Placement {
    /// In order of first appearance. `None` is this machine.
    hosts: Vec<Option<Host>>,
    runs: Vec<Run>,
    /// A scheduler gives each node one name, and may run several nodes on one machine.
    are_names_nodes: bool,
}

/// Consecutive ranks on one host.
#[derive(Clone, Debug)]
struct Run {
    host: usize,
    /// On one machine, each loopback address is a node of its own.
    address: Option<IpAddr>,
    /// `None` for one on each GPU, or else one.
    ranks: Option<usize>,
}

/// One rank's place.
pub(super) struct Slot {
    /// Among [`Placement::hosts`].
    pub host: usize,
    /// Its loopback address, in a job that makes nodes of those.
    pub address: Option<IpAddr>,
    /// Nodes are numbered in the order of their first ranks.
    pub node: usize,
    pub local_rank: usize,
    pub local_world_size: usize,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl Placement {
    fn here(counts: impl IntoIterator<Item = Option<usize>>) -> Self {
        let run = |(ranks, address)| Run {
            host: 0,
            address: Some(Ipv4Addr::from_bits(address).into()),
            ranks,
        };
        let runs = counts.into_iter().zip(Ipv4Addr::LOCALHOST.to_bits()..).map(run).collect();
        Self { hosts: vec![None], runs, are_names_nodes: false }
    }

    /// On this machine: so many ranks, or one on each GPU.
    pub fn one_node(ranks: Option<usize>) -> Self {
        Self::here([ranks])
    }

    /// One node, from a count such as `4`.
    pub fn from_count(text: &str) -> Result<Self, String> {
        let single = Self::from_layout(text).ok().filter(|placement| placement.runs.len() == 1);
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

    /// From a list such as `a:4,b:2`.
    pub fn from_hosts(text: &str) -> Result<Self, String> {
        Self::from_entries(hostfile::parse_list(text)?)
    }

    pub fn from_hostfile(path: &str) -> Result<Self, String> {
        Self::from_entries(hostfile::read(Path::new(path))?)
    }

    /// The allocation that Slurm or PBS has given, if any.
    pub fn from_scheduler() -> Option<Result<Self, String>> {
        let placement = Self::from_slurm().or_else(Self::from_pbs)?;
        Some(placement.map(|placement| Self { are_names_nodes: true, ..placement }))
    }

    fn from_pbs() -> Option<Result<Self, String>> {
        let path = variable("PBS_NODEFILE")?;
        Some(
            Self::from_hostfile(&path)
                .map_err(|problem| format!("PBS_NODEFILE is {path:?}: {problem}")),
        )
    }

    /// The allocation's nodes, with the tasks that were asked for on each.
    fn from_slurm() -> Option<Result<Self, String>> {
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
            Ok((Host::parse(name)?, counts.get(i).or(counts.last()).copied()))
        };
        Self::from_entries(hosts.iter().enumerate().map(entry).collect::<Result<_, String>>()?)
    }

    fn from_entries(entries: Vec<Entry>) -> Result<Self, String> {
        let ranks: usize = entries.iter().map(|entry| entry.1.unwrap_or(1)).sum();
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(format!("it lists {ranks} ranks: expected 1 to {MAX_RANKS}"));
        }
        let mut placement = Self { hosts: Vec::new(), runs: Vec::new(), are_names_nodes: false };
        let mut known = HashMap::new();
        for (host, ranks) in entries {
            let address = host.loopback_address();
            let host = *known.entry(host.key()).or_insert_with(|| {
                placement.hosts.push(Some(host));
                placement.hosts.len() - 1
            });
            placement.runs.push(Run { host, address, ranks });
        }
        Ok(placement)
    }

    /// Lets other machines reach a single node that was made on this one.
    pub fn open_to_other_machines(&mut self) {
        if let ([None], [only]) = (&self.hosts[..], &mut self.runs[..]) {
            only.address = None;
        }
    }

    pub(super) fn has_loopback_nodes(&self) -> bool {
        self.runs.iter().any(|run| run.address.is_some())
    }

    pub(super) fn hosts(&self) -> &[Option<Host>] {
        &self.hosts
    }

    /// For each host, whether its GPUs may decide its ranks.
    pub(super) fn counts_gpus(&self) -> Vec<bool> {
        let mut counts = vec![false; self.hosts.len()];
        for run in &self.runs {
            counts[run.host] |= run.ranks.is_none();
        }
        counts
    }

    /// In rank order, given what each host has said of itself. A machine is one node under all its
    /// names, since `LOCAL_RANK` picks the GPU.
    pub(super) fn slots(&self, facts: &[Facts]) -> Vec<Slot> {
        let has_loopback_nodes = is_one_machine(facts) && self.has_loopback_nodes();
        let address = |run: &Run| {
            has_loopback_nodes.then(|| run.address.unwrap_or(Ipv4Addr::LOCALHOST.into()))
        };
        let node = |run: &Run| {
            (&facts[run.host].machine, address(run), self.are_names_nodes.then_some(run.host))
        };
        let mut mentions = HashMap::<_, usize>::new();
        for run in &self.runs {
            *mentions.entry(node(run)).or_default() += 1;
        }
        // A node that is named several times has a rank for each.
        let ranks = |run: &Run| match run.ranks {
            None if mentions[&node(run)] == 1 => facts[run.host].gpus.max(1),
            ranks => ranks.unwrap_or(1),
        };
        let mut sizes = HashMap::<_, usize>::new();
        for run in &self.runs {
            *sizes.entry(node(run)).or_default() += ranks(run);
        }

        let mut placed = HashMap::new();
        let mut slots = Vec::new();
        for run in &self.runs {
            let nodes = placed.len();
            let (number, next) = placed.entry(node(run)).or_insert((nodes, 0));
            slots.extend((*next..*next + ranks(run)).map(|local_rank| Slot {
                host: run.host,
                address: address(run),
                node: *number,
                local_rank,
                local_world_size: sizes[&node(run)],
            }));
            *next += ranks(run);
        }
        slots
    }
}

pub(super) fn is_one_machine(facts: &[Facts]) -> bool {
    facts.iter().all(|host| host.machine == facts[0].machine)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `machines` has a letter for each host. Machine `y` has three GPUs.
    fn places(placement: Result<Placement, String>, machines: &str) -> String {
        let facts = |machine: char| Facts {
            machine: machine.into(),
            gpus: if machine == 'y' { 3 } else { 0 },
            ..Facts::default()
        };
        let slots = placement.unwrap().slots(&machines.chars().map(facts).collect::<Vec<_>>());
        slots
            .iter()
            .map(|s| format!("{}:{}/{} ", s.host, s.local_rank, s.local_world_size))
            .collect()
    }

    #[test]
    fn ranks_follow_the_list_and_a_bare_host_gets_one_for_each_gpu() {
        assert_eq!(places(Placement::from_hosts("a, b:2,A"), "xy"), "0:0/2 1:0/2 1:1/2 0:1/2 ");
        assert_eq!(places(Placement::from_hosts("n[1,2]"), "xy"), "0:0/1 1:0/3 1:1/3 1:2/3 ");
        assert_eq!(
            places(Placement::from_allocation("n[1-3]", Some("2(x2),1")), "xyz"),
            "0:0/2 0:1/2 1:0/2 1:1/2 2:0/1 "
        );
    }

    #[test]
    fn a_machine_is_one_node_under_all_its_names() {
        assert_eq!(
            places(Placement::from_hosts("a:2,b,me@c:1"), "xzx"),
            "0:0/3 0:1/3 1:0/1 2:2/3 "
        );
        assert_eq!(places(Placement::from_hosts("a,b"), "yy"), "0:0/2 1:1/2 ");
        let loopback = || Placement::from_hosts("localhost,127.0.0.1,127.0.0.2");
        assert_eq!(places(loopback(), "xxx"), "0:0/2 1:1/2 2:0/1 ");
        assert_eq!(places(loopback(), "zxx"), "0:0/1 1:0/2 2:1/2 ");
    }
}
