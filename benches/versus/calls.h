// What timed.c asks of a library, and what it offers in return.
#pragma once

enum { BUCKET_COUNT = 16 };

typedef enum {
    ALL_REDUCE,
    BROADCAST,
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    SEND_RECV,
    SKEWED,
    BUCKETS
} Call;

// This sets `rank` and `world`.
void join(void);
int leave(void);
void barrier(void);
void take_maxima(double *values, int count);
long sum_over_ranks(long value);
void run(Call call, const float *in, float *out, long count, long share);

extern int rank;
extern int world;
_Noreturn void fail(const char *problem, const char *argument);
// Gives the position at which the part for rank `to` starts, in the skewed input of rank `from`.
long skewed_start(int from, int to, long share);
