//! A process's place in a job, and the thread that keeps it there.

use super::{
    command::Command,
    driver::drive,
    exit_hook,
    flows::MAX_FLOWS,
    hook::{Hook, spawn_background},
    shared::Shared,
    shrink::Fate,
};
use crate::{
    bootstrap::{AddressTable, Invitation, Note, Offer, Peer, Progress, Refusal, RoundTrips},
    error::{Error, Result},
    limits::{OUT_OF_FILES, make_room_for, spare_descriptor},
    net::{Hangups, random},
    observe::{Trace, flush_lines},
    topology::{Estimates, MAX_RANKS, NodeSet, ProcessId, Rank, Speed},
    transport::Links,
};
use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::Ordering,
        mpsc::{Receiver, RecvTimeoutError},
    },
    thread::JoinHandle,
    time::Duration,
};
use tokio::sync::mpsc;

/// How long leaving a job waits for a log that takes no more lines.
const LOG_GRACE: Duration = Duration::from_secs(1);
/// How often the joining thread may call the join off.
const WATCH_PERIOD: Duration = Duration::from_millis(20);
/// Newcomers and the launcher are told of at most so many nodes.
const MAX_TOLD_NODES: usize = 32;

/// Dropping it leaves the job, and frees its ports.
pub(crate) struct Job {
    pub hook: Hook,
    /// What this process joined with. A larger job takes over its settings.
    pub invitation: Invitation,
    trace_folder: OnceLock<PathBuf>,
    pub(super) shared: Arc<Shared>,
    log: tracing::Dispatch,
    /// The thread ends when the sender is dropped.
    thread: Option<(mpsc::UnboundedSender<Command>, JoinHandle<()>)>,
}

enum Joining {
    Progress(Progress),
    Ended(Result<Arc<Shared>>),
}

impl Job {
    /// Raises the limit on open files for a job of this size. Fails if not even one can be opened, since
    /// reading the settings would then fail for reasons that mislead.
    pub(crate) fn make_room(rank: Rank, world_size: usize) -> Result<()> {
        if world_size > 1 {
            // The leader holds a connection to every process, and an all-to-all one more. A node's
            // first process briefly holds another to each of its neighbours.
            make_room_for((4 * world_size + 2 * MAX_FLOWS + 256) as u64);
        }
        let problem =
            || Refusal::Unable(rank, format!("{rank} cannot join: {OUT_OF_FILES}")).into();
        spare_descriptor().map(drop).ok_or_else(problem)
    }

    /// Waits for the other ranks. `watch` hears when this rank listens, and then at intervals how far
    /// it has come. It may call the join off.
    pub(crate) fn join(
        invitation: Invitation,
        log: tracing::Dispatch,
        watch: impl FnMut(Progress) -> Result<()>,
    ) -> Result<Arc<Self>> {
        if invitation.world_size == 1 {
            let only = Peer::at((Ipv4Addr::LOCALHOST, 0).into());
            let peer_timeout = invitation.peer_timeout;
            let table = AddressTable {
                job: random(),
                peers: vec![only],
                peer_timeout,
                round_trips: RoundTrips::default(),
            };
            return Ok(Self::new(invitation, Shared::new(ProcessId(0), table, None)?, log, None));
        }
        let (commands, inbox) = mpsc::unbounded_channel();
        let (tell, hear) = std::sync::mpsc::channel();
        let dispatch = log.clone();
        let outbox = commands.downgrade();
        let own = invitation.clone();
        let serve = move || {
            tracing::dispatcher::with_default(&dispatch, || serve(invitation, outbox, inbox, &tell))
        };
        let thread = spawn_background("tierce-control", serve)
            .map_err(|cause| Error::system("start the control thread", cause))?;
        match await_join(&hear, watch) {
            Ok(shared) => Ok(Self::new(own, shared, log, Some((commands, thread)))),
            Err(error) => {
                drop(commands);
                let _ = thread.join();
                Err(error)
            }
        }
    }

