//! The host runs ahead of the device, and groups do not deadlock when the driver waits for it.

use super::{Computed, Machine, mock, needs_mock, succeeds_each_way};
use crate::{harness::Job, table::Memory};
use tierce::{DeviceSlice, HeterParallelContext, ReduceOp::*, Result};

const LEN: usize = 100_000;
const LAYOUTS: [&[usize]; 3] = [&[2], &[1, 1], &[2, 2]];

/// Each rank's buffers for one call of every kind, in which the next uses the last one's result.
struct Chain {
    own: DeviceSlice<f32>,
    other: DeviceSlice<f32>,
    all: DeviceSlice<f32>,
    exchanged: DeviceSlice<f32>,
    loss: DeviceSlice<f32>,
}

impl Chain {
    fn new(ctx: &HeterParallelContext, compute: &Computed) -> Result<Self> {
        let zeros = |len| DeviceSlice::zeros(&compute.0, len);
        Ok(Self {
            own: compute.hold((0..LEN).map(|i| (i % 7 + ctx.rank()) as f32).collect())?,
            other: zeros(LEN)?,
            all: zeros(LEN * ctx.world_size())?,
            exchanged: zeros(LEN * ctx.world_size())?,
            loss: compute.hold(vec![ctx.rank() as f32])?,
        })
    }

    fn queue(&mut self, ctx: &HeterParallelContext) -> Result<()> {
        let Self { own, other, all, exchanged, loss } = self;
        let ranks = ctx.world_size();
        let counts = vec![LEN; ranks];
        let calls = ctx.on_stream();
        calls.send_recv(own, (ctx.rank() + 1) % ranks, other, (ctx.rank() + ranks - 1) % ranks)?;
        calls.all_gather_varying(other, all, &counts)?;
        calls.all_to_all(all, exchanged)?;
        calls.all_to_all_varying(exchanged, all, &counts, &counts)?;
        calls.reduce_scatter(all, own, Avg)?;
        calls.gather(own, all, 1)?;
        calls.scatter(all, other, 1)?;
        calls.reduce(other, Sum, 0)?;
        calls.broadcast(other, 0)?;
        calls.all_reduce_into(other, own, Min)?;
        calls.average(std::slice::from_mut(own))?;
        calls.all_gather(own, all)?;
        calls.all_gather_in_place(all)?;
        calls.all_reduce(loss, Max).map(drop)
    }

    fn check(&self, ctx: &HeterParallelContext) -> Result<()> {
        let ranks = ctx.world_size();
        let sum = |i: usize| (0..ranks).map(|rank| i % LEN % 7 + rank).sum::<usize>() as f32;
        assert!(self.all.to_vec()?.into_iter().eq((0..ranks * LEN).map(sum)));
        assert_eq!(self.loss.to_vec()?, [(ranks - 1) as f32]);
        Ok(())
    }
}

#[test]
fn every_warm_call_returns_while_the_compute_before_it_has_not_ended() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        let [mut cold, mut warm] = [Chain::new(&ctx, &compute)?, Chain::new(&ctx, &compute)?];
        let spare = compute.hold(vec![1; LEN])?;
        cold.queue(&ctx)?;
        cold.check(&ctx)?;

        let release = compute.stall();
        warm.queue(&ctx)?;
        let started = ctx.start_all_reduce(spare, Sum);
        ctx.wait_comm(&compute.0)?;
        release();
        warm.check(&ctx)?;
        assert!(started.wait()?.to_vec()? == [ctx.world_size() as i32; LEN]);
        Ok(())
    });
    for ranks in LAYOUTS {
        succeeds_each_way(&job.on(ranks));
    }
}

