//! What the collectives compute on device memory, and by which route.

use super::{Computed, Machine, needs_mock, succeeds_each_way, with_host_ids};
use crate::{
    harness::{Job, given},
    reference::Sample,
    table::{self, Host, Memory},
};
use tierce::{DeviceSlice, HeterParallelContext, ReduceOp::*, Result, Wire, bf16, f16};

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
fn a_rank_may_bring_host_buffers_after_its_node_has_begun_to_use_nccl() {
    let job = Job::of(|ctx| {
        let memory = Computed::on(&ctx)?;
        table::check::<i32>(&ctx, &memory, 40_008, &[Sum])?;
        table::check::<i32>(&ctx, &Host, 40_008, &[Sum])?;
        if ctx.rank() == 1 {
            table::check::<f16>(&ctx, &Host, 40_008, &[Avg, Max])?;
        } else {
            table::check::<f16>(&ctx, &memory, 40_008, &[Avg, Max])?;
        }
        // The second call must not be launched before the first, though it could be at once.
        let later = memory.hold(vec![2; 100_001])?;
        let (first, second) = if ctx.rank() == 1 {
            let first = ctx.start_all_reduce(vec![1; 100_000], Sum);
            let second = ctx.start_all_reduce(later, Sum);
            (first.wait()?, second.wait()?)
        } else {
            let first = ctx.start_all_reduce(memory.hold(vec![1; 100_000])?, Sum);
            let second = ctx.start_all_reduce(later, Sum);
            (first.wait()?.to_vec()?, second.wait()?)
        };
        let ranks = ctx.world_size() as i32;
        assert!(first == [ranks; 100_000] && second.to_vec()? == [2 * ranks; 100_001]);
        Ok(())
    });
    for ranks in [&[3][..], &[2, 1]] {
        succeeds_each_way(&job.on(ranks));
    }
}

#[test]
fn where_no_kernel_can_wait_the_host_does_and_says_so() {
    let job = Job::of(|ctx| {
        let memory = Computed::on(&ctx)?;
        table::check::<f32>(&ctx, &memory, 40_008, &[Sum])?;
        let [to, from] = [1, 2].map(|distance| (ctx.rank() + distance) % 3);
        let mut received = memory.hold(vec![0])?;
        ctx.on_stream().send_recv(
            &memory.hold(vec![ctx.rank() as u32])?,
            to,
            &mut received,
            from,
        )?;
        assert_eq!(received.to_vec()?, [from as u32]);
        Ok(())
    });
    let job = job.with("MOCK_GPU_BLOCKING", 1).with("CUDA_LAUNCH_BLOCKING", 1);
    for ranks in [&[3][..], &[2, 1]] {
        let printed = Machine::new().runs(&job.on(ranks)).succeeds();
        assert!(printed[0].contains("every call will hold the host"), "{printed:?}");
    }
}

#[test]
fn ranks_that_are_dealt_in_turn_to_nodes_and_sites_get_the_right_shares() {
    let job = Job::of(|ctx| table::check::<i32>(&ctx, &Computed::on(&ctx)?, 150_001, &[Sum]));
    succeeds_each_way(&job.dealt(&[0, 1, 0, 1]));
    let sites = job.on(&[2, 1, 2]).with("TIERCE_SITE", "here");
    succeeds_each_way(&sites.with_on(3, "TIERCE_SITE", "there").with_on(4, "TIERCE_SITE", "there"));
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

/// Any bits, and every triple of zeros, infinities and NaN, must give the host's very bits.
fn compare_extremes<T: Sample + bytemuck::Pod>(ctx: &HeterParallelContext) -> Result<()> {
    let size = size_of::<T>();
    let mut values = vec![T::default(); 70_000];
    let bytes = bytemuck::cast_slice_mut::<_, u8>(&mut values);
    let mut rng = fastrand::Rng::with_seed(ctx.rank() as u64);
    rng.fill(bytes);
    for value in bytes.chunks_mut(size).take(5000) {
        let [high, low] = [[0, 0x80, 0x7c, 0xfc, 0x7f, 0xff], [0, 0, 0, 0x80, 0xf0, 0xff]];
        value.fill(0);
        value[size - 1] = high[rng.usize(..6)];
        value[size - 2] = low[rng.usize(..6)];
    }
    for op in [Min, Max] {
        let mut on_host = values.clone();
        let mut on_device = Computed::on(ctx)?.hold(values.clone())?;
        ctx.all_reduce(&mut on_device, op)?;
        ctx.all_reduce(&mut on_host, op)?;
        assert!(
            bytemuck::cast_slice::<_, u8>(&on_device.to_vec()?)
                == bytemuck::cast_slice::<_, u8>(&on_host),
            "{op:?}"
        );
    }
    Ok(())
}

#[test]
fn the_kernels_match_their_twins_on_the_host_bit_for_bit() {
    let job = Job::of(|ctx| {
        crate::for_each_type!(compare_twins(&ctx) f16, bf16, f32, f64);
        crate::for_each_type!(compare_extremes(&ctx) f16, bf16, f32, f64);
        Ok(())
    });
    succeeds_each_way(&job.on(&[3]));
}

/// Rank 0 brings any bits, and the others zeros. A value survives a second trip through a wire format,
/// so the rounding on the way over PCIe must not show.
#[test]
fn the_wire_formats_on_a_device_give_the_hosts_bits() {
    let job = Job::of(|ctx| {
        for (wire, len) in [(Wire::Bf16, 70_001), (Wire::Int8, 70_001), (Wire::Int8, 600_018)] {
            let mut rng = fastrand::Rng::with_seed(len as u64);
            let mut value = |i: usize| match ctx.rank() {
                0 if i % 2000 < 1000 => f32::from_bits(rng.u32(..)),
                0 => [f32::INFINITY, f32::NEG_INFINITY, 1e-42]
                    .get(i % 500)
                    .map_or(rng.f32() - 0.5, |&x| x),
                _ => 0.0,
            };
            let mut on_host: Vec<_> = (0..len).map(&mut value).collect();
            let mut on_device = Computed::on(&ctx)?.hold(on_host.clone())?;
            ctx.all_reduce(&mut on_device, Sum.over(wire))?;
            ctx.all_reduce(&mut on_host, Sum.over(wire))?;
            for (x, y) in on_device.to_vec()?.into_iter().zip(on_host) {
                assert!(
                    x.to_bits() == y.to_bits() || x.is_nan() && y.is_nan(),
                    "{wire}: {x} and {y}"
                );
            }
        }
        Ok(())
    });
    for ranks in [&[1, 1][..], &[2, 1]] {
        succeeds_each_way(&job.on(ranks));
    }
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
        assert!(!record.contains("to_host") && !record.contains("moving kernel"));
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
