use super::{convert, isa::Isa, *};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

/// Around the widths of the vectors, their unrolled loops, and the blocks.
const LENGTHS: [usize; 12] = [0, 1, 7, 8, 9, 63, 64, 65, 255, 511, 513, 2500];

fn fold(reducer: Reducer, parts: &[Vec<u8>], place: usize) -> Vec<u8> {
    // One byte of padding leaves the operand unaligned.
    let mut own = [&[0], &parts[place][..]].concat();
    reducer.fold(&mut own[1..], place, parts.len(), |i| &parts[i]);
    own.split_off(1)
}

fn reduce<T: Element + Pod>(op: ReduceOp, values: &[T]) -> T {
    let parts: Vec<_> = values.iter().map(|x| bytemuck::bytes_of(x).to_vec()).collect();
    let reducer = Reducer::new(T::DTYPE, op, values.len()).unwrap();
    bytemuck::pod_read_unaligned(&fold(reducer, &parts, 0))
}

#[test]
fn every_vector_loop_gives_the_plain_loops_bits_whoever_owns_the_piece() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (dtype, op) in DType::ALL.into_iter().flat_map(|t| ReduceOp::ALL.map(|op| (t, op))) {
        for (len, ranks) in LENGTHS.into_iter().flat_map(|len| [(len, 2), (len, 5)]) {
            let Some(mut reducer) = Reducer::new(dtype, op, ranks) else { continue };
            // These bytes make zeros of both signs, infinities, NaNs and subnormals.
            let mut byte =
                || [0, 0, 0x80, 0x7f, 0xff, 0x7c, rng.u8(..), rng.u8(..)][rng.usize(..8)];
            let parts: Vec<Vec<u8>> =
                (0..ranks).map(|_| (0..len * dtype.size()).map(|_| byte()).collect()).collect();
            reducer.isa = Isa::PLAIN;
            let expected = fold(reducer, &parts, 0);
            for (isa, place) in Isa::available().into_iter().flat_map(|i| [(i, 1), (i, ranks - 1)])
            {
                reducer.isa = isa;
                assert!(fold(reducer, &parts, place) == expected, "{dtype} {op:?} {len} {isa:?}");
            }
        }
    }
}

#[test]
fn conversions_round_as_the_half_crate_does() {
    // Every `bf16`, with the bits that it drops on and around the ties of both types.
    let low = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
    let wide: Vec<f32> =
        (0..=0xffff).flat_map(|high| low.map(|low| f32::from_bits(high << 16 | low))).collect();
    for isa in Isa::available() {
        let mut bits = vec![0u16; wide.len()];
        convert::narrow(isa, DType::F16, cast_slice_mut(&mut bits), cast_slice(&wide));
        assert!(bits.iter().zip(&wide).all(|(&b, &x)| b == f16::from_f32(x).to_bits()));
        convert::narrow(isa, DType::Bf16, cast_slice_mut(&mut bits), cast_slice(&wide));
        assert!(bits.iter().zip(&wide).all(|(&b, &x)| b == bf16::from_f32(x).to_bits()));
    }
}

#[test]
fn halves_are_summed_in_f32() {
    let values = [2048.0, 1.0, 1.0, 1.0, 1.0].map(f16::from_f32);
    assert_eq!(reduce(ReduceOp::Sum, &values).to_f32(), 2052.0);
    let values = [256.0, 1.0, 1.0].map(bf16::from_f32);
    assert_eq!(reduce(ReduceOp::Sum, &values).to_f32(), 258.0);
}

#[test]
fn a_mean_of_halves_neither_overflows_nor_vanishes() {
    for ranks in 2..9 {
        for x in [f16::MAX, f16::MIN_POSITIVE_SUBNORMAL] {
            assert_eq!(reduce(ReduceOp::Avg, &vec![x; ranks]), x);
        }
        for x in [bf16::MAX, bf16::MIN_POSITIVE_SUBNORMAL] {
            assert_eq!(reduce(ReduceOp::Avg, &vec![x; ranks]), x);
        }
    }
}

#[test]
fn min_and_max_pass_a_nan_on_and_order_the_zeros() {
    for op in [ReduceOp::Min, ReduceOp::Max] {
        assert!(reduce(op, &[f32::NAN, 1.0]).is_nan() && reduce(op, &[1.0, f64::NAN]).is_nan());
    }
    for zeros in [[0.0f32, -0.0], [-0.0, 0.0]] {
        assert!(reduce(ReduceOp::Min, &zeros).is_sign_negative());
        assert!(reduce(ReduceOp::Max, &zeros).is_sign_positive());
    }
}

#[test]
fn stray_bytes_never_make_an_invalid_bool() {
    let mut values = [false; 3];
    Bytes::new(&mut values).0.copy_from_slice(&[0, 1, 0xfe]);
    assert_eq!(cast_slice::<_, u8>(&values), [0, 1, 1]);
}

#[test]
fn the_copying_loop_is_right_at_any_length_and_alignment() {
    let mut rng = fastrand::Rng::with_seed(4);
    let source: Vec<u8> = (0..1000).map(|_| rng.u8(1..)).collect();
    for isa in Isa::available() {
        for _ in 0..2000 {
            let [from, to, len] = [rng.usize(..130), rng.usize(..130), rng.usize(..800)];
            let mut target = vec![0; 1000];
            super::copy::copy_in_loop(isa, &mut target[to..][..len], &source[from..][..len]);
            assert_eq!(
                target,
                [&vec![0; to], &source[from..][..len], &vec![0; 1000 - to - len]].concat()
            );
        }
    }
}
