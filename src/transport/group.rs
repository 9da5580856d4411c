//! A context as the transport sees it: a list of processes and an id.

use super::{Links, shm::VOTE_ENTRIES};
use crate::{
    error::{Error, Result},
    observe::{Counters, Meters},
    sync::lock,
    topology::{ContextId, ProcessId, Rank},
};
use std::sync::{Arc, atomic::AtomicUsize};

pub(crate) struct Group {
    pub links: Arc<Links>,
    pub id: ContextId,
    /// By rank.
    pub members: Arc<[ProcessId]>,
    /// By rank.
    pub meters: Box<[Meters]>,
    /// By rank, how often its link had healed before this context was made.
    earlier_heals: Box<[u64]>,
    /// The members that share memory with this process, without it, in the order of their ranks.
    pub(super) neighbours: Box<[Neighbour]>,
    /// How many members of the node come before this process.
    pub(super) local_rank: usize,
    pub(super) vote_entry: usize,
}

pub(super) struct Neighbour {
    pub rank: Rank,
    /// In the node's memory.
    pub place: usize,
    /// Where its vote was last found.
    pub vote_entry: AtomicUsize,
}

impl Group {
    pub(crate) fn open(
        links: Arc<Links>,
        id: ContextId,
        members: Arc<[ProcessId]>,
    ) -> Result<Self> {
        let vote_entry = take_vote_entry(&links)?;
        let here = members.iter().enumerate().filter(|(_, member)| links.place(**member).is_some());
        let local_rank = here.clone().take_while(|(_, member)| **member != links.me).count();
        let neighbour = |(rank, &member): (usize, &ProcessId)| {
            let place = links.place(member).filter(|_| member != links.me)?;
            Some(Neighbour { rank: Rank(rank), place, vote_entry: AtomicUsize::new(0) })
        };
        let neighbours = here.filter_map(neighbour).collect();
        let meters = members.iter().map(|_| Meters::default()).collect();
        let earlier_heals = members.iter().map(|&member| links.heals(member)).collect();
        links.open(id);
        Ok(Self { links, id, members, meters, earlier_heals, neighbours, local_rank, vote_entry })
    }

    /// By rank.
    pub(crate) fn counters(&self) -> Vec<Counters> {
        let healed = |rank: usize| self.links.heals(self.members[rank]) - self.earlier_heals[rank];
        self.meters.iter().enumerate().map(|(rank, meters)| meters.read(healed(rank))).collect()
    }

    pub(crate) fn rank_of(&self, process: ProcessId) -> Option<Rank> {
        self.members.iter().position(|&member| member == process).map(Rank)
    }

    /// The other ranks of this node.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = Rank> {
        self.neighbours.iter().map(|neighbour| neighbour.rank)
    }

    /// Tells the node where this rank's buffers lie in a call. Only a rank with device memory looks
    /// at the others' votes, so a host call pays one store to a line of its own.
    #[inline]
    pub(crate) fn vote(&self, call: u64, on_device: bool) {
        if let Some(memory) = self.links.memory() {
            memory.votes().cast(self.vote_entry, self.id, call, on_device);
        }
    }

    /// An aborted kernel stops waiting for data, and may pass on whatever its buffers hold. So the
    /// result is called before an abort of NCCL, and the others look for that.
    pub(crate) fn abort_announcer(&self) -> impl Fn() + Send + Sync + use<> {
        let links = Arc::downgrade(&self.links);
        let entry = self.vote_entry;
        move || {
            if let Some(memory) = links.upgrade().as_deref().and_then(Links::memory) {
                memory.votes().announce_abort(entry);
            }
        }
    }

    /// Frees what the links keep for this context. A forked child must not: its parent still uses it.
    pub(crate) fn close(&self) {
        if let Some(memory) = self.links.memory() {
            memory.votes().clear(self.vote_entry);
        }
        lock(&self.links.vote_entries)[self.vote_entry] = false;
        self.links.close(self.id, &self.members);
    }
}

fn take_vote_entry(links: &Links) -> Result<usize> {
    let mut is_used = lock(&links.vote_entries);
    let entry = is_used.iter().position(|is_used| !is_used).unwrap_or(is_used.len());
    if entry == VOTE_ENTRIES {
        return Err(Error::invalid(format!(
            "this process has {VOTE_ENTRIES} live contexts in one job, which is the most: drop some"
        )));
    }
    if entry == is_used.len() {
        is_used.push(true);
    }
    is_used[entry] = true;
    Ok(entry)
}
