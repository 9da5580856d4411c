//! A parameter's first values. A draw depends only on the seed, the name and the element's place.

use std::{f64::consts::TAU, fmt};

/// How the servers fill a parameter. A draw is the same for any number of them, and two parameters
/// with one seed still differ.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub enum Fill {
    /// This value everywhere.
    Constant(f32),
    /// Uniformly distributed.
    Uniform {
        /// The least value.
        low: f32,
        /// The greatest value.
        high: f32,
        /// Chooses the draw.
        seed: u64,
    },
    /// Normally distributed.
    Normal {
        /// The mean.
        mean: f32,
        /// The standard deviation.
        deviation: f32,
        /// Chooses the draw.
        seed: u64,
    },
    /// The values that the first trainer gives, in row-major order. Other ranks may give none.
    Values(Vec<f32>),
}

/// SplitMix64's finalizer.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// FNV-1a, mixed so that its low bits are as good as the others. It must never change.
pub(super) fn hash(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    mix(text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

impl Fill {
    pub(super) fn is_valid(&self) -> bool {
        match *self {
            Self::Uniform { low, high, .. } => low <= high && low.is_finite() && high.is_finite(),
            Self::Normal { mean, deviation, .. } => {
                deviation >= 0.0 && deviation.is_finite() && mean.is_finite()
            }
            Self::Constant(_) | Self::Values(_) => true,
        }
    }

    /// Draws the elements from `first` on. Given values are sent, not drawn.
    pub(super) fn draw(&self, name: &str, first: usize, values: &mut [f32]) {
        // Two numbers between 0 and 1 for each element.
        let units = |seed| {
            let key = mix(hash(name) ^ seed);
            (first as u64..).map(move |place| {
                let bits = mix(key.wrapping_add(place.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
                [bits as u32, (bits >> 32) as u32]
                    .map(|half| (f64::from(half) + 0.5) / 2f64.powi(32))
            })
        };
        match *self {
            Self::Constant(value) => values.fill(value),
            Self::Uniform { low, high, seed } => {
                let low = f64::from(low);
                let high = f64::from(high);
                for (value, [unit, _]) in values.iter_mut().zip(units(seed)) {
                    *value = (low + (high - low) * unit) as f32;
                }
            }
            Self::Normal { mean, deviation, seed } => {
                for (value, [radius, angle]) in values.iter_mut().zip(units(seed)) {
                    let normal = (-2.0 * radius.ln()).sqrt() * (TAU * angle).cos();
                    *value = mean + deviation * normal as f32;
                }
            }
            Self::Values(_) => {}
        }
    }
}

/// Leaves given values out. Ranks compare this text.
impl fmt::Debug for Fill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(value) => write!(f, "Constant({value})"),
            Self::Uniform { low, high, seed } => write!(f, "Uniform({low} to {high}, seed {seed})"),
            Self::Normal { mean, deviation, seed } => {
                write!(f, "Normal({mean} ± {deviation}, seed {seed})")
            }
            Self::Values(_) => f.write_str("Values(..)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_have_their_moments_and_do_not_depend_on_the_cut() {
        let uniform = Fill::Uniform { low: -1.0, high: 5.0, seed: 7 };
        let normal = Fill::Normal { mean: 2.0, deviation: 3f32.sqrt(), seed: 7 };
        for fill in [uniform, normal] {
            let mut whole = vec![0.0; 100_000];
            let mut part = [0.0; 9];
            let mut other = [0.0; 9];
            fill.draw("w", 0, &mut whole);
            fill.draw("w", 500, &mut part);
            fill.draw("v", 500, &mut other);
            assert!(part == whole[500..509] && part != other);
            let mean_of = |f: fn(f32) -> f32| whole.iter().map(|&x| f(x)).sum::<f32>() / 1e5;
            let mean = mean_of(|x| x);
            let variance = mean_of(|x| (x - 2.0).powi(2));
            assert!((mean - 2.0).abs() < 0.02 && (variance - 3.0).abs() < 0.05, "{fill:?}");
        }
    }
}
