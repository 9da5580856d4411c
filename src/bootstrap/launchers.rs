//! Finds this process's place in the variables of whichever launcher started it.

use super::{
    RootAddress,
    environment::{Environment, bad},
};
use crate::{
    error::{Error, Result},
    topology::{Host, MAX_RANKS, ParallelStrategy, Rank, expand_hostlist},
};

/// The variables in which a launcher gives the rank, and the job's size or its endpoints.
#[derive(Clone, Copy, PartialEq)]
struct Launcher(&'static str, &'static str);

const TORCHRUN: Launcher = Launcher("RANK", "WORLD_SIZE");
const PADDLE: Launcher = Launcher("PADDLE_TRAINER_ID", "PADDLE_TRAINER_ENDPOINTS");
/// With parameter servers, a process knows only its own endpoint.
const PADDLE_ROLES: Launcher = Launcher("PADDLE_PORT", "PADDLE_PSERVERS_IP_PORT_LIST");
const OPEN_MPI: Launcher = Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
const MPICH: Launcher = Launcher("PMI_RANK", "PMI_SIZE");
const SRUN: Launcher = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
/// Some sites leave the step's variables out.
const BARE_SRUN: Launcher = Launcher("SLURM_PROCID", "SLURM_NTASKS");

impl Environment {
    /// Every launcher around this process leaves its variables. The innermost is the one whose
    /// variables the nearest ancestor lacks, or failing that the one that is usually inside.
    fn launcher(&self) -> Launcher {
        let has = |name| self.text(name).is_some();
        // A batch script has a task's variables too, but its program is alone.
        let is_script = self.text("SLURM_PROCID").is_some_and(|rank| rank == "0")
            && (self.text("ENVIRONMENT").is_some_and(|kind| kind == "BATCH")
                || !has("MASTER_ADDR"))
            && !has("SLURM_STEP_ID");
        let is_present = |&launcher: &Launcher| match launcher {
            TORCHRUN => has(launcher.0) || has(launcher.1),
            BARE_SRUN if is_script || has(SRUN.1) => false,
            _ => has(launcher.0) && has(launcher.1),
        };
        let present: Vec<_> = [TORCHRUN, PADDLE_ROLES, PADDLE, OPEN_MPI, MPICH, SRUN, BARE_SRUN]
            .into_iter()
            .filter(is_present)
            .collect();
        let introduced = |ancestor: Self| {
            let differs = |name| ancestor.text(name) != self.text(name);
            present.iter().copied().find(|launcher| differs(launcher.0) || differs(launcher.1))
        };
        let innermost = self.ancestors().take_while(|_| present.len() > 1).find_map(introduced);
        innermost.or(present.first().copied()).unwrap_or(TORCHRUN)
    }

    /// This process's rank, the world's size, and where to find rank 0.
    pub fn placement(&self, port: Option<u16>) -> Result<(Rank, usize, RootAddress)> {
        let launcher @ Launcher(rank_name, size_name) = self.launcher();
        match launcher {
            PADDLE => return self.paddle(),
            PADDLE_ROLES => return self.paddle_roles(),
            _ => {}
        }
        let sizes = format!("a number from 1 to {MAX_RANKS}");
        let size = self.parsed(size_name, &sizes, |text| {
            text.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size))
        })?;
        let world_size = size.unwrap_or(1);
        let ranks = match size {
            Some(size) => format!("a number from 0 to {}, as {size_name} is {size}", size - 1),
            None => format!("0, as {size_name} is not set"),
        };
        let rank = self.parsed(rank_name, &ranks, |text| {
            text.parse().ok().filter(|&rank| rank < world_size)
        })?;
        let host =
            self.parsed("MASTER_ADDR", "a host's name or IP address, without a port", Host::parse)?;
        let required = |name, what| {
            Error::invalid(format!(
                "{name} is not set, but {size_name} is {world_size}: set {name} to {what}"
            ))
        };
        let (rank, host) = match (rank, host.or_else(|| self.first_host_of_step(launcher))) {
            _ if world_size == 1 => (0, Host::localhost()),
            (None, _) => return Err(required(rank_name, "this process's rank")),
            (_, None) => {
                return Err(required("MASTER_ADDR", "the name or address of rank 0's host"));
            }
            (Some(rank), Some(host)) => (rank, host),
        };
        Ok((
            Rank(rank),
            world_size,
            RootAddress::Master(host, self.master_port(port, launcher == TORCHRUN)?),
        ))
    }

    /// Only if the ranks are the step's own tasks, and not those of a launcher inside it.
    fn first_host_of_step(&self, Launcher(rank, size): Launcher) -> Option<Host> {
        let tasks = self.text(SRUN.1).or(self.text(BARE_SRUN.1));
        let is_step = self.text(rank) == self.text(SRUN.0) && self.text(size) == tasks;
        let lists = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"];
        let list = lists.into_iter().find_map(|name| self.text(name)).filter(|_| is_step)?;
        Host::parse(expand_hostlist(&list)?.first()?)
    }

    fn endpoints(&self, name: &str) -> Vec<String> {
        self.text(name).unwrap_or_default().split(',').map(String::from).collect()
    }

    /// How many of the last ranks the launcher has started as parameter servers.
    pub fn server_count(&self) -> Option<usize> {
        (self.launcher() == PADDLE_ROLES).then(|| self.endpoints(PADDLE_ROLES.1).len())
    }

    fn paddle_roles(&self) -> Result<(Rank, usize, RootAddress)> {
        let Launcher(port, servers) = PADDLE_ROLES;
        let required = |name| {
            let unset = || Error::invalid(format!("{name} is not set, but {servers} is"));
            self.text(name).ok_or_else(unset)
        };
        let host = required("POD_IP")?;
        let port = required(port)?;
        required(PADDLE.1)?;
        let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
        let own = if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let list = [self.endpoints(PADDLE.1), self.endpoints(servers)].concat();
        let strategy = ParallelStrategy::new(&list, &own).map_err(|error| {
            Error::invalid(format!(
                "in {} and {servers}, for POD_IP:PADDLE_PORT, {error}",
                PADDLE.1
            ))
        })?;
        Ok((Rank(strategy.rank()), list.len(), RootAddress::Listed(strategy.endpoints)))
    }

    fn paddle(&self) -> Result<(Rank, usize, RootAddress)> {
        let list = self.endpoints(PADDLE.1);
        let expected = format!("a number from 0 to {}, a place in {}", list.len() - 1, PADDLE.1);
        let rank = self
            .parsed(PADDLE.0, &expected, |text| {
                text.parse().ok().filter(|&rank| rank < list.len())
            })?
            .unwrap_or(0);
        let current = self.text("PADDLE_CURRENT_ENDPOINT").unwrap_or_else(|| list[rank].clone());
        let strategy = ParallelStrategy::new(&list, &current)
            .map_err(|error| Error::invalid(format!("in {}, {error}", PADDLE.1)))?;
        if strategy.rank() != rank {
            return Err(bad(
                "PADDLE_CURRENT_ENDPOINT",
                &current,
                &format!("{}, as {} is {rank}", list[rank], PADDLE.0),
            ));
        }
        Ok((Rank(rank), list.len(), RootAddress::Listed(strategy.endpoints)))
    }
}
