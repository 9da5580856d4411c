//! What bindings to other languages need beyond the public API. It is not part of the stable interface.

pub use super::{
    exclusion::shrink_without,
    raw::{RawBuffer, RawOp, run_on_host},
    stats::{LinkStats, Stats, stats},
    store::from_store_at,
};
pub use crate::{
    control::applies_step,
    cuda::{gpu_of, has_driver, shared_device},
    element::{DType, have_overlap, overlap},
    engine::{CompletionQueue, Request},
    op::{Class, Collective, Kind},
};

use super::{context::HeterParallelContext, message_calls::Envelope};
use crate::{
    bootstrap::{Environment, Options},
    cuda::Stream,
    error::Result,
};
use std::{net::IpAddr, time::Duration};

/// Blocks until a started call has ended. Its error then counts as given to the program.
pub fn wait(request: &Request) -> Result<Option<usize>> {
    request.wait().inspect_err(|error| request.acknowledge(error))
}

/// Makes `stream` wait for a started call. An error counts as given to the program.
pub fn follow(request: &Request, stream: &Stream) -> Result<()> {
    request.order_before(stream).inspect_err(|error| request.acknowledge(error))
}

/// Gives its turn to a collective whose arguments a binding has refused. Ranks that did make the call
/// then hear of a mismatch. They would otherwise wait, or take this rank's next call for it.
pub fn refuse(context: &HeterParallelContext, collective: Collective) {
    RawOp::new(Kind::Refused(collective), None, None).start(context);
}

/// The type of a message's elements.
pub fn type_of(envelope: &Envelope) -> DType {
    envelope.dtype
}

/// As [`group`](HeterParallelContext::group), with a timeout of its own from its join on.
/// Without one, it has that of `TIERCE_TIMEOUT`.
pub fn group(
    parent: &HeterParallelContext,
    ranks: &[usize],
    timeout: Option<Duration>,
) -> Result<HeterParallelContext> {
    parent.group_with(ranks, Environment::of_process().call_timeout(timeout)?)
}

/// How many newcomers are waiting at this process, for a caller that sums that in a collective of its own
/// before it calls [`grow`](HeterParallelContext::grow).
pub fn count_newcomers(context: &HeterParallelContext) -> Result<usize> {
    context.count_newcomers()
}

/// Whether any member has left the job, or has been given up.
pub fn has_lost_member(context: &HeterParallelContext) -> bool {
    let membership = context.inner.membership();
    membership.members().iter().any(|&process| membership.job.is_gone(process))
}

/// The address at which others reach this process, if `TIERCE_ADDRESS` or `TIERCE_IFACE` gives one.
pub fn chosen_address() -> Result<Option<IpAddr>> {
    let settings = Environment::of_process().settings(Options::default())?;
    Ok(settings.address.or(settings.cards.first().copied()))
}

/// Whether a started call of one of these classes has yet to end.
pub fn has_open_calls(context: &HeterParallelContext, classes: &[Class]) -> bool {
    context.inner.has_open(classes)
}

/// Whether a stream waits for a call that has yet to end.
pub fn has_followed_calls(context: &HeterParallelContext) -> bool {
    context.inner.is_followed()
}

/// For a program that is about to end without dropping its context. As a drop would, it ends the
/// process if a stream waits behind a failure that the program has not been given. Messages that are
/// still waiting on a device give it up.
pub fn exit_if_unacknowledged(context: &HeterParallelContext) {
    context.inner.leave_device();
}
