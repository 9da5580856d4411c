//! Element-wise loops over bytes, written so that the compiler vectorises them.
//!
//! Every operation is commutative to the bit: there is one NaN, and the two zeros are ordered. So
//! two ranks that combine the same pair get the same bits, on any CPU, whichever operand is theirs.

use super::{DType, ReduceOp, isa::Isa};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

/// `target[i] = target[i] ∘ other[i]`.
pub(super) type Combine = fn(Isa, &mut [u8], &[u8]);

/// A value at any address, so that no cast from bytes can fail.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Unaligned<T>(pub T);

/// `target[i] = op(target[i], source[i])`, on the given instruction set.
#[inline(always)]
pub(super) fn zip<T: Pod, S: Pod>(
    isa: Isa,
    target: &mut [u8],
    source: &[u8],
    op: impl Fn(T, S) -> T,
) {
    isa.run(
        #[inline(always)]
        || {
            let target = cast_slice_mut::<_, Unaligned<T>>(target);
            for (t, s) in target.iter_mut().zip(cast_slice::<_, Unaligned<S>>(source)) {
                t.0 = op(t.0, s.0);
            }
        },
    );
}

macro_rules! pairwise {
    ($type:ty, $op:expr) => {
        Some(|isa, target, other| zip::<$type, $type>(isa, target, other, $op))
    };
}

macro_rules! float_loop {
    ($type:ident, $op:expr) => {{
        #[inline(always)]
        fn one_nan(x: $type) -> $type {
            if x.is_nan() { $type::NAN } else { x }
        }

        #[inline(always)]
        fn min(a: $type, b: $type) -> $type {
            let tie = if a == b { $type::from_bits(a.to_bits() | b.to_bits()) } else { $type::NAN };
            let unless_less = if b < a { b } else { tie };
            if a < b { a } else { unless_less }
        }

        match $op {
            ReduceOp::Sum | ReduceOp::Avg => pairwise!($type, |a, b| one_nan(a + b)),
            ReduceOp::Prod => pairwise!($type, |a, b| one_nan(a * b)),
            ReduceOp::Min => pairwise!($type, min),
            ReduceOp::Max => pairwise!($type, |a, b| one_nan(-min(-a, -b))),
            ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => None,
        }
    }};
}

macro_rules! integer_loop {
    ($type:ident, $op:expr) => {
        match $op {
            ReduceOp::Sum => pairwise!($type, $type::wrapping_add),
            ReduceOp::Prod => pairwise!($type, $type::wrapping_mul),
            ReduceOp::Min => pairwise!($type, Ord::min),
            ReduceOp::Max => pairwise!($type, Ord::max),
            op => bit_loop(op),
        }
    };
}

fn bit_loop(op: ReduceOp) -> Option<Combine> {
    match op {
        ReduceOp::BitAnd => pairwise!(u8, |a, b| a & b),
        ReduceOp::BitOr => pairwise!(u8, |a, b| a | b),
        ReduceOp::BitXor => pairwise!(u8, |a, b| a ^ b),
        _ => None,
    }
}

/// The loop for `op`, if the type has that operation. The halves' loops take them widened to `f32`.
pub(super) fn combine(dtype: DType, op: ReduceOp) -> Option<Combine> {
    match dtype {
        DType::F16 | DType::Bf16 | DType::F32 => float_loop!(f32, op),
        DType::F64 => float_loop!(f64, op),
        DType::I8 => integer_loop!(i8, op),
        DType::U8 => integer_loop!(u8, op),
        DType::I16 => integer_loop!(i16, op),
        DType::I32 => integer_loop!(i32, op),
        DType::U32 => integer_loop!(u32, op),
        DType::I64 => integer_loop!(i64, op),
        DType::U64 => integer_loop!(u64, op),
        DType::Bool => bit_loop(match op {
            ReduceOp::Sum | ReduceOp::Max => ReduceOp::BitOr,
            ReduceOp::Prod | ReduceOp::Min => ReduceOp::BitAnd,
            op => op,
        }),
    }
}

macro_rules! divide_loop {
    ($name:ident, $type:ident) => {
        /// `values[i] /= divisor`.
        pub(super) fn $name(isa: Isa, values: &mut [u8], divisor: $type) {
            let values = cast_slice_mut::<_, Unaligned<$type>>(values);
            // Multiplying is faster, and gives the same bits if the divisor is a power of two.
            let exact = divisor.to_bits().trailing_zeros() >= $type::MANTISSA_DIGITS - 1;
            isa.run(
                #[inline(always)]
                || match exact.then(|| divisor.recip()) {
                    Some(factor) => values.iter_mut().for_each(|x| x.0 *= factor),
                    None => values.iter_mut().for_each(|x| x.0 /= divisor),
                },
            );
        }
    };
}

divide_loop!(divide_f32, f32);
divide_loop!(divide_f64, f64);
