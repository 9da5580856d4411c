//! Names derived contexts, alike on all their members and with no message between them.

use crate::{
    sync::lock,
    topology::{ContextId, ProcessId},
};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, atomic::AtomicBool},
};

/// A name comes from the parent, the list, and how often that list has been used.
struct Namer {
    parent: ContextId,
    uses: Mutex<HashMap<ContextId, usize>>,
}

impl Namer {
    fn new(parent: ContextId) -> Self {
        Self { parent, uses: Mutex::default() }
    }

    fn next(&self, members: &[ProcessId]) -> ContextId {
        let list = self.parent.derive(members.iter().map(|process| process.0));
        list.derive([*lock(&self.uses).entry(list).and_modify(|uses| *uses += 1).or_default()])
    }
}

pub(super) struct Lineage {
    pub id: ContextId,
    groups: Namer,
    /// Shared by a context and all that it shrinks to. After a second loss, a rank that is still in
    /// its first shrink therefore meets those that have begun another.
    survivors: Arc<Namer>,
    ballots: Namer,
    /// Set once the members have grown, or may have. Those who shrank this context instead would be a
    /// second job.
    pub is_outgrown: AtomicBool,
}

impl Lineage {
    pub fn new(id: ContextId) -> Self {
        Self::with_survivors(id, Arc::new(Namer::new(id.derive([usize::MAX]))))
    }

    fn with_survivors(id: ContextId, survivors: Arc<Namer>) -> Self {
        let ballots = Namer::new(id.derive([usize::MAX - 1]));
        Self { id, groups: Namer::new(id), survivors, ballots, is_outgrown: AtomicBool::new(false) }
    }

    /// For the next try at growing.
    pub fn ballot(&self) -> Self {
        Self::new(self.ballots.next(&[]))
    }

    pub fn group(&self, members: &[ProcessId]) -> Self {
        Self::new(self.groups.next(members))
    }

    pub fn survivors(&self, members: &[ProcessId]) -> Self {
        Self::with_survivors(self.survivors.next(members), self.survivors.clone())
    }
}
