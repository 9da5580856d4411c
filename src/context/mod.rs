//! [`HeterParallelContext`]: reads the environment, and joins the layers above.

mod attachment;
mod buffer;
mod collective_calls;
mod courier;
mod derived;
mod engine;
mod environment;
mod faults;
mod host_slice;
mod interface;
mod launchers;
mod log;
mod message_calls;
mod messages;
mod options;
mod pending;
mod queue;
mod scope;
mod started_calls;
mod store;
mod streams;

pub use buffer::{Buffer, BufferMut};
pub use host_slice::HostSlice;
pub use message_calls::Envelope;
pub use options::Options;
pub use pending::{Failed, Pending};
pub use scope::Scope;
pub use store::Store;

use crate::{
    control::{ContextId, Invitation, Job, Membership, Token, Venue},
    error::Result,
    observe::{Counters, Meters},
    topology::{Layout, ParallelStrategy, Rank},
};
use attachment::Attachment;
use courier::Courier;
use derived::Lineage;
use engine::{Engine, Fittings};
use environment::Environment;
use queue::Queue;
use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

/// This process's part in a job: the ranks that it reduces with, and the links to them.
///
/// Every rank must make the same collective calls in the same order. A call returns once its result
/// is complete. After an error between ranks its output is unspecified, and every later call gives
/// the same error.
///
/// ```
/// use tierce::{HeterParallelContext, ReduceOp};
///
/// let ctx = HeterParallelContext::from_env()?;
/// let mut gradients = vec![0.5f32; 1000];
/// ctx.all_reduce(&mut gradients, ReduceOp::Avg)?;
/// # Ok::<(), tierce::Error>(())
/// ```
pub struct HeterParallelContext {
    rank: Rank,
    /// By IP address alone.
    nodes: Layout,
    /// Each rank's number in the context that this one came from.
    parent_ranks: Vec<usize>,
    server_count: Option<usize>,
    lineage: Lineage,
    fittings: Fittings,
    queue: Queue,
    courier: Courier,
    membership: Arc<Membership>,
}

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
        let (rank, world_size) = (Rank(strategy.rank()), strategy.world_size());
        Self::join(rank, world_size, Venue::Listed(strategy.endpoints), options, |_, _| Ok(()))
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
        let (rank, world_size, venue) = environment.placement(options.port)?;
        let mut context = Self::join(rank, world_size, venue, options, |_, _| Ok(()))?;
        context.server_count = environment.server_count();
        Ok(context)
    }

    /// `listening` hears this rank's port, and its address if one was chosen.
    fn join(
        rank: Rank,
        world_size: usize,
        venue: Venue,
        options: Options,
        mut listening: impl FnMut(u16, Option<IpAddr>) -> Result<()>,
    ) -> Result<Self> {
        let environment = Environment::of_process();
        let (device, settings) = (options.device, environment.settings(options)?);
        let invitation = Invitation {
            identity: environment.identity(),
            token: Token::new(&settings.token),
            rank,
            world_size,
            venue,
            interface: settings.interface,
            timeout: settings.timeout,
            peer_timeout: settings.peer_timeout,
        };
        let job = Job::join(invitation, settings.log, |port| listening(port, settings.interface))?;
        settings.trace.iter().try_for_each(|folder| job.start_trace(folder))?;
        let local_rank =
            Layout::by_key(job.seats().iter().map(|seat| seat.address.ip())).local_rank(rank);
        let members = (0..world_size).map(Rank).collect();
        let membership = Membership::open(job, ContextId::WORLD, members, settings.timeout)?;
        let fittings = Fittings::new(Attachment::new(device, local_rank.0), settings.wire);
        Self::assemble(
            membership,
            (0..world_size).collect(),
            Lineage::new(ContextId::WORLD),
            fittings,
        )
    }

    /// Waits for the other members, of which this process must be one.
    fn assemble(
        membership: Arc<Membership>,
        parent_ranks: Vec<usize>,
        lineage: Lineage,
        fittings: Fittings,
    ) -> Result<Self> {
        let (job, seats) = (&membership.job, membership.seats());
        let rank =
            Rank(membership.members().iter().take_while(|&&member| member != job.rank).count());
        let nodes = Layout::by_key(seats.iter().map(|seat| seat.address.ip()));
        let engine =
            job.log(|| Engine::start(membership.clone(), rank, &seats, &nodes, fittings.clone()))?;
        let queue = Queue::new(engine, &fittings, membership.clone());
        let courier = Courier::new(membership.clone(), rank, seats[rank.0].crowded)?;
        Ok(Self {
            rank,
            nodes,
            parent_ranks,
            server_count: None,
            lineage,
            fittings,
            queue,
            courier,
            membership,
        })
    }

    /// This process's place among the ranks, from 0.
    pub fn rank(&self) -> usize {
        self.rank.0
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.nodes.world_size()
    }

    /// This process's place among the ranks of its node, from 0.
    pub fn local_rank(&self) -> usize {
        self.nodes.local_rank(self.rank).0
    }

    /// The number of nodes, which is the number of distinct IP addresses.
    pub fn node_count(&self) -> usize {
        self.nodes.node_count()
    }

    /// How many of the last ranks are [parameter servers](crate::ServerSetup), if the launcher says.
    /// Paddle's does.
    pub fn server_count(&self) -> Option<usize> {
        self.server_count
    }

    /// Where each rank listens. Those with one IP address form a node.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        self.membership.seats().iter().map(|seat| seat.address).collect()
    }

    /// For each rank, the bytes that this one has exchanged with it, and how long it has waited for it.
    pub fn counters(&self) -> Vec<Counters> {
        self.membership.meters.iter().map(Meters::read).collect()
    }

    /// Runs `work`, and shows it in the timeline if there is one (`TIERCE_TRACE`).
    pub fn span<R>(&self, name: &str, detail: impl fmt::Display, work: impl FnOnce() -> R) -> R {
        let (start, result) = (self.membership.span_start(), work());
        if let Some(start) = start {
            self.membership.span("tasks", name, &detail.to_string(), start);
        }
        result
    }
}

/// Waits for the calls that were started. In a panic it first aborts them.
impl Drop for HeterParallelContext {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.membership.report_panic();
        }
    }
}

impl fmt::Debug for HeterParallelContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HeterParallelContext")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .field("node_count", &self.node_count())
            .finish_non_exhaustive()
    }
}
