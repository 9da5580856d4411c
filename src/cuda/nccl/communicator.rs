//! A communicator that launches on its caller's thread, and that can be aborted from any other.
//!
//! Only a non-blocking communicator can be aborted while it is being made, but that kind starts a
//! thread for every launch. So a non-blocking one is made first, and a blocking one is split from it.

use super::{
    Nccl, UniqueId,
    bindings::{NCCL_VERSION_CODE, ncclComm, ncclComm_t, ncclConfig_t, ncclResult_t, ncclUniqueId},
    library::nccl,
};
use crate::{
    cuda::{Device, driver::failure},
    error::Result,
    topology::LocalRank,
};
use std::{
    ptr::{null, null_mut},
    sync::{
        PoisonError, RwLock,
        atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst},
    },
    thread::Builder,
    time::{Duration, Instant},
};

const NAP: Duration = Duration::from_micros(200);
/// A launch that takes longer is waiting for another rank, and only the abort can end it.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Communicator {
    pub(super) nccl: &'static Nccl,
    pub(super) device: Device,
    /// NCCL's own thread writes them, so they are atomic, and have an address of their own. The
    /// parent is kept, since freeing it would wait for the device.
    parent: Box<AtomicPtr<ncclComm>>,
    /// One for each track. Operations on different ones do not wait for each other.
    handles: Box<[AtomicPtr<ncclComm>]>,
    /// Whoever uses the handle reads this, so that an abort can wait for them.
    users: RwLock<()>,
}

/// `NCCL_CONFIG_INITIALIZER`, which bindgen cannot translate.
fn configuration(is_blocking: bool) -> ncclConfig_t {
    const UNSET: i32 = i32::MIN;
    ncclConfig_t {
        size: size_of::<ncclConfig_t>(),
        magic: 0xcafe_beef,
        version: NCCL_VERSION_CODE,
        blocking: is_blocking.into(),
        cgaClusterSize: UNSET,
        minCTAs: UNSET,
        maxCTAs: UNSET,
        netName: null(),
        splitShare: UNSET,
        trafficClass: UNSET,
        commName: null(),
        collnetEnable: UNSET,
        CTAPolicy: UNSET,
        shrinkShare: UNSET,
        nvlsCTAs: UNSET,
        nChannelsPerNetPeer: UNSET,
        nvlinkCentricSched: UNSET,
    }
}

impl Communicator {
    /// Blocks until every rank has come, or until `is_abandoned` is set.
    pub fn join(
        nccl: &'static Nccl,
        device: &Device,
        id: UniqueId,
        (me, ranks): (LocalRank, usize),
        tracks: usize,
        is_abandoned: &AtomicBool,
    ) -> Result<Self> {
        let device = device.clone();
        let handles = (0..tracks).map(|_| AtomicPtr::default()).collect();
        let new = Self { nccl, device, parent: Box::default(), handles, users: RwLock::default() };
        let id = ncclUniqueId { internal: bytemuck::cast(id) };
        let me = me.0 as i32;
        // SAFETY: the handles outlive the communicators, and the configurations are copied.
        new.device.while_current(|| unsafe {
            let config = &mut configuration(false);
            nccl!(nccl, ncclCommInitRankConfig(new.parent.as_ptr(), ranks as i32, id, me, config))?;
            let parent = new.parent.load(SeqCst);
            new.await_job(parent, is_abandoned)?;
            for handle in &new.handles {
                let config = &mut configuration(true);
                nccl!(nccl, ncclCommSplit(parent, 0, me, handle.as_ptr(), config))?;
                new.await_job(parent, is_abandoned)?;
            }
            Ok(())
        })?;
        Ok(new)
    }

    /// Waits for what a non-blocking communicator was last asked to do.
    pub(super) fn await_job(&self, handle: ncclComm_t, is_abandoned: &AtomicBool) -> Result<()> {
        while !self.is_ready(handle)? {
            if is_abandoned.load(SeqCst) {
                return Err(failure("NCCL was abandoned before it was ready".into()));
            }
            std::thread::sleep(NAP);
        }
        // Before 2.27, the job lies in this thread's local storage, and the communicator points to it
        // until the next call that needs it ready. This thread may have ended by then.
        // SAFETY: the communicator is alive, and the call fills one integer.
        unsafe { nccl!(self.nccl, ncclCommCount(handle, &mut 0)) }.map(drop)
    }

