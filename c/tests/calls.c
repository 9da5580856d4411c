// Every call gives the right values, out of place and in place. It needs three ranks or more.
#include "memory.h"

enum { MOST_RANKS = 16, ROOT = 1 };

static tierce_context *ctx;
static int rank;
static int ranks;
static int next;
static int previous;

static void all_reduce_and_reduce(size_t count) {
    float *input = input_of(rank, count);
    float *output = blank(count);
    OK(tierce_all_reduce(ctx, input, output, count, TIERCE_F32, TIERCE_SUM, stream));
    EXPECT(output, count, sum(ranks, i));

    fill(output, 100, count);
    OK(tierce_reduce(ctx, input, rank == ROOT ? output : NULL, count, TIERCE_F32, TIERCE_SUM, ROOT, stream));
    EXPECT(output, count, rank == ROOT ? sum(ranks, i) : value(100, i));
    EXPECT(input, count, value(rank, i));

    OK(tierce_reduce(ctx, input, input, count, TIERCE_F32, TIERCE_SUM, ROOT, stream));
    EXPECT(input, count, rank == ROOT ? sum(ranks, i) : value(rank, i));

    fill(input, rank, count);
    OK(tierce_all_reduce(ctx, input, input, count, TIERCE_F32, TIERCE_SUM, stream));
    EXPECT(input, count, sum(ranks, i));
    release(input);
    release(output);
}

static void average(size_t count) {
    // The mean of equal values is exact, whatever the number of ranks.
    float *first = input_of(5, count);
    float *second = allocate(1);
    float own = (float)(rank * ranks * 2);
    upload(second, &own, 1);
    void *tensors[] = {first, second};
    size_t counts[] = {count, 1};
    OK(tierce_average(ctx, tensors, counts, 2, TIERCE_F32, stream));
    EXPECT(first, count, value(5, i));
    EXPECT(second, 1, (float)(ranks * (ranks - 1)));
    release(first);
    release(second);
}

static void broadcast(size_t count) {
    float *input = input_of(rank, count);
    float *output = blank(count);
    OK(tierce_broadcast(ctx, rank == ROOT ? input : NULL, output, count, TIERCE_F32, ROOT, stream));
    EXPECT(output, count, value(ROOT, i));
    OK(tierce_broadcast(ctx, input, input, count, TIERCE_F32, 0, stream));
    EXPECT(input, count, value(0, i));
    release(input);
    release(output);
}

static void gathers(size_t count) {
    size_t all = count * ranks;
    float *input = input_of(rank, count);
    float *output = blank(all);
    float *own = output + rank * count;
    for (int is_in_place = 0; is_in_place < 2; is_in_place++) {
        fill(output, 100, all);
        if (is_in_place) fill(own, rank, count);
        OK(tierce_all_gather(ctx, is_in_place ? own : input, output, count, TIERCE_F32, stream));
        EXPECT(output, all, value((int)(i / count), i % count));

        fill(output, 100, all);
        if (is_in_place) fill(own, rank, count);
        OK(tierce_gather(ctx, is_in_place ? own : input, rank == ROOT ? output : NULL, count, TIERCE_F32, ROOT, stream));
        if (rank == ROOT) EXPECT(output, all, value((int)(i / count), i % count));
    }
    release(input);
    release(output);
}

static void scatters(size_t count) {
    size_t all = count * ranks;
    float *input = allocate(all);
    float *separate = blank(count);
    for (int is_in_place = 0; is_in_place < 2; is_in_place++) {
        float *output = is_in_place ? input + rank * count : separate;
        fill(input, rank, all);
        OK(tierce_reduce_scatter(ctx, input, output, count, TIERCE_F32, TIERCE_SUM, stream));
        EXPECT(output, count, sum(ranks, rank * count + i));
        if (rank > 0) EXPECT(input, count, value(rank, i));

        fill(input, rank, all);
        OK(tierce_scatter(ctx, rank == ROOT ? input : NULL, output, count, TIERCE_F32, ROOT, stream));
        EXPECT(output, count, value(ROOT, rank * count + i));
    }
    release(input);
    release(separate);
}

static void all_to_all(size_t count) {
    size_t all = count * ranks;
    float *input = input_of(rank, all);
    float *output = blank(all);
    OK(tierce_all_to_all(ctx, input, output, count, TIERCE_F32, stream));
    EXPECT(output, all, value((int)(i / count), rank * count + i % count));

    // This is how programs for NCCL make it, with every send before its receive.
    fill(output, 100, all);
    OK(tierce_batch_begin());
    for (int peer = 0; peer < ranks; peer++) {
        OK(tierce_send(ctx, input + peer * count, count, TIERCE_F32, peer, stream));
        OK(tierce_recv(ctx, output + peer * count, count, TIERCE_F32, peer, stream));
    }
    OK(tierce_batch_end());
    EXPECT(output, all, value((int)(i / count), rank * count + i % count));
    release(input);
    release(output);
}

