//! A process's place in a job, and the thread that keeps it there.

use super::{
    driver::{Command, drive},
    farewell,
    message::{ContextId, Roster, Seat},
    rendezvous::Invitation,
};
use crate::{
    error::{Error, Result},
    observe::Trace,
    topology::Rank,
    transport::{Descriptor, Direction, Origin},
};
use rustix::process::{Resource, getrlimit, setrlimit};
use std::{
    cell::Cell,
    collections::HashMap,
    net::Ipv4Addr,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};
use tokio::sync::mpsc;

/// A wait of this length is long enough for the hook.
pub(crate) const HOOK_PERIOD: Duration = Duration::from_millis(100);

pub(crate) type Hook = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// Starts one of the library's own threads, on which users' hooks never run.
pub(crate) fn spawn_background(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(|| {
        IS_BACKGROUND.set(true);
        work();
    })
}

/// What a connection between two members of a context carries.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Frames,
    Mail(Direction),
}

type Links = HashMap<(ContextId, Rank, Role), Descriptor>;

/// What the control thread and the contexts both see.
pub(super) struct Shared {
    pub roster: Roster,
    pub trace: OnceLock<Trace>,
    gone: Vec<AtomicBool>,
    links: Mutex<Links>,
}

impl Shared {
    fn new(roster: Roster) -> Arc<Self> {
        let gone = roster.seats.iter().map(|_| AtomicBool::new(false)).collect();
        Arc::new(Self { roster, trace: OnceLock::new(), gone, links: Mutex::default() })
    }

    pub fn flush_trace(&self) {
        self.trace.get().into_iter().for_each(Trace::flush);
    }

    pub fn mark_gone(&self, rank: Rank) {
        self.gone[rank.0].store(true, Ordering::Release);
    }

    pub fn is_gone(&self, rank: Rank) -> bool {
        self.gone.get(rank.0).is_some_and(|gone| gone.load(Ordering::Acquire))
    }

