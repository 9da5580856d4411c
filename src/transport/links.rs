//! A process's links to the others of its job, which all its contexts share.

use super::{
    Multiplexer, Pace,
    loopback::Loopback,
    multiplexer::OpenContexts,
    shm::{Fifo, NodeLinks, NodeMemory, Shape},
    sleep::Sleepers,
    tcp::{Crew, Pool, TcpLink},
};
use crate::{
    net::LinkError,
    sync::lock,
    topology::{ContextId, Layout, ProcessId, Rank, fifo_bytes},
};
use std::{
    io,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering, fence},
    },
};

/// Whether a missing TCP link is asked for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Dial {
    /// For the sender of a message, whose receiver may not know of it.
    Always,
    /// Where both ends need the link, the later process of the two calls the earlier.
    IfLater,
}

#[derive(Default)]
pub(super) struct Peer {
    /// Its place in the node's memory, if it shares that with this process.
    place: Option<usize>,
    pub tcp: OnceLock<Result<Box<Mutex<Multiplexer<TcpLink>>>, LinkError>>,
    /// Whether either end has begun to make the TCP link.
    pub is_dialled: AtomicBool,
    /// How often that link has healed.
    pub heals: AtomicU64,
    /// The frames that messages have sent to it.
    message_frames: AtomicU64,
}

pub(crate) struct Links {
    pub me: ProcessId,
    /// Whether processes outnumber cores here, so that spinning holds up the one that it waits for.
    pub is_oversubscribed: bool,
    /// Whether the scheduler seems to have put two ranks on one core for now, with the same effect.
    pub(super) shares_core: AtomicBool,
    pub(super) peers: Box<[Peer]>,
    pub(super) has_remote_link: AtomicBool,
    /// Room for a call's list of peers, so that a long one needs no allocation.
    pub(super) spare_list: Mutex<Vec<Rank>>,
    /// The processes that share memory with this one, itself included, by place.
    neighbours: Box<[ProcessId]>,
    shape: Shape,
    memory: OnceLock<NodeMemory>,
    loopback: Mutex<Multiplexer<Loopback>>,
    pub(super) open: OpenContexts,
    /// The entries of this process's table of votes that contexts have used, and whether they still do.
    pub(super) vote_entries: Mutex<Vec<bool>>,
    pub(super) sleepers: Sleepers,
    /// It changes whenever a thread has moved something.
    pub(super) activity: AtomicU64,
    dial: Box<dyn Fn(ProcessId) + Send + Sync>,
    pub(super) crew: Arc<Crew>,
    /// It is made with the first TCP link.
    pub(super) pool: OnceLock<Arc<Pool>>,
}

pub(crate) type SharedLink = Multiplexer<Fifo>;

/// The links through the node's memory. No other thread can use them while this lives.
pub(crate) struct SharedLinks<'a> {
    links: &'a Links,
    node: MutexGuard<'a, NodeLinks>,
}

impl SharedLinks<'_> {
    #[inline(always)]
    pub(crate) fn link(&mut self, peer: ProcessId, pace: &Pace) -> &mut SharedLink {
        let place = self.links.place(peer).expect("the peer shares this process's memory");
        pace.touch(place);
        &mut self.node.links[place]
    }
}

impl Links {
    /// In `layout`, ranks stand for processes, and a node is those that share memory. `dial` must
    /// lead to a call of [`connect`](Self::connect) or of [`end`](Self::end).
    pub(crate) fn new(
        me: ProcessId,
        layout: &Layout,
        cores_per_rank: f32,
        dial: impl Fn(ProcessId) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let here = layout.ranks_on(layout.node_of(Rank(me.0)));
        let neighbours: Box<[_]> = here.iter().map(|rank| ProcessId(rank.0)).collect();
        let mut peers: Box<[_]> = (0..layout.world_size()).map(|_| Peer::default()).collect();
        for (place, neighbour) in neighbours.iter().enumerate() {
            peers[neighbour.0].place = Some(place);
        }
        let open = OpenContexts::default();
        Ok(Self {
            me,
            is_oversubscribed: cores_per_rank < 1.0,
            shares_core: AtomicBool::new(false),
            peers,
            has_remote_link: AtomicBool::new(false),
            spare_list: Mutex::new(Vec::with_capacity(layout.world_size())),
            shape: Shape { processes: neighbours.len(), fifo_bytes: fifo_bytes(layout) },
            memory: OnceLock::new(),
            loopback: Mutex::new(Multiplexer::new(Loopback::default(), open.clone())),
            open,
            vote_entries: Mutex::default(),
            sleepers: Sleepers::new(neighbours.len() > 1)?,
            activity: AtomicU64::new(0),
            neighbours,
            dial: Box::new(dial),
            crew: Arc::new(Crew::new(cores_per_rank as usize)),
            pool: OnceLock::new(),
        })
    }

    #[inline]
    pub(crate) fn may_spin(&self) -> bool {
        !self.is_oversubscribed && !self.shares_core.load(Ordering::Relaxed)
    }

    pub(crate) fn process_count(&self) -> usize {
        self.peers.len()
    }

    #[inline]
    pub(crate) fn fifo_bytes(&self) -> usize {
        self.shape.fifo_bytes
    }

