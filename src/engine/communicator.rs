//! All that the calls of one context share, on whichever thread they run.

use super::{
    callbacks::IS_IN_CALLBACK,
    device::{DeviceBinding, DeviceContext},
    estimator::Estimator,
    resources::Resources,
    turns::Turns,
};
use crate::{
    control::{HOOK_PERIOD, Membership, Settlement},
    cuda::{Flight, Gate},
    element::Wires,
    error::{Error, ErrorKind, Result},
    op::{Checker, Signature, Trouble},
    topology::{Layout, Rank, Sizes, Topology},
};
use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, OnceLock, Weak},
};

pub(super) struct Communicator {
    pub resources: Arc<Resources>,
    pub membership: Membership,
    pub topology: Topology,
    pub estimator: Estimator,
    pub checker: Checker,
    pub turns: Turns,
    /// The error that every further collective gives.
    pub failure: OnceLock<Error>,
    pub binding: DeviceBinding,
    pub gate: Arc<Gate>,
    /// Made by the first call on a device.
    pub device: OnceLock<Result<Arc<DeviceContext>>>,
    /// The collective that was issued last on a device, while it is in flight.
    pub latest_flight: Mutex<Weak<Flight>>,
    /// The calls whose algorithm has been logged, if the log wants to hear of that.
    pub logged: Option<Mutex<BTreeSet<(Signature, String)>>>,
}

impl Communicator {
    pub fn new(
        resources: Arc<Resources>,
        membership: Membership,
        binding: DeviceBinding,
        wires: Wires,
    ) -> Self {
        let job = &membership.job;
        let me = membership.group.rank_of(job.me()).expect("a process opens only its own contexts");
        let peers = membership.members().iter().map(|&process| job.peer(process));
        let layout = Layout::by_site(peers.clone().map(|peer| (peer.site, peer.memory_key())));
        let crosses_network =
            layout.node_count() > 1 && peers.clone().any(|peer| !peer.address.ip().is_loopback());
        let estimator = Estimator::new(job.estimates(peers), crosses_network);
        let sizes = Sizes::of(&layout, job.links().fifo_bytes());
        let is_debugging = job.log(|| tracing::enabled!(tracing::Level::DEBUG));
        resources.messages().open(membership.id());
        Self {
            checker: Checker {
                me,
                ranks: layout.world_size(),
                wires,
                has_sites: layout.site_count() > 1,
            },
            estimator,
            topology: Topology { layout, sizes, me },
            resources,
            membership,
            turns: Turns::default(),
            failure: OnceLock::new(),
            binding,
            gate: Arc::default(),
            device: OnceLock::new(),
            latest_flight: Mutex::default(),
            logged: is_debugging.then(Mutex::default),
        }
    }

    /// Settles the outcome of a collective, once those before it have ended. The first error between
    /// ranks stands for all later calls.
    #[inline]
    pub fn conclude(&self, number: u64, outcome: Result<()>) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        match &outcome {
            Err(error) if error.kind() != ErrorKind::InvalidInput => {
                drop(self.failure.set(error.clone()))
            }
            _ => self.membership.finish(number),
        }
        outcome
    }

    #[inline]
    pub fn end_turn(&self, number: u64) {
        if self.turns.end(number) {
            self.membership.job.links().wake();
        }
    }

    /// Fails the context for every member, unless it has failed already.
    pub fn abort(&self, reason: &str) {
        if self.membership.job.check_origin().is_ok() {
            let trouble = Trouble::Aborted(reason.into());
            Settlement::of_other(&self.membership, "abort", trouble).wait(&self.membership);
        }
    }

    /// For a thread that waits for a started call. The program's hook may abort the context.
    pub fn consult_hook(&self) {
        if let Err(reason) = self.membership.job.hook.consult() {
            self.abort(&reason);
        }
    }

    #[inline]
    pub fn opened_device(&self) -> Option<&Arc<DeviceContext>> {
        self.device.get()?.as_ref().ok()
    }

    /// The same, if the node has settled on NCCL.
    #[inline]
    pub fn nccl_context(&self) -> Option<&Arc<DeviceContext>> {
        self.opened_device().filter(|device| device.uses_nccl())
    }

    /// Waits until a call on the device has been queued, for a stream that is to wait for it. Returns
    /// false if it may have failed, so that the caller must wait for its outcome instead.
    pub fn prepare_to_follow(&self, flight: &Arc<Flight>) -> bool {
        while !flight.is_queued_within(HOOK_PERIOD) {
            self.consult_hook();
        }
        self.gate.note_follower(flight)
    }

    /// The program is being given `error`, so a stream that waits behind a failed call may go on.
    #[cold]
    pub fn acknowledge(&self, error: &Error) {
        self.gate.acknowledge(error);
        // The watchdog waits for calls that only the progress thread can end.
        if error.kind() != ErrorKind::InvalidInput && !IS_IN_CALLBACK.get() {
            self.gate.await_watchdog();
        }
    }

    pub fn rank(&self, rank: usize) -> Option<Rank> {
        (rank < self.topology.world_size()).then_some(Rank(rank))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.membership.job.check_origin().is_ok() {
            self.resources.messages().close(self.membership.id());
        }
    }
}
