//! The `start_` form of each collective: on a context for owned buffers, on a scope for borrowed.

use super::{
    Buffer, BufferMut, Failed, HeterParallelContext, Pending, Scope,
    buffer::{Input, Output},
    courier::Errand,
    engine::Engine,
    queue::Work,
};
use crate::{
    element::{Element, Reduction},
    error::Result,
};

/// Wraps a call for the progress thread. `each` visits the buffers, whose streams are marked now.
fn package<'a, B: Send + 'a>(
    context: &HeterParallelContext,
    mut buffers: B,
    each: impl Fn(&B, fn(Input)) + Send + 'a,
    call: impl FnOnce(&mut Engine, &mut B) -> Result<()> + Send + 'a,
) -> (Pending<B>, Work<'a>) {
    each(&buffers, |buffer| buffer.mark());
    let (pending, complete) = Pending::new(context);
    let work = move |engine: &mut Engine| {
        let outcome = call(engine, &mut buffers);
        each(&buffers, |buffer| buffer.unmark());
        complete(match outcome.clone() {
            Ok(()) => Ok(buffers),
            Err(error) => Err(Failed { error, buffers }),
        });
        outcome
    };
    (pending, Box::new(work))
}

/// The same means as a scope has, so that one macro serves both.
impl HeterParallelContext {
    pub(super) fn context(&self) -> &Self {
        self
    }

    pub(super) fn enqueue(&self, work: Work<'static>) {
        self.queue.start(work);
    }

    pub(super) fn dispatch(&self, errand: Errand<'static>) {
        self.courier.start(errand);
    }
}

macro_rules! started_calls {
    ($life:lifetime) => {
        fn start<B: Send + $life>(
            &self,
            buffers: B,
            each: impl Fn(&B, fn(Input)) + Send + $life,
            call: impl FnOnce(&mut Engine, &mut B) -> Result<()> + Send + $life,
        ) -> Pending<B> {
            let (pending, work) = package(self.context(), buffers, each, call);
            self.enqueue(work);
            pending
        }

        fn start_one<T: Element, B: BufferMut<T> + Send + $life>(
            &self,
            data: B,
            call: impl FnOnce(&mut Engine, Output) -> Result<()> + Send + $life,
        ) -> Pending<B> {
            self.start(data, |data, visit| visit(data.input()), |engine, data| call(engine, data.output()))
        }

        fn start_two<T: Element, I: Buffer<T> + Send + $life, O: BufferMut<T> + Send + $life>(
            &self,
            buffers: (I, O),
            call: impl FnOnce(&mut Engine, Input, Output) -> Result<()> + Send + $life,
        ) -> Pending<(I, O)> {
            let each = |(i, o): &(I, O), visit: fn(Input)| [i.input(), o.input()].into_iter().for_each(visit);
            self.start(buffers, each, |engine, (i, o)| call(engine, i.input(), o.output()))
        }

        /// Starts [`barrier`](HeterParallelContext::barrier).
        pub fn start_barrier(&self) -> Pending<()> {
            self.start((), |(), _| {}, |engine, ()| engine.barrier())
        }

        /// Starts [`all_reduce`](HeterParallelContext::all_reduce).
        pub fn start_all_reduce<T: Element, B>(&self, data: B, op: impl Into<Reduction>) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            let op = op.into();
            self.start_one(data, move |engine, data| engine.all_reduce(data, op))
        }

        /// Starts [`broadcast`](HeterParallelContext::broadcast).
        pub fn start_broadcast<T: Element, B>(&self, data: B, root: usize) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            self.start_one(data, move |engine, data| engine.broadcast(data, root))
        }

        /// Starts [`reduce`](HeterParallelContext::reduce).
        pub fn start_reduce<T: Element, B>(&self, data: B, op: impl Into<Reduction>, root: usize) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            let op = op.into();
            self.start_one(data, move |engine, data| engine.reduce(data, op, root))
        }

        /// Starts [`all_gather_in_place`](HeterParallelContext::all_gather_in_place).
        pub fn start_all_gather_in_place<T: Element, B>(&self, data: B) -> Pending<B>
        where
            B: BufferMut<T> + Send + $life,
        {
            self.start_one(data, |engine, data| engine.all_gather(None, data))
        }

        /// Starts [`average`](HeterParallelContext::average).
        pub fn start_average<T: Element, B>(&self, tensors: Vec<B>) -> Pending<Vec<B>>
        where
            B: BufferMut<T> + Send + $life,
        {
            let each = |all: &Vec<B>, visit: fn(Input)| all.iter().map(B::input).for_each(visit);
            self.start(tensors, each, |engine, tensors| engine.average(tensors))
        }

        started_calls!(@two $life all_reduce_into start_all_reduce_into(op: impl Into<Reduction> = op.into())
            |engine, i, o| engine.all_reduce_into(Some(i), o, op));
        started_calls!(@two $life all_gather start_all_gather()
            |engine, i, o| engine.all_gather(Some(i), o));
        started_calls!(@two $life all_gather_varying start_all_gather_varying(counts: &[usize] = counts.to_vec())
            |engine, i, o| engine.all_gather_varying(i, o, &counts));
        started_calls!(@two $life reduce_scatter start_reduce_scatter(op: impl Into<Reduction> = op.into())
            |engine, i, o| engine.reduce_scatter(i, o, op));
        started_calls!(@two $life all_to_all start_all_to_all()
            |engine, i, o| engine.all_to_all(i, o));
        started_calls!(@two $life all_to_all_varying start_all_to_all_varying(
                sent: &[usize] = sent.to_vec(), expected: &[usize] = expected.to_vec())
            |engine, i, o| engine.all_to_all_varying((i, &sent), (o, &expected)));
        started_calls!(@two $life gather start_gather(root: usize)
            |engine, i, o| engine.gather(i, o, root));
        started_calls!(@two $life scatter start_scatter(root: usize)
            |engine, i, o| engine.scatter(i, o, root));
    };

    // A call with an input and an output. An argument's `= value` is the form that the call keeps.
    (@two $life:lifetime $blocking:ident $name:ident($($argument:ident: $type:ty $(= $kept:expr)?),*)
        |$engine:ident, $i:ident, $o:ident| $call:expr) => {
        #[doc = concat!("Starts [`", stringify!($blocking), "`](HeterParallelContext::", stringify!($blocking), ").")]
        pub fn $name<T: Element, I, O>(&self, input: I, output: O, $($argument: $type),*) -> Pending<(I, O)>
        where
            I: Buffer<T> + Send + $life,
            O: BufferMut<T> + Send + $life,
        {
            $($(let $argument = $kept;)?)*
            self.start_two((input, output), move |$engine, $i, $o| $call)
        }
    };
}

/// Each of these returns at once. Collectives take effect in the order in which they were called
/// or started, and dropping the context waits for them.
impl HeterParallelContext {
    started_calls!('static);
}

impl<'env> Scope<'env> {
    started_calls!('env);
}