    /// The process that makes the node's memory, unless this one is alone there.
    pub(crate) fn memory_maker(&self) -> Option<ProcessId> {
        (self.neighbours.len() > 1).then(|| self.neighbours[0])
    }

    pub(crate) fn create_memory(&self) -> io::Result<OwnedFd> {
        self.shape.create()
    }

    /// Until this is called, frames to the node's other processes wait.
    pub(crate) fn attach(&self, file: &OwnedFd) -> io::Result<()> {
        let me = self.place(self.me).unwrap_or_default();
        let memory = NodeMemory::map(file, self.shape, me, &self.open)?;
        self.memory.get_or_init(|| memory);
        self.wake();
        Ok(())
    }

    /// Whether a socket will tell if `peer` exits, and only after all that it has sent.
    pub(crate) fn will_report_exit(&self, peer: ProcessId) -> bool {
        self.peers[peer.0].is_dialled.load(Ordering::Relaxed)
    }

    /// Lends `work` the link to `peer`. Returns `None` if that is not there yet.
    #[inline]
    pub(crate) fn with_link<T>(
        &self,
        peer: ProcessId,
        dial: Dial,
        pace: &Pace,
        work: impl FnOnce(&mut Multiplexer) -> T,
    ) -> Result<Option<T>, LinkError> {
        if peer == self.me {
            return Ok(Some(work(&mut *lock(&self.loopback))));
        }
        if let Some(place) = self.place(peer) {
            pace.touch(place);
            return Ok(self.memory().map(|memory| work(&mut memory.lock().links[place])));
        }
        Ok(self.tcp(peer, dial)?.map(|link| work(&mut *lock(link))))
    }

    /// Returns `None` unless all of `peers` are other processes that share this one's memory.
    #[inline(always)]
    pub(crate) fn shared_with(
        &self,
        mut peers: impl Iterator<Item = ProcessId>,
    ) -> Option<SharedLinks<'_>> {
        let memory = self
            .memory()
            .filter(|_| peers.all(|peer| peer != self.me && self.place(peer).is_some()))?;
        Some(SharedLinks { links: self, node: memory.lock() })
    }

    #[inline]
    pub(super) fn tcp(
        &self,
        peer: ProcessId,
        dial: Dial,
    ) -> Result<Option<&Mutex<Multiplexer<TcpLink>>>, LinkError> {
        let Peer { tcp, is_dialled, .. } = &self.peers[peer.0];
        match tcp.get() {
            Some(link) => link.as_deref().map(Some).map_err(LinkError::clone),
            None => {
                let may_dial = dial == Dial::Always || peer < self.me;
                if may_dial && !is_dialled.swap(true, Ordering::Relaxed) {
                    (self.dial)(peer);
                }
                Ok(None)
            }
        }
    }

    /// The peers with which a link exists, and this process itself.
    pub(crate) fn linked_peers(&self) -> impl Iterator<Item = ProcessId> {
        let peers = (0..self.peers.len()).map(ProcessId);
        peers.filter(|&peer| self.place(peer).is_some() || self.existing(peer).is_some())
    }

    #[inline]
    pub(super) fn place(&self, peer: ProcessId) -> Option<usize> {
        self.peers[peer.0].place
    }

    #[inline]
    pub(super) fn memory(&self) -> Option<&NodeMemory> {
        self.memory.get()
    }

    /// The caller must keep other threads from counting at the same time.
    #[inline]
    pub(crate) fn count_message_frame(&self, to: ProcessId) {
        let frames = &self.peers[to.0].message_frames;
        frames.store(frames.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// How many frames messages have sent to `peer` over TCP, where some may still be on their way.
    pub(crate) fn message_frames_over_tcp(&self, peer: ProcessId) -> u64 {
        let peer = &self.peers[peer.0];
        if peer.place.is_some() { 0 } else { peer.message_frames.load(Ordering::Relaxed) }
    }

    /// Has every sleeping thread of this process poll again.
    pub(crate) fn wake(&self) {
        fence(Ordering::SeqCst);
        self.sleepers.wake();
    }

    pub(super) fn open(&self, context: ContextId) {
        lock(&self.open).insert(context);
    }

    pub(super) fn close(&self, context: ContextId, members: &[ProcessId]) {
        lock(&self.open).remove(&context);
        for &member in members {
            if let Some(Ok(link)) = self.peers[member.0].tcp.get() {
                lock(link).forget(context);
            } else if let (Some(place), Some(memory)) = (self.place(member), self.memory()) {
                memory.lock().links[place].forget(context);
            }
        }
    }

    /// Lends `work` the TCP link to `peer`, if there is one.
    #[inline]
    pub(super) fn with_tcp<T>(
        &self,
        peer: ProcessId,
        work: impl FnOnce(&mut Multiplexer<TcpLink>) -> T,
    ) -> Option<T> {
        Some(work(&mut lock(self.existing(peer)?)))
    }

    #[inline]
    fn existing(&self, peer: ProcessId) -> Option<&Mutex<Multiplexer<TcpLink>>> {
        self.peers[peer.0].tcp.get()?.as_deref().ok()
    }
}
