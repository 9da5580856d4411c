//! Sends and receives.

use crate::{
    harness::{Job, all_fail_with, given},
    reference::{check_sum, input},
    table::{Host, Memory},
};
use rustix::process::Signal;
use std::time::Duration;
use tierce::{ErrorKind, HeterParallelContext, Result};

const LARGE: usize = 3_000_001;

/// Sizes on both sides of an eager message and of a bounce buffer.
pub fn check_ring(ctx: &HeterParallelContext, memory: &impl Memory) -> Result<()> {
    let me = ctx.rank();
    let ranks = ctx.world_size();
    let next = (me + 1) % ranks;
    let previous = (me + ranks - 1) % ranks;
    for len in [0, 1, 32_768, 32_769, 1 << 19, (1 << 19) + 1, LARGE] {
        let own = memory.hold(input::<i16>(me, len))?;
        let [mut first, mut second] = [memory.hold(vec![0; len])?, memory.hold(vec![0; len])?];
        ctx.send_recv(&own, next, &mut first, previous)?;
        let sent = ctx.start_send(own, previous);
        ctx.recv(&mut second, next)?;
        sent.wait()?;
        assert!(
            memory.read(&first)? == input::<i16>(previous, len)
                && memory.read(&second)? == input::<i16>(next, len)
        );
    }
    Ok(())
}

#[test]
fn messages_of_any_size_arrive_within_a_node_and_between_nodes() {
    Job::of(|ctx| check_ring(&ctx, &Host)).succeeds();
}

#[test]
fn a_waiting_send_holds_up_no_other_tag_and_no_collective() {
    Job::of(|ctx| {
        let peer = ctx.rank() ^ 2;
        let lens = [LARGE, 5, LARGE, 5];
        let tags = || [7, 7, 8, u64::MAX].into_iter().zip(lens).enumerate();
        let sends: Vec<_> = tags()
            .map(|(i, (tag, len))| ctx.start_send_tagged(input::<u8>(i, len), peer, tag))
            .collect();
        check_sum(&ctx)?;
        for (i, (tag, len)) in [3, 2, 0, 1].map(|i| tags().nth(i).unwrap()) {
            let mut data = vec![0; len];
            assert_eq!(ctx.recv_tagged(&mut data, peer, tag)?, peer);
            assert!(data == input::<u8>(i, len));
        }
        Ok(sends.into_iter().try_for_each(|send| send.wait().map(drop))?)
    })
    .succeeds();
}

#[test]
fn many_threads_and_started_messages_share_the_sockets() {
    Job::of(|ctx| {
        let chat = |tag: u64| {
            let mut rng = fastrand::Rng::with_seed(tag);
            for round in 0..40 {
                let peer = ctx.rank() ^ rng.usize(1..4);
                let most = 1 << rng.u32(..22);
                let own = input::<u8>(ctx.rank() + round, rng.usize(..most));
                let mut theirs = vec![0; own.len()];
                ctx.scope(|scope| {
                    let receive = scope.start_recv_tagged(&mut theirs, peer, tag);
                    ctx.send_tagged(&own, peer, tag).unwrap();
                    assert_eq!(receive.wait().unwrap().1, peer);
                });
                assert!(theirs == input::<u8>(peer + round, own.len()));
            }
        };
        std::thread::scope(|threads| (0..4).for_each(|tag| drop(threads.spawn(move || chat(tag)))));
        Ok(())
    })
    .succeeds();
}

#[test]
fn a_server_probes_and_takes_any_sender_while_they_leave_one_by_one() {
    let job = Job::of(|ctx| {
        if ctx.rank() != 2 {
            ctx.barrier()?;
            std::thread::sleep(Duration::from_millis(100 * ctx.rank() as u64));
            ctx.send_tagged(&input::<f64>(ctx.rank(), 1000 * ctx.rank()), 2, 9)?;
            // One drops its context, and the others exit without that.
            return if ctx.rank() == 1 { Ok(()) } else { std::process::exit(0) };
        }
        assert_eq!(ctx.probe(None, None, Duration::from_millis(20))?, None);
        ctx.barrier()?;
        for _ in 0..3 {
            let envelope = ctx.probe(None, 9, Duration::MAX)?.unwrap();
            assert!(envelope.holds::<f64>() && !envelope.holds::<u64>() && envelope.tag == 9);
            let mut data = vec![0.0; envelope.len];
            assert_eq!(ctx.recv_tagged(&mut data, None, 9)?, envelope.from);
            assert!(data == input::<f64>(envelope.from, 1000 * envelope.from));
        }
        assert_eq!(ctx.recv_tagged(&mut [0], None, 9).unwrap_err().kind(), ErrorKind::RankLost);
        Ok(())
    });
    job.succeeds();
}

#[test]
fn a_rank_can_send_to_itself() {
    let job = Job::of(|ctx| {
        let me = ctx.rank();
        for len in [0, 5, LARGE] {
            let own = input::<i16>(me, len);
            let mut copy = vec![0; len];
            ctx.send_recv(&own, me, &mut copy, me)?;
            assert!(copy == own);
            let sent = ctx.start_send_tagged(copy, me, 3);
            assert_eq!(ctx.probe(me, None, Duration::MAX)?.map(|envelope| envelope.len), Some(len));
            assert!(ctx.start_recv_tagged(vec![0; len], None, 3).wait()? == (own, me));
            sent.wait()?;
        }
        ctx.barrier()
    });
    job.on(&[1]).succeeds();
    job.on(&[2, 1]).succeeds();
}

