//! Averages gradients in buckets, behind the backward pass.

use super::agreement::agree;
use crate::{BufferMut, Element, Error, HeterParallelContext, Pending, ReduceOp, Result};
use std::{collections::HashSet, fmt, marker::PhantomData, ops::Range, sync::Arc};

/// Large enough to fill a link, and small enough that the first starts early in a backward pass.
const BUCKET_BYTES: usize = 25 << 20;

/// The gradients of a data-parallel trainer, in host or device buffers `B`.
///
/// Parameters are numbered in the order in which they are registered, and fill buckets from the last
/// one down, as a backward pass reaches them. A full bucket is averaged at once, in the background.
/// Buckets start in the same order on all ranks, whatever the order of the gradients.
///
/// ```
/// # let ctx = tierce::HeterParallelContext::from_env()?;
/// let mut weights = vec![vec![0.5f32; 100], vec![0.0; 10]];
/// let gradients = [("weight", vec![0.0f32; 100]), ("bias", vec![0.0; 10])];
/// let mut buckets = tierce::GradientBuckets::new(&ctx, gradients)?;
/// buckets.broadcast(&mut weights)?;
///
/// for parameter in [1, 0] {
///     buckets.gradient_mut(parameter)?.iter_mut().for_each(|g| *g += 1.0);
///     buckets.mark_ready(parameter)?;
/// }
/// for (weights, mean) in weights.iter_mut().zip(buckets.finish()?) {
///     let Some(mean) = mean else { continue };
///     weights.iter_mut().zip(mean).for_each(|(w, g)| *w -= 0.1 * g);
/// }
/// # Ok::<(), tierce::Error>(())
/// ```
pub struct GradientBuckets<T, B> {
    /// A context of its own, so that the trainer's other calls cannot come between buckets.
    ctx: Arc<HeterParallelContext>,
    parameters: Vec<Parameter<B>>,
    /// The parameters of each, in the order of starting.
    buckets: Vec<Range<usize>>,
    started: Vec<Pending<Vec<B>>>,
    element: PhantomData<T>,
}

struct Parameter<B> {
    name: String,
    /// Away while its bucket is being averaged.
    gradient: Option<B>,
    /// In this step.
    is_used: bool,
    is_ready: bool,
}

