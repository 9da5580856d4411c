//! Runs a step: each task in its turn, once its input has come and its output has room.

use super::{
    Activation, Axis, Edge, Grid,
    graph::{Task, edges_from},
    link::{Allocate, Inbound, Outbound, Source},
    schedule::Schedule,
};
use crate::{
    BufferMut, Element, Error, HeterParallelContext, ReduceOp, Result,
    train::{
        agreement::agree,
        closure::{BoxError, guarded},
    },
};
use std::{collections::VecDeque, fmt, marker::PhantomData, sync::atomic::AtomicBool, thread};

/// What a closure takes from one neighbouring stage, or gives to the other. The ends have none.
type Passed<B> = Option<Activation<B>>;

/// A one-forward-one-backward pipeline along a grid's stages, with buffers `B` of `T` between them.
///
/// ```
/// use tierce::{Activation, Grid, GridShape, Pipeline};
///
/// # let ctx = tierce::HeterParallelContext::from_env()?;
/// // Each stage multiplies by its weight, and the loss is the last one's output.
/// let grid = Grid::new(&ctx, GridShape::new(1, ctx.world_size(), 1))?;
/// let mut pipeline = Pipeline::new(&grid)?;
/// let (weight, mut gradients) = (std::cell::Cell::new(2.0f32), [[0.0f32]]);
/// pipeline.train(
///     8,
///     &mut gradients,
///     |_| Ok(0.01),
///     |_, micro_batch, input| {
///         let x = input.map_or(micro_batch as f32, |input| input.data[0]);
///         Ok((Some(Activation::new(&[1], vec![weight.get() * x])), x))
///     },
///     |gradients, _, x, above| {
///         let above = above.map_or(1.0, |above| above.data[0]);
///         gradients[0][0] += above * x;
///         Ok(Some(Activation::new(&[1], vec![above * weight.get()])))
///     },
///     |gradients, rate| Ok(weight.set(weight.get() - rate * gradients[0][0])),
/// )?;
/// # Ok::<(), tierce::Error>(())
/// ```
pub struct Pipeline<'a, T, B> {
    grid: &'a Grid,
    /// This rank's line of stages, apart from the context that the program may use.
    stages: HeterParallelContext,
    edges: Vec<Edge>,
    allocate: Box<Allocate<'a, B>>,
    /// By task, whether its last input was small.
    was_small: [AtomicBool; Task::ALL.len()],
    element: PhantomData<T>,
}

impl<'a, T: Element> Pipeline<'a, T, Vec<T>> {
    /// With buffers on the host. Every rank of the grid calls this.
    ///
    /// # Errors
    /// Those of [`HeterParallelContext::group`].
    pub fn new(grid: &'a Grid) -> Result<Self> {
        Self::with_buffers(grid, |len| Ok(vec![T::default(); len]))
    }
}

