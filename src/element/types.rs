//! The twelve element types and the eight operations.
#![allow(unsafe_code)]

use half::{bf16, f16};
use std::fmt;

/// How the ranks' values are combined.
///
/// Integers wrap. For `bool`, `Sum` and `Max` are or, and `Prod` and `Min` are and.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least value, or NaN if any is NaN. `-0.0` is less than `0.0`.
    Min,
    /// The greatest value, or NaN if any is NaN. `0.0` is greater than `-0.0`.
    Max,
    /// The mean. Floating-point types only.
    Avg,
    /// Bitwise and. Integers and `bool` only.
    BitAnd,
    /// Bitwise or. Integers and `bool` only.
    BitOr,
    /// Bitwise exclusive or. Integers and `bool` only.
    BitXor,
}

impl ReduceOp {
    /// Indexed by discriminant.
    pub(crate) const ALL: [Self; 8] = {
        use ReduceOp::*;
        [Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor]
    };
}

/// A type that collectives carry: [`f16`](struct@f16), [`bf16`], `f32`, `f64`, `i8`, `u8`, `i16`,
/// `i32`, `u32`, `i64`, `u64` or `bool`. This trait is sealed.
pub trait Element: Typed + Copy + Default + fmt::Debug + Send + Sync + 'static {}

/// Seals [`Element`].
pub trait Typed: bytemuck::NoUninit {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($variant:ident: $type:ident),*) => {
        /// An element type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`.")] $variant),*
        }

        impl DType {
            /// Indexed by discriminant.
            pub(crate) const ALL: [Self; 12] = [$(Self::$variant),*];

            /// The bytes in one element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => stringify!($type)),*
                })
            }
        }

        $(
            impl Element for $type {}

            impl Typed for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

elements! {
    F16: f16, Bf16: bf16, F32: f32, F64: f64, I8: i8, U8: u8,
    I16: i16, I32: i32, U32: u32, I64: i64, U64: u64, Bool: bool
}

impl DType {
    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    pub(crate) fn is_float(self) -> bool {
        self.is_half() || matches!(self, Self::F32 | Self::F64)
    }

    /// The type in which this one is summed.
    pub(crate) fn widened(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }
}

/// Elements lent as bytes, which a peer may fill with anything. It must be dropped, which makes
/// every `bool` 0 or 1 again.
pub struct Bytes<'a>(pub(crate) &'a mut [u8], DType);

impl<'a> Bytes<'a> {
    #[inline]
    pub(crate) fn new<T: Element>(values: &'a mut [T]) -> Self {
        let len = size_of_val(values);
        // SAFETY: elements have no padding, and any bits are a value of each of them but `bool`,
        // which `drop` repairs before the borrow of `values` ends.
        Self(unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), len) }, T::DTYPE)
    }

    /// For memory that Rust never sees as elements.
    pub(crate) fn of(dtype: DType, bytes: &'a mut [u8]) -> Self {
        Self(bytes, dtype)
    }
}

impl Drop for Bytes<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.1 == DType::Bool {
            // A buffer that the call has only read must not be written.
            for byte in self.0.iter_mut().filter(|byte| **byte > 1) {
                *byte = 1;
            }
        }
    }
}
