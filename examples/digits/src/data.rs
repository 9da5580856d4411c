//! The images, and each rank's share of a batch. `data/README.md` has their credit.

use anyhow::Result;
use candle_core::{Device, Tensor};
use std::ops::Range;

pub const PIXELS: usize = 64;
pub const BATCH: usize = 240;
const TRAINING_ROWS: usize = 1440;

pub struct Rows {
    pub images: Tensor,
    pub labels: Tensor,
}

impl Rows {
    pub fn all() -> Result<Self> {
        let text = include_str!("../data/digits.csv");
        let numbers = text.lines().flat_map(|row| row.split(',')).map(str::parse::<f32>);
        let numbers = numbers.collect::<Result<Vec<_>, _>>()?;
        let table = Tensor::from_vec(numbers, ((), PIXELS + 1), &Device::Cpu)?;
        let labels = table.narrow(1, PIXELS, 1)?.to_dtype(candle_core::DType::U32)?;
        Ok(Self { images: (table.narrow(1, 0, PIXELS)? / 16.0)?, labels })
    }

    pub fn count(&self) -> usize {
        self.labels.elem_count()
    }

    fn slice(&self, rows: Range<usize>) -> Result<Self> {
        let cut = |tensor: &Tensor| tensor.narrow(0, rows.start, rows.len());
        Ok(Self { images: cut(&self.images)?, labels: cut(&self.labels)? })
    }

    /// Share `part` of `parts` of a step's batch.
    pub fn share(&self, step: u64, part: usize, parts: usize) -> Result<Self> {
        let first = BATCH * (step as usize % (TRAINING_ROWS / BATCH));
        self.slice(first + BATCH * part / parts..first + BATCH * (part + 1) / parts)
    }

    pub fn test(&self) -> Result<Self> {
        self.slice(TRAINING_ROWS..self.count())
    }
}
