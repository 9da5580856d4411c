//! The ways to form a job.

use super::{context::HeterParallelContext, lineage::Lineage};
use crate::{
    bootstrap::{Environment, Invitation, Options, RootAddress},
    control::Job,
    engine::{Context, DeviceBinding, Engine},
    error::Result,
    net::Token,
    topology::{ContextId, Layout, ParallelStrategy, ProcessId, Rank},
};
use std::net::IpAddr;

impl HeterParallelContext {
    /// Joins the job that `strategy` lists, and waits for its other ranks.
    ///
    /// # Errors
    /// If a `TIERCE_` variable is bad, the endpoint's port is busy, the ranks' lists differ, or
    /// some rank has not come within the timeout.
    pub fn new(strategy: ParallelStrategy) -> Result<Self> {
        Self::new_with(strategy, Options::default())
    }

    /// As [`new`](Self::new), with options that override the variables.
    pub fn new_with(strategy: ParallelStrategy, options: Options) -> Result<Self> {
        let rank = Rank(strategy.rank());
        let world_size = strategy.world_size();
        Self::join(
            rank,
            world_size,
            RootAddress::Listed(strategy.endpoints),
            options,
            |_, _| Ok(()),
        )
    }

    /// Joins the job that a launcher has described, and waits for its other ranks. That may be
    /// `tierce run`, `torchrun`, `mpirun`, `srun`, Paddle's, or any that sets `RANK`, `WORLD_SIZE`
    /// and `MASTER_ADDR`. Without a launcher, it is a world of one.
    ///
    /// # Errors
    /// If a variable is bad, rank 0's port is busy, or some rank has not come within the timeout.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(Options::default())
    }

    /// As [`from_env`](Self::from_env), with options that override the variables.
    pub fn from_env_with(options: Options) -> Result<Self> {
        let environment = Environment::of_process();
        let (rank, world_size, root_address) = environment.placement(options.port)?;
        let mut context = Self::join(rank, world_size, root_address, options, |_, _| Ok(()))?;
        context.server_count = environment.server_count();
        Ok(context)
    }

    /// `listening` hears this rank's port, and its address if one was chosen.
    pub(super) fn join(
        rank: Rank,
        world_size: usize,
        root_address: RootAddress,
        options: Options,
        mut listening: impl FnMut(u16, Option<IpAddr>) -> Result<()>,
    ) -> Result<Self> {
        let environment = Environment::of_process();
        let device = options.device;
        let settings = environment.settings(options)?;
        let interface = settings.cards.first().copied();
        let invitation = Invitation {
            identity: environment.identity(),
            token: Token::new(&settings.token, settings.encrypts),
            rank,
            world_size,
            root_address,
            interface,
            public_address: settings.address,
            ports: settings.ports,
            more_cards: settings.cards.iter().skip(1).copied().collect(),
            site: settings.site,
            timeout: settings.timeout,
            peer_timeout: settings.peer_timeout,
        };
        let chosen = settings.address.or(interface);
        let job = Job::join(invitation, settings.log, |port| listening(port, chosen))?;
        if let Some(folder) = &settings.trace {
            job.start_trace(folder)?;
        }

        let members = (0..world_size).map(ProcessId);
        let nodes = Layout::by_key(members.clone().map(|process| job.peer(process).address.ip()));
        let binding = DeviceBinding::new(device, nodes.local_rank(rank).0);
        let engine = Engine::new(job.clone())?;
        let id = ContextId::WORLD;
        let inner = Context::join(
            engine,
            id,
            members.collect(),
            settings.timeout,
            binding,
            settings.wires,
        )?;
        if rank.0 == 0 && inner.memory_domains() > nodes.node_count() {
            job.log(|| {
                tracing::warn!(
                    "some ranks with one address cannot share memory, and will use TCP: they need one user, kernel and network namespace"
                );
            });
        }
        let has_sites = (0..world_size).any(|process| job.peer(ProcessId(process)).site > 0);
        if rank.0 == 0
            && !has_sites
            && nodes.node_count() > 1
            && settings.wires.between != settings.wires.inside
        {
            job.log(|| {
                tracing::warn!("TIERCE_SITE_WIRE has no effect, since the job has one site: name them with TIERCE_SITE");
            });
        }
        Ok(Self::around(inner, (0..world_size).collect(), Lineage::new(id)))
    }
}
