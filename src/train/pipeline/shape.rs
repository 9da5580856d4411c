//! The arithmetic of a grid: pure functions.

use crate::{Error, Result};
use std::fmt;

/// As many as a job can have.
const MAX_RANKS: usize = 1 << 14;

/// One of the three ways in which a grid splits the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Axis {
    /// Copies of the model, each with a share of the batch.
    Data,
    /// Stages, each with some of the layers.
    Pipeline,
    /// Shards, each with a part of every layer of its stage.
    Model,
}

pub(super) const AXES: [Axis; 3] = [Axis::Data, Axis::Pipeline, Axis::Model];

/// The degrees of a grid. The rank at `(d, p, m)` is `(d × pipeline + p) × model + m`, so the shards
/// of a layer are neighbours, and share a node where they can.
///
/// # Errors
/// Nothing wraps around: a rank or a coordinate outside the grid is an error, as is a grid with no
/// ranks or more than 16,384.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GridShape([usize; 3]);

impl GridShape {
    /// With these degrees.
    pub fn new(data: usize, pipeline: usize, model: usize) -> Self {
        Self([data, pipeline, model])
    }

    /// The number of ranks along an axis.
    pub fn degree(self, axis: Axis) -> usize {
        self.0[axis as usize]
    }

    /// The product of the degrees.
    pub fn size(self) -> usize {
        self.0.into_iter().fold(1, usize::saturating_mul)
    }

    pub(super) fn check(self, rank: usize) -> Result<()> {
        let problem = match self.size() {
            size @ 1..=MAX_RANKS if rank < size => return Ok(()),
            size @ 1..=MAX_RANKS => format!("no rank {rank}: expected 0 to {}", size - 1),
            size => format!("{size} ranks: expected 1 to {MAX_RANKS}"),
        };
        Err(Error::invalid(format!("a grid of {self} has {problem}")))
    }

    fn stride(self, axis: Axis) -> usize {
        self.0[axis as usize + 1..].iter().product()
    }

    /// A rank's place along an axis.
    pub fn coordinate(self, rank: usize, axis: Axis) -> Result<usize> {
        self.check(rank).map(|()| rank / self.stride(axis) % self.degree(axis))
    }

    /// The rank at these coordinates.
    pub fn rank_at(self, data: usize, pipeline: usize, model: usize) -> Result<usize> {
        self.check(0)?;
        let place = [data, pipeline, model];
        if place.iter().zip(self.0).any(|(&coordinate, degree)| coordinate >= degree) {
            return Err(Error::invalid(format!("a grid of {self} has no place {place:?}")));
        }
        Ok((data * self.0[1] + pipeline) * self.0[2] + model)
    }

    /// The ranks before and after `rank` along an axis, where it is not at that end.
    pub fn neighbours(self, rank: usize, axis: Axis) -> Result<(Option<usize>, Option<usize>)> {
        let place = self.coordinate(rank, axis)?;
        let stride = self.stride(axis);
        Ok((
            (place > 0).then(|| rank - stride),
            (place + 1 < self.degree(axis)).then(|| rank + stride),
        ))
    }

    /// The ranks that differ from `rank` only along an axis, with itself.
    pub(super) fn line(self, rank: usize, axis: Axis) -> Result<Vec<usize>> {
        let first = rank - self.coordinate(rank, axis)? * self.stride(axis);
        Ok((first..).step_by(self.stride(axis)).take(self.degree(axis)).collect())
    }
}

impl fmt::Display for GridShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [data, pipeline, model] = self.0;
        write!(f, "{data} × {pipeline} × {model} (data × pipeline × model)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coordinates_and_neighbours_do_not_wrap_around() -> Result<()> {
        let shape = GridShape::new(2, 3, 4);
        assert_eq!(AXES.map(|axis| shape.coordinate(18, axis).unwrap()), [1, 1, 2]);
        assert_eq!(shape.rank_at(1, 1, 2)?, 18);
        assert_eq!(shape.line(18, Axis::Pipeline)?, [14, 18, 22]);
        assert_eq!(
            AXES.map(|axis| shape.neighbours(15, axis).unwrap()),
            [(Some(3), None), (None, Some(19)), (Some(14), None)]
        );
        for (outcome, words) in [
            (shape.coordinate(24, Axis::Data), "has no rank 24: expected 0 to 23"),
            (shape.rank_at(0, 3, 0), "has no place [0, 3, 0]"),
            (GridShape::new(2, 0, 2).coordinate(0, Axis::Model), "has 0 ranks"),
            (GridShape::new(usize::MAX, 2, 2).rank_at(9, 1, 1), "expected 1 to 16384"),
        ] {
            assert!(outcome.unwrap_err().to_string().contains(words), "{words}");
        }
        Ok(())
    }
}
