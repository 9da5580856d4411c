//! Finds this process's place in the variables of whichever launcher started it.

use super::{
    Options, Place, RootAddress,
    environment::{Environment, bad},
};
use crate::{
    error::{Error, Result},
    topology::{Host, MAX_RANKS, ParallelStrategy, Rank, expand_hostlist, is_own_address},
};

/// The variables in which a launcher gives the rank, and the job's size or its endpoints.
#[derive(Clone, Copy, PartialEq)]
struct Launcher {
    rank: &'static str,
    size: &'static str,
}

const TORCHRUN: Launcher = Launcher { rank: "RANK", size: "WORLD_SIZE" };
const PADDLE: Launcher = Launcher { rank: "PADDLE_TRAINER_ID", size: "PADDLE_TRAINER_ENDPOINTS" };
/// With parameter servers, a process knows only its own endpoint.
const PADDLE_ROLES: Launcher =
    Launcher { rank: "PADDLE_PORT", size: "PADDLE_PSERVERS_IP_PORT_LIST" };
const SRUN: Launcher = Launcher { rank: "SLURM_PROCID", size: "SLURM_STEP_NUM_TASKS" };
/// Some sites leave the step's variables out.
const BARE_SRUN: Launcher = Launcher { rank: "SLURM_PROCID", size: "SLURM_NTASKS" };

