//! What the control thread and the contexts of a process both see.

use super::{command::Command, shrink::Fate};
use crate::{
    bootstrap::{AddressTable, Peer},
    error::{Error, Result},
    net::Origin,
    observe::Trace,
    topology::{Layout, MAX_NODE_RANKS, ProcessId},
    transport::Links,
};
use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering},
        mpsc,
    },
    time::Duration,
};
use tokio::sync::mpsc::WeakUnboundedSender;

/// The control thread ends a leave by itself. This much longer is allowed for one that cannot run.
const LEAVING_MARGIN: Duration = Duration::from_secs(10);

pub(super) struct Shared {
    pub table: AddressTable,
    pub links: Arc<Links>,
    pub trace: OnceLock<Arc<Trace>>,
    pub origin: Origin,
    /// It changes whenever a failure or a departure is heard of.
    pub news: AtomicU64,
    fates: Vec<AtomicU8>,
    /// By process, whether a call of this one has failed for its loss.
    pub blamed: Vec<AtomicBool>,
    /// A world of one has no control thread, since nobody can be lost there.
    commands: Option<WeakUnboundedSender<Command>>,
}

fn send(commands: Option<&WeakUnboundedSender<Command>>, command: Command) -> bool {
    commands.and_then(WeakUnboundedSender::upgrade).is_some_and(|open| open.send(command).is_ok())
}

impl Shared {
    pub fn new(
        me: ProcessId,
        table: AddressTable,
        commands: Option<WeakUnboundedSender<Command>>,
    ) -> Result<Arc<Self>> {
        let layout = Layout::by_key(table.peers.iter().map(Peer::memory_key));
        if layout.largest_node() > MAX_NODE_RANKS {
            let ranks = layout.largest_node();
            return Err(Error::invalid(format!(
                "a node has {ranks} ranks: expected at most {MAX_NODE_RANKS}"
            )));
        }
        let dialler = commands.clone();
        let dial = move |peer| _ = send(dialler.as_ref(), Command::Connect(peer));
        let links = Links::new(me, &layout, table.peers[me.0].cores_per_rank, dial)
            .map_err(|cause| Error::system("make the descriptors that calls sleep on", cause))?;
        Ok(Arc::new(Self {
            fates: table.peers.iter().map(|_| AtomicU8::new(Fate::Live as u8)).collect(),
            blamed: table.peers.iter().map(|_| AtomicBool::new(false)).collect(),
            table,
            links: Arc::new(links),
            trace: OnceLock::new(),
            origin: Origin::here(),
            news: AtomicU64::new(0),
            commands,
        }))
    }

    /// Returns false if there is no control thread in this process.
    pub fn tell(&self, command: Command) -> bool {
        self.origin.is_here() && send(self.commands.as_ref(), command)
    }

    /// Has every waiting call look at its context again.
    pub fn announce_news(&self) {
        self.news.fetch_add(1, Ordering::Release);
        self.links.wake();
    }

    pub fn set_fate(&self, process: ProcessId, fate: Fate) {
        self.fates[process.0].store(fate as u8, Ordering::Release);
    }

    pub fn fate(&self, process: ProcessId) -> Fate {
        let code = self.fates.get(process.0).map_or(0, |fate| fate.load(Ordering::Acquire));
        Fate::ALL[usize::from(code)]
    }

    pub fn is_gone(&self, process: ProcessId) -> bool {
        self.fate(process) != Fate::Live
    }

    /// Leaves every context and then the job, and sees to it that the timeline and the last frames
    /// outlive this process.
    pub fn leave(&self) {
        let (done, wait) = mpsc::channel();
        if self.tell(Command::Leave(done)) {
            let _ = wait.recv_timeout(self.table.peer_timeout + LEAVING_MARGIN);
        }
        if let Some(trace) = self.trace.get() {
            trace.flush();
        }
    }
}
