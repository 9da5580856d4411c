//! The five optimizers, with PaddlePaddle's rules.

use multiversion::multiversion;

/// How servers turn a gradient `g` into an update, at rate `r` and step `t`. All state starts at 0.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Optimizer {
    /// A parameter falls by `r g`.
    Sgd,
    /// With `m = μ m + g`, it falls by `r m`.
    Momentum {
        /// `μ`, such as 0.9.
        momentum: f32,
        /// Fall by `r (g + μ m)` instead.
        nesterov: bool,
    },
    /// With `v = v + g²`, it falls by `r g / (√v + ε)`.
    Adagrad {
        /// `ε`, such as 1e-6.
        epsilon: f32,
    },
    /// With `m = β₁ m + (1 − β₁) g` and `v = β₂ v + (1 − β₂) g²`, it falls by
    /// `r (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)`.
    Adam {
        /// `β₁` and `β₂`, such as 0.9 and 0.999.
        betas: (f32, f32),
        /// `ε`, such as 1e-8.
        epsilon: f32,
    },
    /// With `m` as for Adam and `u = max(|g|, β₂ u + ε)`, it falls by `r m / ((1 − β₁ᵗ) u)`.
    Adamax {
        /// `β₁` and `β₂`, such as 0.9 and 0.999.
        betas: (f32, f32),
        /// `ε`, such as 1e-8.
        epsilon: f32,
    },
}

impl Optimizer {
    /// Its name and those of its states, as checkpoints have them.
    pub(super) fn names(&self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Sgd => ("sgd", &[]),
            Self::Momentum { .. } => ("momentum", &["velocity"]),
            Self::Adagrad { .. } => ("adagrad", &["squares"]),
            Self::Adam { .. } => ("adam", &["moment1", "moment2"]),
            Self::Adamax { .. } => ("adamax", &["moment", "norm"]),
        }
    }

    pub(super) fn is_valid(&self) -> bool {
        let is_decay = |x| (0.0..1.0).contains(&x);
        let is_small = |x: f32| x > 0.0 && x.is_finite();
        match *self {
            Self::Sgd => true,
            Self::Momentum { momentum, .. } => is_decay(momentum),
            Self::Adagrad { epsilon } => is_small(epsilon),
            Self::Adam { betas, epsilon } | Self::Adamax { betas, epsilon } => {
                is_decay(betas.0) && is_decay(betas.1) && is_small(epsilon)
            }
        }
    }

    /// The update of a parameter's `step`, counted from 1.
    pub(super) fn at(self, rate: f32, step: u64) -> Update {
        let corrections = match self {
            Self::Adam { betas, .. } | Self::Adamax { betas, .. } => {
                [betas.0, betas.1].map(|beta| (1.0 - f64::from(beta).powf(step as f64)) as f32)
            }
            _ => [1.0; 2],
        };
        Update { optimizer: self, rate, corrections }
    }
}

pub(super) struct Update {
    optimizer: Optimizer,
    rate: f32,
    /// `1 − βᵗ`
    corrections: [f32; 2],
}

/// States that the optimizer lacks are empty. Every instruction set gives the same bits, since Rust
/// never fuses a multiplication with an addition.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(super) fn apply(
    update: &Update,
    values: &mut [f32],
    states: [&mut [f32]; 2],
    gradient: &[f32],
) {
    let &Update { optimizer, rate, corrections: [c1, c2] } = update;
    let [first, second] = states;
    let each = values.iter_mut().zip(gradient);
    match optimizer {
        Optimizer::Sgd => each.for_each(|(value, g)| *value -= rate * g),
        Optimizer::Momentum { momentum, nesterov } => {
            for ((value, g), m) in each.zip(first) {
                *m = momentum * *m + g;
                *value -= rate * if nesterov { g + momentum * *m } else { *m };
            }
        }
        Optimizer::Adagrad { epsilon } => {
            for ((value, g), v) in each.zip(first) {
                *v += g * g;
                *value -= rate * g / (v.sqrt() + epsilon);
            }
        }
        Optimizer::Adam { betas: (b1, b2), epsilon } => {
            // The corrections are taken out of the loop, which leaves one division in it.
            let rate = rate * c2.sqrt() / c1;
            let epsilon = epsilon * c2.sqrt();
            for (((value, g), m), v) in each.zip(first).zip(second) {
                *m = b1 * *m + (1.0 - b1) * g;
                *v = b2 * *v + (1.0 - b2) * g * g;
                *value -= rate * *m / (v.sqrt() + epsilon);
            }
        }
        Optimizer::Adamax { betas: (b1, b2), epsilon } => {
            for (((value, g), m), u) in each.zip(first).zip(second) {
                *m = b1 * *m + (1.0 - b1) * g;
                *u = g.abs().max(b2 * *u + epsilon);
                *value -= rate / c1 * *m / *u;
            }
        }
    }
}
