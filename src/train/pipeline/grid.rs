//! A job's ranks as a grid, with a context along each axis.

use super::{Axis, GridShape, shape::AXES};
use crate::{Error, HeterParallelContext, Result, train::agreement::agree};

/// This rank's place in a grid of data × pipeline × model degrees.
///
/// ```
/// use tierce::{Axis, Grid, GridShape, ReduceOp};
///
/// # let ctx = tierce::HeterParallelContext::from_env()?;
/// let grid = Grid::new(&ctx, GridShape::new(ctx.world_size(), 1, 1))?;
/// let stage = grid.coordinate(Axis::Pipeline);
/// grid.along(Axis::Data).all_reduce(&mut [0.5f32], ReduceOp::Avg)?;
/// # Ok::<(), tierce::Error>(())
/// ```
#[derive(Debug)]
pub struct Grid {
    shape: GridShape,
    /// Of all ranks. Its failure is the first cause of any other's.
    pub(super) whole: HeterParallelContext,
    axes: Vec<HeterParallelContext>,
}

impl Grid {
    /// Every rank of `ctx` calls this.
    ///
    /// # Errors
    /// If the ranks' degrees differ, or do not multiply to the number of ranks.
    pub fn new(ctx: &HeterParallelContext, shape: GridShape) -> Result<Self> {
        let whole = ctx.group(&(0..ctx.world_size()).collect::<Vec<_>>())?;
        agree(&whole, "grids", &[shape.to_string()])?;
        let size = shape.size();
        let ranks = ctx.world_size();
        if size != ranks {
            return Err(Error::invalid(format!(
                "a grid of {shape} has {size} ranks, but the job has {ranks}"
            )));
        }
        let axes = AXES.iter().map(|&axis| whole.group(&shape.line(whole.rank(), axis)?));
        Ok(Self { shape, axes: axes.collect::<Result<_>>()?, whole })
    }

    /// The degrees.
    pub fn shape(&self) -> GridShape {
        self.shape
    }

    /// This rank's place along an axis.
    pub fn coordinate(&self, axis: Axis) -> usize {
        self.along(axis).rank()
    }

    /// The ranks before and after this one along an axis, as the whole grid numbers them.
    pub fn neighbours(&self, axis: Axis) -> (Option<usize>, Option<usize>) {
        self.shape.neighbours(self.whole.rank(), axis).unwrap_or_default()
    }

    /// The ranks that differ from this one only along an axis. Its ranks are their coordinates.
    pub fn along(&self, axis: Axis) -> &HeterParallelContext {
        &self.axes[axis as usize]
    }

    /// Fails the grid on every rank, and gives the first cause, which may be another rank's. Those
    /// that wait along an axis hear from their neighbours, which call this in their turn.
    pub(super) fn fail(&self, own: Error) -> Error {
        self.whole.abort(&own.to_string());
        let first = self.whole.check("the step").err().unwrap_or_else(|| own.clone());
        self.axes.iter().for_each(|axis| axis.abort(&first.to_string()));
        if first.ranks() == [self.whole.rank()] { first.with_cause_of(&own) } else { first }
    }
}
