// Moves and converts elements, and meets the host. `src/element/` has the conversions' twins.
//
// No kernel uses shared memory or a barrier, so the tests can run this file on a CPU.
// After a change, run `scripts/generate`.

#include <cuda_fp16.h>

typedef unsigned long long Index;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef __half f16;
typedef float f32;
typedef double f64;
struct bf16 {
    u16 bits;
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

// Each conversion takes one number besides the element.

struct Copy {
    __device__ static void apply(u8& to, u8 from, f32) { to = from; }
};

struct Divide {
    template <class To, class From>
    __device__ static void apply(To& to, From from, f32 divisor) {
        narrow(to, divisor == 1 ? widen(from) : widen(from) / divisor);
    }
};

// A key is an integer that is the greater where its float should win a maximum, or with a negative
// `direction` a minimum. NaN has the greatest of all.
template <class Bits, Bits INFINITE>
struct Keys {
    static constexpr Bits ONES = Bits(~Bits(0)), SIGN = ONES ^ (ONES >> 1);
    static constexpr Bits QUIET_NAN = INFINITE | INFINITE >> 1;

    struct Encode {
        template <class Key>
        __device__ static void apply(Key& key, Bits bits, f32 direction) {
            const Bits ordered = bits ^ (bits & SIGN ? ONES : SIGN);
            key = (bits & ~SIGN) > INFINITE ? ONES : direction < 0 ? Bits(~ordered) : ordered;
        }
    };

