//! Divides floats while it copies or converts them: the twin of the kernels in `kernels/`.

use super::{
    DType,
    convert::{narrow, widen},
    isa::Isa,
    loops::{divide_f32, divide_f64},
};

/// `target[i] = source[i] / divisor`. The types are the same, or one is a half and the other `f32`.
pub(crate) fn scale(
    (to, target): (DType, &mut [u8]),
    (from, source): (DType, &[u8]),
    divisor: f32,
) {
    const BLOCK: usize = 512;
    let isa = Isa::best();
    let mut wide = [0; BLOCK * size_of::<f32>()];
    let blocks = target.chunks_mut(BLOCK * to.size()).zip(source.chunks(BLOCK * from.size()));
    for (target, source) in blocks {
        let values = if to.is_half() { &mut wide[..source.len()] } else { &mut *target };
        if from.is_half() {
            widen(isa, from, values, source, 1.0)
        } else {
            values.copy_from_slice(source)
        }
        match from {
            _ if divisor == 1.0 => {}
            DType::F64 => divide_f64(isa, values, divisor.into()),
            _ => divide_f32(isa, values, divisor),
        }
        if to.is_half() {
            narrow(isa, to, target, &wide[..source.len()]);
        }
    }
}
