//! Large messages inside a node, which take NCCL once both ends have queued one.

use super::{Computed, Machine, mock_count, on_real_gpu, succeeds_each_way};
use crate::{
    harness::{Job, all_fail_with},
    reference::input,
    table::Memory,
};
use rustix::process::Signal;
use tierce::{HeterParallelContext, Result};

const LEN: usize = 600_001;

/// What rank 0 sends as its message number `turn`.
fn message(turn: usize) -> Vec<i32> {
    input(turn, LEN)
}

/// Rank 0 sends to rank 1, and both only queue it.
fn pass(ctx: &HeterParallelContext, compute: &Computed, turn: usize) -> Result<()> {
    if ctx.rank() == 0 {
        return ctx.on_stream().send(&compute.hold(message(turn))?, 1)?.wait();
    }
    let mut received = compute.hold(vec![0; LEN])?;
    ctx.on_stream().recv(&mut received, 0)?;
    assert!(received.to_vec()? == message(turn));
    Ok(())
}

#[test]
fn a_warm_message_inside_a_node_is_one_launch_and_never_touches_the_host() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let other = 1 - ctx.rank();
        let own = compute.hold(message(ctx.rank()))?;
        let [mut cold, mut warm] = [(); 2].map(|()| compute.hold(vec![0; LEN]).unwrap());
        ctx.on_stream().send_recv(&own, other, &mut cold, other)?.wait()?;
        let counts = || [c"NCCL launch", c"bytes to_host", c"bytes from_host"].map(mock_count);
        let before = (!on_real_gpu()).then(counts);
        let release = compute.stall();
        let queued = ctx.on_stream().send_recv(&own, other, &mut warm, other)?;
        release();
        queued.wait()?;
        if let Some([launches, down, up]) = before {
            assert_eq!(counts(), [launches + 2, down, up]);
        }
        assert!(cold.to_vec()? == message(other) && warm.to_vec()? == message(other));
        Ok(())
    });
    succeeds_each_way(&job.on(&[2]));
}

#[test]
fn an_end_that_has_launched_still_meets_host_buffers_and_every_other_form() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        pass(&ctx, &compute, 0)?;
        let calls = ctx.on_stream();
        if ctx.rank() == 0 {
            let queued =
                (1..=4).map(|turn| compute.hold(message(turn))).collect::<Result<Vec<_>>>()?;
            queued.iter().try_for_each(|data| calls.send(data, 1).map(drop))?;
            ctx.send(&message(5), 1)?;
            ctx.send(&compute.hold(message(6))?, 1)?;
            ctx.send(&message(7), 1)?;
        } else {
            let [device, mut last] = [(); 2].map(|()| compute.hold(vec![0; LEN]).unwrap());
            let first = ctx.start_recv(vec![0; LEN], 0);
            let second = ctx.start_recv_tagged(vec![0; LEN], None, 0);
            let third = ctx.start_recv(device, 0);
            calls.recv(&mut last, 0)?;
            let received =
                [first.wait()?, second.wait()?.0, third.wait()?.to_vec()?, last.to_vec()?];
            assert!(received == [1, 2, 3, 4].map(message));
            for turn in [5, 6] {
                calls.recv(&mut last, 0)?;
                assert!(last.to_vec()? == message(turn));
            }
            assert!(ctx.start_recv(vec![0; LEN], 0).wait()? == message(7));
        }
        pass(&ctx, &compute, 8)
    });
    succeeds_each_way(&job.on(&[2]));
}

#[test]
fn without_nccl_messages_inside_a_node_are_still_queued() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        pass(&ctx, &compute, 0)?;
        let mut data = compute.hold(message(ctx.rank()))?;
        let release = compute.stall();
        match ctx.rank() {
            0 => ctx.on_stream().send(&data, 1)?,
            _ => ctx.on_stream().recv(&mut data, 0)?,
        };
        release();
        assert!(data.to_vec()? == message(0));
        Ok(())
    });
    Machine::lacking(&["libnccl"]).runs(&job.on(&[2])).succeeds();
}

#[test]
fn ends_that_differ_are_told_before_nccl_runs() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        pass(&ctx, &compute, 0)?;
        let mut data = compute.hold(vec![0i32; LEN + ctx.rank()])?;
        match ctx.rank() {
            0 => ctx.on_stream().send(&data, 1)?.wait(),
            _ => ctx.on_stream().recv(&mut data, 0)?.wait(),
        }
    });
    Machine::new().runs(&job.on(&[2])).fails_with(&["Mismatch", "600001 × i32", "600002 × i32"]);
}

#[test]
fn a_sender_that_is_lost_inside_nccl_is_an_error_and_the_gpu_stays_usable() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        pass(&ctx, &compute, 0)?;
        let mut data = compute.hold(message(0))?;
        let _release = (ctx.rank() == 0).then(|| compute.stall());
        let queued = match ctx.rank() {
            0 => ctx.on_stream().send(&data, 1)?,
            _ => ctx.on_stream().recv(&mut data, 0)?,
        };
        println!("launched");
        let outcome = queued.wait();
        data.copy_from_host(&message(1))?;
        assert!(data.to_vec()? == message(1));
        outcome
    });
    let machine = Machine::new();
    let mut ranks = machine.runs(&job.on(&[2])).start();
    ranks.iter().for_each(|rank| rank.await_text("launched"));
    ranks.remove(0).signal(Signal::KILL);
    all_fail_with(ranks, &["RankLost [0]"]);
}