    fn new(
        invitation: Invitation,
        shared: Arc<Shared>,
        log: tracing::Dispatch,
        thread: Option<(mpsc::UnboundedSender<Command>, JoinHandle<()>)>,
    ) -> Arc<Self> {
        exit_hook::register(&shared);
        Arc::new(Self {
            hook: Hook::default(),
            invitation,
            trace_folder: OnceLock::new(),
            shared,
            log,
            thread,
        })
    }

    #[inline]
    pub(crate) fn me(&self) -> ProcessId {
        self.shared.links.me
    }

    #[inline]
    pub(crate) fn links(&self) -> &Arc<Links> {
        &self.shared.links
    }

    pub(crate) fn peer(&self, process: ProcessId) -> &Peer {
        &self.shared.table.peers[process.0]
    }

    /// What joining has shown of the network between these processes.
    pub(crate) fn estimates<'a>(&self, peers: impl Iterator<Item = &'a Peer>) -> Estimates {
        let RoundTrips { inside, between } = self.shared.table.round_trips;
        let speed = |round_trip: Duration| Speed {
            latency: round_trip.as_secs_f64() / 2.0,
            bandwidth: None,
        };
        let cores_per_rank = peers.map(|peer| peer.cores_per_rank).fold(1.0, f32::min);
        Estimates {
            inside: speed(inside),
            between: speed(between),
            measured_bytes: 0,
            slow_nodes: NodeSet::EMPTY,
            ranks_per_core: f64::from(cores_per_rank).recip().min(MAX_RANKS as f64),
        }
    }

    pub(crate) fn peer_timeout(&self) -> Duration {
        self.shared.table.peer_timeout
    }

    pub(crate) fn start_trace(&self, folder: &Path) -> Result<()> {
        let trace = Trace::open(folder, self.shared.table.job, self.me().0, self.log.clone());
        let trace = trace.map_err(|cause| {
            Error::invalid(format!(
                "TIERCE_TRACE is {folder:?}: expected a folder that can be written: {cause}"
            ))
        })?;
        self.shared.trace.get_or_init(|| trace);
        self.trace_folder.get_or_init(|| folder.into());
        Ok(())
    }

    /// Joins the job that this one grows into, with the same settings, hook and timeline folder.
    pub(crate) fn join_larger(
        &self,
        offer: &Offer,
        watch: impl FnMut(Progress) -> Result<()>,
    ) -> Result<Arc<Self>> {
        Self::make_room(offer.rank, offer.world_size)?;
        let mut invitation = self.invitation.accepting(offer);
        invitation.peer_timeout = self.peer_timeout();
        let larger = Self::join(invitation, self.log.clone(), watch)?;
        larger.hook.copy(&self.hook);
        self.trace_folder.get().map_or(Ok(()), |folder| larger.start_trace(folder))?;
        Ok(larger)
    }

    /// Lets newcomers wait at this process, and has them and the launcher know this job's nodes.
    pub(crate) fn welcome_newcomers(&self) -> Result<()> {
        let Invitation { wait_list, token, interface, agent, .. } = &self.invitation;
        let mut seen = HashSet::new();
        // The latest nodes are the likeliest to last.
        let ips = self.shared.table.peers.iter().rev().map(|peer| peer.address.ip());
        let mut nodes: Vec<_> = ips.filter(|&ip| seen.insert(ip)).take(MAX_TOLD_NODES).collect();
        if let ([only], Some(chosen)) = (&mut nodes[..], interface) {
            // A job of one process has no address in its table.
            *only = *chosen;
        }
        let nodes: Vec<_> =
            nodes.into_iter().map(|ip| SocketAddr::new(ip, wait_list.port)).collect();
        wait_list.set_nodes(nodes.clone());
        wait_list
            .open(token, interface.filter(IpAddr::is_loopback), &self.log)
            .map_err(|cause| Error::system("start the thread that answers newcomers", cause))?;
        if let Some(agent) = agent {
            agent.tell(Note::Member { job: self.shared.table.job, process: self.me().0, nodes });
        }
        Ok(())
    }

    /// Tells the launcher of an elastic job that losing these processes has not ended it.
    pub(crate) fn report_going_on(&self, without: &[ProcessId]) {
        if let Some(agent) = &self.invitation.agent
            && self.invitation.wait_list.is_open()
        {
            agent.go_on(self.shared.table.job, without);
        }
    }

    /// The longest between two processes, as measured when they joined.
    pub(crate) fn round_trip(&self) -> Duration {
        let RoundTrips { inside, between } = self.shared.table.round_trips;
        inside.max(between)
    }

    #[inline]
    pub(crate) fn trace(&self) -> Option<&Trace> {
        self.shared.trace.get().map(Arc::as_ref)
    }

    pub(crate) fn fate(&self, process: ProcessId) -> Fate {
        self.shared.fate(process)
    }

    pub(crate) fn is_gone(&self, process: ProcessId) -> bool {
        self.shared.is_gone(process)
    }

    /// A number that changes whenever a failure or a departure is heard of, in any context.
    pub(crate) fn news(&self) -> u64 {
        self.shared.news.load(Ordering::Acquire)
    }

    /// Fails in a forked child, which has the job's memory, but neither its threads nor its sockets.
    #[inline]
    pub(crate) fn check_origin(&self) -> Result<()> {
        self.shared.origin.check()
    }

    /// Runs `events` with the job's log as the current one.
    pub(crate) fn log<T>(&self, events: impl FnOnce() -> T) -> T {
        tracing::dispatcher::with_default(&self.log, events)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.shared.origin.is_here() {
            return std::mem::forget(self.thread.take());
        }
        self.shared.leave();
        if let Some((commands, thread)) = self.thread.take() {
            drop(commands);
            let _ = thread.join();
        }
    }
}