    fn is_ready(&self, handle: ncclComm_t) -> Result<bool> {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is alive, and the call fills one code.
        unsafe { nccl!(self.nccl, ncclCommGetAsyncError(handle, &mut state)) }?;
        self.nccl.check("an NCCL operation", state)
    }

    /// Lends `work` the handle, unless it has been aborted.
    pub(super) fn with_handle<T>(
        &self,
        track: usize,
        work: impl FnOnce(ncclComm_t) -> Result<T>,
    ) -> Result<T> {
        let _user = self.users.read().unwrap_or_else(PoisonError::into_inner);
        let handle = self.handles[track].load(SeqCst);
        if handle.is_null() { Err(failure("NCCL has been aborted".into())) } else { work(handle) }
    }

    /// Fails if any of its work has failed. It makes no call to the driver.
    pub fn check(&self) -> Result<()> {
        let check = |track| self.with_handle(track, |handle| self.is_ready(handle)).map(drop);
        (0..self.handles.len()).try_for_each(check)
    }

    /// Stops its kernels and frees it, which waits for the device. `announce` is called just before.
    /// This makes no other call to the driver, since any might wait for those very kernels.
    pub fn abort(&self, announce: &dyn Fn()) {
        let take = |handle: &AtomicPtr<ncclComm>| AtomicPtr::new(handle.swap(null_mut(), SeqCst));
        let handles: Vec<_> = self.handles.iter().chain([&*self.parent]).map(take).collect();
        let start = Instant::now();
        while self.users.try_write().is_err() && start.elapsed() < LAUNCH_PATIENCE {
            std::thread::sleep(NAP);
        }
        let abort = |handle: &AtomicPtr<ncclComm>| {
            let handle = handle.swap(null_mut(), SeqCst);
            if !handle.is_null() {
                // SAFETY: the communicator is alive, and is not used again.
                let _ = unsafe { nccl!(self.nccl, ncclCommAbort(handle)) };
            }
        };
        // One track's abort waits for the others' kernels, so each further track has a thread.
        std::thread::scope(|scope| {
            for handle in
                handles[1..self.handles.len()].iter().filter(|own| !own.load(SeqCst).is_null())
            {
                let _ = Builder::new()
                    .name("tierce-abort".into())
                    .spawn_scoped(scope, || abort(handle));
            }
            announce();
            abort(&handles[0]);
        });
        handles.iter().for_each(abort);
    }
}

/// Aborts, since `ncclCommDestroy` may wait for ranks that are gone.
impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort(&|| {});
        // A split may have ended while its parent was being aborted.
        self.abort(&|| {});
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cuda::{DeviceSlice, Stream, nccl::Math},
        element::{DType, ReduceOp},
    };

    #[test]
    #[ignore = "needs a GPU and NCCL: the bundle runs it"]
    fn on_a_gpu_a_communicator_of_one_rank_reduces() {
        let nccl = Nccl::find().unwrap();
        let device = Device::open(0).unwrap();
        let stream = Stream::new(&device).unwrap();
        let id = device.while_current(|| nccl.unique_id()).unwrap();
        let communicator =
            Communicator::join(nccl, &device, id, (LocalRank(0), 1), 1, &false.into());
        let communicator = communicator.unwrap();
        let [from, to] = [[3, 4], [0, 0]].map(|v| DeviceSlice::from_host(&stream, &v).unwrap());
        let math = Math::of(DType::I32, ReduceOp::Sum).unwrap();
        communicator
            .launch(&stream, 0, |group| {
                group.reduce(to.region.span(), from.region.span(), math, None)
            })
            .unwrap();
        assert_eq!(to.to_vec().unwrap(), [3, 4]);
    }
}
