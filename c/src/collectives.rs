//! The collectives, with the arguments and the in-place forms that NCCL's have.

use crate::{
    arguments::{list, rank},
    call::make_call,
    context::tierce_context,
    status::{Outcome, refused, tierce_status},
    types::{TIERCE_U8, reduction, tierce_op, tierce_type},
};
use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
};
use tierce::binding::{Kind, RawOp, have_overlap};

fn total(counts: &[usize]) -> usize {
    counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
}

/// Waits until every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_barrier(ctx: *mut tierce_context) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("barrier", ctx, TIERCE_U8, null_mut(), |call| {
            call.make(Kind::Barrier, None, None)
        })
    }
}

/// Fills `output` with the reduction of every rank's `input`, which may be the same buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_all_reduce(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    op: tierce_op,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("all_reduce", ctx, dtype, stream, |call| {
            let kind = Kind::AllReduce(reduction(op)?);
            let input = call.array("input", input, count)?;
            let output = call.array("output", output, count)?;
            if input.address == output.address {
                call.writing(kind, output)
            } else {
                call.between(kind, input, output)
            }
        })
    }
}

/// Replaces each of `tensor_count` tensors with its mean over the ranks, in one call. Tensor `i` has `counts[i]`
/// elements. The two lists are on the host, and are read before this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_average(
    ctx: *mut tierce_context,
    tensors: *const *mut c_void,
    counts: *const usize,
    tensor_count: usize,
    dtype: tierce_type,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("average", ctx, dtype, stream, |call| {
            let tensors = list("list of tensors", tensors, tensor_count)?;
            let counts = list("list of counts", counts, tensor_count)?;
            let arrays = tensors
                .iter()
                .zip(counts)
                .map(|(&tensor, &count)| call.array("tensor", tensor, count));
            let arrays = arrays.collect::<Outcome<Vec<_>>>()?;
            if have_overlap(arrays.iter().map(|array| array.addresses())) {
                return refused("tensors that overlap");
            }
            let list =
                arrays.into_iter().map(|array| call.buffer(array)).collect::<Outcome<_>>()?;
            Ok(RawOp { list, ..RawOp::new(Kind::Average, None, None) }.into())
        })
    }
}

/// Fills `output` with the `input` of rank `root`, which may be the same buffer. Other ranks' inputs are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_broadcast(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    root: c_int,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("broadcast", ctx, dtype, stream, |call| {
            let root = rank("root", root)?;
            let kind = Kind::Broadcast { root };
            let output = call.array("output", output, count)?;
            if root != call.rank() {
                return call.writing(kind, output);
            }
            call.copy(call.array("input", input, count)?, output)?;
            call.reading(kind, output)
        })
    }
}

/// Fills the `output` of rank `root` with the reduction of every rank's `input`, which may be the same buffer.
/// Other ranks' outputs are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_reduce(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    op: tierce_op,
    root: c_int,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("reduce", ctx, dtype, stream, |call| {
            let root = rank("root", root)?;
            let kind = Kind::Reduce { reduction: reduction(op)?, root };
            let input = call.array("input", input, count)?;
            if root != call.rank() {
                return call.reading(kind, input);
            }
            let output = call.array("output", output, count)?;
            call.copy(input, output)?;
            call.writing(kind, output)
        })
    }
}

/// Fills `output` with the `count` elements of every rank's `input`, in rank order. The input may be this rank's
/// own share of the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_all_gather(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("all_gather", ctx, dtype, stream, |call| {
            let input = call.array("input", input, count)?;
            let output = call.shares("output", output, count)?;
            if input.is_share(output, call.rank()) {
                call.writing(Kind::AllGather, output)
            } else {
                call.between(Kind::AllGather, input, output)
            }
        })
    }
}

/// As `tierce_all_gather`, where rank `r` has `counts[r]` elements. The buffers must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_all_gather_varying(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    counts: *const usize,
    dtype: tierce_type,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("all_gather_varying", ctx, dtype, stream, |call| {
            let counts = list("list of counts", counts, call.world_size())?;
            let input = call.array("input", input, counts[call.rank()])?;
            let output = call.array("output", output, total(counts))?;
            call.between(Kind::AllGatherVarying { counts: counts.to_vec().into() }, input, output)
        })
    }
}

/// Fills `output` with this rank's share of the reduction of every rank's `input`. Each share has `count` elements.
/// The output may be this rank's own share of the input, but that costs a temporary copy of the input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_reduce_scatter(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    op: tierce_op,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("reduce_scatter", ctx, dtype, stream, |call| {
            let kind = Kind::ReduceScatter(reduction(op)?);
            let input = call.shares("input", input, count)?;
            let output = call.array("output", output, count)?;
            if output.is_share(input, call.rank()) {
                call.on_duplicate(kind, input, output)
            } else {
                call.between(kind, input, output)
            }
        })
    }
}

/// Sends share `r` of `input` to rank `r`, and fills share `r` of `output` from rank `r`. Each share has `count`
/// elements. The buffers must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_all_to_all(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("all_to_all", ctx, dtype, stream, |call| {
            let input = call.shares("input", input, count)?;
            let output = call.shares("output", output, count)?;
            call.between(Kind::AllToAll, input, output)
        })
    }
}

/// As `tierce_all_to_all`, with `sent[r]` elements to rank `r`, and `expected[r]` from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_all_to_all_varying(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    sent: *const usize,
    expected: *const usize,
    dtype: tierce_type,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("all_to_all_varying", ctx, dtype, stream, |call| {
            let sent = list("list of sent counts", sent, call.world_size())?.to_vec();
            let expected = list("list of expected counts", expected, call.world_size())?.to_vec();
            let input = call.array("input", input, total(&sent))?;
            let output = call.array("output", output, total(&expected))?;
            call.between(
                Kind::AllToAllVarying { sent: sent.into(), expected: expected.into() },
                input,
                output,
            )
        })
    }
}

/// Fills the `output` of rank `root` with the `count` elements of every rank's `input`. The root's input may be
/// its own share of the output. Other ranks' outputs are ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_gather(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    root: c_int,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("gather", ctx, dtype, stream, |call| {
            let root = rank("root", root)?;
            let kind = Kind::Gather { root };
            let input = call.array("input", input, count)?;
            if root != call.rank() {
                return call.reading(kind, input);
            }
            let output = call.shares("output", output, count)?;
            if input.is_share(output, root) {
                call.on_duplicate(kind, input, output)
            } else {
                call.between(kind, input, output)
            }
        })
    }
}

/// Fills `output` with this rank's share of the `input` of rank `root`. Each share has `count` elements. Other
/// ranks' inputs are ignored. The root's output may be its own share of the input, but that costs a temporary
/// copy of the input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_scatter(
    ctx: *mut tierce_context,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: tierce_type,
    root: c_int,
    stream: *mut c_void,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make_call("scatter", ctx, dtype, stream, |call| {
            let root = rank("root", root)?;
            let kind = Kind::Scatter { root };
            let output = call.array("output", output, count)?;
            if root != call.rank() {
                return call.writing(kind, output);
            }
            let input = call.shares("input", input, count)?;
            if output.is_share(input, root) {
                call.on_duplicate(kind, input, output)
            } else {
                call.between(kind, input, output)
            }
        })
    }
}
