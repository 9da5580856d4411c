//! CUDA graphs: no call can be captured, and none disturbs a capture.

use super::{Computed, succeeds_each_way};
use crate::{harness::Job, table::Memory};
use tierce::{ErrorKind, ReduceOp::Sum};

const LEN: usize = 100_000;

#[test]
fn a_call_in_a_capture_is_refused_and_leaves_the_capture_and_the_context_whole() {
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
