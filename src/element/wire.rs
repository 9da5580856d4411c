//! The formats in which `f32` travels between nodes. They keep no state, and encoding a decoded
//! value again changes nothing.

use super::{
    DType, ReduceOp,
    convert::{narrow, widen},
    isa::Isa,
};
use bytemuck::{bytes_of, bytes_of_mut, pod_read_unaligned};
use std::fmt;

/// How sums and means of 64 KiB or more of `f32` travel between nodes.
///
/// Whatever the format, every rank gets the same bits, and NaN and infinity get through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Wire {
    /// As they are.
    #[default]
    Exact,
    /// Rounded to `bf16`: half the bytes.
    Bf16,
    /// Rounded to eight bits, with a scale for each 64 values: just over a quarter of the bytes.
    Int8,
}

/// An operation, with or without a wire format of its own. Every [`ReduceOp`] converts to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    pub(crate) op: ReduceOp,
    pub(crate) wire: Option<Wire>,
}

impl From<ReduceOp> for Reduction {
    #[inline]
    fn from(op: ReduceOp) -> Self {
        Self { op, wire: None }
    }
}

impl ReduceOp {
    /// This operation in a wire format that overrides the context's, for one call.
    pub fn over(self, wire: Wire) -> Reduction {
        Reduction { op: self, wire: Some(wire) }
    }
}

const BLOCK: usize = 64;
const BLOCK_BYTES: usize = BLOCK * size_of::<f32>();
const SCALE_BYTES: usize = size_of::<f32>();
/// The largest finite code. One more is infinity, and the one code left over is NaN.
const STEPS: f32 = 126.0;
const NAN_CODE: i8 = i8::MIN;

impl Wire {
    /// Indexed by discriminant.
    pub(crate) const ALL: [Self; 3] = [Self::Exact, Self::Bf16, Self::Int8];
    /// Smaller buffers hold losses and counts, and stay exact.
    pub(crate) const MIN_BYTES: usize = 64 << 10;

    pub(crate) fn encoded_len(self, bytes: usize) -> usize {
        match self {
            Self::Exact => bytes,
            Self::Bf16 => bytes / 2,
            Self::Int8 => bytes / size_of::<f32>() + bytes.div_ceil(BLOCK_BYTES) * SCALE_BYTES,
        }
    }

    pub(crate) fn encode(self, frame: &mut [u8], values: &[u8]) {
        let isa = Isa::best();
        match self {
            Self::Exact => frame.copy_from_slice(values),
            Self::Bf16 => narrow(isa, DType::Bf16, frame, values),
            Self::Int8 => isa.run(
                #[inline(always)]
                || quantize(frame, values),
            ),
        }
    }

    pub(crate) fn decode(self, values: &mut [u8], frame: &[u8]) {
        let isa = Isa::best();
        match self {
            Self::Exact => values.copy_from_slice(frame),
            Self::Bf16 => widen(isa, DType::Bf16, values, frame, 1.0),
            Self::Int8 => isa.run(
                #[inline(always)]
                || dequantize(values, frame),
            ),
        }
    }
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["exact", "bf16", "int8"][*self as usize])
    }
}

#[inline(always)]
fn quantize(frame: &mut [u8], values: &[u8]) {
    /// Adding this rounds a small number to a whole one, and leaves that in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    for (frame, values) in frame.chunks_mut(SCALE_BYTES + BLOCK).zip(values.chunks(BLOCK_BYTES)) {
        let mut block = [0f32; BLOCK];
        let mut codes = [0i8; BLOCK];
        bytes_of_mut(&mut block)[..values.len()].copy_from_slice(values);
        let magnitude = |x: &f32| if x.is_finite() { x.abs().to_bits() } else { 0 };
        let largest = f32::from_bits(block.iter().map(magnitude).fold(0, u32::max));
        // With 16 significant bits, a code times the scale is exact, and yields the same scale again.
        let scale = f32::from_bits((largest / STEPS).to_bits() & !0xff);
        let divisor = if scale > 0.0 { scale } else { f32::MAX };
        for (code, x) in codes.iter_mut().zip(block) {
            let limit = if x.is_finite() { STEPS } else { STEPS + 1.0 };
            let rounded = ((x.abs() / divisor).min(limit).copysign(x) + ROUNDER).to_bits() as i8;
            *code = if x.is_nan() { NAN_CODE } else { rounded };
        }
        let (head, tail) = frame.split_at_mut(SCALE_BYTES);
        head.copy_from_slice(bytes_of(&scale));
        tail.copy_from_slice(&bytes_of(&codes)[..tail.len()]);
    }
}

#[inline(always)]
fn dequantize(values: &mut [u8], frame: &[u8]) {
    for (frame, values) in frame.chunks(SCALE_BYTES + BLOCK).zip(values.chunks_mut(BLOCK_BYTES)) {
        let (scale, codes) = frame.split_at(SCALE_BYTES);
        let scale: f32 = pod_read_unaligned(scale);
        for (value, &code) in values.as_chunks_mut().0.iter_mut().zip(codes) {
            let steps = f32::from(code as i8);
            let x = steps * if steps.abs() > STEPS { f32::INFINITY } else { scale };
            *value = if code as i8 == NAN_CODE { f32::NAN } else { x }.to_le_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bytemuck::{cast_slice, cast_slice_mut};

    fn round_trip(wire: Wire, values: &[f32]) -> Vec<f32> {
        let mut frame = vec![0; wire.encoded_len(size_of_val(values))];
        let mut back = values.to_vec();
        wire.encode(&mut frame, cast_slice(values));
        wire.decode(cast_slice_mut(&mut back), &frame);
        back
    }

    #[test]
    fn a_decoded_value_is_near_the_original_and_survives_another_trip() {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..20_000 {
            let size = f32::from_bits(rng.u32(..0x7e00_0000));
            let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0];
            let values: Vec<_> = (0..rng.usize(..150))
                .map(|_| special.get(rng.usize(..100)).map_or((rng.f32() - 0.5) * size, |&x| x))
                .collect();
            for wire in [Wire::Bf16, Wire::Int8] {
                let once = round_trip(wire, &values);
                assert_eq!(
                    cast_slice::<_, u32>(&once),
                    cast_slice::<_, u32>(&round_trip(wire, &once))
                );
                let near = |(x, y): (&f32, &f32)| {
                    x == y || x.is_nan() && y.is_nan() || (x - y).abs() <= size / 490.0 + 1e-38
                };
                assert!(values.iter().zip(&once).all(near), "{wire}: {values:?} {once:?}");
            }
        }
    }
}
