// Times MPI's collectives as `tierce bench` times tierce's. Usage: mpi_peers COLLECTIVE BYTES

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WARM_UP = 2, TURNS = 51, SMALL_BYTES = 64 << 10, SMALL_BATCH = 20 };

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void call(const char *name, float *in, float *out, int count, int each) {
    const MPI_Comm all = MPI_COMM_WORLD;
    if (!strcmp(name, "broadcast")) MPI_Bcast(out, count, MPI_FLOAT, 0, all);
    else if (!strcmp(name, "all_gather")) MPI_Allgather(in, each, MPI_FLOAT, out, each, MPI_FLOAT, all);
    else if (!strcmp(name, "all_to_all")) MPI_Alltoall(in, each, MPI_FLOAT, out, each, MPI_FLOAT, all);
    else if (!strcmp(name, "reduce_scatter")) MPI_Reduce_scatter_block(in, out, each, MPI_FLOAT, MPI_SUM, all);
    else MPI_Abort(all, 2);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    if (argc != 3) MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const int bytes = atoi(argv[2]), count = bytes / sizeof(float), each = count / ranks;
    const int batch = bytes <= SMALL_BYTES ? SMALL_BATCH : 1;
    const int in_len = !strcmp(argv[1], "broadcast") ? 0 : !strcmp(argv[1], "all_gather") ? each : count;
    const int out_len = !strcmp(argv[1], "reduce_scatter") ? each : count;
    float *in = malloc((size_t)batch * bytes), *out = malloc((size_t)batch * bytes);

    double times[WARM_UP + TURNS];
    for (int turn = 0; turn < WARM_UP + TURNS; ++turn) {
        for (int i = 0; i < batch * in_len; ++i) in[i] = i % 251 + rank;
        for (int i = 0; i < batch * out_len; ++i) out[i] = i % 251 + rank;
        MPI_Barrier(MPI_COMM_WORLD);
        const double start = MPI_Wtime();
        for (int i = 0; i < batch; ++i) call(argv[1], in + i * in_len, out + i * out_len, count, each);
        times[turn] = (MPI_Wtime() - start) / batch * 1e6;
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Allreduce(MPI_IN_PLACE, times, WARM_UP + TURNS, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(times + WARM_UP, TURNS, sizeof *times, ascending);
    if (rank == 0) printf("{\"bytes\":%d,\"time_us\":%.2f}\n", bytes, times[WARM_UP + TURNS / 2]);
    return MPI_Finalize();
}
