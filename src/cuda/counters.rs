//! Counters in pinned memory, through which a stream and the host wait for each other. The host's
//! side needs no call to the driver, and so never waits for the driver's lock.

use super::{Device, memory::Pinned};
use crate::{error::Result, sync::lock};
use std::sync::{
    Mutex,
    atomic::{AtomicU64, Ordering},
};

/// So many calls of a process can be in flight on a GPU.
const PAIRS: usize = 16_384;
/// A pair's counters only ever grow, so a kernel that looks late is still let go. Each use of the
/// pair has this much of their range.
pub(super) const RANGE: u64 = 1 << 28;

#[repr(C, align(64))]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::SeqCst);
    }

    pub fn raise(&self, value: u64) {
        self.0.fetch_max(value, Ordering::SeqCst);
    }
}

/// As in the kernels.
#[repr(C)]
pub(super) struct Counters {
    /// How many signals the device has given.
    pub reached: Counter,
    /// How many of its waits the host has ended.
    pub released: Counter,
}

pub(super) struct CounterTable {
    memory: Pinned,
    free: Mutex<Vec<usize>>,
}

impl CounterTable {
    pub fn new(device: &Device) -> Result<Self> {
        let bytes = PAIRS * size_of::<Counters>();
        let memory = Pinned::new(device, bytes)?;
        // SAFETY: nothing else knows of the memory yet.
        unsafe { memory.at(0, bytes).write_bytes(0, bytes) };
        Ok(Self { memory, free: Mutex::new((0..PAIRS).rev().collect()) })
    }

    pub fn pair(&self, index: usize) -> &Counters {
        let size = size_of::<Counters>();
        // SAFETY: pinned memory starts on a page. The pair is initialised, and holds only atomics.
        unsafe { &*self.memory.at(index * size, size).cast() }
    }

    /// Returns the index of a free pair, and the value from which both of its counters now start.
    pub fn take(&self) -> Option<(usize, u64)> {
        let index = lock(&self.free).pop()?;
        let Counters { reached, released } = self.pair(index);
        let origin = (released.get() / RANGE + 1) * RANGE;
        reached.set(origin);
        released.set(origin);
        Some((index, origin))
    }

    /// The device must have given all its signals.
    pub fn put_back(&self, index: usize) {
        lock(&self.free).push(index);
    }
}
