//! The `start_` form of each call: on a context for owned buffers, and on a scope for borrowed ones.

use super::{
    context::HeterParallelContext,
    owned::{Owned, SharedBuffers},
    pending::Pending,
    scope::Scope,
};
use crate::{
    element::{Element, Reduction},
    engine::{OwnedOp, Request, Started},
    op::{Buffer, BufferMut, Buffers, Kind, Typed},
};

impl HeterParallelContext {
    fn submit(&self, op: Box<dyn OwnedOp>) -> Request {
        self.inner.start(Started { op, guard: None, is_queued: false })
    }
}

macro_rules! started_calls {
    ($life:lifetime) => {
        /// `lend` shows the call its buffers, and `finish` makes its result.
        fn start_with<B: Send + $life, R>(
            &self,
            kind: Kind<'static>,
            buffers: B,
            lend: impl Fn(&mut B) -> Buffers<'_> + Send + $life,
            finish: fn(B, Option<usize>) -> R,
        ) -> Pending<B, R> {
            let buffers = SharedBuffers::new(buffers);
            let request = self.submit(Box::new(Owned { kind, buffers: buffers.clone(), lend }));
            Pending::new(request, buffers, finish)
        }

        fn start<B: Send + $life>(
            &self,
            kind: Kind<'static>,
            buffers: B,
            lend: impl Fn(&mut B) -> Buffers<'_> + Send + $life,
        ) -> Pending<B> {
            self.start_with(kind, buffers, lend, |buffers, _| buffers)
        }

        fn start_two<T: Element, I, O>(&self, kind: Kind<'static>, input: I, output: O) -> Pending<(I, O)>
        where
            I: Buffer<T> + Send + $life,
            O: BufferMut<T> + Send + $life,
        {
            self.start(kind, (input, output), |both| Buffers::both(both.0.input(), both.1.output()))
        }

        /// Starts [`barrier`](HeterParallelContext::barrier).
        pub fn start_barrier(&self) -> Pending<()> {
            self.start(Kind::Barrier, (), |()| Buffers::default())
        }

        /// Starts [`all_reduce`](HeterParallelContext::all_reduce).
        pub fn start_all_reduce<T: Element, B>(&self, data: B, op: impl Into<Reduction>) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            self.start(Kind::AllReduce(op.into()), data, |data| Buffers::output(data.output()))
        }

        /// Starts [`broadcast`](HeterParallelContext::broadcast).
        pub fn start_broadcast<T: Element, B>(&self, data: B, root: usize) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            let is_written = root != self.rank();
            self.start(Kind::Broadcast { root }, data, move |data| Buffers::in_place(data, is_written))
        }

        /// Starts [`reduce`](HeterParallelContext::reduce).
        pub fn start_reduce<T: Element, B>(&self, data: B, op: impl Into<Reduction>, root: usize) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            let kind = Kind::Reduce { reduction: op.into(), root };
            let is_written = root == self.rank();
            self.start(kind, data, move |data| Buffers::in_place(data, is_written))
        }

        /// Starts [`all_gather_in_place`](HeterParallelContext::all_gather_in_place).
        pub fn start_all_gather_in_place<T: Element, B>(&self, data: B) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            self.start(Kind::AllGather, data, |data| Buffers::output(data.output()))
        }

        /// Starts [`average`](HeterParallelContext::average).
        pub fn start_average<T: Element, B>(&self, tensors: Vec<B>) -> Pending<Vec<B>>
        where
            B: BufferMut<T> + Send + $life,
        {
            self.start(Kind::Average, tensors, |tensors| Buffers::list(Typed::of(tensors)))
        }

        started_calls!(@two $life all_reduce_into start_all_reduce_into(op: impl Into<Reduction>)
            Kind::AllReduce(op.into()));
        started_calls!(@two $life all_gather start_all_gather() Kind::AllGather);
        started_calls!(@two $life all_gather_varying start_all_gather_varying(counts: &[usize])
            Kind::AllGatherVarying { counts: counts.to_vec().into() });
        started_calls!(@two $life reduce_scatter start_reduce_scatter(op: impl Into<Reduction>)
            Kind::ReduceScatter(op.into()));
        started_calls!(@two $life all_to_all start_all_to_all() Kind::AllToAll);
        started_calls!(@two $life all_to_all_varying start_all_to_all_varying(sent: &[usize], expected: &[usize])
            Kind::AllToAllVarying { sent: sent.to_vec().into(), expected: expected.to_vec().into() });
        started_calls!(@two $life gather start_gather(root: usize) Kind::Gather { root });
        started_calls!(@two $life scatter start_scatter(root: usize) Kind::Scatter { root });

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
            let kind = Kind::Recv { from: Some(from), tag: 0 };
            self.start(kind, data, |data| Buffers::output(data.output()))
        }

        /// Starts [`send_tagged`](HeterParallelContext::send_tagged).
        pub fn start_send_tagged<T: Element, B>(&self, data: B, to: usize, tag: u64) -> Pending<B>
        where
            B: Buffer<T> + Send + $life,
        {
            self.start(Kind::Send { to, tag }, data, |data| Buffers::input((*data).input()))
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
            let kind = Kind::Recv { from: from.into(), tag };
            let finish = |data, sender: Option<usize>| (data, sender.unwrap_or_default());
            self.start_with(kind, data, |data| Buffers::output(data.output()), finish)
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
            self.start_two(Kind::SendRecv { to, from }, input, output)
        }
    };

    // A collective with an input and an output.
    (@two $life:lifetime $blocking:ident $name:ident($($argument:ident: $type:ty),*) $kind:expr) => {
        #[doc = concat!("Starts [`", stringify!($blocking), "`](HeterParallelContext::", stringify!($blocking), ").")]
        pub fn $name<T: Element, I, O>(&self, input: I, output: O, $($argument: $type),*) -> Pending<(I, O)>
        where
            I: Buffer<T> + Send + $life,
            O: BufferMut<T> + Send + $life,
        {
            self.start_two($kind, input, output)
        }
    };
}

/// Each of these returns at once, and its call has its place in the order from then on. Collectives
/// take effect in the order in which they were called or started. Between nodes, those on separate
/// buffers overlap. Dropping the context waits for all of them.
impl HeterParallelContext {
    started_calls!('static);
}

impl<'env> Scope<'env> {
    started_calls!('env);
}
