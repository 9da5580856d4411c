//! The calls between two ranks.

use super::{
    Buffer, BufferMut, Failed, HeterParallelContext, Pending, Scope,
    buffer::Input,
    courier::Errand,
    messages::{Mail, Ticket, refuse_capture},
};
use crate::{
    collectives::{Fault, both},
    element::{DType, Element},
    error::Result,
    transport::check_soon,
};
use std::{
    task::Poll,
    time::{Duration, Instant},
};

/// What [`probe`](HeterParallelContext::probe) tells of a message that waits for its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender.
    pub from: usize,
    /// The tag.
    pub tag: u64,
    /// The number of elements.
    pub len: usize,
    dtype: DType,
}

impl Envelope {
    /// Whether its elements are of type `T`.
    pub fn holds<T: Element>(&self) -> bool {
        self.dtype == T::DTYPE
    }
}

impl Mail {
    /// Neither is made unless both are valid.
    fn pair<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        to: usize,
        output: &(impl Buffer<T> + ?Sized),
        from: usize,
    ) -> Result<[Ticket; 2]> {
        self.peer("send_recv", Some(to)).and(self.peer("send_recv", Some(from)))?;
        refuse_capture("send_recv", &input.input())?;
        refuse_capture("send_recv", &output.input())?;
        Ok([self.offer(&input.input(), to, 0)?, self.expect(&output.input(), Some(from), 0)?])
    }

    async fn swap<T: Element>(
        &self,
        [sent, expected]: [Ticket; 2],
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        both(self.send(sent, input.input()), async {
            self.receive(expected, output.output()).await.map(drop)
        })
        .await
    }
}

/// Messages arrive in order for each sender, receiver and tag. They travel apart from the
/// collectives and from each other, and any threads may make these calls at once.
///
/// # Errors
/// A peer that is this rank or no rank is refused, and the context stays usable. A receive of
/// another length or type than its message, a lost rank and the timeout each fail the context.
impl HeterParallelContext {
    /// Sends `data` with tag 0, and waits until rank `to` receives it.
    pub fn send<T: Element>(&self, data: &(impl Buffer<T> + ?Sized), to: usize) -> Result<()> {
        self.send_tagged(data, to, 0)
    }

    /// Fills `data` with the next message of tag 0 from rank `from`.
    pub fn recv<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        from: usize,
    ) -> Result<()> {
        self.recv_tagged(data, from, 0).map(drop)
    }

    /// As [`send`](Self::send), with a tag.
    pub fn send_tagged<T: Element>(
        &self,
        data: &(impl Buffer<T> + ?Sized),
        to: usize,
        tag: u64,
    ) -> Result<()> {
        let mail = &self.courier.mail;
        let ticket = self.report(mail.offer(&data.input(), to, tag))?;
        self.report(self.courier.block_on(mail.send(ticket, data.input())))
    }

    /// Fills `data` with the next message of this tag from a rank, or with `None` from any. Gives
    /// the sender.
    pub fn recv_tagged<T: Element>(
        &self,
        data: &mut (impl BufferMut<T> + ?Sized),
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<usize> {
        let mail = &self.courier.mail;
        let ticket = self.report(mail.expect(&data.input(), from.into(), tag))?;
        self.report(self.courier.block_on(mail.receive(ticket, data.output())))
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at once, so that a ring of them cannot
    /// deadlock.
    pub fn send_recv<T: Element>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        to: usize,
        output: &mut (impl BufferMut<T> + ?Sized),
        from: usize,
    ) -> Result<()> {
        let mail = &self.courier.mail;
        let tickets = self.report(mail.pair(input, to, output, from))?;
        self.report(self.courier.block_on(mail.swap(tickets, input, output)))
    }

    /// Waits up to `limit` for a message that no receive has taken, and leaves it there. `None`
    /// stands for any sender, or any tag. As in a receive, a sender that has left is a lost rank.
    pub fn probe(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
        limit: Duration,
    ) -> Result<Option<Envelope>> {
        let (mail, membership, start) = (&self.courier.mail, &self.membership, Instant::now());
        let (from, tag) = (self.report(mail.peer("probe", from.into()))?, tag.into());
        let found = mail.post.block_on(|| {
            let (offer, idle) = (mail.post.peek(from, tag), start.elapsed());
            if offer.is_none() {
                membership.attend_mail(from, false, idle)?;
            }
            if offer.is_some() || idle >= limit {
                return Poll::Ready(Ok(offer));
            }
            check_soon(limit - idle);
            Poll::Pending
        });
        let found = self.report(found.map_err(|fault: Fault| mail.settle("probe", *fault)))?;
        Ok(found.map(|offer| {
            let label = offer.label;
            Envelope {
                from: offer.from.0,
                tag: label.tag,
                len: label.bytes / label.dtype.size(),
                dtype: label.dtype,
            }
        }))
    }
}