    /// Connections that their contexts have not yet picked up.
    pub fn links(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it leaves the job, and frees its ports.
pub(crate) struct Job {
    pub rank: Rank,
    pub origin: Origin,
    pub(super) shared: Arc<Shared>,
    log: tracing::Dispatch,
    hook: Mutex<Option<Hook>>,
    /// A world of one has no thread, since nobody can be lost there.
    thread: Option<(mpsc::UnboundedSender<Command>, JoinHandle<()>)>,
}

enum Joining {
    Listening(u16),
    Ended(Result<Arc<Shared>>),
}

impl Job {
    /// Waits for the other ranks. `listening` hears this rank's port first, and may call it off.
    pub(crate) fn join(
        invitation: Invitation,
        log: tracing::Dispatch,
        mut listening: impl FnMut(u16) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let (rank, origin) = (invitation.rank, Origin::here());
        let job = |shared, thread| {
            Arc::new(Self {
                rank,
                origin,
                shared,
                log: log.clone(),
                hook: Mutex::new(None),
                thread,
            })
        };
        if invitation.world_size == 1 {
            let address = (Ipv4Addr::LOCALHOST, 0).into();
            let seats = vec![Seat { address, memory_domain: 0, crowded: false, unix_name: 0 }];
            return Ok(farewell::at_exit(job(
                Shared::new(Roster {
                    job: super::random(),
                    seats,
                    peer_timeout: invitation.peer_timeout,
                }),
                None,
            )));
        }
        make_room_for(invitation.world_size);
        let ((commands, inbox), (tell, hear)) =
            (mpsc::unbounded_channel(), std::sync::mpsc::channel());
        let dispatch = log.clone();
        let serve = move || {
            tracing::dispatcher::with_default(&dispatch, || serve(invitation, inbox, &tell))
        };
        let thread = spawn_background("tierce-control", serve)
            .map_err(|cause| Error::system("start the control thread", cause))?;
        let outcome = hear.iter().find_map(|news| match news {
            Joining::Listening(port) => listening(port).err().map(Err),
            Joining::Ended(outcome) => Some(outcome),
        });
        match outcome.unwrap_or_else(|| Err(Error::join("the control thread died"))) {
            Ok(shared) => Ok(farewell::at_exit(job(shared, Some((commands, thread))))),
            Err(error) => {
                drop(commands);
                let _ = thread.join();
                Err(error)
            }
        }
    }

    /// By rank.
    pub(crate) fn seats(&self) -> &[Seat] {
        &self.shared.roster.seats
    }

    pub(crate) fn start_trace(&self, folder: &std::path::Path) -> Result<()> {
        let trace = Trace::open(folder, self.shared.roster.job, self.rank.0).map_err(|cause| {
            Error::invalid(format!(
                "TIERCE_TRACE is {folder:?}: expected a folder that can be written: {cause}"
            ))
        })?;
        self.shared.trace.get_or_init(|| trace);
        Ok(())
    }

    pub(crate) fn is_gone(&self, rank: Rank) -> bool {
        self.shared.is_gone(rank)
    }

    /// Those of `ranks` at whose port nobody listens any more. Silence proves nothing.
    pub(crate) fn exited(&self, ranks: Vec<Rank>) -> Vec<Rank> {
        let (answer, wait) = std::sync::mpsc::channel();
        self.tell(Command::FindExited(ranks, answer));
        wait.into_iter().collect()
    }

    #[inline]
    pub(crate) fn check_origin(&self) -> Result<()> {
        match self.origin.is_here() {
            true => Ok(()),
            false => Err(Error::invalid(
                "this context belongs to the process that this one was forked from",
            )),
        }
    }

    pub(crate) fn log<T>(&self, events: impl FnOnce() -> T) -> T {
        tracing::dispatcher::with_default(&self.log, events)
    }

    pub(crate) fn set_hook(&self, hook: Hook) {
        *self.hook.lock().unwrap_or_else(PoisonError::into_inner) = Some(hook);
    }

    /// The hook's reason to stop, on a user's thread that has waited for `idle`.
    pub(crate) fn interruption(&self, idle: Duration) -> Option<String> {
        if idle < HOOK_PERIOD || IS_BACKGROUND.get() {
            return None;
        }
        let hook = self.hook.lock().unwrap_or_else(PoisonError::into_inner).clone()?;
        // A wait must not unwind: a scope's calls would keep buffers that are no longer lent.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&*hook));
        outcome.unwrap_or_else(|_| Err("its hook panicked".into())).err()
    }

    /// Says whether there is a thread to hear it.
    pub(super) fn tell(&self, command: Command) -> bool {
        self.origin.is_here()
            && self.thread.as_ref().is_some_and(|thread| thread.0.send(command).is_ok())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.shared.flush_trace();
        }
        match self.thread.take() {
            Some((commands, thread)) if self.origin.is_here() => {
                drop(commands);
                let _ = thread.join();
            }
            inherited => std::mem::forget(inherited),
        }
    }
}

/// The control thread's whole life. It ends when `inbox` closes.
fn serve(
    invitation: Invitation,
    mut inbox: mpsc::UnboundedReceiver<Command>,
    caller: &std::sync::mpsc::Sender<Joining>,
) {
    let tell = |news| drop(caller.send(news));
    let work = async {
        let formed = tokio::select! {
            formed = invitation.join(|port| tell(Joining::Listening(port))) => formed?,
            _ = inbox.recv() => return Ok(()),
        };
        let shared = Shared::new(formed.roster.clone());
        tell(Joining::Ended(Ok(shared.clone())));
        drive(formed, shared, invitation.token, inbox).await;
        Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(|cause| Error::system("start the control thread", cause));
    if let Err(error) = outcome.and_then(|runtime| runtime.block_on(work)) {
        tell(Joining::Ended(Err(error)));
    }
}

/// The hub holds a connection to every rank, a node's first rank briefly holds two more, and an
/// all-to-all one.
fn make_room_for(world_size: usize) {
    let (mut limit, needed) = (getrlimit(Resource::Nofile), 4 * world_size as u64 + 256);
    if limit.current.is_some_and(|current| current < needed) {
        limit.current = Some(limit.maximum.map_or(needed, |maximum| maximum.min(needed)));
        // If this fails, the call that runs out of descriptors says so.
        let _ = setrlimit(Resource::Nofile, limit);
    }
}
