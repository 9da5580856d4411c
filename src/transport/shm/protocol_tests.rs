//! Loom tries every interleaving and every reordering that the memory model allows.

use super::protocol::{Position, announce_sleep, claim_sleepers};
use loom::{
    cell::Cell,
    sync::{Notify, atomic::AtomicU64},
    thread,
};
use std::sync::Arc;

const CELLS: u64 = 4;
const WRITER: usize = 2;

/// Loom's `Cell` fails the test on any access that races with another.
#[derive(Default)]
struct Lane {
    stamps: [AtomicU64; CELLS as usize],
    headers: [Cell<usize>; CELLS as usize],
    cells: [Cell<usize>; CELLS as usize],
    receipts: [AtomicU64; 2],
    sleepers: [AtomicU64; 3],
    doorbells: [Notify; 3],
}

impl Lane {
    /// A lost wake-up leaves a thread here for good, which loom reports as a deadlock.
    fn wait(&self, me: usize, ready: impl Fn() -> bool) {
        while !ready() {
            announce_sleep(&self.sleepers[me], me as u64 + 1);
            if ready() {
                return;
            }
            self.doorbells[me].wait();
        }
    }

    fn wake(&self, ranks: std::ops::Range<usize>) {
        for doorbell in claim_sleepers(self.sleepers[ranks].iter()) {
            self.doorbells[doorbell as usize - 1].notify();
        }
    }

    fn write(&self, frames: &[usize], readers: usize) {
        let position = Position::<CELLS>::default();
        for (frame, &len) in frames.iter().enumerate() {
            let place = position.next(len as u64);
            let receipts = || self.receipts[..readers].iter().enumerate();
            self.wait(WRITER, || position.reserve(place, receipts()).is_ok());
            self.headers[place.header].set(frame);
            self.cells[place.first_cell..][..len].iter().for_each(|cell| cell.set(frame));
            position.publish(place, &self.stamps[place.header]);
            self.wake(0..readers);
        }
    }

    fn read(&self, frames: &[usize], me: usize) {
        let position = Position::<CELLS>::default();
        for (frame, &len) in frames.iter().enumerate() {
            let place = position.next(len as u64);
            self.wait(me, || place.is_published(&self.stamps[place.header]));
            assert_eq!(self.headers[place.header].get(), frame);
            assert!(self.cells[place.first_cell..][..len].iter().all(|cell| cell.get() == frame));
            position.release(place, &self.receipts[me]);
            self.wake(WRITER..WRITER + 1);
        }
    }
}

fn model(frames: &'static [usize], readers: usize, preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        #[expect(clippy::arc_with_non_send_sync, reason = "loom runs its threads on this one")]
        let lane = Arc::new(Lane::default());
        for (me, lane) in vec![lane.clone(); readers].into_iter().enumerate() {
            thread::spawn(move || lane.read(frames, me));
        }
        lane.write(frames, readers);
    });
}

#[test]
fn frames_arrive_whole_across_the_end_of_the_ring_and_no_sleeper_is_missed() {
    model(&[0, 2, 2, 1], 1, 3);
}

#[test]
fn a_cell_is_reused_only_after_its_slowest_reader() {
    model(&[2, 2, 2], 2, 1);
}
