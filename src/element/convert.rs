//! Conversions between `f32` and the two half-precision types, over bytes.

use super::{DType, isa::Isa, loops::zip};
use bytemuck::{Pod, bytes_of, bytes_of_mut};
use half::f16;

/// `wide[i] = halves[i] × factor`.
pub(super) fn widen(isa: Isa, half: DType, wide: &mut [u8], halves: &[u8], factor: f32) {
    match half {
        DType::F16 => by_eights(
            isa,
            wide,
            halves,
            #[inline(always)]
            |eight: [f16; 8]| isa.widen_f16(eight).map(|x| x * factor),
        ),
        _ => zip(isa, wide, halves, |_, bits: u16| f32::from_bits(u32::from(bits) << 16) * factor),
    }
}

/// `halves[i] = wide[i]`, rounded to the nearest, ties to even.
pub(super) fn narrow(isa: Isa, half: DType, halves: &mut [u8], wide: &[u8]) {
    match half {
        DType::F16 => by_eights(
            isa,
            halves,
            wide,
            #[inline(always)]
            |eight| isa.narrow_f16(eight),
        ),
        _ => zip(isa, halves, wide, |_, value| bf16_bits(value)),
    }
}

#[inline(always)]
fn bf16_bits(value: f32) -> u16 {
    const QUIET: u32 = 1 << 22;
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if value.is_nan() { bits | QUIET } else { rounded }) >> 16) as u16
}

/// Converts eight values at a time, and the last few with padding.
#[inline(always)]
fn by_eights<T: Pod, S: Pod>(isa: Isa, target: &mut [u8], source: &[u8], convert: impl Fn(S) -> T) {
    let eights = source.len() / size_of::<S>();
    let (target, target_tail) = target.split_at_mut(eights * size_of::<T>());
    let (source, source_tail) = source.split_at(eights * size_of::<S>());
    zip(
        isa,
        target,
        source,
        #[inline(always)]
        |_, eight| convert(eight),
    );
    if !source_tail.is_empty() {
        let mut padded = S::zeroed();
        bytes_of_mut(&mut padded)[..source_tail.len()].copy_from_slice(source_tail);
        target_tail.copy_from_slice(&bytes_of(&convert(padded))[..target_tail.len()]);
    }
}
