//! The two ends of an edge between stages. A shape travels only when it differs from the last.

use crate::{BufferMut, Element, Error, ErrorKind, HeterParallelContext, Pending, Result};
use std::{
    collections::VecDeque,
    marker::PhantomData,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, Scope},
};

const DATA: u64 = 0;
const SHAPE: u64 = 1;
/// Up to this size a message is eager, so there is nothing to fetch ahead.
const SMALL_BYTES: usize = 16 << 10;

/// What passes between stages: a forward's output, or the gradient of its input.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Activation<B> {
    /// It may differ from one micro-batch to the next.
    pub shape: Vec<usize>,
    /// As many elements as the shape has, on the host or on a device.
    pub data: B,
}

impl<B> Activation<B> {
    /// Gives `data` a shape.
    pub fn new(shape: &[usize], data: B) -> Self {
        Self { shape: shape.into(), data }
    }
}

pub(super) struct Outbound<'a, B> {
    ctx: &'a HeterParallelContext,
    to: usize,
    bound: usize,
    shape: Option<Vec<usize>>,
    sends: VecDeque<Pending<B>>,
}

impl<'a, B: Send + 'static> Outbound<'a, B> {
    pub fn new(ctx: &'a HeterParallelContext, to: usize, bound: usize) -> Self {
        Self { ctx, to, bound, shape: None, sends: VecDeque::new() }
    }

    /// Waits until the edge can hold one more.
    pub fn make_room(&mut self) -> Result<()> {
        self.wait_down_to(self.bound - 1)
    }

    pub fn wait_down_to(&mut self, count: usize) -> Result<()> {
        let excess = self.sends.len().saturating_sub(count);
        Ok(self.sends.drain(..excess).try_for_each(|send| send.wait().map(drop))?)
    }

    pub fn send<T: Element>(&mut self, Activation { shape, data }: Activation<B>)
    where
        B: BufferMut<T>,
    {
        if self.shape.as_ref() != Some(&shape) {
            let sizes: Vec<_> = shape.iter().map(|&size| size as u64).collect();
            // The data's send ends later, and fails if this one does.
            drop(self.ctx.start_send_tagged(sizes, self.to, SHAPE));
            self.shape = Some(shape);
        }
        self.sends.push_back(self.ctx.start_send_tagged(data, self.to, DATA));
    }
}

pub(super) type Allocate<'a, B> = dyn Fn(usize) -> Result<B> + Send + Sync + 'a;

/// A shape, if it has changed, and the data.
type Fetched<B> = Result<(Option<Vec<usize>>, B)>;

pub(super) struct Source<'a, T, B> {
    pub ctx: &'a HeterParallelContext,
    pub from: usize,
    pub allocate: &'a Allocate<'a, B>,
    /// Whether the edge's last message was small, in this step or the one before.
    pub was_small: &'a AtomicBool,
    pub element: PhantomData<T>,
}

impl<T: Element, B: BufferMut<T>> Source<'_, T, B> {
    fn fetch(&self) -> Fetched<B> {
        let &Self { ctx, from, .. } = self;
        let mut shape = None;
        loop {
            let Some(envelope) = ctx.probe(from, None, ctx.timeout())? else {
                let rank = ctx.parent_ranks()[from];
                let limit = ctx.timeout();
                let text = format!("rank {rank} sent nothing for {limit:?} (TIERCE_TIMEOUT)");
                return Err(Error::new(ErrorKind::Timeout, vec![rank], text));
            };
            if envelope.tag == DATA {
                let mut data = (self.allocate)(envelope.len)?;
                return ctx.recv_tagged(&mut data, from, DATA).map(|_| (shape, data));
            }
            let mut sizes = vec![0u64; envelope.len];
            ctx.recv_tagged(&mut sizes, from, envelope.tag)?;
            shape = Some(sizes.into_iter().map(|size| size as usize).collect());
        }
    }
}

/// A thread that fetches one message for each order.
struct Fetcher<B> {
    orders: mpsc::Sender<()>,
    fetched: mpsc::Receiver<Fetched<B>>,
}

/// After a large message it fetches the next on a thread of its own, behind the compute.
pub(super) struct Inbound<'a, 'env, T, B> {
    scope: &'a Scope<'a, 'env>,
    source: &'a Source<'a, T, B>,
    left: usize,
    shape: Vec<usize>,
    fetcher: Option<Fetcher<B>>,
    is_ahead: bool,
}

impl<'a, 'env, T: Element, B: BufferMut<T> + Send> Inbound<'a, 'env, T, B> {
    /// For `count` messages, of which there is at least one.
    pub fn new(
        scope: &'a Scope<'a, 'env>,
        source: &'a Source<'a, T, B>,
        count: usize,
    ) -> Result<Self> {
        let mut inbound =
            Self { scope, source, left: count, shape: Vec::new(), fetcher: None, is_ahead: false };
        inbound.fetch_ahead()?;
        Ok(inbound)
    }

    pub fn take(&mut self) -> Result<Activation<B>> {
        let (shape, data) = match self.fetcher.as_ref().filter(|_| self.is_ahead) {
            Some(Fetcher { fetched, .. }) => {
                fetched.recv().map_err(|cause| Error::system("fetch an input", cause))??
            }
            None => self.source.fetch()?,
        };
        self.shape = shape.unwrap_or_else(|| std::mem::take(&mut self.shape));
        self.left -= 1;
        self.source.was_small.store(data.element_count() * size_of::<T>() <= SMALL_BYTES, Relaxed);
        self.fetch_ahead()?;
        Ok(Activation { shape: self.shape.clone(), data })
    }

    /// Orders the next message, if that is likely to be large.
    fn fetch_ahead(&mut self) -> Result<()> {
        self.is_ahead = self.left > 0 && !self.source.was_small.load(Relaxed);
        if self.is_ahead {
            let fetcher = self.fetcher.take().map_or_else(|| self.start_fetcher(), Ok)?;
            self.is_ahead = self.fetcher.insert(fetcher).orders.send(()).is_ok();
        }
        Ok(())
    }

    fn start_fetcher(&self) -> Result<Fetcher<B>> {
        let source = self.source;
        let (orders, inbox) = mpsc::channel();
        let (deliver, fetched) = mpsc::channel();
        let serve = move || inbox.iter().all(|()| deliver.send(source.fetch()).is_ok());
        (thread::Builder::new().name("tierce-fetcher".into()))
            .spawn_scoped(self.scope, serve)
            .map_err(|cause| Error::system("start a thread", cause))?;
        Ok(Fetcher { orders, fetched })
    }
}
