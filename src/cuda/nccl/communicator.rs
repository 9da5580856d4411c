//! A non-blocking communicator: no call on it waits for another rank, so a lost one can be noticed.

use super::{
    Nccl, UniqueId,
    bindings::{NCCL_VERSION_CODE, ncclComm, ncclComm_t, ncclConfig_t, ncclResult_t, ncclUniqueId},
    library::nccl,
};
use crate::{cuda::Stream, error::Result, topology::LocalRank};
use std::{
    cell::Cell,
    ptr::null,
    sync::{
        Arc,
        atomic::{AtomicPtr, Ordering},
    },
};

pub(crate) struct Communicator {
    pub(super) nccl: &'static Nccl,
    pub(super) stream: Stream,
    /// NCCL's own thread may write it while the communicator is being made, so it is atomic, and
    /// has an address of its own.
    handle: Arc<AtomicPtr<ncclComm>>,
    /// Whether NCCL may still keep the job that made it, or that made its last launch.
    pub(super) has_job: Cell<bool>,
}

/// `NCCL_CONFIG_INITIALIZER`, which bindgen cannot translate, with blocking turned off.
fn non_blocking() -> ncclConfig_t {
    const UNSET: i32 = i32::MIN;
    ncclConfig_t {
        size: size_of::<ncclConfig_t>(),
        magic: 0xcafe_beef,
        version: NCCL_VERSION_CODE,
        blocking: 0,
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
    /// It can be used once it [is ready](Self::is_ready). All its work goes on `stream`.
    pub fn start(
        nccl: &'static Nccl,
        stream: &Stream,
        id: UniqueId,
        me: LocalRank,
        ranks: usize,
    ) -> Result<Self> {
        let handle = Arc::<AtomicPtr<_>>::default();
        let communicator = Self { nccl, stream: stream.clone(), handle, has_job: Cell::new(true) };
        let handle = communicator.handle.as_ptr();
        let id = ncclUniqueId { internal: bytemuck::cast(id) };
        let config = &mut non_blocking();
        // SAFETY: the handle outlives the communicator, and the configuration is copied.
        stream.device().while_current(|| unsafe {
            nccl!(nccl, ncclCommInitRankConfig(handle, ranks as i32, id, me.0 as i32, config))
        })?;
        Ok(communicator)
    }

    pub(super) fn handle(&self) -> ncclComm_t {
        self.handle.load(Ordering::Acquire)
    }

    /// Whether all that was asked of it is on its stream. Fails if any of that has failed since.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is alive, and the call fills one code.
        unsafe { nccl!(self.nccl, ncclCommGetAsyncError(self.handle(), &mut state)) }?;
        let is_ready = self.nccl.check("an NCCL operation", state)?;
        if is_ready && self.has_job.take() {
            // Before 2.27, the job lies in this thread's local storage, and the communicator points
            // to it until the next call that needs it ready. This thread may have ended by then.
            // SAFETY: the communicator is alive, and the call fills one integer.
            unsafe { nccl!(self.nccl, ncclCommCount(self.handle(), &mut 0)) }?;
        }
        Ok(is_ready)
    }
}

/// Aborts, since `ncclCommDestroy` may wait for ranks that are gone.
impl Drop for Communicator {
    fn drop(&mut self) {
        let handle = self.handle();
        if !handle.is_null() {
            // SAFETY: the communicator is alive, and is not used again.
            let abort = || unsafe { nccl!(self.nccl, ncclCommAbort(handle)) };
            let _ = self.stream.device().while_current(abort);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        cuda::{Device, DeviceSlice, nccl::Math},
        element::{DType, ReduceOp},
    };

    #[test]
    #[ignore = "needs a GPU and NCCL: the bundle runs it"]
    fn on_a_gpu_a_communicator_of_one_rank_reduces() {
        let nccl = Nccl::find().unwrap();
        let stream = Stream::new(&Device::open(0).unwrap()).unwrap();
        let id = stream.device().while_current(|| nccl.unique_id()).unwrap();
        let communicator = Communicator::start(nccl, &stream, id, LocalRank(0), 1).unwrap();
        let [from, to] = [[3, 4], [0, 0]].map(|v| DeviceSlice::from_host(&stream, &v).unwrap());
        let math = Math::of(DType::I32, ReduceOp::Sum).unwrap();
        while !communicator.is_ready().unwrap() {}
        communicator
            .launch(|group| group.reduce(to.region.span(), from.region.span(), math, None))
            .unwrap();
        while !communicator.is_ready().unwrap() {}
        assert_eq!(to.to_vec().unwrap(), [3, 4]);
    }
}
