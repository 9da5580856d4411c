//! Encodes and decodes the wire formats. They keep no state, and a decoded value survives another
//! trip unchanged.

use super::{
    DType,
    convert::{narrow, widen},
    isa::Isa,
    wire::{Wire, Wires},
};
use bytemuck::{bytes_of, bytes_of_mut, pod_read_unaligned};
use half::{bf16, f16};

const BLOCK: usize = 64;
const BLOCK_BYTES: usize = BLOCK * size_of::<f32>();
const SCALE_BYTES: usize = size_of::<f32>();
/// The largest finite code. One more is infinity, and the one code left over is NaN.
const STEPS: f32 = 126.0;
const NAN_CODE: i8 = i8::MIN;

/// So many halves are widened at a time.
const HALVES: usize = 8 * BLOCK;

/// A wire format, for one type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Encoding {
    Exact,
    Bf16,
    Int8(DType),
}

/// Between the nodes of a site, and between sites.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Encodings {
    pub inside: Encoding,
    pub between: Encoding,
}

impl Encodings {
    pub(crate) const EXACT: Self = Self { inside: Encoding::Exact, between: Encoding::Exact };

    pub(crate) fn new(wires: Wires, dtype: DType) -> Self {
        Self {
            inside: Encoding::new(wires.inside, dtype),
            between: Encoding::new(wires.between, dtype),
        }
    }
}

impl Encoding {
    pub(crate) fn new(wire: Wire, dtype: DType) -> Self {
        match wire {
            Wire::Exact => Self::Exact,
            Wire::Bf16 => Self::Bf16,
            Wire::Int8 | Wire::Int8All => Self::Int8(dtype),
        }
    }

    pub(crate) fn encoded_len(self, bytes: usize) -> usize {
        match self {
            Self::Exact => bytes,
            Self::Bf16 => bytes / 2,
            Self::Int8(dtype) => {
                let values = bytes / dtype.size();
                values + values.div_ceil(BLOCK) * SCALE_BYTES
            }
        }
    }

    pub(crate) fn encode(self, frame: &mut [u8], values: &[u8]) {
        let isa = Isa::best();
        match self {
            Self::Exact => frame.copy_from_slice(values),
            Self::Bf16 => narrow(isa, DType::Bf16, frame, values),
            Self::Int8(DType::F32) => isa.run(
                #[inline(always)]
                || quantize(frame, values, Grid::for_f32),
            ),
            Self::Int8(half) => {
                let mut wide = [0; 4 * HALVES];
                let frames = frame.chunks_mut(self.encoded_len(2 * HALVES));
                for (frame, values) in frames.zip(values.chunks(2 * HALVES)) {
                    let wide = &mut wide[..2 * values.len()];
                    widen(isa, half, wide, values, 1.0);
                    isa.run(
                        #[inline(always)]
                        || quantize(frame, wide, |largest| Grid::for_half(half, largest)),
                    );
                }
            }
        }
    }

    pub(crate) fn decode(self, values: &mut [u8], frame: &[u8]) {
        let isa = Isa::best();
        match self {
            Self::Exact => values.copy_from_slice(frame),
            Self::Bf16 => widen(isa, DType::Bf16, values, frame, 1.0),
            Self::Int8(DType::F32) => isa.run(
                #[inline(always)]
                || dequantize(values, frame),
            ),
            Self::Int8(half) => {
                let mut wide = [0; 4 * HALVES];
                let frames = frame.chunks(self.encoded_len(2 * HALVES));
                for (frame, values) in frames.zip(values.chunks_mut(2 * HALVES)) {
                    let wide = &mut wide[..2 * values.len()];
                    Self::Int8(DType::F32).decode(wide, frame);
                    narrow(isa, half, values, wide);
                }
            }
        }
    }
}

/// The values that a block's codes stand for: the multiples of `scale`, up to `steps` of it.
struct Grid {
    scale: f32,
    steps: f32,
}

impl Grid {
    /// With 16 significant bits, a code times the scale is exact, and yields the same scale again.
    #[inline(always)]
    fn for_f32(largest: f32) -> Self {
        Self { scale: f32::from_bits((largest / STEPS).to_bits() & !0xff), steps: STEPS }
    }

    /// A half has few bits to spare, so only a power of two keeps a code times the scale exact.
    #[inline(always)]
    fn for_half(half: DType, largest: f32) -> Self {
        const MANTISSA: u32 = (1 << 23) - 1;
        let (least, most) = match half {
            DType::F16 => (f16::MIN_POSITIVE_SUBNORMAL.to_f32_const(), f16::MAX.to_f32_const()),
            _ => (f32::MIN_POSITIVE, bf16::MAX.to_f32_const()),
        };
        let scale = f32::from_bits(((largest / STEPS).to_bits() + MANTISSA) & !MANTISSA).max(least);
        Self { scale, steps: (most / scale).floor().min(STEPS) }
    }
}

#[inline(always)]
fn quantize(frame: &mut [u8], values: &[u8], grid: impl Fn(f32) -> Grid) {
    /// Adding this rounds a small number to a whole one, and leaves that in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    for (frame, values) in frame.chunks_mut(SCALE_BYTES + BLOCK).zip(values.chunks(BLOCK_BYTES)) {
        let mut block = [0f32; BLOCK];
        let mut codes = [0i8; BLOCK];
        bytes_of_mut(&mut block)[..values.len()].copy_from_slice(values);
        let magnitude = |x: &f32| if x.is_finite() { x.abs().to_bits() } else { 0 };
        let largest = f32::from_bits(block.iter().map(magnitude).fold(0, u32::max));
        let Grid { scale, steps } = grid(largest);
        let divisor = if scale > 0.0 { scale } else { f32::MAX };
        for (code, x) in codes.iter_mut().zip(block) {
            let limit = if x.is_finite() { steps } else { STEPS + 1.0 };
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
    use crate::Element;
    use bytemuck::{cast_slice, cast_slice_mut};

    fn round_trip<T: Element + bytemuck::Pod>(wire: Wire, values: &[T]) -> Vec<T> {
        let wire = Encoding::new(wire, T::DTYPE);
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

    fn check_halves<T: Element + bytemuck::Pod + Into<f32>>(rng: &mut fastrand::Rng) {
        let top = rng.u16(..=0x7fff);
        let value =
            |rng: &mut fastrand::Rng| top.saturating_sub(rng.u16(..4000)) | rng.u16(..2) << 15;
        let bits: Vec<u16> = (0..rng.usize(..700)).map(|_| value(rng)).collect();
        let values: &[T] = cast_slice(&bits);
        let once = round_trip(Wire::Int8All, values);
        assert_eq!(
            cast_slice::<_, u16>(&once),
            cast_slice::<_, u16>(&round_trip(Wire::Int8All, &once))
        );
        for (values, once) in values.chunks(BLOCK).zip(once.chunks(BLOCK)) {
            let sizes = values.iter().map(|&x| x.into().abs());
            let limit = sizes.filter(|x| x.is_finite()).fold(0.0, f32::max) / 63.0 + 1e-38;
            for (x, y) in values.iter().zip(once).map(|(&x, &y)| (x.into(), y.into())) {
                assert!(
                    x == y || x.is_nan() && y.is_nan() || (x - y).abs() <= limit,
                    "{x} became {y}"
                );
            }
        }
    }

    #[test]
    fn a_decoded_half_is_near_the_original_and_survives_another_trip() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..3000 {
            check_halves::<f16>(&mut rng);
            check_halves::<bf16>(&mut rng);
        }
    }
}