// Rank r has r shares, so rank 0 has none, and passes NULL.
static void varying(size_t count) {
    size_t counts[MOST_RANKS];
    size_t own_counts[MOST_RANKS];
    size_t starts[MOST_RANKS + 1] = {0};
    for (int each = 0; each < ranks; each++) {
        counts[each] = each * count;
        own_counts[each] = rank * count;
        starts[each + 1] = starts[each] + counts[each];
    }
    float *input = rank > 0 ? input_of(rank, counts[rank] * ranks) : NULL;
    float *output = blank(starts[ranks]);
    OK(tierce_all_gather_varying(ctx, input, output, counts, TIERCE_F32, stream));
    for (int each = 1; each < ranks; each++) EXPECT(output + starts[each], counts[each], value(each, i));

    OK(tierce_all_to_all_varying(ctx, input, output, own_counts, counts, TIERCE_F32, stream));
    for (int each = 1; each < ranks; each++) {
        EXPECT(output + starts[each], counts[each], value(each, rank * counts[each] + i));
    }
    if (input) release(input);
    release(output);
}

static void ring(size_t count) {
    float *input = input_of(rank, count);
    float *output = blank(count);
    OK(tierce_send_recv(ctx, input, count, next, output, count, previous, TIERCE_F32, stream));
    EXPECT(output, count, value(previous, i));

    // Whether or not the call itself fails, the end of its batch does.
    OK(tierce_batch_begin());
    tierce_send_recv(ctx, input, count, 99, output, count, previous, TIERCE_F32, stream);
    REFUSED(tierce_batch_end(), "99");
    release(input);
    release(output);
}

static void started(size_t count) {
    float *data = input_of(rank, count);
    tierce_request *request;
    int has_ended;
    char go = 1;
    // Rank 0 starts first, so its call cannot have ended.
    if (rank == 1) OK(tierce_recv(ctx, &go, 1, TIERCE_U8, 0, NULL));
    OK(tierce_batch_begin());
    OK(tierce_all_reduce(ctx, data, data, count, TIERCE_F32, TIERCE_SUM, stream));
    OK(tierce_batch_detach(&request));
    if (rank == 0) {
        OK(tierce_ends_within(request, 0.01, &has_ended));
        CHECK(!has_ended);
        OK(tierce_send(ctx, &go, 1, TIERCE_U8, 1, NULL));
    }
#ifndef ON_GPU
    OK(tierce_ends_within(request, 100, &has_ended));
    CHECK(has_ended);
#endif
    OK(tierce_wait(request));
    EXPECT(data, count, sum(ranks, i));
    release(data);
}

// The last two calls begin with a copy, which must wait for the first.
static void a_batch_keeps_its_order(size_t count) {
    size_t all = count * ranks;
    float *data = input_of(rank, all);
    float *copy = blank(all);
    OK(tierce_batch_begin());
    OK(tierce_all_reduce(ctx, data, data, all, TIERCE_F32, TIERCE_SUM, stream));
    OK(tierce_broadcast(ctx, data, copy, all, TIERCE_F32, ROOT, stream));
    OK(tierce_reduce_scatter(ctx, data, data + rank * count, count, TIERCE_F32, TIERCE_SUM, stream));
    OK(tierce_batch_end());
    EXPECT(copy, all, sum(ranks, i));
    EXPECT(data + rank * count, count, ranks * sum(ranks, rank * count + i));
    release(data);
    release(copy);
}

static void at_exit(void) {
    OK(tierce_batch_begin());
    OK(tierce_batch_end());
}

static void tags_and_probes(void) {
    int64_t message[3] = {rank, 20, 30};
    if (rank == 2) OK(tierce_send_tagged(ctx, message, 3, TIERCE_I64, 0, 77, NULL));
    if (rank == 0) {
        tierce_envelope found;
        uint64_t other_tag = 78;
        int sender;
        OK(tierce_probe(ctx, TIERCE_ANY_RANK, NULL, 100, &found));
        CHECK(found.from == 2 && found.tag == 77 && found.count == 3 && found.dtype == TIERCE_I64);
        OK(tierce_probe(ctx, 2, &other_tag, 0, &found));
        CHECK(found.from == -1);
        OK(tierce_recv_tagged(ctx, message, 3, TIERCE_I64, TIERCE_ANY_RANK, 77, &sender, NULL));
        CHECK(sender == 2 && message[0] == 2 && message[2] == 30);
    }
    OK(tierce_barrier(ctx));
}

