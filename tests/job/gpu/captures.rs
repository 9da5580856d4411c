//! CUDA graphs: what can be captured, what is refused, and that no call disturbs a capture.

use super::{Computed, Machine, succeeds_each_way};
use crate::{harness::Job, table::Memory};
use tierce::{ErrorKind, ReduceOp::*, bf16};

const LEN: usize = 100_000;

#[test]
fn a_call_that_is_not_queued_is_refused_in_a_capture_and_leaves_the_capture_and_the_context_whole()
{
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let other = 1 - ctx.rank();
        let mut data = compute.hold(vec![1i32; LEN])?;
        let errors = compute.capture(|| {
            [
                ctx.all_reduce(&mut data, Sum).unwrap_err(),
                ctx.scope(|scope| scope.start_broadcast(&mut data, 0).wait().unwrap_err().error),
                ctx.send(&data, other).unwrap_err(),
                ctx.scope(|scope| scope.start_recv(&mut data, other).wait().unwrap_err().error),
                ctx.send_recv(&[0], other, &mut data, other).unwrap_err(),
                ctx.wait_comm(&compute.0).unwrap_err(),
                ctx.wait_compute(&compute.0).unwrap_err(),
                ctx.synchronize_compute(&compute.0).unwrap_err(),
            ]
        });
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
            assert!(error.to_string().contains("has a stream that is capturing a CUDA graph"));
        }
        ctx.all_reduce(&mut data, Sum)?;
        assert!(data.to_vec()? == [2; LEN]);
        ctx.send_recv(&[1], other, &mut [0], other)
    });
    succeeds_each_way(&job.on(&[2]));
}

#[test]
fn collectives_on_one_node_are_captured_and_replayed() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let me = ctx.rank() as i32;
        let mut sums = compute.hold(vec![me; LEN])?;
        let mut all = compute.hold(vec![0; 3 * LEN])?;
        let mut means = compute.hold(vec![bf16::from_f32(me as f32); LEN])?;
        ctx.all_reduce(&mut sums, Sum)?;
        let replay = compute.graph(|| {
            ctx.on_stream().all_reduce(&mut sums, Sum)?;
            ctx.on_stream().all_gather(&sums, &mut all)?;
            ctx.on_stream().all_reduce(&mut means, Avg).map(drop)
        })?;
        assert!(sums.to_vec()? == [3; LEN], "a capture runs nothing");
        for expected in [9, 81, 729] {
            replay();
            assert!(all.to_vec()? == [expected; 3 * LEN]);
            ctx.on_stream().all_reduce(&mut sums, Sum)?;
        }
        assert!(means.to_vec()? == [bf16::ONE; LEN]);
        Ok(())
    });
    succeeds_each_way(&job.on(&[3]));
}

#[test]
fn what_a_graph_cannot_hold_is_refused_in_words() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let mut data = compute.hold(vec![1i32; LEN])?;
        let mut refusal =
            |op| compute.capture(|| ctx.on_stream().all_reduce(&mut data, op).unwrap_err());
        let [sum, bits] = [Sum, BitOr].map(|op| refusal(op).to_string());
        if ctx.node_count() > 1 {
            assert!(sum.contains("can hold no call between nodes"), "{sum}");
        } else {
            assert!(sum.contains("make one call before the capture"), "{sum}");
            assert!(bits.contains("no operation that NCCL lacks"), "{bits}");
        }
        let message = compute.capture(|| ctx.on_stream().send(&data, 1 - ctx.rank()).unwrap_err());
        assert!(message.to_string().contains("capturing a CUDA graph"), "{message}");
        ctx.all_reduce(&mut data, Sum)?;
        assert!(data.to_vec()? == [2; LEN]);
        Ok(())
    });
    for ranks in [&[2][..], &[1, 1]] {
        succeeds_each_way(&job.on(ranks));
    }
}

#[test]
fn a_call_that_only_some_ranks_capture_is_a_mismatch() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let mut data = compute.hold(vec![1i32; LEN])?;
        ctx.all_reduce(&mut data, Sum)?;
        let mut sum = || ctx.on_stream().all_reduce(&mut data, Sum)?.wait();
        if ctx.rank() == 0 { compute.capture(sum) } else { sum() }
    });
    Machine::new().runs(&job.on(&[2])).fails_with(&["Mismatch", "in a CUDA graph"]);
}

#[test]
fn calls_on_another_stream_disturb_no_capture() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let capturing = Computed::on(&ctx)?;
        let data = compute.hold(vec![1i32; LEN])?;
        let received = compute.hold(vec![0i32; LEN])?;
        let ranks = ctx.world_size();
        let other = ctx.rank() ^ 1;
        // NCCL's own threads make the communicator, and are not ours to relax. Without NCCL, the
        // first call and its allocations fall within the capture.
        if ctx.node_count() < ranks {
            ctx.all_reduce(&mut compute.hold(vec![1i32; LEN])?, Sum)?;
        }
        let (_sent, received) = capturing.capture(|| {
            let sums = ctx.start_all_reduce(data, Sum).wait()?;
            Ok::<_, tierce::Error>(ctx.start_send_recv(sums, other, received, other).wait()?)
        })?;
        assert!(received.to_vec()? == [ranks as i32; LEN]);
        Ok(())
    });
    for ranks in [&[2][..], &[1, 1], &[2, 2]] {
        succeeds_each_way(&job.on(ranks));
    }
}
