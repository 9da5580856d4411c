//! What contexts and calls must not do to each other, though they share links and threads.
#![allow(unsafe_code)]

use crate::{
    harness::{Job, all_fail_with, given},
    reference::{check_sum, input, reduced},
    resources::{held, status},
};
use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Wake, Waker},
    time::Duration,
};
use tierce::{ErrorKind, HostSlice, ReduceOp::Sum};

#[test]
fn three_hundred_live_groups_add_no_thread_or_descriptor_and_little_memory() {
    Job::of(|ctx| {
        let used_group = || {
            let group = ctx.group(&[3, 1, 0, 2])?;
            check_sum(&group)?;
            group.start_all_reduce([1], Sum).wait()?;
            let peer = group.rank() ^ 1;
            group.start_send_recv([1], peer, [0], peer).wait()?;
            Ok(group)
        };
        // The links are made when they are first needed.
        used_group()?;
        ctx.barrier()?;
        let before = (held(), status("Threads"));
        let resident_kib = status("VmRSS");
        let groups = (0..300).map(|_| used_group()).collect::<tierce::Result<Vec<_>>>()?;
        assert!(held() <= before.0 && status("Threads") <= before.1);
        assert!(status("VmRSS") < resident_kib + (30 << 10));
        ctx.barrier().map(|()| drop(groups))
    })
    .succeeds();
}

#[test]
fn a_group_whose_reader_is_absent_holds_up_no_other() {
    let job = Job::of(|ctx| {
        let all: Vec<_> = (0..ctx.world_size()).collect();
        let other = ctx.group(&all)?;
        let len = 5_000_000;
        let start = || other.start_all_reduce(input::<i32>(ctx.rank(), len), Sum);
        let early = (ctx.rank() > 0).then(start);
        (0..50).try_for_each(|_| check_sum(&ctx))?;
        assert!(Some(early.unwrap_or_else(start).wait()?) == reduced(Sum, all.len(), len));
        Ok(())
    });
    for nodes in [&[3][..], &[1, 1], &[2, 2]] {
        job.on(nodes).succeeds();
    }
}

#[test]
fn messages_that_fill_every_link_of_a_ring_hold_up_no_collective() {
    let job = Job::of(|ctx| {
        let me = ctx.rank();
        let ranks = ctx.world_size();
        let previous = (me + ranks - 1) % ranks;
        for (count, len) in [(200, 1), (40, 64 << 10)] {
            ctx.barrier()?;
            let start = |i| ctx.start_send(input::<u8>(me + i, len), (me + 1) % ranks);
            let sends: Vec<_> = (0..count).map(start).collect();
            let mut dealt = vec![0; 100 * ranks];
            ctx.all_to_all(&vec![me as u8; 100 * ranks], &mut dealt)?;
            assert!(dealt.iter().enumerate().all(|(i, &from)| usize::from(from) == i / 100));
            ctx.barrier()?;
            for i in 0..count {
                assert!(
                    ctx.start_recv(vec![0; len], previous).wait()?
                        == input::<u8>(previous + i, len)
                );
            }
            sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
        }
        Ok(())
    });
    for nodes in [&[3][..], &[4, 1], &[1, 1, 1]] {
        job.on(nodes).with("TIERCE_TIMEOUT", 60).succeeds();
    }
}

#[test]
fn started_calls_on_separate_buffers_are_on_the_wire_at_once() {
    let job = Job::of(|ctx| {
        let start = || {
            [0, 1, 2].map(|call| ctx.start_all_reduce(input::<i32>(ctx.rank() + call, 100), Sum))
        };
        let sums = if ctx.rank() == 0 {
            let sums = start();
            // Rank 1 has entered none of them, so the first cannot have ended.
            crate::harness::eventually("all to be sent", || {
                (ctx.counters()[1].sent == 1200).then_some(())
            });
            ctx.send(&[0u8; 0], 1)?;
            sums
        } else {
            ctx.recv(&mut [0u8; 0], 0)?;
            start()
        };
        for (call, sum) in sums.into_iter().enumerate() {
            let [first, second] = [call, call + 1].map(|rank| input::<i32>(rank, 100));
            assert!(
                sum.wait()?
                    .into_iter()
                    .eq(first.into_iter().zip(second).map(|(a, b)| a.wrapping_add(b)))
            );
        }
        Ok(())
    });
    job.on(&[1, 1]).succeeds();
}

#[test]
fn started_calls_on_one_buffer_go_in_turn() {
    Job::of(|ctx| {
        let mut values = vec![ctx.rank() as i64; 300_000];
        let address = values.as_mut_ptr();
        let len = values.len();
        // SAFETY: the values outlive the calls, which take effect one after another.
        let start =
            |_| ctx.start_all_reduce(unsafe { HostSlice::from_raw_parts(address, len, ()) }, Sum);
        (0..6)
            .map(start)
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|call| call.wait().map(drop))?;
        assert!(values.iter().all(|&value| value == 6 * 4i64.pow(5)));
        Ok(())
    })
    .succeeds();
}

