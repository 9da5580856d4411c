// Reduces awkward values in every type and operation, and prints a hash of each result. Two jobs that
// print the same have got the same bits. It also checks that all of its own ranks have.
#include "check.h"

// This is large enough for every wire format, and leaves the vector loops a tail.
enum { COUNT = 70001, MOST_RANKS = 16 };

static const struct {
    tierce_type code;
    size_t size;
    // The lowest bit of a float's exponent, or 0 for an integer.
    int exponent;
} TYPES[] = {
    {TIERCE_F16, 2, 10}, {TIERCE_BF16, 2, 7}, {TIERCE_F32, 4, 23}, {TIERCE_F64, 8, 52},
    {TIERCE_I8, 1, 0},   {TIERCE_U8, 1, 0},   {TIERCE_I16, 2, 0},  {TIERCE_I32, 4, 0},
    {TIERCE_U32, 4, 0},  {TIERCE_I64, 8, 0},  {TIERCE_U64, 8, 0},
};

static uint64_t state;

static uint64_t draw(void) {
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return state;
}

// The first elements are any bits, and the next have the highest or the lowest exponent, which gives
// infinities, NaNs and subnormals. The rest are near 1, so that their sums round.
static uint64_t element(size_t position, size_t size, int exponent) {
    uint64_t bits = draw();
    if (exponent == 0 || position < COUNT / 4) return bits;
    uint64_t sign = 1ull << (8 * size - 1);
    uint64_t fraction = (1ull << exponent) - 1;
    uint64_t highest = (sign - 1) & ~fraction;
    if (position < COUNT / 2) {
        uint64_t choice = draw();
        return (bits & (choice & 1 ? sign : sign | fraction)) | (choice % 6 < 2 ? highest : 0);
    }
    return (bits & (sign | fraction | 3ull << exponent)) | sign >> 1;
}

static uint64_t hash(const unsigned char *bytes, size_t count) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) total = (total ^ bytes[i]) * 0x100000001b3ull + (total >> 40) + 1;
    return total;
}

int main(void) {
    static uint64_t buffer[COUNT];
    tierce_context *ctx;
    OK(tierce_from_env(&ctx));
    int ranks = tierce_world_size(ctx);
    CHECK(ranks <= MOST_RANKS);
    state = 0x9e3779b97f4a7c15ull * (uint64_t)(tierce_rank(ctx) + 1);
    for (size_t k = 0; k < sizeof TYPES / sizeof *TYPES; k++) {
        size_t size = TYPES[k].size;
        for (tierce_op op = TIERCE_SUM; op <= TIERCE_BIT_XOR; op++) {
            if (TYPES[k].exponent ? op > TIERCE_AVG : op == TIERCE_AVG) continue;
            for (size_t i = 0; i < COUNT; i++) {
                uint64_t bits = element(i, size, TYPES[k].exponent);
                memcpy((char *)buffer + i * size, &bits, size);
            }
            OK(tierce_all_reduce(ctx, buffer, buffer, COUNT, TYPES[k].code, op, NULL));
            uint64_t own = hash((unsigned char *)buffer, COUNT * size);
            uint64_t all[MOST_RANKS];
            OK(tierce_all_gather(ctx, &own, all, 1, TIERCE_U64, NULL));
            int is_shared = 1;
            for (int rank = 0; rank < ranks; rank++) is_shared &= all[rank] == own;
            if (tierce_rank(ctx) == 0) {
                printf("type %d, operation %d: %016llx\n", TYPES[k].code, op, (unsigned long long)own);
                fflush(stdout);
            }
            CHECK(is_shared);
        }
    }
    return tierce_destroy(ctx);
}
