//! A process's place in a job, and the thread that keeps it there.

use super::{
    driver::{Command, drive},
    message::{ContextId, Roster, Seat},
    rendezvous::Invitation,
};
use crate::{
    error::{Error, Result},
    topology::Rank,
};
use rustix::process::{Resource, getrlimit, setrlimit};
use std::{
    collections::HashMap,
    net::Ipv4Addr,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};
use tokio::sync::mpsc;

/// What the control thread and the contexts both see.
pub(super) struct Shared {
    pub roster: Roster,
    gone: Vec<AtomicBool>,
    links: Mutex<HashMap<(ContextId, Rank), OwnedFd>>,
}

impl Shared {
    fn new(roster: Roster) -> Arc<Self> {
        let gone = roster.seats.iter().map(|_| AtomicBool::new(false)).collect();
        Arc::new(Self { roster, gone, links: Mutex::default() })
    }

    pub fn mark_gone(&self, rank: Rank) {
        self.gone[rank.0].store(true, Ordering::Release);
    }

    pub fn is_gone(&self, rank: Rank) -> bool {
        self.gone.get(rank.0).is_some_and(|gone| gone.load(Ordering::Acquire))
    }

    /// Connections that their contexts have not yet picked up.
    pub fn links(&self) -> MutexGuard<'_, HashMap<(ContextId, Rank), OwnedFd>> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it leaves the job, and frees its ports.
pub(crate) struct Job {
    pub rank: Rank,
    pub(super) shared: Arc<Shared>,
    commands: mpsc::UnboundedSender<Command>,
    /// With the process that it runs in. A world of one has none.
    thread: Option<(JoinHandle<Result<()>>, u32)>,
}

impl Job {
    /// Waits for the other ranks. `log` is where the control thread's events go.
    pub(crate) fn join(invitation: Invitation, log: tracing::Dispatch) -> Result<Self> {
        let (rank, (commands, inbox)) = (invitation.rank, mpsc::unbounded_channel());
        if invitation.world_size == 1 {
            let address = (Ipv4Addr::LOCALHOST, 0).into();
            let seats = vec![Seat { address, memory_domain: 0, crowded: false, unix_name: 0 }];
            let shared =
                Shared::new(Roster { job: 0, seats, peer_timeout: invitation.peer_timeout });
            return Ok(Self { rank, shared, commands, thread: None });
        }
        make_room_for(invitation.world_size);
        let (joined, outcome) = std::sync::mpsc::channel();
        let serve = move || -> Result<()> {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(|cause| Error::system("start the control thread", cause))?.block_on(
                async {
                    let formed = invitation.join().await?;
                    let shared = Shared::new(formed.roster.clone());
                    let _ = joined.send(shared.clone());
                    drive(formed, shared, invitation.token, inbox).await;
                    Ok(())
                },
            )
        };
        let thread = thread::Builder::new().name("tierce-control".into());
        let thread = thread.spawn(move || tracing::dispatcher::with_default(&log, serve));
        let thread = thread.map_err(|cause| Error::system("start the control thread", cause))?;
        match outcome.recv() {
            Ok(shared) => {
                Ok(Self { rank, shared, commands, thread: Some((thread, std::process::id())) })
            }
            Err(_) => Err(thread
                .join()
                .ok()
                .and_then(Result::err)
                .unwrap_or_else(|| Error::join("the control thread died"))),
        }
    }

    /// By rank.
    pub(crate) fn seats(&self) -> &[Seat] {
        &self.shared.roster.seats
    }

    pub(super) fn tell(&self, command: Command) {
        // Only a world of one has no thread to hear it, and nothing can go wrong there.
        let _ = self.commands.send(command);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((thread, process)) if process == std::process::id() => {
                self.tell(Command::Stop);
                let _ = thread.join();
            }
            // A forked child has the handle, but not the thread.
            inherited => std::mem::forget(inherited),
        }
    }
}

/// The hub holds a connection to every rank, and a node's first rank briefly holds two more.
fn make_room_for(world_size: usize) {
    let (mut limit, needed) = (getrlimit(Resource::Nofile), 3 * world_size as u64 + 256);
    if limit.current.is_some_and(|current| current < needed) {
        limit.current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
        // If this fails, the call that runs out of descriptors says so.
        let _ = setrlimit(Resource::Nofile, limit);
    }
}