#[test]
fn blocking_and_started_forms_of_a_small_call_meet() {
    let job = Job::of(|ctx| {
        let me = ctx.rank();
        let ranks = ctx.world_size();
        for (turn, each) in
            [0, 1, 20, 21, 512, 1024, 1025, 2048, 16_384, 16_385].into_iter().enumerate()
        {
            let own = input::<i32>(me, each * ranks);
            let mut share = vec![0; each];
            let mut sums = own.clone();
            if me == turn % ranks {
                share = ctx.start_reduce_scatter(own, share, Sum).wait()?.1;
                sums = ctx.start_all_reduce(sums, Sum).wait()?;
            } else {
                ctx.reduce_scatter(&own, &mut share, Sum)?;
                ctx.all_reduce(&mut sums, Sum)?;
            }
            assert!(
                share == sums[me * each..][..each]
                    && Some(sums) == reduced(Sum, ranks, each * ranks)
            );
        }
        // A call that has left the direct path must not have sent its frames again.
        assert!(ctx.counters().iter().all(|peer| peer.sent == peer.received));
        Ok(())
    });
    for nodes in [&[2][..], &[3], &[1, 1]] {
        job.on(nodes).succeeds();
    }
}

#[test]
fn small_calls_between_two_nodes_pass_messages_of_odd_lengths() {
    let job = Job::of(|ctx| {
        let peer = ctx.rank() ^ 1;
        for len in 0..200 {
            let send = ctx.start_send(input::<u8>(ctx.rank(), len), peer);
            let mut bytes = input::<u8>(ctx.rank(), len);
            ctx.broadcast(&mut bytes, len % 2)?;
            let mut sums = input::<i64>(ctx.rank(), len);
            ctx.all_reduce(&mut sums, Sum)?;
            assert!(bytes == input::<u8>(len % 2, len) && Some(sums) == reduced(Sum, 2, len));
            ctx.recv(&mut bytes, peer)?;
            assert_eq!(bytes, input::<u8>(peer, len));
            send.wait()?;
        }
        Ok(())
    });
    job.on(&[1, 1]).succeeds();
}

#[test]
fn an_abort_or_a_hook_ends_a_call_while_its_data_flow() {
    let job = Job::of(|ctx| {
        // Untouched zeros take no memory, and the root's are only read.
        let mut data = vec![0u8; 4 << 30];
        let is_flowing = || ctx.counters()[1].sent > 1 << 20;
        let outcome = std::thread::scope(|threads| {
            match (ctx.rank(), &*given("WAY")) {
                (0, "hook") => ctx.on_long_wait(|| Err("enough".into())),
                (0, _) => drop(threads.spawn(|| {
                    crate::harness::eventually("data to flow", || is_flowing().then_some(()));
                    ctx.abort("enough");
                })),
                _ => {}
            }
            ctx.broadcast(&mut data, 0)
        });
        assert!(ctx.counters().iter().all(|peer| peer.received < data.len() as u64));
        outcome
    });
    for (way, nodes) in [("abort", &[2][..]), ("abort", &[1, 1]), ("hook", &[2])] {
        job.on(nodes).with("WAY", way).fails_with(&["Aborted [0]", "enough"]);
    }
}

#[test]
fn a_broadcast_only_reads_its_roots_buffer() {
    static FLAGS: [bool; 100_000] = {
        let mut flags = [false; _];
        flags[7] = true;
        flags
    };
    let job = Job::of(|ctx| {
        for len in [10, FLAGS.len()] {
            let mut copy = vec![true; len];
            if ctx.rank() == 1 {
                // SAFETY: nothing writes them. If the library did, the process would crash.
                let flags =
                    || unsafe { HostSlice::from_raw_parts(FLAGS.as_ptr().cast_mut(), len, ()) };
                ctx.broadcast(&mut flags(), 1)?;
                ctx.start_broadcast(flags(), 1).wait()?;
            } else {
                ctx.broadcast(&mut copy, 1)?;
                assert!(
                    copy == FLAGS[..len] && ctx.start_broadcast(vec![true; len], 1).wait()? == copy
                );
            }
        }
        Ok(())
    });
    for nodes in [&[2][..], &[1, 1], &[2, 2]] {
        job.on(nodes).succeeds();
    }
}

