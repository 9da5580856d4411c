//! The element types and the operations. They are plain integers, since C may pass any value.

use crate::status::{Outcome, refused};
use std::ffi::c_int;
use tierce::{ReduceOp, Reduction, binding::DType};

/// The type of a buffer's elements. A `TIERCE_BOOL` is one byte.
pub type tierce_type = c_int;
pub const TIERCE_F16: tierce_type = 1;
pub const TIERCE_BF16: tierce_type = 2;
pub const TIERCE_F32: tierce_type = 3;
pub const TIERCE_F64: tierce_type = 4;
pub const TIERCE_I8: tierce_type = 5;
pub const TIERCE_U8: tierce_type = 6;
pub const TIERCE_I16: tierce_type = 7;
pub const TIERCE_I32: tierce_type = 8;
pub const TIERCE_U32: tierce_type = 9;
pub const TIERCE_I64: tierce_type = 10;
pub const TIERCE_U64: tierce_type = 11;
pub const TIERCE_BOOL: tierce_type = 12;

/// How the ranks' values are combined. `TIERCE_AVG` is for floats, and the bitwise operations are for the
/// other types. No operation has the number of a type, so passing one for the other is an error.
pub type tierce_op = c_int;
pub const TIERCE_SUM: tierce_op = 101;
pub const TIERCE_PROD: tierce_op = 102;
pub const TIERCE_MIN: tierce_op = 103;
pub const TIERCE_MAX: tierce_op = 104;
pub const TIERCE_AVG: tierce_op = 105;
pub const TIERCE_BIT_AND: tierce_op = 106;
pub const TIERCE_BIT_OR: tierce_op = 107;
pub const TIERCE_BIT_XOR: tierce_op = 108;

/// These are in the order of their numbers.
const TYPES: [(tierce_type, DType); 12] = [
    (TIERCE_F16, DType::F16),
    (TIERCE_BF16, DType::Bf16),
    (TIERCE_F32, DType::F32),
    (TIERCE_F64, DType::F64),
    (TIERCE_I8, DType::I8),
    (TIERCE_U8, DType::U8),
    (TIERCE_I16, DType::I16),
    (TIERCE_I32, DType::I32),
    (TIERCE_U32, DType::U32),
    (TIERCE_I64, DType::I64),
    (TIERCE_U64, DType::U64),
    (TIERCE_BOOL, DType::Bool),
];

#[inline]
pub(crate) fn element_type(code: tierce_type) -> Outcome<DType> {
    match TYPES.get(code.wrapping_sub(TIERCE_F16) as usize) {
        Some(&(_, dtype)) => Ok(dtype),
        None => refused(format_args!("the unknown type {code}: expected one such as TIERCE_F32")),
    }
}

pub(crate) fn code_of(dtype: DType) -> tierce_type {
    TYPES.iter().find(|known| known.1 == dtype).map_or(0, |known| known.0)
}

#[inline]
pub(crate) fn reduction(code: tierce_op) -> Outcome<Reduction> {
    let op = match code {
        TIERCE_SUM => ReduceOp::Sum,
        TIERCE_PROD => ReduceOp::Prod,
        TIERCE_MIN => ReduceOp::Min,
        TIERCE_MAX => ReduceOp::Max,
        TIERCE_AVG => ReduceOp::Avg,
        TIERCE_BIT_AND => ReduceOp::BitAnd,
        TIERCE_BIT_OR => ReduceOp::BitOr,
        TIERCE_BIT_XOR => ReduceOp::BitXor,
        _ => {
            return refused(format_args!(
                "the unknown operation {code}: expected one such as TIERCE_SUM"
            ));
        }
    };
    Ok(op.into())
}
