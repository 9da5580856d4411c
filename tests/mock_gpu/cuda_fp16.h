// As much of CUDA C++ as the kernels need, for a host compiler.
#pragma once

#include <cmath>
#include <cstring>

#define __device__
#define __global__
#define __grid_constant__

struct Dimension {
    unsigned x;
};
inline Dimension gridDim, blockDim, blockIdx, threadIdx;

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
    const int exponent = half.bits >> 10 & 31, fraction = half.bits & 1023;
    const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    const float magnitude = exponent < 31 ? finite : fraction ? NAN : INFINITY;
    return half.bits >> 15 ? -magnitude : magnitude;
}

inline __half __float2half_rn(float value) {
    const unsigned sign = std::signbit(value) ? 0x8000 : 0;
    const float magnitude = fabsf(value);
    if (!(magnitude < 65520)) return {(unsigned short)(value != value ? 0x7fff : sign | 0x7c00)};
    // A fraction that rounds up to 2048 carries into the exponent.
    const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
    const unsigned steps = nearbyintf(ldexpf(magnitude, 10 - exponent));
    return {(unsigned short)(sign | (((exponent + 14) << 10) + steps))};
}
