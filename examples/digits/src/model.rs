//! Four linear layers with tanh between them, and SGD with momentum.

use crate::data::{PIXELS, Rows};
use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor, Var, safetensors};
use std::{collections::HashMap, path::Path};

pub const WIDTHS: [usize; 5] = [PIXELS, 128, 128, 128, 10];
pub const RATE: f32 = 0.1;
pub const MOMENTUM: f32 = 0.9;

/// Each list has every layer's weight and then its bias.
pub struct Model {
    pub weights: Vec<Vec<f32>>,
    pub velocities: Vec<Vec<f32>>,
}

/// The name and shape of each parameter.
pub fn parameters() -> impl Iterator<Item = (String, Vec<usize>)> {
    WIDTHS.windows(2).enumerate().flat_map(|(i, widths)| {
        let weight = (format!("layers.{i}.weight"), vec![widths[1], widths[0]]);
        [weight, (format!("layers.{i}.bias"), vec![widths[1]])]
    })
}

pub fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?)
}

fn logits(parameters: &[Var], images: &Tensor) -> Result<Tensor> {
    parameters.chunks(2).enumerate().try_fold(images.clone(), |x, (i, layer)| {
        let x = if i == 0 { x } else { x.tanh()? };
        Ok(x.matmul(&layer[0].t()?)?.broadcast_add(&layer[1])?)
    })
}

impl Model {
    pub fn new(weights: Vec<Vec<f32>>) -> Self {
        Self {
            velocities: weights.iter().map(|weights| vec![0.0; weights.len()]).collect(),
            weights,
        }
    }

    pub fn random() -> Result<Self> {
        let draw = |(i, (_, shape)): (usize, (_, Vec<usize>))| {
            let bound = (WIDTHS[i / 2] as f32).sqrt().recip();
            values(&Tensor::rand(-bound, bound, shape, &Device::Cpu)?)
        };
        parameters().enumerate().map(draw).collect::<Result<_>>().map(Self::new)
    }

    pub fn load(path: &Path) -> Result<Self> {
        let file = safetensors::load(path, &Device::Cpu)
            .with_context(|| format!("cannot read {path:?}"))?;
        let take = |(name, shape): (String, Vec<usize>)| {
            let tensor = file.get(&name).with_context(|| format!("{path:?} has no {name}"))?;
            ensure!(
                tensor.dims() == shape,
                "{name} in {path:?} is {:?}: expected {shape:?}",
                tensor.dims()
            );
            values(tensor)
        };
        parameters().map(take).collect::<Result<_>>().map(Self::new)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let tensors = self.variables()?.into_iter().map(Var::into_inner);
        let file: HashMap<_, _> = parameters().map(|(name, _)| name).zip(tensors).collect();
        safetensors::save(&file, path).with_context(|| format!("cannot write {path:?}"))
    }

    fn variables(&self) -> Result<Vec<Var>> {
        let each = parameters().zip(&self.weights);
        each.map(|((_, shape), weights)| Ok(Var::from_slice(weights, shape, &Device::Cpu)?))
            .collect()
    }

    /// The sum of the rows' cross-entropies times `weight`, and its gradient for each parameter.
    pub fn backward(&self, rows: &Rows, weight: f64) -> Result<(f32, Vec<Vec<f32>>)> {
        if rows.count() == 0 {
            return Ok((0.0, Self::new(self.weights.clone()).velocities));
        }
        let variables = self.variables()?;
        let logits = logits(&variables, &rows.images)?;
        let right = logits.gather(&rows.labels.contiguous()?, 1)?.squeeze(1)?;
        let loss = ((logits.log_sum_exp(1)? - right)?.sum_all()? * weight)?;
        let gradients = loss.backward()?;
        let of = |variable: &Var| values(gradients.get(variable).context("a parameter is unused")?);
        Ok((loss.to_scalar()?, variables.iter().map(of).collect::<Result<_>>()?))
    }

    pub fn descend(&mut self, parameter: usize, gradient: &[f32], rate: f32) {
        let state = self.weights[parameter].iter_mut().zip(&mut self.velocities[parameter]);
        for ((weight, velocity), gradient) in state.zip(gradient) {
            *velocity = MOMENTUM * *velocity + gradient;
            *weight -= rate * *velocity;
        }
    }

    pub fn accuracy(&self, rows: &Rows) -> Result<f32> {
        accuracy(&logits(&self.variables()?, &rows.images)?, rows)
    }
}

/// In percent.
pub fn accuracy(logits: &Tensor, rows: &Rows) -> Result<f32> {
    let right = logits.argmax_keepdim(D::Minus1)?.eq(&rows.labels)?;
    Ok(100.0 * right.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?)
}