/// Those that usually run inside others come first.
const LAUNCHERS: [Launcher; 10] = [
    TORCHRUN,
    PADDLE_ROLES,
    PADDLE,
    Launcher { rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE" },
    Launcher { rank: "PMI_RANK", size: "PMI_SIZE" },
    Launcher { rank: "MV2_COMM_WORLD_RANK", size: "MV2_COMM_WORLD_SIZE" },
    Launcher { rank: "JSM_NAMESPACE_RANK", size: "JSM_NAMESPACE_SIZE" },
    Launcher { rank: "FLUX_TASK_RANK", size: "FLUX_JOB_SIZE" },
    SRUN,
    BARE_SRUN,
];

/// Some launchers give a rank in one of these, and tell the size only to MPI. The user must then set
/// `WORLD_SIZE`. They are `prterun`, Hydra with `-pmi-port`, and Cray's.
const RANKS_WITHOUT_SIZE: [&str; 6] =
    ["PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "PMI_RANK", "OMPI_COMM_WORLD_RANK"];

impl Environment {
    fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    /// Every launcher around this process leaves its variables.
    fn launchers(&self) -> Vec<Launcher> {
        // A batch script has a task's variables too, but its program is alone.
        let is_script = self.text(SRUN.rank).is_some_and(|rank| rank == "0")
            && (self.text("ENVIRONMENT").is_some_and(|kind| kind == "BATCH")
                || !self.has("MASTER_ADDR"))
            && !self.has("SLURM_STEP_ID");
        let sizeless = RANKS_WITHOUT_SIZE.into_iter().filter(|&rank| self.has(rank));
        let sizeless: Vec<_> = sizeless.map(|rank| Launcher { rank, ..TORCHRUN }).collect();
        let is_present = |&launcher: &Launcher| match launcher {
            TORCHRUN => self.has(launcher.rank) || self.has(launcher.size) && sizeless.is_empty(),
            BARE_SRUN if is_script || self.has(SRUN.size) => false,
            _ => self.has(launcher.rank) && self.has(launcher.size),
        };
        LAUNCHERS.into_iter().filter(is_present).chain(sizeless.iter().copied()).collect()
    }

    /// The innermost is the one whose variables the nearest ancestor lacks, or failing that the one that
    /// is usually inside.
    fn launcher(&self) -> Option<Launcher> {
        let present = self.launchers();
        let introduced = |ancestor: Self| {
            let differs = |name| ancestor.text(name) != self.text(name);
            let gave_rank = present.iter().find(|launcher| differs(launcher.rank));
            gave_rank.or(present.iter().find(|launcher| differs(launcher.size))).copied()
        };
        let innermost = self.ancestors().take_while(|_| present.len() > 1).find_map(introduced);
        innermost.or(present.first().copied())
    }

    /// Whether a launcher has started this process as a rank. A shell that Slurm gives is none.
    pub fn is_rank(&self) -> bool {
        self.launcher().is_some_and(|launcher| launcher.rank != SRUN.rank)
            || self.is_one_of_several()
    }

    /// Whether it has started others beside it, as far as can be told.
    pub fn is_one_of_several(&self) -> bool {
        self.launcher().is_some_and(|launcher| match self.text(launcher.size) {
            Some(size) => size != "1",
            None => launcher != TORCHRUN,
        })
    }

    /// This process's rank, the world's size, and where to find rank 0.
    pub fn place(&self, options: &Options) -> Result<Place> {
        let launcher = match self.launcher().unwrap_or(TORCHRUN) {
            PADDLE => return Ok(self.place_in(self.paddle()?)),
            PADDLE_ROLES => return Ok(self.place_in(self.paddle_roles()?)),
            launcher => launcher,
        };
        let (rank, world_size) = self.rank_and_size(launcher)?;
        let named =
            self.parsed("MASTER_ADDR", "a host's name or IP address, without a port", Host::parse)?;
        let mut identity = Vec::new();
        let hosts = if world_size == 1 {
            vec![Host::localhost()]
        } else if let Some(host) = named {
            vec![host]
        } else if let Some((variable, hosts)) = self.hosts_of_step(launcher) {
            identity.push(variable);
            hosts
        } else {
            let what = "the name or address of rank 0's host";
            return Err(required("MASTER_ADDR", what, launcher, world_size));
        };

        // A script may join the ranks of several torchruns into one job, by setting their places anew.
        let is_torchruns_job = launcher == TORCHRUN
            && self
                .text("ROLE_WORLD_SIZE")
                .is_none_or(|size| Some(size) == self.text(TORCHRUN.size));
        let is_held = launcher == TORCHRUN
            && self
                .text("TORCHELASTIC_USE_AGENT_STORE")
                .is_some_and(|text| text.eq_ignore_ascii_case("true"));
        if is_torchruns_job {
            identity.push("TORCHELASTIC_RUN_ID");
        }
        let ports = self.root_ports(options, is_held)?;
        if ports.len() > 1 {
            identity.push("MASTER_PORT");
        }
        let root_address = RootAddress::Master { hosts, ports };
        Ok(Place { rank, world_size, root_address, identity: self.identity(&identity) })
    }

    /// This process's place in a list of endpoints.
    pub fn place_in(&self, strategy: ParallelStrategy) -> Place {
        Place {
            rank: Rank(strategy.rank()),
            world_size: strategy.world_size(),
            root_address: RootAddress::Listed(strategy.endpoints),
            identity: self.identity(&[]),
        }
    }

    fn rank_and_size(&self, launcher: Launcher) -> Result<(Rank, usize)> {
        let Launcher { rank: rank_name, size: size_name } = launcher;
        let sizes = format!("a number from 1 to {MAX_RANKS}");
        let size = self.parsed(size_name, &sizes, |text| {
            text.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size))
        })?;
        let ranks = match size {
            Some(size) => format!("a number from 0 to {}, as {size_name} is {size}", size - 1),
            None if launcher == TORCHRUN => format!("0, as {size_name} is not set"),
            None => {
                return Err(Error::invalid(format!(
                    "{rank_name} is set, so a launcher has started this process as a rank, but it does \
                     not give the job's size: set {size_name} to the number of ranks"
                )));
            }
        };
        let world_size = size.unwrap_or(1);
        let rank = self.parsed(rank_name, &ranks, |text| {
            text.parse().ok().filter(|&rank| rank < world_size)
        })?;
        match rank {
            None if world_size > 1 => {
                Err(required(rank_name, "this process's rank", launcher, world_size))
            }
            rank => Ok((Rank(rank.unwrap_or(0)), world_size)),
        }
    }

    /// The step's nodes, and the variable that lists them. Task 0 can be on any. Returns `None` unless
    /// the ranks are the step's own tasks, and not those of a launcher inside it.
    fn hosts_of_step(&self, launcher: Launcher) -> Option<(&'static str, Vec<Host>)> {
        let tasks = self.text(SRUN.size).or(self.text(BARE_SRUN.size));
        if self.text(launcher.rank) != self.text(SRUN.rank) || self.text(launcher.size) != tasks {
            return None;
        }
        let lists = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"];
        let variable = lists.into_iter().find(|name| self.has(name))?;
        let mut names = expand_hostlist(&self.text(variable)?)?;
        names.dedup();
        Some((variable, names.iter().map(|name| Host::parse(name)).collect::<Option<_>>()?))
    }

    fn endpoints(&self, name: &str) -> Vec<String> {
        self.text(name).unwrap_or_default().split(',').map(String::from).collect()
    }

    /// How many of the last ranks the launcher has started as parameter servers.
    pub fn server_count(&self) -> Option<usize> {
        (self.launcher() == Some(PADDLE_ROLES)).then(|| self.endpoints(PADDLE_ROLES.size).len())
    }

    fn paddle_roles(&self) -> Result<ParallelStrategy> {
        let servers = PADDLE_ROLES.size;
        let required = |name| {
            let unset = || Error::invalid(format!("{name} is not set, but {servers} is"));
            self.text(name).ok_or_else(unset)
        };
        let host = required("POD_IP")?;
        let port = required(PADDLE_ROLES.rank)?;
        required(PADDLE.size)?;
        let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
        let own = if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let list = [self.endpoints(PADDLE.size), self.endpoints(servers)].concat();
        ParallelStrategy::new(&list, &own)
            .or_else(|error| {
                // POD_IP is what the host's name resolves to, whichever of its addresses the lists give.
                let mut here = list.iter().filter(|entry| is_here_with_port(entry, &port));
                match (here.next(), here.next()) {
                    (Some(only), None) => ParallelStrategy::new(&list, only),
                    _ => Err(error),
                }
            })
            .map_err(|error| {
                let trainers = PADDLE.size;
                Error::invalid(format!(
                    "in {trainers} and {servers}, for POD_IP:PADDLE_PORT, {error}"
                ))
            })
    }

    fn paddle(&self) -> Result<ParallelStrategy> {
        let list = self.endpoints(PADDLE.size);
        let expected = format!("a number from 0 to {}, a place in {}", list.len() - 1, PADDLE.size);
        let rank = self
            .parsed(PADDLE.rank, &expected, |text| {
                text.parse().ok().filter(|&rank| rank < list.len())
            })?
            .unwrap_or(0);
        let current = self.text("PADDLE_CURRENT_ENDPOINT").unwrap_or_else(|| list[rank].clone());
        let strategy = ParallelStrategy::new(&list, &current)
            .map_err(|error| Error::invalid(format!("in {}, {error}", PADDLE.size)))?;
        if strategy.rank() != rank {
            return Err(bad(
                "PADDLE_CURRENT_ENDPOINT",
                &current,
                &format!("{}, as {} is {rank}", list[rank], PADDLE.rank),
            ));
        }
        Ok(strategy)
    }
}

fn required(name: &str, what: &str, launcher: Launcher, world_size: usize) -> Error {
    let size = launcher.size;
    Error::invalid(format!("{name} is not set, but {size} is {world_size}: set {name} to {what}"))
}

fn is_here_with_port(endpoint: &str, port: &str) -> bool {
    let Some((host, its_port)) = endpoint.trim().rsplit_once(':') else { return false };
    its_port == port
        && Host::parse(host).is_some_and(|host| host.resolve().is_ok_and(is_own_address))
}
