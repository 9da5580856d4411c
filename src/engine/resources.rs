//! What all the contexts of one job share in this process.

use super::{device::Backlog, messages::Table, workspace::Workspaces};
use crate::{
    control::Job,
    cuda::{BounceBuffers, Disposable},
    sync::lock,
};
use std::sync::{Arc, Mutex, MutexGuard};

pub(super) struct Resources {
    pub job: Arc<Job>,
    pub workspaces: Workspaces,
    pub backlog: Arc<Backlog>,
    pub bounce_buffers: Disposable<BounceBuffers>,
    /// Its lock comes before that of any link.
    messages: Mutex<Table>,
}

impl Resources {
    pub fn new(job: Arc<Job>) -> Self {
        Self {
            messages: Mutex::new(Table::new(job.links().clone())),
            job,
            workspaces: Workspaces::default(),
            backlog: Arc::default(),
            bounce_buffers: Disposable::new(BounceBuffers::default()),
        }
    }

    #[inline]
    pub fn table(&self) -> &Mutex<Table> {
        &self.messages
    }

    #[inline]
    pub fn messages(&self) -> MutexGuard<'_, Table> {
        lock(&self.messages)
    }
}
