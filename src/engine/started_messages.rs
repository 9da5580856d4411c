//! The started messages on host memory. They need no thread of their own: whichever thread moves
//! their last frame completes them. The progress thread looks into those that wait for long.
#![allow(unsafe_code)]

use super::{
    completion::Outcome,
    messages::TransferId,
    resources::Resources,
    started::{Ending, OwnedOp, release},
    summary::Summary,
    supervision::Supervisor,
};
use crate::{control::Settlement, op::Trouble, sync::lock, transport::Pace};
use slotmap::SecondaryMap;
use smallvec::SmallVec;
use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::Poll,
    time::Duration,
};

struct Message {
    op: Box<dyn OwnedOp>,
    ending: Ending,
    summary: Summary,
    timeout: Option<Duration>,
    supervisor: Supervisor,
    settlement: Option<Settlement>,
}

pub(super) struct StartedMessages {
    pub resources: Arc<Resources>,
    /// Its lock comes before the table's.
    messages: Mutex<SecondaryMap<TransferId, Message>>,
    count: AtomicUsize,
    /// How many have ever been started.
    total: AtomicUsize,
}

impl StartedMessages {
    pub fn new(resources: Arc<Resources>) -> Self {
        Self { resources, messages: Mutex::default(), count: 0.into(), total: 0.into() }
    }

    pub fn is_empty(&self) -> bool {
        self.count.load(SeqCst) == 0
    }

    pub fn total(&self) -> usize {
        self.total.load(SeqCst)
    }

    pub fn start(&self, mut op: Box<dyn OwnedOp>, summary: Summary, ending: Ending, pace: &Pace) {
        let mut messages = lock(&self.messages);
        let mut lent = op.op();
        let timeout = lent.timeout;
        // SAFETY: the op is kept, and is not touched until `end` has removed the transfer.
        let id =
            unsafe { ending.communicator.post_started(&summary, &mut lent.buffers, None, pace) };
        drop(lent);
        let supervisor = Supervisor::default();
        messages.insert(id, Message { op, ending, summary, timeout, supervisor, settlement: None });
        self.count.store(messages.len(), SeqCst);
        self.total.fetch_add(1, SeqCst);
        drop(messages);
        let ended = self.resources.messages().take_ended();
        self.complete(ended, pace);
    }

    /// Moves frames, and completes the messages that have succeeded.
    pub fn progress(&self, pace: &Pace) {
        let ended = {
            let mut table = self.resources.messages();
            table.progress(pace);
            table.take_ended()
        };
        self.complete(ended, pace);
    }

    fn complete(&self, ended: SmallVec<[TransferId; 4]>, pace: &Pace) {
        for id in ended {
            self.end(id, None, pace);
        }
    }

    fn end(&self, id: TransferId, failure: Option<Outcome>, pace: &Pace) {
        let mut messages = lock(&self.messages);
        // One that is being settled stays until that is done, even if its frames have come meanwhile.
        if messages.get(id).is_none_or(|message| message.settlement.is_some() != failure.is_some())
        {
            return;
        }
        let Some(Message { op, ending, summary, .. }) = messages.remove(id) else { return };
        self.count.store(messages.len(), SeqCst);
        drop(messages);
        let transfer = self.resources.messages().remove(id);
        let outcome =
            failure.unwrap_or_else(|| Ok(ending.communicator.record(&summary, transfer.sender())));
        drop(transfer);
        release(op);
        ending.end(outcome);
        pace.note_activity();
    }

    /// Fails the messages that wait in vain, or with `trouble` all of them. Returns whether it wants
    /// to look again at once.
    pub fn supervise(&self, trouble: Option<&Trouble>, pace: &Pace) -> bool {
        let mut failed = Vec::new();
        let mut is_urgent = false;
        for (id, message) in lock(&self.messages).iter_mut() {
            let Message { ending, summary, timeout, supervisor, settlement, .. } = message;
            let communicator = &ending.communicator;
            if settlement.is_none() {
                let limit = ending.completion.limit(*timeout);
                supervisor.is_due(
                    std::mem::take(&mut self.resources.messages().transfer(id).has_moved),
                    pace,
                );
                supervisor.be_thorough();
                let looked = communicator.look_into(id, supervisor, limit, pace);
                let trouble = looked.err().map(|fault| *fault).or(trouble.cloned());
                *settlement =
                    trouble.map(|trouble| communicator.settle_message(summary, id, trouble));
                is_urgent |= supervisor.suspects_a_loss();
            }
            if let Some(Poll::Ready(error)) =
                settlement.as_ref().map(|s| s.poll(&communicator.membership))
            {
                failed.push((id, error));
            }
        }
        for (id, error) in failed {
            self.end(id, Some(Err(error)), pace);
        }
        is_urgent
    }
}
