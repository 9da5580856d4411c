//! Inputs that depend on rank and position, and their plain serial reduction.

use tierce::{Element, ReduceOp, ReduceOp::*, bf16, f16};

pub const OPS: [ReduceOp; 8] = [Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor];
/// Inputs repeat after this many elements. It is prime, so a misplaced chunk shows.
const PERIOD: usize = 509;

/// Runs a generic function for each element type.
#[macro_export]
macro_rules! for_each_type {
    ($check:ident $arguments:tt) => {
        $crate::for_each_type!($check $arguments
            tierce::f16, tierce::bf16, f32, f64, i8, u8, i16, i32, u32, i64, u64, bool)
    };
    ($check:ident $arguments:tt $($type:ty),+) => {{ $($check::<$type> $arguments?;)+ }};
}

pub trait Sample: Element + PartialEq {
    fn from_random(bits: u64) -> Self;

    /// `None` if the type lacks the operation.
    fn reduce(op: ReduceOp, values: impl Iterator<Item = Self>) -> Option<Self>;

    /// As near as a mean that was rounded at each node must come.
    fn is_near(self, other: Self) -> bool {
        self == other
    }
}

macro_rules! floats {
    ($($type:ty: $from:expr, $epsilon:expr);*) => {$(
        /// Sums and products of a few of these are exact in any order.
        impl Sample for $type {
            fn from_random(bits: u64) -> Self {
                $from([-4.0, -2.0, -1.0, -0.5, 0.5, 1.0, 2.0][(bits % 7) as usize])
            }

            fn reduce(op: ReduceOp, values: impl Iterator<Item = Self>) -> Option<Self> {
                let values: Vec<f64> = values.map(f64::from).collect();
                Some($from(match op {
                    Sum => values.iter().sum(),
                    Prod => values.iter().product(),
                    Min => values.into_iter().reduce(f64::min)?,
                    Max => values.into_iter().reduce(f64::max)?,
                    Avg => values.iter().sum::<f64>() / values.len() as f64,
                    _ => return None,
                }))
            }

            fn is_near(self, other: Self) -> bool {
                (f64::from(self) - f64::from(other)).abs() <= 8.0 * f64::from($epsilon)
            }
        }
    )*};
}

floats! {
    f16: f16::from_f64, f16::EPSILON;
    bf16: bf16::from_f64, bf16::EPSILON;
    f32: |x: f64| x as f32, f32::EPSILON;
    f64: |x: f64| x, f64::EPSILON
}

macro_rules! integers {
    ($($type:ty: $from:expr, $add:expr, $multiply:expr);*) => {$(
        impl Sample for $type {
            fn from_random(bits: u64) -> Self {
                $from(bits)
            }

            fn reduce(op: ReduceOp, values: impl Iterator<Item = Self>) -> Option<Self> {
                values.reduce(match op {
                    Sum => $add,
                    Prod => $multiply,
                    Min => Ord::min,
                    Max => Ord::max,
                    BitAnd => |a, b| a & b,
                    BitOr => |a, b| a | b,
                    BitXor => |a, b| a ^ b,
                    _ => return None,
                })
            }
        }
    )*};
    ($($type:ident),*) => {
        integers!($($type: |bits| bits as $type, $type::wrapping_add, $type::wrapping_mul);*);
    };
}

integers!(i8, u8, i16, i32, u32, i64, u64);
integers!(bool: |bits| bits % 2 == 1, |a, b| a | b, |a, b| a & b);

fn value<T: Sample>(rank: usize, position: usize) -> T {
    T::from_random(fastrand::Rng::with_seed((rank * PERIOD + position) as u64).u64(..))
}

fn repeated<T: Copy>(period: Vec<T>, len: usize) -> Vec<T> {
    let mut values = period.repeat(len.div_ceil(PERIOD));
    values.truncate(len);
    values
}

pub fn input<T: Sample>(rank: usize, len: usize) -> Vec<T> {
    repeated((0..PERIOD.min(len)).map(|position| value(rank, position)).collect(), len)
}

/// Of the inputs of `ranks` ranks. `None` if the type lacks the operation.
pub fn reduced<T: Sample>(op: ReduceOp, ranks: usize, len: usize) -> Option<Vec<T>> {
    let at = |position| T::reduce(op, (0..ranks).map(|rank| value(rank, position)));
    let period = (0..PERIOD.min(len.max(1))).map(at).collect::<Option<_>>()?;
    Some(repeated(period, len))
}

#[track_caller]
pub fn assert_reduced<T: Sample>(found: &[T], expected: &[T], op: ReduceOp) {
    assert_eq!(found.len(), expected.len());
    let differs = |(&a, &b): (&T, &T)| a != b && !(op == Avg && a.is_near(b));
    if let Some(at) = found.iter().zip(expected).position(differs) {
        let name = std::any::type_name::<T>();
        let len = found.len();
        panic!("{op:?} of {len} × {name} has {:?} at {at}: expected {:?}", found[at], expected[at]);
    }
}

/// An allreduce that takes every stage, checked.
pub fn check_sum(ctx: &tierce::HeterParallelContext) -> tierce::Result<()> {
    for len in [3, 100_003] {
        let mut data = input::<i32>(ctx.rank(), len);
        ctx.all_reduce(&mut data, Sum)?;
        assert_reduced(&data, &reduced(Sum, ctx.world_size(), len).unwrap(), Sum);
    }
    Ok(())
}
