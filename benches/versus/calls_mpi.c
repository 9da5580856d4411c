// MPI's calls, for timed.c.
#include <mpi.h>
#include <stddef.h>

#include "calls.h"

void join(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world);
}

int leave(void) { return MPI_Finalize(); }

void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

void take_maxima(double *values, int count) {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

long sum_over_ranks(long value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    return value;
}

static void exchange_skewed(const float *in, float *out, long share) {
    int starts[world];
    int counts[world];
    for (int to = 0; to < world; to++) {
        starts[to] = skewed_start(rank, to, share);
        counts[to] = skewed_start(rank, to + 1, share) - starts[to];
    }
    MPI_Alltoallv(in, counts, starts, MPI_FLOAT, out, counts, starts, MPI_FLOAT, MPI_COMM_WORLD);
}

static void reduce_buckets(float *out, long count) {
    MPI_Request started[BUCKET_COUNT];
    long part = count / BUCKET_COUNT;
    for (int k = 0; k < BUCKET_COUNT; k++) {
        MPI_Iallreduce(MPI_IN_PLACE, out + k * part, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD,
                       &started[k]);
    }
    MPI_Waitall(BUCKET_COUNT, started, MPI_STATUSES_IGNORE);
}

void run(Call call, const float *in, float *out, long count, long share) {
    MPI_Comm all = MPI_COMM_WORLD;
    switch (call) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, out, count, MPI_FLOAT, MPI_SUM, all); break;
    case BROADCAST: MPI_Bcast(out, count, MPI_FLOAT, 0, all); break;
    case ALL_GATHER: MPI_Allgather(in, share, MPI_FLOAT, out, share, MPI_FLOAT, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, share, MPI_FLOAT, MPI_SUM, all); break;
    case ALL_TO_ALL: MPI_Alltoall(in, share, MPI_FLOAT, out, share, MPI_FLOAT, all); break;
    case SKEWED: exchange_skewed(in, out, share); break;
    case BUCKETS: reduce_buckets(out, count); break;
    case SEND_RECV:
        MPI_Sendrecv(in, count, MPI_FLOAT, (rank + 1) % world, 0, out, count, MPI_FLOAT,
                     (rank + world - 1) % world, 0, all, MPI_STATUS_IGNORE);
    }
}