    struct Decode {
        template <class Key>
        __device__ static void apply(Bits& bits, Key key, f32 direction) {
            const Bits ordered = Bits(direction < 0 ? ~key : key);
            bits = key == ONES ? QUIET_NAN : ordered ^ (ordered & SIGN ? SIGN : ONES);
        }
    };
};

template <class T, int N>
struct alignas(16) Pack {
    T values[N];
};

// This thread's part of what its block converts.
template <class Conversion, class To, class From>
__device__ void convert(To* to, const From* from, Index count, f32 operand) {
    constexpr int N = 16 / (sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    const Index packs = (Index(to) | Index(from)) % 16 == 0 ? count / N : 0;
    for (Index pack = threadIdx.x; pack < packs; pack += blockDim.x) {
        const Pack<From, N> in = reinterpret_cast<const Pack<From, N>*>(from)[pack];
        Pack<To, N> out;
        for (int i = 0; i < N; ++i) Conversion::apply(out.values[i], in.values[i], operand);
        reinterpret_cast<Pack<To, N>*>(to)[pack] = out;
    }
    for (Index i = packs * N + threadIdx.x; i < count; i += blockDim.x) Conversion::apply(to[i], from[i], operand);
}

// Rows of `len` elements, which lie so many bytes apart on each side.
struct Rows {
    Index to, from, len, to_stride, from_stride;
};

// It travels as an argument, which may take 4 KiB, so a launch needs no copy beforehand.
constexpr int MAX_ENTRIES = 84;
struct Table {
    Index count;
    Rows entries[MAX_ENTRIES];
    // How many elements come before each entry, and then how many there are in all.
    Index starts[MAX_ENTRIES + 1];
};

// A block takes this many elements at a time, so that it seldom has to search.
constexpr Index TILE = 8192;

__device__ inline Index least(Index a, Index b) { return a < b ? a : b; }

// A target may be its own source, if the types are the same.
template <class Conversion, class To, class From>
__device__ void move(const Table& table, f32 operand) {
    const Index total = table.starts[table.count];
    for (Index tile = blockIdx.x * TILE; tile < total; tile += gridDim.x * TILE) {
        const Index tile_end = least(tile + TILE, total);
        Index entry = 0, after = table.count;
        while (after - entry > 1) {
            const Index middle = (entry + after) / 2;
            if (table.starts[middle] <= tile) entry = middle; else after = middle;
        }
        for (Index start = tile; start < tile_end;) {
            const Rows& rows = table.entries[entry];
            const Index row = (start - table.starts[entry]) / rows.len;
            const Index offset = start - table.starts[entry] - row * rows.len;
            const Index count = least(rows.len - offset, tile_end - start);
            To* to = reinterpret_cast<To*>(rows.to + row * rows.to_stride);
            const From* from = reinterpret_cast<const From*>(rows.from + row * rows.from_stride);
            convert<Conversion>(to + offset, from + offset, count, operand);
            start += count;
            entry += start == table.starts[entry + 1];
        }
    }
}

#define MOVE(name, From, To, ...)                                                      \
    extern "C" __global__ void name(const __grid_constant__ Table table, f32 operand) { \
        move<__VA_ARGS__, To, From>(table, operand);                                   \
    }
#define DIVIDE(From, To) MOVE(divide_##From##_##To, From, To, Divide)
#define KEYS(Float, Bits, Key, infinite)                                  \
    MOVE(key_##Float##_##Key, Bits, Key, Keys<Bits, infinite>::Encode)    \
    MOVE(key_##Key##_##Float, Key, Bits, Keys<Bits, infinite>::Decode)

MOVE(copy_u8_u8, u8, u8, Copy)
DIVIDE(f16, f32) DIVIDE(f32, f16) KEYS(f16, u16, u32, 0x7c00)
DIVIDE(bf16, f32) DIVIDE(f32, bf16) KEYS(bf16, u16, u32, 0x7f80)
DIVIDE(f32, f32) KEYS(f32, u32, u32, 0x7f800000)
DIVIDE(f64, f64) KEYS(f64, u64, u64, 0x7ff0000000000000)

// The wire format `int8`: each block of a row is a scale, and then a byte for each value.
constexpr Index BLOCK = 64, BLOCK_WORDS = 1 + BLOCK / 4;
constexpr f32 STEPS = 126;
constexpr u32 MAGNITUDE = 0x7fffffff, INFINITE_F32 = 0x7f800000, NAN_CODE = 0x80;

// Calls `visit(to, from, len, word)` for this thread's words of the encoded rows. Neighbouring threads
// take neighbouring words, which PCIe then carries together.
template <class Visit>
__device__ void for_each_word(const Table& table, Visit visit) {
    for (Index entry = 0; entry < table.count; ++entry) {
        const Rows& rows = table.entries[entry];
        const Index row_words = (rows.len + BLOCK - 1) / BLOCK + (rows.len + 3) / 4;
        const Index words = (table.starts[entry + 1] - table.starts[entry]) / rows.len * row_words;
        for (Index i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x) {
            const Index row = i / row_words;
            visit(rows.to + row * rows.to_stride, rows.from + row * rows.from_stride, rows.len, i % row_words);
        }
    }
}

__device__ inline f32 scale_of(const f32* block, Index len) {
    u32 largest = 0;
    for (Index i = 0; i < len; ++i) {
        const u32 magnitude = __float_as_uint(block[i]) & MAGNITUDE;
        if (magnitude < INFINITE_F32 && magnitude > largest) largest = magnitude;
    }
    return __uint_as_float(__float_as_uint(__uint_as_float(largest) / STEPS) & ~0xffu);
}

__device__ inline u32 code_of(f32 x, f32 scale) {
    // Adding this rounds a small number to a whole one, and leaves that in the lowest bits.
    constexpr f32 ROUNDER = 3 << 22, LARGEST = 0x1.fffffep127f;
    const f32 limit = (__float_as_uint(x) & MAGNITUDE) < INFINITE_F32 ? STEPS : STEPS + 1;
    const f32 steps = fminf(fabsf(x) / (scale > 0 ? scale : LARGEST), limit);
    return x != x ? NAN_CODE : __float_as_uint(copysignf(steps, x) + ROUNDER) & 0xff;
}

// A row's last word may reach up to three bytes past its end.
extern "C" __global__ void int8_f32_u8(const __grid_constant__ Table table, f32) {
    for_each_word(table, [](Index to, Index from, Index len, Index word) {
        const Index start = word / BLOCK_WORDS * BLOCK, place = word % BLOCK_WORDS;
        const f32* block = reinterpret_cast<const f32*>(from) + start;
        const Index count = least(BLOCK, len - start);
        const f32 scale = scale_of(block, count);
        u32 bits = place == 0 ? __float_as_uint(scale) : 0;
        for (Index i = 4 * place - 4; place > 0 && i < least(4 * place, count); ++i) {
            bits |= code_of(block[i], scale) << 8 * (i % 4);
        }
        reinterpret_cast<u32*>(to)[word] = bits;
    });
}

extern "C" __global__ void int8_u8_f32(const __grid_constant__ Table table, f32) {
    for_each_word(table, [](Index to, Index from, Index len, Index word) {
        const Index start = word / BLOCK_WORDS * BLOCK, place = word % BLOCK_WORDS;
        const u32* words = reinterpret_cast<const u32*>(from);
        const f32 scale = __uint_as_float(words[word - place]);
        const u32 codes = words[word];
        for (Index i = 4 * place - 4; place > 0 && i < least(4 * place, len - start); ++i) {
            const u32 code = codes >> 8 * (i % 4) & 0xff;
            const f32 steps = static_cast<signed char>(code);
            const f32 x = steps * (fabsf(steps) > STEPS ? __uint_as_float(INFINITE_F32) : scale);
            reinterpret_cast<f32*>(to)[start + i] = code == NAN_CODE ? __uint_as_float(0x7fc00000) : x;
        }
    });
}

// Two counters in pinned memory, each on a cache line of its own. The device writes the first, and
// the host the second.
struct Counters {
    alignas(64) volatile u64 reached;
    alignas(64) volatile u64 released;
};

// One thread adds `signals` to the first counter, and waits until the second is at least `needed`.
// The host aborts the wait by releasing more than any kernel needs.
extern "C" __global__ void meet(Counters* counters, u64 signals, u64 needed) {
    __threadfence_system();
    if (signals > 0) counters->reached = counters->reached + signals;
    __threadfence_system();
    while (counters->released < needed) __nanosleep(200);
    __threadfence_system();
}

// Signals once, and a second time if the host's answer is seen within so many microseconds.
extern "C" __global__ void probe(Counters* counters, u64 patience) {
    counters->reached = 1;
    __threadfence_system();
    for (u64 waited = 0; waited < patience && counters->released == 0; ++waited) __nanosleep(1000);
    if (counters->released > 0) counters->reached = 2;
}