#[test]
fn thousands_of_open_receives_each_get_their_own_message() {
    let job = Job::of(|ctx| {
        let peer = ctx.rank() ^ 1;
        // Every fifth takes any sender, so it and those behind it cannot be cleared in advance.
        let start = |i: u64| {
            ctx.start_recv_tagged([0u64], Some(peer).filter(|_| !i.is_multiple_of(5)), i % 1001)
        };
        let receives: Vec<_> = (0..4004).map(start).collect();
        for tag in (0..1001).rev() {
            (0..4).try_for_each(|turn| ctx.send_tagged(&[turn * 1001 + tag], peer, tag))?;
        }
        for (receive, i) in receives.into_iter().zip(0..) {
            assert_eq!(receive.wait()?, ([i], peer));
        }
        Ok(())
    });
    job.on(&[2]).succeeds();
    job.on(&[1, 1]).succeeds();
}

#[test]
fn a_send_ends_only_once_its_receive_has_been_made() {
    let job = Job::of(|ctx| {
        if ctx.rank() == 0 {
            let send = ctx.start_send([1], 1);
            ctx.barrier()?;
            assert!(!send.ends_within(Duration::from_millis(50)));
            return ctx.barrier().and_then(|()| Ok(send.wait().map(drop)?));
        }
        assert!(ctx.probe(0, 0, Duration::MAX)?.is_some());
        ctx.barrier().and_then(|()| ctx.barrier())?;
        ctx.recv(&mut [0], 0)
    });
    job.on(&[2]).succeeds();
    job.on(&[1, 1]).succeeds();
}

#[test]
fn a_message_arrives_although_its_sender_has_dropped_the_group_since() {
    let job = Job::of(|ctx| {
        for _ in 0..20 {
            let group = ctx.group(&[0, 1])?;
            if ctx.rank() == 1 {
                group.send(&input::<u8>(1, LARGE), 0)?;
                continue;
            }
            assert!(group.start_recv(vec![0; LARGE], 1).wait()? == input::<u8>(1, LARGE));
            let error = group.recv(&mut [0], 1).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]), "{error}");
        }
        check_sum(&ctx)
    });
    job.on(&[1, 1]).succeeds();
}

#[test]
fn a_bad_peer_is_refused_and_the_context_stays_usable() {
    Job::of(|ctx| {
        let other = ctx.rank() ^ 1;
        for (outcome, expected) in [
            (ctx.recv(&mut [1], 4), "recv has peer 4: expected a rank from 0 to 3"),
            (ctx.send_recv(&[1], other, &mut [1], 4), "send_recv has peer"),
            (ctx.start_send([1], 9).wait().map(drop).map_err(Into::into), "send has peer 9"),
        ] {
            assert!(outcome.unwrap_err().to_string().contains(expected));
        }
        check_ring(&ctx, &Host)
    })
    .succeeds();
}

#[test]
fn a_receive_of_another_size_or_type_shows_both_sides_to_everyone() {
    let job = Job::of(|ctx| match (ctx.rank(), &*given("DIFFERENCE")) {
        (0, _) => ctx.send(&[0f32; 10], 3),
        (3, "size") => ctx.recv(&mut [0f32; 9], 0),
        (3, _) => ctx.recv(&mut [0i32; 10], 0),
        _ => ctx.barrier(),
    });
    for (difference, expected) in [("size", "expects 9 × f32"), ("type", "expects 10 × i32")] {
        job.with("DIFFERENCE", difference).fails_with(&[
            "Mismatch",
            "sent 10 × f32 with tag 0 to rank 3",
            expected,
        ]);
    }
}

#[test]
fn a_killed_rank_fails_messages_that_wait_for_others() {
    let job = Job::of(|ctx| {
        ctx.barrier()?;
        println!("waiting");
        match ctx.rank() {
            0 => ctx.recv_tagged(&mut [0], None, 0).map(drop),
            1 => ctx.send_tagged(&[0], 0, 5),
            _ => ctx.recv(&mut [0], 1),
        }
    });
    let mut ranks = job.start();
    ranks.iter().for_each(|rank| rank.await_text("waiting"));
    ranks.remove(3).signal(Signal::KILL);
    all_fail_with(ranks, &["RankLost [3]"]);
}

#[test]
fn a_chain_of_receives_names_the_rank_that_left() {
    let mut ranks =
        Job::of(|ctx| if ctx.rank() == 3 { Ok(()) } else { ctx.recv(&mut [0], ctx.rank() + 1) })
            .start();
    let _leaver = ranks.pop();
    all_fail_with(ranks, &["RankLost [3]", "during recv"]);
}

#[test]
fn a_message_that_is_never_matched_times_out() {
    let job = Job::of(|ctx| {
        ctx.set_timeout(Duration::from_secs(if ctx.rank() == 0 { 1 } else { 600 }));
        ctx.recv(&mut [0], 1 - ctx.rank())
    });
    job.on(&[2]).fails_with(&["Timeout [1]", "never matched by rank 1"]);
}
