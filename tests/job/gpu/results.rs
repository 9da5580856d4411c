//! What the collectives compute on device memory, and by which route.

use super::{Computed, Machine, needs_mock, succeeds_each_way, with_host_ids};
use crate::{
    harness::{Job, given},
    reference::Sample,
    table::{self, Host, Memory},
};
use tierce::{DeviceSlice, HeterParallelContext, ReduceOp::*, Result, bf16, f16};

/// Ranks that `ON_HOST` lists bring host buffers.
fn table_job(sizes: &'static [usize]) -> Job {
    Job::of(|ctx| {
        if given("ON_HOST").contains(&ctx.rank().to_string()) {
            table::check_every_type(&ctx, &Host, sizes)
        } else {
            table::check_every_type(&ctx, &Computed::on(&ctx)?, sizes)
        }
    })
}

/// How many ranks' lines mention staging.
fn warnings(printed: &[String], words: &str) -> usize {
    let is_warning =
        |line: &&str| line.contains(words) && line.contains("staging through the host");
    printed.iter().flat_map(|text| text.lines()).filter(is_warning).count()
}

#[test]
fn every_collective_type_and_operation_is_right_on_gpu_nodes() {
    let job = table_job(&[0, 8, 40_008]);
    for ranks in [&[1][..], &[3], &[1, 1], &[2, 2], &[3, 1, 2]] {
        succeeds_each_way(&job.on(ranks));
    }
}

#[test]
fn messages_go_between_devices_and_hosts() {
    let job = Job::of(|ctx| match ctx.rank() {
        2 => crate::messages::check_ring(&ctx, &Host),
        _ => crate::messages::check_ring(&ctx, &Computed::on(&ctx)?),
    });
    succeeds_each_way(&job);
}

#[test]
fn gradient_buckets_take_device_buffers() {
    let job = Job::of(|ctx| {
        let memory = Computed::on(&ctx)?;
        let last = ctx.rank() == 3;
        let mut buckets =
            tierce::GradientBuckets::new(&ctx, [("w", memory.hold(vec![9f32; 50_000])?)])?;
        if !last {
            buckets.gradient_mut(0)?.copy_from_host(&[4.0; 50_000])?;
        }
        assert!(buckets.finish()?[0].unwrap().to_vec()? == [3.0; 50_000]);
        Ok(())
    });
    succeeds_each_way(&job);
}

#[test]
fn a_gpu_node_and_a_cpu_node_share_a_job() {
    let job = table_job(&[8, 40_008]).with("ON_HOST", "2 3");
    succeeds_each_way(&job);
}

#[test]
fn a_node_that_cannot_use_nccl_is_staged_and_says_so_once() {
    let job = table_job(&[8, 40_008]);
    for job in [job.on(&[2]), job.on(&[2, 1])] {
        let mixed = Machine::new().runs(&job.with("ON_HOST", 1)).succeeds();
        assert_eq!(warnings(&mixed, "mixes device and host"), 1);
        let shared = job.with("MOCK_GPU_COUNT", 1).with("CUDA_VISIBLE_DEVICES", 0);
        let machine = Machine::new();
        let on_one_host = machine.runs(&shared).with("NCCL_HOSTID", "one").succeeds();
        assert_eq!(warnings(&on_one_host, "share a GPU"), 1);
        let without = Machine::lacking(&["libnccl"]).runs(&job).succeeds();
        assert_eq!(warnings(&without, "NCCL is missing"), 1);
    }
}

#[test]
fn ranks_with_different_host_ids_share_a_gpu_under_nccl() {
    let job =
        table_job(&[40_008]).on(&[2]).with("MOCK_GPU_COUNT", 1).with("CUDA_VISIBLE_DEVICES", 0);
    succeeds_each_way(&with_host_ids(&job));
}

#[test]
fn the_default_stream_is_a_compute_stream() {
    let job = Job::of(|ctx| {
        // SAFETY: null is the default stream, which lives as long as the device.
        let stream = unsafe { tierce::Stream::from_raw(&ctx.device()?, std::ptr::null_mut(), ()) };
        table::check::<f32>(&ctx, &Computed(stream), 40_008, &[Sum])
    });
    succeeds_each_way(&job);
}

#[test]
fn an_nccl_before_2_27_outlives_the_threads_that_launch_on_it() {
    let job = Job::of(|ctx| {
        let mut data = Computed::on(&ctx)?.hold(vec![1i32; 100_000])?;
        for _ in 0..2 {
            std::thread::scope(|scope| scope.spawn(|| ctx.all_reduce(&mut data, Sum)).join())
                .unwrap()?;
        }
        // Dropping the context ends the progress thread, and then aborts the communicator.
        assert!(ctx.start_all_reduce(data, Sum).wait()?.to_vec()? == [8; 100_000]);
        Ok(())
    });
    succeeds_each_way(&job.on(&[2]).with("MOCK_GPU_NCCL", 22_501));
}

#[test]
fn buffers_of_several_runs_and_rounds_are_right() {
    let job = Job::of(|ctx| {
        table::check::<f16>(&ctx, &Computed::on(&ctx)?, 17_000_001 / ctx.world_size(), &[Avg])
    });
    // Only the route between nodes reuses memory across streams, so one way serves for a single node.
    Machine::new().runs(&job.on(&[2])).succeeds();
    succeeds_each_way(&job.on(&[2, 1]));
}