static void groups(void) {
    const int members[] = {2, 0};
    if (rank != 0 && rank != 2) return;
    tierce_context *group;
    OK(tierce_group(ctx, members, 2, &group));
    CHECK(tierce_rank(group) == (rank == 0) && tierce_world_size(group) == 2);
    float *data = input_of(rank, 10);
    OK(tierce_all_reduce(group, data, data, 10, TIERCE_F32, TIERCE_SUM, stream));
    EXPECT(data, 10, value(0, i) + value(2, i));
    release(data);
    OK(tierce_destroy(group));
}

// Ranks 0 and 1 give the two values, in a group of their own.
#define CHECK_PAIR(type, code, op, first, second, expected)           \
    do {                                                              \
        type own = (type)(rank == 0 ? (first) : (second));            \
        OK(tierce_all_reduce(pair, &own, &own, 1, code, op, NULL));   \
        CHECK(own == (type)(expected));                               \
    } while (0)

static void types_and_operations(void) {
    const int members[] = {0, 1};
    if (rank > 1) return;
    tierce_context *pair;
    OK(tierce_group(ctx, members, 2, &pair));
    // These are the bits of 1, 2 and 3.
    CHECK_PAIR(uint16_t, TIERCE_F16, TIERCE_SUM, 0x3c00, 0x4000, 0x4200);
    CHECK_PAIR(uint16_t, TIERCE_BF16, TIERCE_SUM, 0x3f80, 0x4000, 0x4040);
    CHECK_PAIR(float, TIERCE_F32, TIERCE_AVG, 1, 2, 1.5);
    CHECK_PAIR(double, TIERCE_F64, TIERCE_PROD, 3, -0.5, -1.5);
    CHECK_PAIR(int8_t, TIERCE_I8, TIERCE_MIN, 1, -1, -1);
    CHECK_PAIR(uint8_t, TIERCE_U8, TIERCE_MAX, 1, 255, 255);
    CHECK_PAIR(int16_t, TIERCE_I16, TIERCE_MAX, 300, -1, 300);
    CHECK_PAIR(int32_t, TIERCE_I32, TIERCE_MIN, 70000, -1, -1);
    CHECK_PAIR(uint32_t, TIERCE_U32, TIERCE_MIN, 70000, -1, 70000);
    CHECK_PAIR(int64_t, TIERCE_I64, TIERCE_MAX, INT64_MAX, -1, INT64_MAX);
    CHECK_PAIR(uint64_t, TIERCE_U64, TIERCE_MAX, INT64_MAX, -1, UINT64_MAX);
    CHECK_PAIR(uint8_t, TIERCE_BOOL, TIERCE_SUM, 1, 1, 1);
    CHECK_PAIR(uint8_t, TIERCE_U8, TIERCE_BIT_AND, 12, 10, 8);
    CHECK_PAIR(uint8_t, TIERCE_U8, TIERCE_BIT_OR, 12, 10, 14);
    CHECK_PAIR(uint8_t, TIERCE_U8, TIERCE_BIT_XOR, 12, 10, 6);
    OK(tierce_destroy(pair));
}

#ifdef ON_GPU
static void streams_must_suit_their_memory(void) {
    float on_host = 0;
    float *data = input_of(rank, 10);
    REFUSED(tierce_all_reduce(ctx, &on_host, &on_host, 1, TIERCE_F32, TIERCE_SUM, stream), "not on a GPU");
    REFUSED(tierce_all_reduce(ctx, data, data, 10, TIERCE_F32, TIERCE_SUM, (void *)2), "cudaStreamPerThread");
    // Programs for NCCL often pass 0 for the default stream.
    OK(cudaStreamSynchronize(stream));
    OK(tierce_all_reduce(ctx, data, data, 10, TIERCE_F32, TIERCE_SUM, NULL));
    EXPECT(data, 10, sum(ranks, i));
    release(data);
}
#endif

int main(void) {
    atexit(at_exit);
    OK(tierce_from_env(&ctx));
    rank = tierce_rank(ctx);
    ranks = tierce_world_size(ctx);
    CHECK(ranks >= 3 && ranks <= MOST_RANKS);
    CHECK(tierce_local_rank(ctx) == atoi(getenv("LOCAL_RANK")));
    CHECK((tierce_node_count(ctx) == 1) == (ranks == atoi(getenv("LOCAL_WORLD_SIZE"))));
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    prepare_memory(rank);

    const size_t counts[] = {3, 100003};
    for (size_t k = 0; k < sizeof counts / sizeof *counts; k++) {
        all_reduce_and_reduce(counts[k]);
        average(counts[k]);
        broadcast(counts[k]);
        gathers(counts[k]);
        scatters(counts[k]);
        all_to_all(counts[k]);
        varying(counts[k]);
        ring(counts[k]);
        started(counts[k]);
        a_batch_keeps_its_order(counts[k]);
    }
    tags_and_probes();
    groups();
    types_and_operations();
#ifdef ON_GPU
    streams_must_suit_their_memory();
#endif
    OK(tierce_barrier(ctx));
    return tierce_destroy(ctx);
}