#[test]
fn two_groups_run_a_thousand_turns_while_the_driver_keeps_waiting_for_the_device() {
    let job = Job::of(|ctx| {
        let everyone: Vec<_> = (0..ctx.world_size()).collect();
        let groups = [ctx.group(&everyone)?, ctx.group(&everyone)?];
        let hold = || Computed::on(&ctx)?.hold(vec![ctx.rank() as i32; 20_000]);
        let mut data = vec![hold()?, hold()?];
        let mut rng = fastrand::Rng::with_seed(ctx.rank() as u64);
        for _ in 0..1000 {
            let mut pending = Vec::new();
            for (group, data) in groups.iter().zip(data) {
                pending.push(group.start_all_reduce(data, Max));
                if rng.bool() {
                    mock::<u8, ()>("mock_lazy_load", 0);
                }
            }
            data = pending.into_iter().map(|call| call.wait()).collect::<Result<_, _>>()?;
        }
        assert!(data[0].to_vec()? == [ctx.world_size() as i32 - 1; 20_000]);
        Ok(())
    });
    if !needs_mock() {
        // The imitation of a first launch waits for GPU 0.
        let job = super::with_host_ids(&job.with("MOCK_GPU_COUNT", 1));
        Machine::new().runs(&job.on(&[2, 1])).with("MOCK_GPU_LAZY", 0).succeeds();
    }
}

#[test]
fn ranks_may_start_the_calls_of_two_groups_in_opposite_orders() {
    let job = Job::of(|ctx| {
        let everyone: Vec<_> = (0..ctx.world_size()).collect();
        let mut groups = [ctx.group(&everyone)?, ctx.group(&everyone)?];
        groups.rotate_left(ctx.rank() % 2);
        for _ in 0..2 {
            let hold = || Computed::on(&ctx)?.hold(vec![1; LEN]);
            let [first, second] = [hold()?, hold()?];
            let first = groups[0].start_all_reduce(first, Sum);
            let second = groups[1].start_all_reduce(second, Sum);
            for sums in [second.wait()?, first.wait()?] {
                assert!(sums.to_vec()? == [ctx.world_size() as i32; LEN]);
            }
        }
        Ok(())
    });
    for ranks in LAYOUTS {
        succeeds_each_way(&job.on(ranks));
    }
}

#[test]
fn a_first_call_that_waits_for_its_node_does_not_hold_another_group_for_ever() {
    let job = Job::of(|ctx| {
        let group = ctx.group(&[0, 1])?;
        let hold = || Computed::on(&ctx)?.hold(vec![1; LEN]);
        let mut sums = hold()?;
        let early = if ctx.rank() == 0 { Some(group.start_all_reduce(hold()?, Sum)) } else { None };
        ctx.all_reduce(&mut sums, Sum)?;
        let pending = match early {
            Some(pending) => pending,
            None => group.start_all_reduce(hold()?, Sum),
        };
        assert!(pending.wait()?.to_vec()? == [2; LEN] && sums.to_vec()? == [2; LEN]);
        Ok(())
    });
    succeeds_each_way(&job.on(&[2]));
}

#[test]
fn groups_that_must_share_their_working_memory_take_turns() {
    const LARGE: usize = 9 << 20;
    let job = Job::of(|ctx| {
        let groups = (0..3).map(|_| ctx.group(&[0, 1])).collect::<Result<Vec<_>>>()?;
        let hold = |value| Computed::on(&ctx)?.hold(vec![value; LARGE]);
        let data = (1..=3).map(hold).collect::<Result<Vec<_>>>()?;
        let start = |(group, data): (&HeterParallelContext, _)| group.start_all_reduce(data, Sum);
        let pending: Vec<_> = groups.iter().zip(data).map(start).collect();
        for (pending, value) in pending.into_iter().zip(1..) {
            assert!(pending.wait()?.to_vec()?.iter().all(|&sum: &i32| sum == 2 * value));
        }
        Ok(())
    });
    Machine::new().runs(&job.on(&[1, 1])).succeeds();
}

#[test]
fn a_handle_that_is_dropped_frees_its_buffer_without_the_networks_thread() {
    let job = Job::of(|ctx| {
        let compute = Computed::on(&ctx)?;
        ctx.all_reduce(&mut compute.hold(vec![1; LEN])?, Sum)?;
        let data = compute.hold(vec![1; LEN])?;
        let release = compute.stall();
        drop(ctx.start_all_reduce(data, Sum));
        release();
        ctx.barrier()
    });
    succeeds_each_way(&job);
}
