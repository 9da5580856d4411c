// Copies floats while converting and dividing them. `src/element/scale.rs` is the twin for the host.
//
// No kernel uses shared memory or a barrier, so the tests can run this file on a CPU.
// After a change, run `scripts/generate`.

#include <cuda_fp16.h>

typedef unsigned long long Index;
typedef __half f16;
typedef float f32;
typedef double f64;
struct bf16 {
    unsigned short bits;
};

// Each type is widened to the one in which it is divided.
__device__ inline f32 widen(f16 x) { return __half2float(x); }
__device__ inline f32 widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline f32 widen(f32 x) { return x; }
__device__ inline f64 widen(f64 x) { return x; }

// To the nearest, ties to even. Before sm_80 no instruction does it for bf16.
__device__ inline void narrow(f16& to, f32 x) { to = __float2half_rn(x); }
__device__ inline void narrow(bf16& to, f32 x) {
    const unsigned bits = __float_as_uint(x), quiet = 1u << 22;
    to.bits = (x != x ? bits | quiet : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
__device__ inline void narrow(f32& to, f32 x) { to = x; }
__device__ inline void narrow(f64& to, f64 x) { to = x; }

template <class To, class From>
__device__ inline void convert(To& to, From from, f32 divisor) {
    narrow(to, divisor == 1 ? widen(from) : widen(from) / divisor);
}

template <class T, int N>
struct alignas(16) Pack {
    T values[N];
};

// This thread's part of `to[i] = from[i] / divisor`, as number `thread` of `threads`.
template <class To, class From>
__device__ void move(To* to, const From* from, Index count, f32 divisor, Index thread, Index threads) {
    constexpr int N = 16 / (sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    const Index packs = (Index(to) | Index(from)) % 16 == 0 ? count / N : 0;
    for (Index pack = thread; pack < packs; pack += threads) {
        const Pack<From, N> in = reinterpret_cast<const Pack<From, N>*>(from)[pack];
        Pack<To, N> out;
        for (int i = 0; i < N; ++i) convert(out.values[i], in.values[i], divisor);
        reinterpret_cast<Pack<To, N>*>(to)[pack] = out;
    }
    for (Index i = packs * N + thread; i < count; i += threads) convert(to[i], from[i], divisor);
}

// It travels as an argument, which may take 4 KiB, so a launch needs no copy beforehand.
constexpr int MAX_TENSORS = 240;
struct Tensors {
    Index count;
    Index addresses[MAX_TENSORS];
    // Where each starts in the bucket, and then where the last one ends.
    Index starts[MAX_TENSORS + 1];
};

// A block takes this many elements of the bucket at a time, so that it seldom has to search.
constexpr Index TILE = 4096;

// Calls `visit(address, offset in the tensor, offset in the bucket, count)` for this block's parts.
template <class Visit>
__device__ void for_each_part(const Tensors& tensors, Visit visit) {
    const Index total = tensors.starts[tensors.count];
    for (Index tile = blockIdx.x * TILE; tile < total; tile += gridDim.x * TILE) {
        const Index tile_end = tile + TILE < total ? tile + TILE : total;
        Index low = 0, high = tensors.count;
        while (high - low > 1) {
            const Index middle = (low + high) / 2;
            if (tensors.starts[middle] <= tile) low = middle; else high = middle;
        }
        for (Index start = tile; start < tile_end; ++low) {
            const Index end = tensors.starts[low + 1] < tile_end ? tensors.starts[low + 1] : tile_end;
            visit(tensors.addresses[low], start - tensors.starts[low], start, end - start);
            start = end;
        }
    }
}

// `to` may be `from`, if the types are the same.
#define SCALE(From, To)                                                                            \
    extern "C" __global__ void scale_##From##_##To(To* to, const From* from, Index count, f32 divisor) { \
        const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;                         \
        move(to, from, count, divisor, thread, Index(gridDim.x) * blockDim.x);                     \
    }

#define CONCAT_AND_SPLIT(Tensor, Bucket)                                                           \
    extern "C" __global__ void concat_##Tensor##_##Bucket(                                         \
        Bucket* bucket, const __grid_constant__ Tensors tensors, f32 divisor) {                    \
        for_each_part(tensors, [=](Index address, Index offset, Index start, Index count) {        \
            const Tensor* tensor = reinterpret_cast<const Tensor*>(address);                       \
            move(bucket + start, tensor + offset, count, divisor, threadIdx.x, blockDim.x);        \
        });                                                                                        \
    }                                                                                              \
    extern "C" __global__ void split_##Bucket##_##Tensor(                                          \
        const Bucket* bucket, const __grid_constant__ Tensors tensors, f32 divisor) {              \
        for_each_part(tensors, [=](Index address, Index offset, Index start, Index count) {        \
            Tensor* tensor = reinterpret_cast<Tensor*>(address);                                   \
            move(tensor + offset, bucket + start, count, divisor, threadIdx.x, blockDim.x);        \
        });                                                                                        \
    }

SCALE(f16, f32) SCALE(f32, f16) CONCAT_AND_SPLIT(f16, f32)
SCALE(bf16, f32) SCALE(f32, bf16) CONCAT_AND_SPLIT(bf16, f32)
SCALE(f32, f32) CONCAT_AND_SPLIT(f32, f32)
SCALE(f64, f64) CONCAT_AND_SPLIT(f64, f64)