impl<'a, T: Element, B: BufferMut<T> + Send + 'static> Pipeline<'a, T, B> {
    /// As [`new`](Self::new), receiving into the buffers that `allocate` makes for a number of
    /// elements, such as `|len| DeviceSlice::zeros(&stream, len)`. It runs on any thread.
    pub fn with_buffers(
        grid: &'a Grid,
        allocate: impl Fn(usize) -> Result<B> + Send + Sync + 'a,
    ) -> Result<Self> {
        let shape = grid.shape();
        let rank = grid.whole.rank();
        let stages = grid.whole.group(&shape.line(rank, Axis::Pipeline)?)?;
        let allocate =
            Box::new(move |len| guarded(rank, || "allocating".into(), || Ok(allocate(len)?)));
        let edges = edges_from(shape, rank)?;
        Ok(Self {
            grid,
            stages,
            edges,
            allocate,
            was_small: Default::default(),
            element: PhantomData,
        })
    }

    /// Runs a training step. Every rank of the grid calls this, with the same number of micro-batches.
    ///
    /// Each closure gets `state`, which lends this rank's gradients through `AsMut`. They are zeros
    /// at first, and their mean along the data axis when `optimize` runs.
    ///
    /// - `learning_rate` runs first, and `optimize` last, with its result.
    /// - `forward` takes a micro-batch's number and the stage before's output. It gives its own
    ///   output, and whatever `backward` will need.
    /// - `backward` takes the number, what `forward` kept, and the gradient of the output. It adds to
    ///   the gradients, and gives that of the input.
    ///
    /// # Errors
    /// If there are no micro-batches or the ranks disagree on them, after which the grid is still
    /// usable. An error or a panic in any closure, or a lost rank, fails the step and the grid on
    /// every rank. No rank optimizes unless every backward has succeeded.
    pub fn train<S, U, G, R, K>(
        &mut self,
        micro_batches: usize,
        state: &mut S,
        mut learning_rate: impl FnMut(&mut S) -> Result<R, BoxError>,
        mut forward: impl FnMut(&mut S, usize, Passed<B>) -> Result<(Passed<B>, K), BoxError>,
        mut backward: impl FnMut(&mut S, usize, K, Passed<B>) -> Result<Passed<B>, BoxError>,
        mut optimize: impl FnMut(&mut S, R) -> Result<(), BoxError>,
    ) -> Result<()>
    where
        S: AsMut<[G]> + ?Sized,
        U: Element,
        G: BufferMut<U>,
    {
        let mut rate = None;
        let mut kept = VecDeque::new();
        self.step(&Task::ALL, micro_batches, |task, number, input| match task {
            Task::LearningRate => self.run(task, number, || {
                state.as_mut().iter_mut().try_for_each(BufferMut::fill_zeros)?;
                rate = Some(learning_rate(state)?);
                Ok(None)
            }),
            Task::Forward => self.run(task, number, || {
                let (output, keep) = forward(state, number, input)?;
                kept.push_back(keep);
                Ok(output)
            }),
            Task::Backward => {
                let keep = kept.pop_front().expect("a backward follows its forward");
                self.run(task, number, || backward(state, number, keep, input))
            }
            Task::Optimize => {
                let rate = rate.take().expect("the learning rate comes first");
                let rank = self.grid.whole.rank();
                guarded(rank, || "averaging".into(), || Ok(self.average(state.as_mut())?))?;
                self.grid.whole.barrier()?;
                self.run(task, number, || optimize(state, rate).map(|()| None))
            }
        })
    }

    /// Runs only the forwards, as [`train`](Self::train) does, and keeps nothing.
    ///
    /// # Errors
    /// As for `train`.
    pub fn evaluate(
        &mut self,
        micro_batches: usize,
        mut forward: impl FnMut(usize, Passed<B>) -> Result<Passed<B>, BoxError>,
    ) -> Result<()> {
        self.step(&[Task::Forward], micro_batches, |task, number, input| {
            self.run(task, number, || forward(number, input))
        })
    }

    fn average<U: Element>(&self, gradients: &mut [impl BufferMut<U>]) -> Result<()> {
        let copies = self.grid.along(Axis::Data);
        if copies.world_size() > 1 { copies.average(gradients) } else { Ok(()) }
    }

    /// The edge by which a task's results leave this rank.
    fn exit(&self, task: Task) -> Option<&Edge> {
        let from = task.on(self.grid.whole.rank());
        self.edges.iter().find(|edge| edge.from == from && !edge.is_local())
    }

    /// Runs a user's closure, and checks what it gives to the next stage.
    fn run(
        &self,
        task: Task,
        number: usize,
        closure: impl FnOnce() -> Result<Passed<B>, BoxError>,
    ) -> Result<Passed<B>> {
        let whole = &self.grid.whole;
        let what = || {
            let name = task.name();
            let id = task.on(whole.rank());
            format!("{name} (task {id}) of micro-batch {number}")
        };
        guarded(whole.rank(), what, || {
            let output = whole.span(task.name(), format_args!("micro-batch {number}"), closure)?;
            if self.exit(task).is_none() {
                return Ok(None);
            }
            let Activation { shape, data } = output.ok_or("it gave nothing for the next stage")?;
            match shape.iter().try_fold(1, |len: usize, &size| len.checked_mul(size)) {
                Some(len) if len == data.element_count() => Ok(Some(Activation { shape, data })),
                _ => Err(format!("it gave {} elements for {shape:?}", data.element_count()).into()),
            }
        })
    }

    fn step(
        &self,
        tasks: &'static [Task],
        micro_batches: usize,
        mut run: impl FnMut(Task, usize, Passed<B>) -> Result<Passed<B>>,
    ) -> Result<()> {
        self.agree_on(tasks.len() > 1, micro_batches)?;
        // The stage that a forward's input comes from, and its output goes to. For a backward, the
        // two change places.
        let ctx = &self.stages;
        let stage = self.stages.rank();
        let sides = [stage.checked_sub(1), Some(stage + 1).filter(|&next| next < ctx.world_size())];
        let sides_of = |task| match task {
            Task::Forward => sides,
            Task::Backward if tasks.contains(&task) => [sides[1], sides[0]],
            _ => [None; 2],
        };
        let allocate = &*self.allocate;
        let sources = Task::ALL.map(|task| {
            let was_small = &self.was_small[task as usize];
            Some(Source {
                ctx,
                from: sides_of(task)[0]?,
                allocate,
                was_small,
                element: PhantomData,
            })
        });
        let mut outputs = Task::ALL
            .map(|task| Some(Outbound::new(ctx, sides_of(task)[1]?, self.exit(task)?.bound)));

        thread::scope(|scope| {
            let mut work = || {
                let open = |source| Inbound::new(scope, source, micro_batches);
                let inputs = sources.iter().map(|source| source.as_ref().map(open).transpose());
                let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
                for (task, number) in Schedule::new(&self.edges, tasks, micro_batches) {
                    let input = &mut inputs[task as usize];
                    let output = &mut outputs[task as usize];
                    // Another copy of the model may have failed, which no link here would tell.
                    self.grid.whole.check("the step")?;
                    output.iter_mut().try_for_each(Outbound::make_room)?;
                    let result = run(task, number, input.as_mut().map(Inbound::take).transpose()?)?;
                    if let (Some(output), Some(result)) = (output, result) {
                        output.send(result);
                    }
                }
                outputs.iter_mut().flatten().try_for_each(|output| output.wait_down_to(0))?;
                self.grid.whole.barrier()
            };
            // The scope waits for the fetching threads, which only this ends.
            work().map_err(|error| self.fail(error))
        })
    }

    fn fail(&self, error: Error) -> Error {
        let first = self.grid.fail(error);
        self.stages.abort(&first.to_string());
        first
    }

    fn agree_on(&self, is_training: bool, micro_batches: usize) -> Result<()> {
        let whole = &self.grid.whole;
        let count = micro_batches as u64;
        let own = [count, !count, is_training.into(), (!is_training).into()];
        let mut greatest = own;
        whole.all_reduce(&mut greatest, ReduceOp::Max).map_err(|error| self.fail(error))?;
        if greatest != own {
            let kind = if is_training { "training" } else { "evaluation" };
            agree(whole, "steps", &[format!("{kind} on {micro_batches} micro-batches")])?;
        }
        match micro_batches {
            0 => Err(Error::invalid("there are 0 micro-batches: expected at least 1")),
            _ => Ok(()),
        }
    }
}

impl<T, B> fmt::Debug for Pipeline<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pipeline").field(self.grid).finish()
    }
}