fn await_join(
    news: &Receiver<Joining>,
    mut watch: impl FnMut(Progress) -> Result<()>,
) -> Result<Arc<Shared>> {
    let mut progress = Progress::Connected;
    loop {
        match news.recv_timeout(WATCH_PERIOD) {
            Ok(Joining::Ended(outcome)) => return outcome,
            Ok(Joining::Progress(listening @ Progress::Listening(_))) => watch(listening)?,
            Ok(Joining::Progress(latest)) => progress = latest,
            Err(RecvTimeoutError::Timeout) => watch(progress)?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::join("the control thread died"));
            }
        }
    }
}

/// The control thread's whole life. It ends when `inbox` closes.
fn serve(
    invitation: Invitation,
    outbox: mpsc::WeakUnboundedSender<Command>,
    mut inbox: mpsc::UnboundedReceiver<Command>,
    caller: &std::sync::mpsc::Sender<Joining>,
) {
    let tell = |news| drop(caller.send(news));
    let work = async {
        let formed = tokio::select! {
            formed = invitation.join(|progress| tell(Joining::Progress(progress))) => formed?,
            _ = inbox.recv() => return Ok(()),
        };
        let shared = Shared::new(ProcessId(invitation.rank.0), formed.table.clone(), Some(outbox))?;
        let hangups = Hangups::new()
            .map_err(|cause| Error::system("make the descriptor that watches links", cause))?;
        tell(Joining::Ended(Ok(shared.clone())));
        drive(formed, invitation.clone(), shared, hangups, inbox).await;
        Ok(())
    };
    // Only the resolver uses the blocking pool.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(Duration::from_millis(100))
        .thread_name("tierce-resolver")
        .build();
    let runtime = match runtime {
        Ok(runtime) => runtime,
        Err(cause) => {
            return tell(Joining::Ended(Err(Error::system("start the control thread", cause))));
        }
    };
    if let Err(error) = runtime.block_on(work) {
        tell(Joining::Ended(Err(error)));
    }
    runtime.shutdown_background();
    flush_lines(LOG_GRACE);
}
