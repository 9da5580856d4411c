//! Memory, descriptors and threads.
#![allow(unsafe_code)]

use crate::{harness::Job, reference::check_sum};
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};
use tierce::{HeterParallelContext, ReduceOp::*, f16};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
/// Bytes, on all threads.
static HEAP: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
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
        let mut data = vec![0f32; 1 << 20];
        let mut halves = vec![f16::ONE; 1 << 20];
        let mut calls = || {
            for len in [1, 1000, 1 << 20] {
                ctx.all_reduce(&mut data[..len], Sum)?;
                ctx.all_reduce(&mut halves[..len], Avg)?;
                ctx.broadcast(&mut data[..len], 1)?;
                ctx.reduce(&mut data[..len], Sum, 1)?;
                ctx.average(&mut [&mut halves[..len]])?;
                let ranks = ctx.world_size();
                let each = len / 16;
                let (input, output) = data[..2 * each * ranks].split_at_mut(each * ranks);
                ctx.reduce_scatter(input, &mut output[..each], Sum)?;
                ctx.all_gather(&input[..each], output)?;
                ctx.all_to_all_varying(input, output, &[each; 6][..ranks], &[each; 6][..ranks])?;
                ctx.send_recv(input, ctx.rank() ^ 1, output, ctx.rank() ^ 1)?;
            }
            // The others go all the way to sleep.
            std::thread::sleep(Duration::from_millis(20 * ctx.rank() as u64));
            ctx.barrier()
        };
        (0..3).try_for_each(|_| calls())?;
        let before = ALLOCATIONS.get();
        (0..3).try_for_each(|_| calls())?;
        assert_eq!(ALLOCATIONS.get(), before);
        Ok(())
    });
    job.on(&[2]).succeeds();
    job.on(&[3, 2, 1]).succeeds();
}

#[test]
fn a_warm_call_with_many_peers_allocates_nothing() {
    let job = Job::of(|ctx| {
        for len in [3 << 10, 24 << 10] {
            let mut data = vec![0f32; len];
            let mut exchanged = data.clone();
            let mut calls = || {
                ctx.all_reduce(&mut data, Sum)?;
                ctx.all_to_all(&data, &mut exchanged)
            };
            calls()?;
            calls()?;
            let before = ALLOCATIONS.get();
            calls()?;
            assert_eq!(ALLOCATIONS.get(), before, "{len} elements");
        }
        Ok(())
    });
    let nodes: Vec<_> = (0..12).collect();
    crate::networks::on_cluster(&job, "-n 12 -d 10", &nodes, ["", ""]);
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
        (0..1000).try_for_each(|_| check_sum(&HeterParallelContext::from_env()?))?;
        assert_eq!(held(), before);
        crate::harness::eventually("threads to end", || {
            (status("Threads") == threads).then_some(())
        });
        Ok(())
    })
    .succeeds();
}

#[test]
fn a_thousand_groups_leave_nothing() {
    Job::of(|ctx| {
        let use_groups = |count| {
            for _ in 0..count {
                let group = ctx.group(&[3, 1, 0, 2])?;
                group.start_all_reduce([1], Sum).wait()?;
                group.start_send_recv([1], group.rank() ^ 1, [0], group.rank() ^ 1).wait()?;
            }
            ctx.barrier().map(|()| std::thread::sleep(Duration::from_millis(300)))
        };
        use_groups(20)?;
        let before = held();
        let heap = HEAP.load(Relaxed);
        let threads = status("Threads");
        use_groups(1000)?;
        let is_back = || {
            held() <= before && status("Threads") <= threads && HEAP.load(Relaxed) < heap + 30_000
        };
        crate::harness::eventually("everything to be freed", || is_back().then_some(()));
        ctx.barrier()
    })
    .succeeds();
}