#[test]
fn a_mean_of_halves_keeps_its_range_and_a_nan_survives_min() {
    let job = Job::of(|ctx| {
        let memory = Computed::on(&ctx)?;
        for value in [f16::from_f32(40_000.0), f16::MAX, f16::from_bits(1)] {
            let mut data = memory.hold(vec![value; 100_000])?;
            ctx.all_reduce(&mut data, Avg)?;
            assert!(data.to_vec()?.iter().all(|&mean| mean == value));
        }
        let mut tensors = [memory.hold(vec![bf16::MAX; 100_000])?];
        ctx.all_reduce(&mut tensors[0], Avg)?;
        ctx.average(&mut tensors)?;
        assert!(tensors[0].to_vec()?.iter().all(|&mean| mean == bf16::MAX));

        let own = |i: usize| if i % 4 == ctx.rank() { f32::NAN } else { 0.0 };
        let mut data = memory.hold((0..100_000).map(own).collect())?;
        ctx.all_reduce(&mut data, Min)?;
        assert!(data.to_vec()?.iter().all(|x| x.is_nan()));
        Ok(())
    });
    succeeds_each_way(&job.on(&[4]));
    succeeds_each_way(&job.on(&[3, 1]));
}

/// Any bits, in 300 tensors at every alignment, with gaps between them that must stay.
fn compare_twins<T: Sample + bytemuck::Pod + Into<f64>>(ctx: &HeterParallelContext) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(7);
    let lens: Vec<_> =
        (0..600).map(|i| rng.usize(..if i % 50 == 0 { 20_000 } else { 40 })).collect();
    let mut host = vec![T::default(); lens.iter().sum()];
    // Ranks 0 and 1 bring random bits and rank 2 zeros, so that the order of the sum is no matter.
    if ctx.rank() < 2 {
        fastrand::Rng::with_seed(ctx.rank() as u64).fill(bytemuck::cast_slice_mut(&mut host));
    }
    let mut device = DeviceSlice::from_host(&Computed::on(ctx)?.0, &host)?;
    let cut = |&len| device.split_off(len).map(|rest| std::mem::replace(&mut device, rest));
    let mut on_device = lens.iter().map(cut).collect::<Result<Vec<_>>>()?;
    let mut rest = &mut host[..];
    let mut on_host: Vec<_> = lens.iter().map(|&len| rest.split_off_mut(..len).unwrap()).collect();

    ctx.average(&mut on_device.iter_mut().step_by(2).collect::<Vec<_>>())?;
    ctx.average(&mut on_host.iter_mut().step_by(2).collect::<Vec<_>>())?;
    ctx.all_reduce(&mut on_device[0], Avg)?;
    ctx.all_reduce(&mut on_host[0], Avg)?;
    for (device, host) in on_device.iter().zip(on_host) {
        for (x, y) in device.to_vec()?.into_iter().zip(host).map(|(x, y)| (x.into(), (*y).into())) {
            assert!(x.to_bits() == y.to_bits() || x.is_nan() && y.is_nan(), "{x} and {y}");
        }
    }
    Ok(())
}

#[test]
fn the_kernels_match_their_twins_on_the_host_bit_for_bit() {
    let job = Job::of(|ctx| {
        crate::for_each_type!(compare_twins(&ctx) f16, bf16, f32, f64);
        Ok(())
    });
    succeeds_each_way(&job.on(&[3]));
}

/// This is the one for `compute-sanitizer`, which would also judge NCCL's calls.
#[test]
fn without_nccl_the_kernels_match_their_twins_too() {
    let job = Job::of(|ctx| {
        crate::for_each_type!(compare_twins(&ctx) f16, bf16, f32, f64);
        Ok(())
    });
    succeeds_each_way(&job.on(&[1, 1]));
}

#[test]
fn a_job_of_one_node_is_one_nccl_call_and_never_touches_the_host() {
    let job =
        Job::of(|ctx| ctx.all_reduce(&mut Computed::on(&ctx)?.hold(vec![1f32; 9_000_000])?, Sum));
    if needs_mock() {
        return;
    }
    for record in Machine::new().runs(&job.on(&[2]).with("MOCK_GPU_RECORD", 1)).succeeds() {
        assert!(record.contains("ncclAllReduce:1") && !record.contains("ncclAllReduce:2"));
        assert!(!record.contains("to_host"));
    }
}

#[cfg(feature = "cudarc-019")]
#[test]
fn a_stream_of_cudarcs_converts() {
    let job = Job::of(|ctx| {
        let theirs = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
        let mut data = DeviceSlice::try_from(theirs.clone_htod(&[ctx.rank() as i32; 3]).unwrap())?;
        assert_eq!(data.stream().as_raw(), theirs.cu_stream().cast());
        ctx.all_reduce(&mut data, Sum)?;
        assert_eq!(data.to_vec()?, [1; 3]);
        Ok(())
    });
    succeeds_each_way(&job.on(&[1, 1]));
}
