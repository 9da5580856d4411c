//! Loom tries every interleaving and every reordering that the memory model allows.

use super::protocol::{
    Cursor, announce_sleep, claim_sleeper, is_published, publish, release, released,
};
use loom::{
    cell::Cell,
    sync::{
        Notify,
        atomic::{AtomicU64, Ordering, fence},
    },
    thread,
};
use std::sync::Arc;

const SLOTS: u64 = 2;
const CELLS: u64 = 4;
const WRITER: usize = 2;

/// Loom's `Cell` fails the test on any access that races with another.
#[derive(Default)]
struct Fifo {
    stamps: [AtomicU64; SLOTS as usize],
    starts: [Cell<u64>; SLOTS as usize],
    cells: [Cell<usize>; CELLS as usize],
    slot_receipts: [AtomicU64; 2],
    cell_receipts: [AtomicU64; 2],
    sleepers: [AtomicU64; 3],
    doorbells: [Notify; 3],
}

impl Fifo {
    /// A lost wake-up leaves a thread here for good, which loom reports as a deadlock.
    fn wait<T>(&self, me: usize, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(value) = ready() {
                return value;
            }
            announce_sleep(&self.sleepers[me], me as u64 + 1);
            if let Some(value) = ready() {
                return value;
            }
            self.doorbells[me].wait();
        }
    }

    fn wake(&self, processes: std::ops::Range<usize>) {
        fence(Ordering::SeqCst);
        for doorbell in self.sleepers[processes].iter().filter_map(claim_sleeper) {
            self.doorbells[doorbell as usize - 1].notify();
        }
    }

    fn reserve(&self, cursor: &mut Cursor, len: u64, capacity: u64, receipts: &[AtomicU64]) -> u64 {
        let lowest = || receipts.iter().map(released).min().unwrap();
        let start = self.wait(WRITER, || cursor.reserve(len, capacity, lowest));
        cursor.end = start + len;
        start
    }

    fn write(&self, frames: &[u64], readers: usize) {
        let mut slots = Cursor::default();
        let mut cells = Cursor::default();
        for (frame, &len) in frames.iter().enumerate() {
            let position = self.reserve(&mut slots, 1, SLOTS, &self.slot_receipts[..readers]);
            let start = self.reserve(&mut cells, len, CELLS, &self.cell_receipts[..readers]);
            let slot = (position % SLOTS) as usize;
            self.starts[slot].set(start);
            self.cells(start, len).iter().for_each(|cell| cell.set(frame));
            publish(&self.stamps[slot], position);
            self.wake(0..readers);
        }
    }

    fn read(&self, frames: &[u64], me: usize) {
        for (frame, &len) in frames.iter().enumerate() {
            let position = frame as u64;
            let slot = (position % SLOTS) as usize;
            self.wait(me, || is_published(&self.stamps[slot], position).then_some(()));
            let start = self.starts[slot].get();
            assert!(self.cells(start, len).iter().all(|cell| cell.get() == frame));
            release(&self.cell_receipts[me], start + len);
            release(&self.slot_receipts[me], position + 1);
            self.wake(WRITER..WRITER + 1);
        }
    }

    fn cells(&self, start: u64, len: u64) -> &[Cell<usize>] {
        &self.cells[(start % CELLS) as usize..][..len as usize]
    }
}

fn model(frames: &'static [u64], readers: usize, preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        #[expect(clippy::arc_with_non_send_sync, reason = "loom runs its threads on this one")]
        let fifo = Arc::new(Fifo::default());
        for (me, fifo) in vec![fifo.clone(); readers].into_iter().enumerate() {
            thread::spawn(move || fifo.read(frames, me));
        }
        fifo.write(frames, readers);
    });
}

#[test]
fn frames_arrive_whole_across_the_end_of_the_ring_and_no_sleeper_is_missed() {
    model(&[1, 2, 2, 1], 1, 3);
}

#[test]
fn a_cell_is_reused_only_after_its_slowest_reader() {
    model(&[1, 2, 2], 2, 1);
}
