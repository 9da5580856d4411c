//! Making, describing and ending contexts.

use crate::{
    arguments::{borrowed, duration, list, rank, result_place},
    status::{Outcome, guarded, refused, tierce_status},
};
use std::{
    ffi::{CStr, c_char, c_int},
    ptr::null_mut,
};
use tierce::{HeterParallelContext, binding};

/// A process's part in a job or in a group: what NCCL and MPI call a communicator.
pub struct tierce_context {
    pub(crate) inner: HeterParallelContext,
    /// Without a driver, no pointer needs to be looked up.
    pub(crate) has_driver: bool,
}

/// # Safety
/// That of the header, for `result`.
unsafe fn make(
    name: &str,
    result: *mut *mut tierce_context,
    body: impl FnOnce() -> Outcome<Option<HeterParallelContext>>,
) -> tierce_status {
    guarded(name, || {
        // SAFETY: the caller's promise.
        let result = unsafe { result_place(result, null_mut()) }?;
        if let Some(inner) = body()? {
            *result = Box::into_raw(Box::new(tierce_context {
                inner,
                has_driver: binding::has_driver(),
            }));
        }
        Ok(())
    })
}

/// # Safety
/// That of the header.
pub(crate) unsafe fn opened<'a>(ctx: *const tierce_context) -> Outcome<&'a HeterParallelContext> {
    // SAFETY: the caller's promise.
    unsafe { borrowed("context", ctx) }.map(|ctx| &ctx.inner)
}

/// # Safety
/// That of the header.
unsafe fn number(
    name: &str,
    ctx: *const tierce_context,
    read: fn(&HeterParallelContext) -> usize,
) -> c_int {
    let mut number = -1;
    // SAFETY: the caller's promise.
    guarded(name, || unsafe { opened(ctx) }.map(|ctx| number = read(ctx) as c_int));
    number
}

/// The version of the library that has been loaded, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn tierce_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Joins the job that the launcher's variables describe, and waits for the other ranks. Without a launcher,
/// the process is a job of one rank. On failure, `*ctx` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_from_env(ctx: *mut *mut tierce_context) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe { make("from_env", ctx, || Ok(Some(HeterParallelContext::from_env()?))) }
}

/// Waits for the context's started calls, and frees it. Its groups go on. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_destroy(ctx: *mut tierce_context) -> tierce_status {
    guarded("destroy", || {
        if !ctx.is_null() {
            // SAFETY: `make` has boxed it, and the header forbids any later use.
            drop(unsafe { Box::from_raw(ctx) });
        }
        Ok(())
    })
}

/// Returns this process's place among the ranks, or -1 for a null context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_rank(ctx: *const tierce_context) -> c_int {
    // SAFETY: the header's rules.
    unsafe { number("rank", ctx, HeterParallelContext::rank) }
}

/// Returns the number of ranks, or -1 for a null context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_world_size(ctx: *const tierce_context) -> c_int {
    // SAFETY: the header's rules.
    unsafe { number("world_size", ctx, HeterParallelContext::world_size) }
}

/// Returns this process's place among the ranks of its node, or -1 for a null context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_local_rank(ctx: *const tierce_context) -> c_int {
    // SAFETY: the header's rules.
    unsafe { number("local_rank", ctx, HeterParallelContext::local_rank) }
}

/// Returns the number of nodes, or -1 for a null context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_node_count(ctx: *const tierce_context) -> c_int {
    // SAFETY: the header's rules.
    unsafe { number("node_count", ctx, HeterParallelContext::node_count) }
}

/// Makes a context of these ranks, in this order. Only they call it, and it waits for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_group(
    ctx: *mut tierce_context,
    ranks: *const c_int,
    count: usize,
    group: *mut *mut tierce_context,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe {
        make("group", group, || {
            let ranks = list("list of ranks", ranks, count)?.iter().map(|&each| rank("rank", each));
            Ok(Some(opened(ctx)?.group(&ranks.collect::<Outcome<Vec<_>>>()?)?))
        })
    }
}

/// After `TIERCE_RANK_LOST`, makes a context of the survivors, in their old order. Each of them calls it. They
/// may disagree on whether the last call finished, so broadcast the state again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_shrink(
    ctx: *mut tierce_context,
    survivors: *mut *mut tierce_context,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe { make("shrink", survivors, || Ok(Some(opened(ctx)?.shrink()?))) }
}

/// Admits the newcomers that are waiting to join an elastic job. Every rank calls it. If there are none,
/// `*larger` is NULL. Otherwise it is a context with the newcomers last, who get theirs from `tierce_from_env`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_grow(
    ctx: *mut tierce_context,
    larger: *mut *mut tierce_context,
) -> tierce_status {
    // SAFETY: the header's rules.
    unsafe { make("grow", larger, || Ok(opened(ctx)?.grow()?)) }
}

/// Fails the context on every rank, with this reason. Any thread may call it, also while another one waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_abort(
    ctx: *mut tierce_context,
    reason: *const c_char,
) -> tierce_status {
    // SAFETY: the header's rules.
    guarded("abort", || unsafe {
        let ctx = opened(ctx)?;
        if reason.is_null() {
            return refused("a null reason");
        }
        ctx.abort(&CStr::from_ptr(reason).to_string_lossy());
        Ok(())
    })
}

/// Returns the context's failure if it has failed, without waiting. A stream that is held behind a failed call
/// then goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_check(ctx: *mut tierce_context) -> tierce_status {
    // SAFETY: the header's rules.
    guarded("check", || Ok(unsafe { opened(ctx) }?.check("tierce_check")?))
}

/// Changes how long this rank's calls wait for ranks that are alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tierce_set_timeout(
    ctx: *mut tierce_context,
    seconds: f64,
) -> tierce_status {
    guarded("set_timeout", || {
        // SAFETY: the header's rules.
        unsafe { opened(ctx) }?.set_timeout(duration(seconds)?);
        Ok(())
    })
}
