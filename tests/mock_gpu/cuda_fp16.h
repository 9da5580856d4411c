// As much of CUDA C++ as the kernels need, for a host compiler.
#pragma once

#include <atomic>
#include <cmath>
#include <cstring>

#define __device__
#define __global__
#define __grid_constant__

struct Dimension {
    unsigned x;
};
inline Dimension gridDim, blockDim, blockIdx, threadIdx;

// A kernel that would sleep gives the device back to the other streams.
struct Sleeping {};
inline void __nanosleep(unsigned) { throw Sleeping(); }
inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }

inline float __uint_as_float(unsigned bits) {
    float value;
    return memcpy(&value, &bits, sizeof value), value;
}

inline unsigned __float_as_uint(float value) {
    unsigned bits;
    return memcpy(&bits, &value, sizeof bits), bits;
}

struct __half {
    unsigned short bits;
};

inline float __half2float(__half half) {
    const unsigned exponent = half.bits >> 10 & 31, fraction = half.bits & 1023;
    const float normal = __uint_as_float((exponent < 31 ? exponent + 112 : 255) << 23 | fraction << 13);
    const float magnitude = exponent ? normal : fraction * 0x1p-24f;
    return half.bits >> 15 ? -magnitude : magnitude;
}

inline __half __float2half_rn(float value) {
    const unsigned sign = std::signbit(value) ? 0x8000 : 0;
    const float magnitude = fabsf(value);
    if (!(magnitude < 65520)) return {(unsigned short)(value != value ? 0x7fff : sign | 0x7c00)};
    // Between 0.5 and 1, floats are as far apart as subnormal halves, so this sum does the rounding.
    if (magnitude < 0x1p-14f) return {(unsigned short)(sign | (__float_as_uint(magnitude + 0.5f) & 2047))};
    // Ties go to even, and a fraction that rounds up carries into the exponent.
    const unsigned bits = __float_as_uint(magnitude) - (112u << 23);
    return {(unsigned short)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13)};
}
