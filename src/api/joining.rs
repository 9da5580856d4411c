//! The ways to form a job.

use super::{context::HeterParallelContext, lineage::Lineage};
use crate::{
    bootstrap::{Agent, Environment, Invitation, Options, Place, Progress},
    control::Job,
    engine::{Context, DeviceBinding, Engine},
    error::Result,
    net::Token,
    topology::{ContextId, Layout, ParallelStrategy, ProcessId},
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
        Self::join(Environment::of_process().place_in(strategy), options, |_, _| Ok(()))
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
        let place = environment.place(&options)?;
        let mut context = Self::join(place, options, |_, _| Ok(()))?;
        context.server_count = environment.server_count();
        Ok(context)
    }

    /// `watch` is that of [`Job::join`], and also hears this rank's address if one was chosen.
    pub(super) fn join(
        Place { rank, world_size, root_address, identity }: Place,
        options: Options,
        mut watch: impl FnMut(Progress, Option<IpAddr>) -> Result<()>,
    ) -> Result<Self> {
        Job::make_room(rank, world_size)?;
        let environment = Environment::of_process();
        let device = options.device;
        let settings = environment.settings(options)?;
        let interface = settings.cards.first().copied();
        let invitation = Invitation {
            identity,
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
            agent: Agent::find(&environment, rank, world_size),
        };
        let chosen = settings.address.or(interface);
        let job = Job::join(invitation, settings.log, |progress| watch(progress, chosen))?;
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
                    "some ranks with one address cannot share memory, and will use TCP: they need one user, kernel and network namespace, and a `ulimit -f` that allows its size"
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
