//! What happens around a running job: stops, stalls, signals, forks and panics.
#![allow(unsafe_code)]

use crate::{
    harness::{Job, all_fail_with, eventually, given},
    messages::check_ring,
    reference::check_sum,
    table::Host,
};
use rustix::process::Signal;
use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::sleep,
    time::Duration,
};
use tierce::{HeterParallelContext, Result};

fn work_for_ever(ctx: HeterParallelContext) -> Result<()> {
    println!("joined");
    loop {
        check_sum(&ctx)?;
    }
}

#[test]
fn a_frozen_rank_is_named_and_told_when_it_thaws() {
    let job = Job::of(work_for_ever).with_on(0, "TIERCE_PEER_TIMEOUT", 2);
    for victim in [0, 3] {
        let mut ranks = job.again().start();
        ranks.iter().for_each(|rank| rank.await_text("joined"));
        let frozen = ranks.remove(victim);
        frozen.signal(Signal::STOP);
        all_fail_with(ranks, &[&format!("RankLost [{victim}]"), "for 2s (TIERCE_PEER_TIMEOUT)"]);
        frozen.signal(Signal::CONT);
        all_fail_with([frozen], &["RankLost"]);
    }
}

#[test]
fn a_slow_rank_is_logged_and_never_taken_for_lost() {
    let job = Job::of(|ctx| {
        let dawdle = || (ctx.rank() == 2).then(|| sleep(Duration::from_secs(5)));
        dawdle();
        ctx.all_reduce(&mut vec![0u8; 50 << 20], tierce::ReduceOp::Sum)?;
        dawdle();
        check_ring(&ctx, &Host)
    });
    let printed = job.with("TIERCE_PEER_TIMEOUT", 2).succeeds();
    for words in ["all_reduce #1 has waited 2s: rank 2 (127.0.0.2:", "has waited 2s for rank 2"] {
        assert!(printed[1].contains(words), "{printed:?}");
    }
}

#[test]
fn a_rank_that_panics_is_named() {
    let mut ranks = Job::of(|ctx| {
        assert_ne!(ctx.rank(), 1);
        ctx.recv_tagged(&mut [0], None, 0).map(drop)
    })
    .start();
    let _panicked = ranks.remove(1);
    all_fail_with(ranks, &["RankLost [1]", "it panicked"]);
}

#[test]
fn signals_that_interrupt_system_calls_have_no_effect() {
    extern "C" fn ignore(_: i32) {}
    let job = Job::of_process(|| {
        // SAFETY: the handler does nothing. Without SA_RESTART, it interrupts every system call.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut());
        }
        std::thread::spawn(|| {
            loop {
                for thread in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let thread: i64 = thread.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: it signals a thread of this process.
                    unsafe {
                        libc::syscall(libc::SYS_tgkill, std::process::id(), thread, libc::SIGPROF)
                    };
                }
                sleep(Duration::from_micros(500));
            }
        });
        let ctx = HeterParallelContext::from_env()?;
        (0..20).try_for_each(|round| {
            sleep(Duration::from_millis(if round % 4 == ctx.rank() { 20 } else { 0 }));
            check_sum(&ctx)
        })?;
        check_ring(&ctx, &Host)
    });
    job.succeeds();
}

#[test]
fn a_forked_child_neither_harms_the_job_nor_hides_its_parents_death() {
    let job = Job::of(|ctx| {
        check_ring(&ctx, &Host).and(check_sum(&ctx))?;
        let mut status = 0;
        // SAFETY: the first child only makes a call that is refused, and the second only sleeps.
        unsafe {
            if libc::fork() == 0 {
                let refused = ctx.barrier().unwrap_err().to_string().contains("forked");
                drop(ctx);
                std::process::exit((!refused).into());
            }
            libc::wait(&mut status);
            if ctx.rank() == 0 && libc::fork() == 0 {
                let done = std::path::PathBuf::from(given("UNTIL_GONE"));
                eventually("the test to end", || (!done.exists()).then_some(()));
                libc::_exit(0);
            }
        }
        assert_eq!(status, 0);
        check_ring(&ctx, &Host)?;
        work_for_ever(ctx)
    });
    let marker = tempfile::NamedTempFile::new().unwrap();
    let mut ranks = job.with("UNTIL_GONE", marker.path().display()).start();
    ranks.iter().for_each(|rank| rank.await_text("joined"));
    ranks.remove(0).signal(Signal::KILL);
    all_fail_with(ranks, &["RankLost [0]", "its connection closed"]);
}

#[test]
fn an_abort_from_any_thread_gives_every_member_its_reason() {
    let job = Job::of(|ctx| {
        let group = ctx.group(&(0..ctx.world_size()).collect::<Vec<_>>())?;
        let outcome = std::thread::scope(|threads| {
            if ctx.rank() == 0 {
                threads.spawn(|| ctx.abort("the loss\nis NaN")).join().unwrap();
            }
            if ctx.rank() == 1 { ctx.recv(&mut [0], 0) } else { ctx.barrier() }
        });
        check_sum(&group)?;
        outcome
    });
    for job in [job.on(&[1]), job] {
        job.fails_with(&["Aborted [0]", "was aborted by rank 0", "the loss\\nis NaN"]);
    }
}

#[test]
fn a_hook_ends_any_long_wait_on_the_callers_thread() {
    let job = Job::of(|ctx| {
        static IS_WAITING: AtomicBool = AtomicBool::new(false);
        if ctx.rank() == 1 {
            return ctx.recv_tagged(&mut [0], 0, 1).map(drop);
        }
        let caller = std::thread::current().id();
        ctx.on_long_wait(move || {
            assert_eq!(std::thread::current().id(), caller);
            if IS_WAITING.swap(true, Relaxed) { Err("Ctrl-C".into()) } else { Ok(()) }
        });
        match &*given("CALL") {
            "blocking" => ctx.barrier(),
            "drop" => {
                drop((ctx.start_recv([0], 1), ctx));
                std::process::exit(0)
            }
            "message" => ctx.recv(&mut [0], 1),
            _ => Ok(ctx.start_barrier().wait()?),
        }
    });
    for call in ["blocking", "message", "started"] {
        job.on(&[2]).with("CALL", call).fails_with(&["Aborted [0]", "Ctrl-C"]);
    }
    let mut ranks = job.on(&[2]).with("CALL", "drop").start();
    all_fail_with(ranks.pop(), &["Ctrl-C"]);
}

#[test]
fn a_hook_that_panics_aborts_and_a_scope_still_waits() {
    let job = Job::of(|ctx| {
        if ctx.rank() == 1 {
            return ctx.recv(&mut [0], 0);
        }
        ctx.on_long_wait(|| panic!("as planned"));
        let mut data = [1];
        let pending = ctx.scope(|scope| scope.start_recv(&mut data, 1));
        assert!(pending.ends_within(Duration::ZERO));
        Ok(pending.wait().map(drop)?)
    });
    job.on(&[2]).fails_with(&["its hook panicked"]);
}
