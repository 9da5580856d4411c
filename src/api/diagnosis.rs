//! What the `tierce` command asks of the library, such as what `doctor` shows of a context's network. It
//! is not part of the stable interface.

use super::context::HeterParallelContext;
use crate::bootstrap::Environment;
use std::net::IpAddr;

/// Whether a launcher has started this process as a rank of its job.
pub fn is_rank() -> bool {
    Environment::of_process().is_rank()
}

/// Whether a launcher has started other processes beside this one.
pub fn is_one_of_several() -> bool {
    Environment::of_process().is_one_of_several()
}

/// The addresses of the cards that carry this rank's data.
pub fn cards(ctx: &HeterParallelContext) -> Vec<IpAddr> {
    let job = &ctx.inner.membership().job;
    let me = job.peer(job.me());
    (0..me.card_count()).map(|number| me.card(number).ip()).collect()
}

/// How many TCP connections now carry this rank's data to another.
pub fn flows(ctx: &HeterParallelContext, to: usize) -> usize {
    let membership = ctx.inner.membership();
    membership.members().get(to).map_or(0, |&peer| membership.job.links().flow_count(peer))
}

/// The round trips and rates that calls are now planned for.
pub fn estimates(ctx: &HeterParallelContext) -> String {
    ctx.inner.describe_estimates()
}

/// The algorithm that an allreduce of so many bytes would now take, and why.
pub fn algorithm(ctx: &HeterParallelContext, bytes: usize) -> String {
    ctx.inner.describe_all_reduce(bytes)
}
