// Times a C library's calls by the method that versus.py describes, on the same data as native.rs.
// Link it with calls_mpi.c or calls_tierce.c.
// Start it on every rank with arguments of the form CALL:BYTES:TURNS. It prints one line of JSON
// for each.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "calls.h"

enum { WARM_UP = 2, SMALL_BYTES = 64 << 10, SMALL_BATCH = 20, PERIOD = 7 };
// An output starts with this value, so that a call which fails to write it is noticed.
static const float UNWRITTEN = 99;

static const char *NAMES[] = {"all_reduce", "broadcast", "all_gather", "reduce_scatter",
                              "all_to_all", "send_recv", "skewed",     "buckets"};

int rank;
int world;
// This holds the sum of all ranks' inputs, over one period.
static float sums[PERIOD];

_Noreturn void fail(const char *problem, const char *argument) {
    fprintf(stderr, "%s %s\n", problem, argument);
    exit(2);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a;
    double y = *(const double *)b;
    return (x > y) - (x < y);
}

static float value(int owner, long i) { return (float)((i + owner * owner) % PERIOD - 3); }

long skewed_start(int from, int to, long share) {
    return share / 4 * (to + (to + from >= world ? 3 * world : 0));
}

// Gives 0 for a call that works in place.
static long input_length(Call call, long count, long share) {
    switch (call) {
    case ALL_GATHER: return share;
    case REDUCE_SCATTER:
    case ALL_TO_ALL:
    case SKEWED: return share * world;
    case SEND_RECV: return count;
    default: return 0;
    }
}

static long output_length(Call call, long count, long share) {
    switch (call) {
    case REDUCE_SCATTER: return share;
    case ALL_GATHER:
    case ALL_TO_ALL:
    case SKEWED: return share * world;
    default: return count;
    }
}

static float expected(Call call, long i, long share) {
    switch (call) {
    case ALL_REDUCE:
    case BUCKETS: return sums[i % PERIOD];
    case BROADCAST: return value(0, i);
    case ALL_GATHER: return value(i / share, i % share);
    case REDUCE_SCATTER: return sums[(rank * share + i) % PERIOD];
    case ALL_TO_ALL: return value(i / share, rank * share + i % share);
    case SKEWED: {
        int from = 0;
        while (skewed_start(rank, from + 1, share) <= i) from++;
        return value(from, skewed_start(from, rank, share) + i - skewed_start(rank, from, share));
    }
    default: return value((rank + world - 1) % world, i);
    }
}

static void measure(Call call, long bytes, int turns) {
    long count = bytes / sizeof(float);
    long share = count / world > 1 ? count / world : 1;
    long in_length = input_length(call, count, share);
    long out_length = output_length(call, count, share);
    int batch = bytes <= SMALL_BYTES ? SMALL_BATCH : 1;
    // The extra element keeps an empty input from looking like a failed allocation.
    float *input = malloc((in_length + 1) * sizeof(float));
    float *initial = malloc(out_length * sizeof(float));
    float *outputs = malloc(out_length * batch * sizeof(float));
    double *seconds = malloc(turns * sizeof(double));
    if (!input || !initial || !outputs || !seconds) fail("there is no memory for", NAMES[call]);
    for (long i = 0; i < in_length; i++) input[i] = value(rank, i);
    for (long i = 0; i < out_length; i++) initial[i] = in_length ? UNWRITTEN : value(rank, i);

    for (int turn = -WARM_UP; turn < turns; turn++) {
        for (int k = 0; k < batch; k++) {
            memcpy(outputs + k * out_length, initial, out_length * sizeof(float));
        }
        barrier();
        double began = now();
        for (int k = 0; k < batch; k++) {
            run(call, input, outputs + k * out_length, out_length, share);
        }
        if (turn >= 0) seconds[turn] = (now() - began) / batch;
        barrier();
    }

    long wrong = 0;
    for (long i = 0; i < out_length * batch; i++) {
        wrong += outputs[i] != expected(call, i % out_length, share);
    }
    take_maxima(seconds, turns);
    wrong = sum_over_ranks(wrong);
    qsort(seconds, turns, sizeof(double), ascending);
    if (rank == 0) {
        printf("{\"call\": \"%s\", \"bytes\": %ld, \"time_us\": %.3f, \"wrong\": %ld}\n",
               NAMES[call], bytes, seconds[turns / 2] * 1e6, wrong);
        fflush(stdout);
    }
    free(input);
    free(initial);
    free(outputs);
    free(seconds);
}

static Call call_named(const char *name) {
    for (Call call = 0; call <= BUCKETS; call++) {
        if (strcmp(name, NAMES[call]) == 0) return call;
    }
    fail("there is no call named", name);
}

int main(int argc, char **argv) {
    join();
    for (int i = 0; i < PERIOD; i++) {
        for (int owner = 0; owner < world; owner++) sums[i] += value(owner, i);
    }
    for (int i = 1; i < argc; i++) {
        char name[32];
        long bytes;
        int turns;
        if (sscanf(argv[i], "%31[^:]:%ld:%d", name, &bytes, &turns) != 3) {
            fail("expected CALL:BYTES:TURNS, not", argv[i]);
        }
        measure(call_named(name), bytes, turns);
    }
    return leave();
}
