//! The few combinators that the engine's futures need.

use crate::op::{Attempt, Fault};
use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

#[inline]
pub(super) fn poll<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Repeats `attempt` until it is no longer pending.
#[inline]
pub(super) fn retry<T>(
    mut attempt: impl FnMut() -> Attempt<T>,
) -> impl Future<Output = Result<T, Fault>> {
    poll_fn(move |_| attempt())
}

pub(super) fn until(is_ready: impl Fn() -> bool) -> impl Future<Output = ()> {
    poll_fn(move |_| if is_ready() { Poll::Ready(()) } else { Poll::Pending })
}

/// Runs two futures at once, until both end or one fails.
pub(super) async fn both(
    first: impl Future<Output = Result<(), Fault>>,
    second: impl Future<Output = Result<(), Fault>>,
) -> Result<(), Fault> {
    let mut first = pin!(first);
    let mut second = pin!(second);
    let mut are_done = [false; 2];
    retry(|| {
        are_done[0] = are_done[0] || poll(first.as_mut())?.is_ready();
        are_done[1] = are_done[1] || poll(second.as_mut())?.is_ready();
        if are_done == [true; 2] { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}