#[test]
fn a_panic_on_the_progress_thread_is_an_error_and_not_a_hang() {
    struct Panics(AtomicBool);

    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
            panic!("a waker has failed");
        }
    }

    /// It panics at the debug lines of the progress thread, inside the call that logs them.
    struct Log;

    impl std::io::Write for Log {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            let is_about_it = String::from_utf8_lossy(line).contains("77 × u8");
            assert!(!(is_about_it && given("RANK") == "1"), "a subscriber has failed");
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    let job = Job::of_process(|| {
        let log =
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(|| Log);
        let ctx = tracing::subscriber::with_default(
            log.finish(),
            tierce::HeterParallelContext::from_env,
        )?;
        let panics = Arc::new(Panics(AtomicBool::new(false)));
        if ctx.rank() == 0 {
            let mut barrier = pin!(ctx.start_barrier());
            let waker = Waker::from(panics.clone());
            assert!(barrier.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
            ctx.send(&[0], 1)?;
            crate::harness::eventually("the waker", || panics.0.load(SeqCst).then_some(()));
        } else {
            ctx.recv(&mut [0], 0).and_then(|()| ctx.barrier())?;
        }
        assert_eq!(ctx.start_all_reduce([1], Sum).wait()?, [2]);
        Ok(ctx.start_all_reduce([0u8; 77], Sum).wait().map(drop)?)
    });
    job.on(&[2])
        .fails_with(&["System [1]", "its progress thread panicked: a subscriber has failed"]);
}

#[test]
fn a_waker_may_drop_a_context_whose_calls_are_open() {
    struct Task(#[expect(dead_code)] tierce::HeterParallelContext);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }

    let job = Job::of(|ctx| {
        let group = ctx.group(&[0, 1])?;
        if ctx.rank() == 1 {
            ctx.recv(&mut [0], 0)?;
            group.barrier()?;
            return group.all_reduce(&mut [2], Sum);
        }
        let mut barrier = pin!(group.start_barrier());
        let sum = group.start_all_reduce([1], Sum);
        let waker = Waker::from(Arc::new(Task(group)));
        assert!(barrier.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        drop(waker);
        ctx.send(&[0], 1)?;
        assert_eq!(sum.wait()?, [3]);
        Ok(())
    });
    job.on(&[2]).succeeds();
}

#[test]
fn a_wait_in_a_forked_child_is_an_error() {
    let job = Job::of(|ctx| {
        if ctx.rank() == 1 {
            ctx.recv(&mut [0], 0)?;
            return ctx.barrier().and_then(|()| ctx.send(&[5], 0));
        }
        let barrier = ctx.start_barrier();
        let receive = ctx.start_recv([0], 1);
        // SAFETY: the child only calls the library, and exits without unwinding.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let errors = [barrier.wait().unwrap_err().error, receive.wait().unwrap_err().error];
                libc::_exit(
                    if errors.iter().all(|error| error.kind() == ErrorKind::InvalidInput) {
                        7
                    } else {
                        1
                    },
                );
            }
            let mut code = 0;
            libc::waitpid(child, &mut code, 0);
            assert_eq!(libc::WEXITSTATUS(code), 7);
        }
        ctx.send(&[0], 1)?;
        barrier.wait()?;
        assert_eq!(receive.wait()?, [5]);
        Ok(())
    });
    job.on(&[2]).succeeds();
}

#[test]
fn ranks_that_wait_for_each_other_are_named_in_the_first_warning() {
    let job = Job::of(|ctx| {
        let reversed = ctx.group(&[1, 0])?;
        match (ctx.rank(), &*given("OTHER")) {
            (0, _) => ctx.barrier(),
            (_, "group") => reversed.all_reduce(&mut [0], Sum),
            _ => ctx.recv(&mut [0], 0),
        }
    });
    let job = job.on(&[1, 1]).with("TIERCE_PEER_TIMEOUT", 2);
    let jobs = [
        ("group", "is waiting in all_reduce #1 of the group of the job's ranks 1 and 0"),
        ("message", "is waiting for the job's rank 0 in a recv of the whole job"),
    ];
    for (ranks, expected) in
        jobs.map(|(other, expected)| (job.again().with("OTHER", other).start(), expected))
    {
        for (rank, expected) in
            ranks.iter().zip([expected, "is waiting in barrier #1 of the whole job"])
        {
            rank.await_text(expected);
            let text = rank.text();
            assert!(
                text.lines().find(|line| line.contains("has waited")).unwrap().contains(expected),
                "{text}"
            );
        }
    }
}

#[test]
fn heartbeats_go_on_while_the_log_and_the_timeline_are_blocked() {
    /// It never takes a line from the control thread.
    struct Log;

    impl std::io::Write for Log {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            while String::from_utf8_lossy(line).contains("tierce::control") {
                std::thread::park();
            }
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    let job = Job::of_process(|| {
        let log =
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(|| Log);
        let ctx = tracing::subscriber::with_default(
            log.finish(),
            tierce::HeterParallelContext::from_env,
        )?;
        let timeline =
            std::fs::read_dir(given("TIERCE_TRACE")).unwrap().next().unwrap().unwrap().path();
        let timeline = std::fs::File::open(timeline).unwrap();
        if ctx.rank() == 0 {
            timeline.lock().unwrap();
        }
        check_sum(&ctx)?;
        std::thread::sleep(Duration::from_secs(5));
        check_sum(&ctx)?;
        drop(timeline);
        Ok(())
    });
    let folder = tempfile::tempdir().unwrap();
    job.on(&[1, 1])
        .with("TIERCE_PEER_TIMEOUT", 2)
        .with("TIERCE_TRACE", folder.path().display())
        .succeeds();
}

#[test]
fn a_refused_call_is_reported_as_the_call_that_it_was() {
    let job = Job::of(|ctx| ctx.broadcast(&mut [0u8; 3], if ctx.rank() == 1 { 9 } else { 0 }));
    all_fail_with(
        job.start(),
        &["broadcast #1 does not match", "3 × u8 with root 9 (refused there"],
    );
}
