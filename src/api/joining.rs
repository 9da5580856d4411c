//! The ways to form a job.

use super::{context::HeterParallelContext, lineage::Lineage};
use crate::{
    bootstrap::{
        DEFAULT_PORT, Environment, Invitation, Note, Options, Place, Progress, RootAddress,
    },
    control::Job,
    element::Wires,
    engine::{Context, DeviceBinding, Engine},
    error::{Error, Result},
    topology::{ContextId, Layout, ParallelStrategy, ProcessId},
};
use std::{net::IpAddr, sync::Arc, time::Duration};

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
    /// With `TIERCE_JOIN`, it joins a running job instead, and waits until that calls [`grow`](Self::grow).
    ///
    /// # Errors
    /// If a variable is bad, rank 0's port is busy, or some rank has not come within the timeout.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(Options::default())
    }

    /// As [`from_env`](Self::from_env), with options that override the variables.
    pub fn from_env_with(options: Options) -> Result<Self> {
        let environment = Environment::of_process();
        if let Some(nodes) = environment.nodes_to_join(&options)? {
            return Self::join_running_job(nodes, options);
        }
        let place = environment.place(&options)?;
        let mut context = Self::join(place, options, |_, _| Ok(()))?;
        context.server_count = environment.server_count();
        Ok(context)
    }

    /// `watch` is that of [`Job::join`], and also hears this rank's address if one was chosen.
    pub(super) fn join(
        place: Place,
        options: Options,
        mut watch: impl FnMut(Progress, Option<IpAddr>) -> Result<()>,
    ) -> Result<Self> {
        Job::make_room(place.rank, place.world_size)?;
        let environment = Environment::of_process();
        if environment.nodes_to_join(&options)?.is_some() {
            return Err(Error::invalid(
                "TIERCE_JOIN is set, but this process is forming a job of its own: only `from_env` and \
                 `tierce.Elastic` can join a running one",
            ));
        }
        let job_port = match &place.root_address {
            RootAddress::Master { ports, .. } => ports[0],
            _ => options.port.or(environment.port("TIERCE_PORT")?).unwrap_or(DEFAULT_PORT),
        };
        let device = options.device;
        let settings = environment.settings(options)?;
        let invitation = Invitation::new(place, &settings, &environment, job_port);
        let chosen = settings.address.or(invitation.interface);
        if let Some(agent) = &invitation.agent
            && settings.is_elastic
        {
            agent.tell(Note::Forming);
        }
        let job = Job::join(invitation, settings.log, |progress| watch(progress, chosen))?;
        settings.trace.iter().try_for_each(|folder| job.start_trace(folder))?;
        let binding = |local_rank| DeviceBinding::new(device, local_rank);
        let context = Self::of_job(job.clone(), settings.timeout, binding, settings.wires)?;
        if settings.is_elastic {
            job.welcome_newcomers()?;
        }
        Ok(context)
    }

    /// The context of all of a new job's processes. `binding` is given this one's place on its node.
    pub(super) fn of_job(
        job: Arc<Job>,
        timeout: Duration,
        binding: impl FnOnce(usize) -> DeviceBinding,
        wires: Wires,
    ) -> Result<Self> {
        let rank = job.invitation.rank;
        let world_size = job.invitation.world_size;
        let members = (0..world_size).map(ProcessId);
        let nodes = Layout::by_key(members.clone().map(|process| job.peer(process).address.ip()));
        let binding = binding(nodes.local_rank(rank).0);
        let engine = Engine::new(job.clone())?;
        let id = ContextId::WORLD;
        let inner = Context::new(engine, id, members.collect(), timeout, binding, wires)?.meet()?;
        if rank.0 == 0 && inner.memory_domains() > nodes.node_count() {
            job.log(|| {
                tracing::warn!(
                    "some ranks with one address cannot share memory, and will use TCP: they need one user, kernel and network namespace, and a `ulimit -f` that allows its size"
                );
            });
        }
        let has_sites = (0..world_size).any(|process| job.peer(ProcessId(process)).site > 0);
        if rank.0 == 0 && !has_sites && nodes.node_count() > 1 && wires.between != wires.inside {
            job.log(|| {
                tracing::warn!("TIERCE_SITE_WIRE has no effect, since the job has one site: name them with TIERCE_SITE");
            });
        }
        Ok(Self::around(inner, (0..world_size).collect(), Lineage::new(id)))
    }
}
