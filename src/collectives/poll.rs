//! The few combinators that the algorithms need.

use super::{Fault, Step};
use std::{future::poll_fn, pin::pin, task::Poll};

/// Repeats `attempt` until it is no longer pending.
pub(crate) fn retry<T>(
    mut attempt: impl FnMut() -> Step<T>,
) -> impl Future<Output = Result<T, Fault>> {
    poll_fn(move |_| attempt())
}

pub(super) fn until(ready: impl Fn() -> bool) -> impl Future<Output = ()> {
    poll_fn(move |_| if ready() { Poll::Ready(()) } else { Poll::Pending })
}

/// Runs two futures at once, until both end or one fails.
pub(crate) async fn both<E>(
    first: impl Future<Output = Result<(), E>>,
    second: impl Future<Output = Result<(), E>>,
) -> Result<(), E> {
    let (mut first, mut second) = (pin!(first), pin!(second));
    let mut done = (false, false);
    poll_fn(|cx| {
        done.0 = done.0 || first.as_mut().poll(cx)?.is_ready();
        done.1 = done.1 || second.as_mut().poll(cx)?.is_ready();
        if done == (true, true) { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}

/// Gives the other loops a turn, in a loop that never has to wait.
pub(super) async fn pause(board: &impl super::Board) {
    let mut paused = false;
    board.note_progress();
    poll_fn(|_| if std::mem::replace(&mut paused, true) { Poll::Ready(()) } else { Poll::Pending })
        .await
}