impl<T: Element, B: BufferMut<T> + Send + 'static> GradientBuckets<T, B> {
    /// Registers a name and a gradient's buffer for each parameter. Every rank of `ctx` calls this.
    ///
    /// # Errors
    /// If a name comes twice, or the ranks' names or lengths differ.
    pub fn new(
        ctx: &HeterParallelContext,
        gradients: impl IntoIterator<Item = (impl Into<String>, B)>,
    ) -> Result<Self> {
        Self::with_bucket_bytes(ctx, gradients, BUCKET_BYTES)
    }

    /// As [`new`](Self::new), for a model whose buckets should close at another size than 25 MiB.
    pub fn with_bucket_bytes(
        ctx: &HeterParallelContext,
        gradients: impl IntoIterator<Item = (impl Into<String>, B)>,
        bucket_bytes: usize,
    ) -> Result<Self> {
        let gradients: Vec<(String, B)> =
            gradients.into_iter().map(|(name, buffer)| (name.into(), buffer)).collect();
        let ctx = ctx.group(&(0..ctx.world_size()).collect::<Vec<_>>())?;
        let describe = |(name, buffer): &(String, B)| {
            format!("{name:?} of {} × {}", buffer.element_count(), std::any::type_name::<T>())
        };
        let entries = [format!("buckets of {bucket_bytes} bytes")]
            .into_iter()
            .chain(gradients.iter().map(describe));
        agree(&ctx, "parameters", &entries.collect::<Vec<_>>())?;
        let mut names = HashSet::new();
        if let Some((name, _)) = gradients.iter().find(|(name, _)| !names.insert(name)) {
            return Err(Error::invalid(format!("parameter {name:?} is registered twice")));
        }

        let mut buckets = Vec::new();
        let mut end = gradients.len();
        let mut bytes = 0;
        for (first, (_, buffer)) in gradients.iter().enumerate().rev() {
            bytes += buffer.element_count() * size_of::<T>();
            if bytes >= bucket_bytes || first == 0 {
                buckets.push(first..end);
                (end, bytes) = (first, 0);
            }
        }
        let parameter = |(name, buffer)| Parameter {
            name,
            gradient: Some(buffer),
            is_used: false,
            is_ready: false,
        };
        let parameters = gradients.into_iter().map(parameter).collect();
        Ok(Self {
            ctx: Arc::new(ctx),
            parameters,
            buckets,
            started: Vec::new(),
            element: PhantomData,
        })
    }

    /// The buckets' own group of all ranks. Call `abort` or `set_timeout` on this to reach them.
    pub fn context(&self) -> &Arc<HeterParallelContext> {
        &self.ctx
    }

    /// Gives every rank the `weights` of rank 0, as training must begin. Call it between steps.
    ///
    /// # Errors
    /// Those of [`HeterParallelContext::broadcast`].
    pub fn broadcast<W: Element>(&self, weights: &mut [impl BufferMut<W>]) -> Result<()> {
        weights.iter_mut().try_for_each(|weights| self.ctx.broadcast(weights, 0))
    }

    /// The buffer to add a parameter's gradient to. A step's first call finds zeros in it. To
    /// accumulate over several backward passes, mark it only in the last.
    ///
    /// # Errors
    /// If there is no such parameter, or it has been marked in this step.
    pub fn gradient_mut(&mut self, parameter: usize) -> Result<&mut B> {
        let Parameter { gradient, is_used, .. } = self.unmarked(parameter)?;
        let gradient = gradient.as_mut().expect("only marked gradients are away");
        if !std::mem::replace(is_used, true) {
            gradient.fill_zeros()?;
        }
        Ok(gradient)
    }

    /// Says that a gradient is complete. One that was not touched in this step counts as unused.
    ///
    /// # Errors
    /// If there is no such parameter, or it has been marked in this step. Nothing changes then.
    pub fn mark_ready(&mut self, parameter: usize) -> Result<()> {
        let parameter = self.unmarked(parameter)?;
        if let Some(gradient) = parameter.gradient.as_mut().filter(|_| !parameter.is_used) {
            gradient.fill_zeros()?;
        }
        parameter.is_ready = true;
        while let Some(bucket) = self.buckets.get(self.started.len()) {
            let parameters = &mut self.parameters[bucket.clone()];
            if !parameters.iter().all(|parameter| parameter.is_ready) {
                break;
            }
            let gradients = parameters.iter_mut().filter_map(|parameter| parameter.gradient.take());
            self.started.push(self.ctx.start_average(gradients.collect()));
        }
        Ok(())
    }

    /// Ends the step: marks what is left, waits, and gives each parameter's mean gradient. A rank
    /// that did not use a parameter counts as zeros, and one that no rank used has `None`.
    ///
    /// # Errors
    /// Those of [`HeterParallelContext::average`].
    pub fn finish(&mut self) -> Result<Vec<Option<&B>>> {
        for parameter in 0..self.parameters.len() {
            if !self.parameters[parameter].is_ready {
                self.mark_ready(parameter)?;
            }
        }
        let mut used: Vec<bool> =
            self.parameters.iter().map(|parameter| parameter.is_used).collect();
        let mut outcome = self.ctx.all_reduce(&mut used, ReduceOp::Max);
        for (bucket, pending) in self.buckets.iter().zip(self.started.drain(..)) {
            let gradients = pending.wait().unwrap_or_else(|failed| {
                outcome = Err(failed.error);
                failed.buffers
            });
            for (parameter, gradient) in self.parameters[bucket.clone()].iter_mut().zip(gradients) {
                (parameter.gradient, parameter.is_used, parameter.is_ready) =
                    (Some(gradient), false, false);
            }
        }
        let means =
            self.parameters.iter().zip(used).map(|(p, used)| p.gradient.as_ref().filter(|_| used));
        outcome.map(|()| means.collect())
    }

    fn unmarked(&mut self, parameter: usize) -> Result<&mut Parameter<B>> {
        let count = self.parameters.len();
        match self.parameters.get_mut(parameter) {
            None => Err(Error::invalid(format!(
                "there is no parameter {parameter}: {count} are registered"
            ))),
            Some(Parameter { name, is_ready: true, .. }) => Err(Error::invalid(format!(
                "the gradient of {name:?} has been marked ready already: expected `finish` first"
            ))),
            Some(parameter) => Ok(parameter),
        }
    }
}

impl<T, B> fmt::Debug for GradientBuckets<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GradientBuckets")
            .field("buckets", &self.buckets)
            .field("started", &self.started.len())
            .finish()
    }
}
