//! What all the contexts of a process share on one GPU.
//!
//! All of it is made before the first call, since allocating can wait for a kernel that waits.

use super::{
    Allocation, Device, Disposable, Kernels, Stream, arena::Arena, counters::CounterTable,
    memory::Pinned,
};
use crate::{error::Result, sync::lock, topology::ROUND_BYTES};
use std::{
    any::Any,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

const MIB: usize = 1 << 20;
/// The most that one collective takes: two rounds with their padding, and its scratch on the device.
const CALL_PINNED_BYTES: usize = 2 * (ROUND_BYTES + MIB);
pub(crate) const CALL_SCRATCH_BYTES: usize = 64 * MIB;
/// So many contexts can have their largest calls in flight with neither waiting for the other.
const INDEPENDENT_CALLS: usize = 2;
const MESSAGES_PINNED_BYTES: usize = 32 * MIB;
const PROBE_PATIENCE: Duration = Duration::from_secs(2);

/// Whoever holds a block of working memory.
pub(super) type User = dyn Any + Send + Sync;
pub(crate) type SharedGpu = Arc<Disposable<Gpu>>;

pub(crate) struct Gpu {
    pub kernels: Kernels,
    pub(super) counters: CounterTable,
    pub(super) pinned: Pinned,
    pub(super) scratch: Allocation,
    pub(super) for_collectives: Mutex<Arena<User>>,
    /// A message may wait for hours, so no collective may ever wait for its memory.
    pub(super) for_messages: Mutex<Arena<User>>,
    pub(super) for_scratch: Mutex<Arena<User>>,
    /// Whether a kernel can wait for the host. If not, the thread that queues a call waits in its place.
    pub can_wait: bool,
}

impl Gpu {
    /// It lives for as long as any context uses it.
    pub fn of(device: &Device) -> Result<SharedGpu> {
        static OPEN: Mutex<Vec<(usize, Weak<Disposable<Gpu>>)>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        open.retain(|(_, gpu)| gpu.strong_count() > 0);
        let known = open.iter().find(|(ordinal, _)| *ordinal == device.ordinal());
        if let Some(gpu) = known.and_then(|(_, gpu)| gpu.upgrade()) {
            return Ok(gpu);
        }
        let gpu = Arc::new(Disposable::new(Self::new(device)?));
        open.push((device.ordinal(), Arc::downgrade(&gpu)));
        Ok(gpu)
    }

    fn new(device: &Device) -> Result<Self> {
        let collectives_end = INDEPENDENT_CALLS * CALL_PINNED_BYTES;
        let messages_end = collectives_end + MESSAGES_PINNED_BYTES;
        let scratch_end = INDEPENDENT_CALLS * CALL_SCRATCH_BYTES;
        let mut gpu = Self {
            kernels: Kernels::load(device)?,
            counters: CounterTable::new(device)?,
            pinned: Pinned::new(device, messages_end)?,
            scratch: Allocation::new(device, scratch_end)?,
            for_collectives: Arena::new(0..collectives_end, INDEPENDENT_CALLS).into(),
            for_messages: Arena::new(collectives_end..messages_end, 1).into(),
            for_scratch: Arena::new(0..scratch_end, INDEPENDENT_CALLS).into(),
            can_wait: false,
        };
        gpu.can_wait = gpu.probe(device)?;
        Ok(gpu)
    }

    /// Whether a running kernel and the host see each other's writes. They do not where a launch
    /// blocks, as under `CUDA_LAUNCH_BLOCKING` and some profilers.
    fn probe(&self, device: &Device) -> Result<bool> {
        let stream = Stream::urgent(device)?;
        let counters = self.counters.pair(0);
        let start = Instant::now();
        // SAFETY: the kernel has ended before this returns.
        unsafe { self.kernels.probe(&stream, counters, PROBE_PATIENCE.as_micros() as u64) }?;
        while counters.reached.get() == 0 && start.elapsed() < PROBE_PATIENCE {
            std::thread::sleep(Duration::from_micros(100));
        }
        counters.released.set(1);
        stream.synchronize()?;
        Ok(counters.reached.get() == 2)
    }
}
