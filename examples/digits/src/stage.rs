//! One rank's part of the model in a grid. Activations have a column for each row of data, so the
//! shards' outputs join end to end.

use crate::{
    data::Rows,
    model::{Model, WIDTHS, accuracy, values},
};
use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use std::ops::Range;
use tierce::{Activation, Axis, Grid, ReduceOp};

const LAYERS: usize = WIDTHS.len() - 1;

type Passed = Option<Activation<Vec<f32>>>;

pub struct Stage<'a> {
    grid: &'a Grid,
    layers: Range<usize>,
    /// This shard of each of those layers.
    model: Model,
    gradients: Vec<Vec<f32>>,
}

impl AsMut<[Vec<f32>]> for Stage<'_> {
    fn as_mut(&mut self) -> &mut [Vec<f32>] {
        &mut self.gradients
    }
}

fn part(len: usize, part: usize, parts: usize) -> Range<usize> {
    len * part / parts..len * (part + 1) / parts
}

/// The part of `len` things that falls to this rank along an axis.
fn share(grid: &Grid, axis: Axis, len: usize) -> Range<usize> {
    part(len, grid.coordinate(axis), grid.shape().degree(axis))
}

/// The parameters of which this rank has a part, and the elements of that part.
fn places(grid: &Grid) -> impl Iterator<Item = (usize, Range<usize>)> {
    share(grid, Axis::Pipeline, LAYERS).flat_map(|layer| {
        let own = share(grid, Axis::Model, WIDTHS[layer + 1]);
        let width = WIDTHS[layer];
        [(2 * layer, own.start * width..own.end * width), (2 * layer + 1, own)]
    })
}

fn matrix(values: &[f32], rows: usize, columns: usize) -> Result<Tensor> {
    Ok(Tensor::from_slice(values, (rows, columns), &Device::Cpu)?)
}

fn received(Activation { shape, data, .. }: Activation<Vec<f32>>) -> Result<Tensor> {
    Ok(Tensor::from_vec(data, shape, &Device::Cpu)?)
}

fn passed(tensor: &Tensor) -> Result<Passed> {
    Ok(Some(Activation::new(tensor.dims(), values(tensor)?)))
}

impl<'a> Stage<'a> {
    pub fn new(grid: &'a Grid, whole: &Model) -> Self {
        let own = places(grid).map(|(parameter, range)| whole.weights[parameter][range].to_vec());
        let model = Model::new(own.collect());
        let layers = share(grid, Axis::Pipeline, LAYERS);
        Self { grid, layers, gradients: model.velocities.clone(), model }
    }

    /// This shard's outputs of a layer, the place of its parameters, and its weight and bias.
    fn shard(&self, layer: usize) -> Result<(Range<usize>, usize, [Tensor; 2])> {
        let own = share(self.grid, Axis::Model, WIDTHS[layer + 1]);
        let place = 2 * (layer - self.layers.start);
        let weight = matrix(&self.model.weights[place], own.len(), WIDTHS[layer])?;
        let bias = matrix(&self.model.weights[place + 1], own.len(), 1)?;
        Ok((own, place, [weight, bias]))
    }

    /// Also gives each layer's input, and the last one's output.
    pub fn forward(&self, rows: &Rows, input: Passed) -> Result<(Passed, Vec<Tensor>)> {
        let shards = self.grid.along(Axis::Model);
        let count = rows.count();
        let mut x = input.map_or_else(|| Ok(rows.images.t()?.contiguous()?), received)?;
        let mut kept = vec![x.clone()];
        for layer in self.layers.clone() {
            let (_, _, [weight, bias]) = self.shard(layer)?;
            let width = WIDTHS[layer + 1];
            let own = values(&weight.matmul(&x)?.broadcast_add(&bias)?)?;
            let each = (0..shards.world_size()).map(|i| part(width, i, shards.world_size()));
            let counts: Vec<_> = each.map(|outputs| outputs.len() * count).collect();
            let mut whole = vec![0.0; width * count];
            shards.all_gather_varying(&own, &mut whole, &counts)?;
            x = matrix(&whole, width, count)?;
            x = if layer + 1 < LAYERS { x.tanh()? } else { x };
            kept.push(x.clone());
        }
        Ok((passed(&x)?, kept))
    }

    /// The last stage starts from the cross-entropy of `rows` times `weight`, and adds that to `loss`.
    pub fn backward(
        &mut self,
        mut kept: Vec<Tensor>,
        above: Passed,
        (rows, weight, loss): (&Rows, f64, &mut f32),
    ) -> Result<Passed> {
        let mut output = kept.pop().context("nothing was kept")?;
        if rows.count() == 0 {
            return passed(kept.first().unwrap_or(&output));
        }
        let mut gradient = match above {
            Some(above) => received(above)?,
            None => {
                let logs = output.broadcast_sub(&output.log_sum_exp(0)?.unsqueeze(0)?)?;
                let digits =
                    Tensor::arange(0, WIDTHS[LAYERS] as u32, &Device::Cpu)?.unsqueeze(1)?;
                let right = digits.broadcast_eq(&rows.labels.t()?)?.to_dtype(DType::F32)?;
                *loss -= ((&logs * &right)?.sum_all()? * weight)?.to_scalar::<f32>()?;
                ((logs.exp()? - right)? * weight)?
            }
        };
        for (layer, input) in self.layers.clone().zip(kept).rev() {
            if layer + 1 < LAYERS {
                gradient = (gradient * (1.0 - output.sqr()?)?)?;
            }
            let (outputs, place, [weights, _]) = self.shard(layer)?;
            let own = gradient.narrow(0, outputs.start, outputs.len())?;
            let found = [own.matmul(&input.t()?)?, own.sum(1)?];
            for (sum, found) in self.gradients[place..].iter_mut().zip(found) {
                sum.iter_mut().zip(values(&found)?).for_each(|(sum, value)| *sum += value);
            }
            let mut below = values(&weights.t()?.matmul(&own)?)?;
            self.grid.along(Axis::Model).all_reduce(&mut below, ReduceOp::Sum)?;
            (gradient, output) = (matrix(&below, WIDTHS[layer], rows.count())?, input);
        }
        passed(&gradient)
    }

    pub fn descend(&mut self, rate: f32) {
        for (parameter, gradient) in self.gradients.iter().enumerate() {
            self.model.descend(parameter, gradient, rate);
        }
    }

    /// In percent, from what `forward` kept. It means something only on the last stage.
    pub fn accuracy(&self, kept: &[Tensor], rows: &Rows) -> Result<f32> {
        accuracy(&kept.last().context("nothing was kept")?.t()?, rows)
    }

    /// The whole model, on every rank.
    pub fn gather(&self) -> Result<Model> {
        let mut whole = Model::random()?.velocities;
        for ((parameter, range), own) in places(self.grid).zip(&self.model.weights) {
            whole[parameter][range].copy_from_slice(own);
        }
        for axis in [Axis::Model, Axis::Pipeline] {
            whole
                .iter_mut()
                .try_for_each(|all| self.grid.along(axis).all_reduce(all, ReduceOp::Sum))?;
        }
        Ok(Model::new(whole))
    }
}
