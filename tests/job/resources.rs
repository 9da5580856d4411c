//! Memory, descriptors and threads.
#![allow(unsafe_code)]

use crate::{harness::Job, reference::check_sum};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    time::Duration,
};
use tierce::{HeterParallelContext, ReduceOp::*, f16};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A field of `/proc/self/status`.
pub fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap()
}

/// Descriptors, and maps of shared memory.
pub fn held() -> [usize; 2] {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:tierce").count();
    [std::fs::read_dir("/proc/self/fd").unwrap().count(), maps]
}

#[test]
fn a_warm_call_allocates_nothing() {
    let job = Job::of(|ctx| {
        let (mut data, mut halves) = (vec![0f32; 1 << 20], vec![f16::ONE; 1 << 20]);
        let mut calls = || {
            for len in [1, 1000, 1 << 20] {
                ctx.all_reduce(&mut data[..len], Sum)?;
                ctx.all_reduce(&mut halves[..len], Avg)?;
                ctx.broadcast(&mut data[..len], 1)?;
            }
            // The others go all the way to sleep.
            std::thread::sleep(Duration::from_millis(20 * ctx.rank() as u64));
            ctx.barrier()
        };
        calls()?;
        let before = ALLOCATIONS.get();
        (0..3).try_for_each(|_| calls())?;
        assert_eq!(ALLOCATIONS.get(), before);
        Ok(())
    });
    job.on(&[2]).succeeds();
    job.on(&[3, 2, 1]).succeeds();
}

#[test]
fn working_memory_stays_small_past_two_to_the_31_elements() {
    let job = Job::of_process(|| {
        let period: Vec<u8> = (0..251).collect();
        let mut data = period.repeat((1 << 31) / 251 + 1000);
        let before = status("VmRSS");
        HeterParallelContext::from_env()?.all_reduce(&mut data, Sum)?;
        let working = status("VmHWM") - before;
        assert!(working < 64 << 10, "{working} KiB");
        let tripled: Vec<_> = period.iter().map(|x| x.wrapping_mul(3)).collect();
        assert!(data.chunks(251).all(|chunk| chunk == tripled));
        Ok(())
    });
    job.on(&[2, 1]).succeeds();
}

#[test]
fn contexts_that_are_made_and_dropped_leave_nothing() {
    Job::of_process(|| {
        let threads = status("Threads");
        // tokio keeps one pair of sockets for the life of the process.
        drop(HeterParallelContext::from_env()?);
        let before = held();
        (0..50).try_for_each(|_| check_sum(&HeterParallelContext::from_env()?))?;
        assert_eq!(held(), before);
        crate::harness::eventually("threads to end", || {
            (status("Threads") == threads).then_some(())
        });
        Ok(())
    })
    .succeeds();
}