/// Wraps a message that has its place, or was refused one, for the thread that runs it.
/// `each` visits the buffers, whose streams are marked now.
fn package<'a, B: Send + 'a, P: Send + 'a, R, T: Send + 'a>(
    context: &HeterParallelContext,
    (mut buffers, place): (B, Result<P>),
    each: impl Fn(&B, fn(Input)) + Send + 'a,
    run: impl AsyncFnOnce(&Mail, P, &mut B) -> Result<R> + Send + 'a,
    finish: impl FnOnce(B, R) -> T + Send + 'a,
) -> (Pending<B, T>, Errand<'a>) {
    if place.is_ok() {
        each(&buffers, |buffer| buffer.mark());
    }
    let (pending, complete) = Pending::new(context);
    let mail = context.courier.mail.clone();
    let errand: Errand = Box::new(move || {
        Box::pin(async move {
            let outcome = async { run(&mail, place?, &mut buffers).await }.await;
            each(&buffers, |buffer| buffer.unmark());
            match outcome {
                Ok(result) => complete(Ok(finish(buffers, result))),
                Err(error) => complete(Err(Failed { error, buffers })),
            }
        })
    });
    (pending, errand)
}

macro_rules! started_messages {
    ($life:lifetime) => {
        fn dispatched<B, T>(
            &self,
            (pending, errand): (Pending<B, T>, Errand<$life>),
        ) -> Pending<B, T> {
            self.dispatch(errand);
            pending
        }

        fn start_receive<T: Element, B: BufferMut<T> + Send + $life, R: Send + $life>(
            &self,
            data: B,
            (from, tag): (Option<usize>, u64),
            finish: impl FnOnce(B, usize) -> R + Send + $life,
        ) -> Pending<B, R> {
            let ticket = self.context().courier.mail.expect(&data.input(), from, tag);
            let each = |data: &B, visit: fn(Input)| visit(data.input());
            let run =
                async |mail: &Mail, ticket, data: &mut B| mail.receive(ticket, data.output()).await;
            self.dispatched(package(self.context(), (data, ticket), each, run, finish))
        }

        /// Starts [`send`](HeterParallelContext::send).
        pub fn start_send<T: Element, B>(&self, data: B, to: usize) -> Pending<B>
        where
            B: Buffer<T> + Send + $life,
        {
            self.start_send_tagged(data, to, 0)
        }

        /// Starts [`recv`](HeterParallelContext::recv).
        pub fn start_recv<T: Element, B>(&self, data: B, from: usize) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            self.start_receive(data, (Some(from), 0), |data, _| data)
        }

        /// Starts [`send_tagged`](HeterParallelContext::send_tagged).
        pub fn start_send_tagged<T: Element, B>(&self, data: B, to: usize, tag: u64) -> Pending<B>
        where
            B: Buffer<T> + Send + $life,
        {
            let ticket = self.context().courier.mail.offer(&data.input(), to, tag);
            let each = |data: &B, visit: fn(Input)| visit(data.input());
            let run =
                async |mail: &Mail, ticket, data: &mut B| mail.send(ticket, data.input()).await;
            self.dispatched(package(self.context(), (data, ticket), each, run, |data, ()| data))
        }

        /// Starts [`recv_tagged`](HeterParallelContext::recv_tagged). The sender comes with the buffer.
        pub fn start_recv_tagged<T: Element, B>(
            &self,
            data: B,
            from: impl Into<Option<usize>>,
            tag: u64,
        ) -> Pending<B, (B, usize)>
        where
            B: BufferMut<T> + Send + $life,
        {
            self.start_receive(data, (from.into(), tag), |data, sender| (data, sender))
        }

        /// Starts [`send_recv`](HeterParallelContext::send_recv).
        pub fn start_send_recv<T: Element, I, O>(
            &self,
            input: I,
            to: usize,
            output: O,
            from: usize,
        ) -> Pending<(I, O)>
        where
            I: Buffer<T> + Send + $life,
            O: BufferMut<T> + Send + $life,
        {
            let tickets = self.context().courier.mail.pair(&input, to, &output, from);
            let each = |(input, output): &(I, O), visit: fn(Input)| {
                visit(input.input());
                visit(output.input());
            };
            let run =
                async |mail: &Mail, tickets, (i, o): &mut (I, O)| mail.swap(tickets, i, o).await;
            let message = ((input, output), tickets);
            self.dispatched(package(self.context(), message, each, run, |both, ()| both))
        }
    };
}

/// Each of these returns at once, and its message has its place in the order from then on.
impl HeterParallelContext {
    started_messages!('static);
}

impl<'env> Scope<'env> {
    started_messages!('env);
}
