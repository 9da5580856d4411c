// tierce's calls, for timed.c.
#include <tierce.h>

#include "calls.h"

static tierce_context *ctx;

static void check(tierce_status status) {
    if (status != TIERCE_SUCCESS) fail("a call has failed:", tierce_last_error());
}

void join(void) {
    check(tierce_from_env(&ctx));
    rank = tierce_rank(ctx);
    world = tierce_world_size(ctx);
}

int leave(void) { return tierce_destroy(ctx); }

void barrier(void) { check(tierce_barrier(ctx)); }

void take_maxima(double *values, int count) {
    check(tierce_all_reduce(ctx, values, values, count, TIERCE_F64, TIERCE_MAX, NULL));
}

long sum_over_ranks(long value) {
    check(tierce_all_reduce(ctx, &value, &value, 1, TIERCE_I64, TIERCE_SUM, NULL));
    return value;
}

static tierce_status exchange_skewed(const float *in, float *out, long share) {
    size_t counts[world];
    for (int to = 0; to < world; to++) {
        counts[to] = skewed_start(rank, to + 1, share) - skewed_start(rank, to, share);
    }
    return tierce_all_to_all_varying(ctx, in, out, counts, counts, TIERCE_F32, NULL);
}

static tierce_status reduce_buckets(float *out, long count) {
    long length = count / BUCKET_COUNT;
    check(tierce_batch_begin());
    for (float *part = out; part < out + BUCKET_COUNT * length; part += length) {
        check(tierce_all_reduce(ctx, part, part, length, TIERCE_F32, TIERCE_SUM, NULL));
    }
    return tierce_batch_end();
}

static tierce_status make(Call call, const float *in, float *out, long count, long share) {
    switch (call) {
    case ALL_REDUCE: return tierce_all_reduce(ctx, out, out, count, TIERCE_F32, TIERCE_SUM, NULL);
    case BROADCAST: return tierce_broadcast(ctx, out, out, count, TIERCE_F32, 0, NULL);
    case ALL_GATHER: return tierce_all_gather(ctx, in, out, share, TIERCE_F32, NULL);
    case REDUCE_SCATTER:
        return tierce_reduce_scatter(ctx, in, out, share, TIERCE_F32, TIERCE_SUM, NULL);
    case ALL_TO_ALL: return tierce_all_to_all(ctx, in, out, share, TIERCE_F32, NULL);
    case SKEWED: return exchange_skewed(in, out, share);
    case BUCKETS: return reduce_buckets(out, count);
    default:
        return tierce_send_recv(ctx, in, count, (rank + 1) % world, out, count,
                                (rank + world - 1) % world, TIERCE_F32, NULL);
    }
}

void run(Call call, const float *in, float *out, long count, long share) {
    check(make(call, in, out, count, share));
}
