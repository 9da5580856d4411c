// Bad arguments and failures between ranks give codes and words. It needs three ranks.
#include <math.h>

#include "check.h"

static tierce_context *ctx;
static int rank;
static float data[12];

static void null_pointers_are_refused(void) {
    tierce_context *made = ctx;
    int has_ended;
    REFUSED(tierce_from_env(NULL), "tierce_from_env has a null pointer for its result");
    REFUSED(tierce_barrier(NULL), "tierce_barrier has a null context");
    REFUSED(tierce_all_reduce(NULL, data, data, 1, TIERCE_F32, TIERCE_SUM, NULL), "null context");
    REFUSED(tierce_all_reduce(ctx, NULL, data, 1, TIERCE_F32, TIERCE_SUM, NULL), "null input");
    REFUSED(tierce_all_gather(ctx, data, NULL, 1, TIERCE_F32, NULL), "null output");
    REFUSED(tierce_all_gather_varying(ctx, data, data + 4, NULL, TIERCE_F32, NULL), "null list of counts");
    REFUSED(tierce_average(ctx, NULL, NULL, 1, TIERCE_F32, NULL), "null list of tensors");
    REFUSED(tierce_send(ctx, NULL, 1, TIERCE_F32, 0, NULL), "null input");
    REFUSED(tierce_probe(ctx, 0, NULL, 0, NULL), "null pointer");
    REFUSED(tierce_group(ctx, NULL, 1, &made), "null list of ranks");
    CHECK(made == NULL);
    REFUSED(tierce_shrink(NULL, &made), "null context");
    REFUSED(tierce_grow(ctx, NULL), "null pointer");
    REFUSED(tierce_abort(ctx, NULL), "null reason");
    REFUSED(tierce_check(NULL), "null context");
    REFUSED(tierce_wait(NULL), "null request");
    REFUSED(tierce_ends_within(NULL, 0, &has_ended), "null request");
    CHECK(tierce_rank(NULL) == -1 && tierce_world_size(NULL) == -1);
    OK(tierce_destroy(NULL));
    OK(tierce_all_reduce(ctx, NULL, NULL, 0, TIERCE_F32, TIERCE_SUM, NULL));
}

static void bad_values_are_refused(void) {
    tierce_context *made;
    const int twice[] = {rank, rank};
    void *tensors[] = {data, data + 1};
    const size_t counts[] = {2, 2, (size_t)-1};
    REFUSED(tierce_all_reduce(ctx, data, data, 1, 0, TIERCE_SUM, NULL), "unknown type 0");
    REFUSED(tierce_all_reduce(ctx, data, data, 1, TIERCE_SUM, TIERCE_F32, NULL), "unknown type");
    REFUSED(tierce_all_reduce(ctx, data, data, 1, TIERCE_F32, -3, NULL), "unknown operation -3");
    REFUSED(tierce_all_reduce(ctx, data, data, 1, TIERCE_I32, TIERCE_AVG, NULL), "floating-point");
    REFUSED(tierce_all_reduce(ctx, data, data, (size_t)-1, TIERCE_F32, TIERCE_SUM, NULL), "no memory can hold");
    REFUSED(tierce_all_gather_varying(ctx, data, data + 4, counts, TIERCE_F32, NULL), "no memory can hold");
    REFUSED(tierce_all_reduce(ctx, (char *)data + 1, data + 4, 1, TIERCE_F32, TIERCE_SUM, NULL), "misaligned input");
    REFUSED(tierce_all_reduce(ctx, data, data + 1, 2, TIERCE_F32, TIERCE_SUM, NULL), "overlaps");
    REFUSED(tierce_all_to_all(ctx, data, data, 1, TIERCE_F32, NULL), "overlaps");
    REFUSED(tierce_average(ctx, tensors, counts, 2, TIERCE_F32, NULL), "tensors that overlap");
    REFUSED(tierce_broadcast(ctx, data, data, 1, TIERCE_F32, -1, NULL), "root -1");
    REFUSED(tierce_broadcast(ctx, data, data, 1, TIERCE_F32, 3, NULL), "root 3");
    REFUSED(tierce_gather(ctx, data, data + 4, 1, TIERCE_F32, 2147483647, NULL), "root 2147483647");
    REFUSED(tierce_send(ctx, data, 1, TIERCE_F32, 9, NULL), "9");
    REFUSED(tierce_recv(ctx, data, 1, TIERCE_F32, -7, NULL), "sender -7");
    REFUSED(tierce_all_reduce(ctx, data, data, 1, TIERCE_F32, TIERCE_SUM, (void *)16), "not on a GPU");
    REFUSED(tierce_group(ctx, twice, 2, &made), "twice");
    REFUSED(tierce_set_timeout(ctx, NAN), "NaN seconds");
    REFUSED(tierce_batch_end(), "no batch to end");
    OK(tierce_set_timeout(ctx, INFINITY));
    OK(tierce_set_timeout(ctx, 100));

    OK(tierce_batch_begin());
    OK(tierce_batch_begin());
    OK(tierce_broadcast(ctx, data, data, 1, TIERCE_F32, 3, NULL));
    OK(tierce_batch_end());
    REFUSED(tierce_batch_end(), "root 3");
    OK(tierce_batch_begin());
    REFUSED(tierce_send(ctx, NULL, 1, TIERCE_F32, 0, NULL), "null input");
    REFUSED(tierce_batch_end(), "tierce_send has a null input");

    data[0] = value(rank, 0);
    OK(tierce_all_reduce(ctx, data, data, 1, TIERCE_F32, TIERCE_SUM, NULL));
    CHECK(data[0] == sum(3, 0));
}

static tierce_context *group_of_all(void) {
    const int all[] = {0, 1, 2};
    tierce_context *group;
    OK(tierce_group(ctx, all, 3, &group));
    return group;
}

static void check_blame(int culprit) {
    int at_fault[3];
    CHECK(tierce_last_error_ranks(NULL, 0) == 1);
    CHECK(tierce_last_error_ranks(at_fault, 3) == 1 && at_fault[0] == culprit);
}

static void a_mismatch_names_the_odd_rank(void) {
    tierce_context *group = group_of_all();
    size_t count = rank == 1 ? 5 : 4;
    FAILS(tierce_all_reduce(group, data, data, count, TIERCE_F32, TIERCE_SUM, NULL), TIERCE_MISMATCH, "rank 1");
    check_blame(1);
    CHECK(tierce_check(group) == TIERCE_MISMATCH);
    OK(tierce_destroy(group));
}

static void one_ranks_refusal_keeps_nobody_waiting(void) {
    tierce_context *group = group_of_all();
    int status = tierce_all_reduce(group, rank == 2 ? NULL : data, data, 4, TIERCE_F32, TIERCE_SUM, NULL);
    CHECK(status == (rank == 2 ? TIERCE_INVALID_INPUT : TIERCE_MISMATCH));
    OK(tierce_destroy(group));
}

static void an_abort_gives_its_reason(void) {
    tierce_context *group = group_of_all();
    OK(tierce_barrier(ctx));
    if (rank == 0) OK(tierce_abort(group, "the loss is NaN %s"));
    FAILS(tierce_barrier(group), TIERCE_ABORTED, "the loss is NaN %s");
    OK(tierce_destroy(group));
}

// The survivors write to closed connections, and this program does not ignore SIGPIPE.
static void survivors_go_on(void) {
    OK(tierce_barrier(ctx));
    if (rank == 0) exit(0);
    static float large[1 << 20];
    FAILS(tierce_all_reduce(ctx, large, large, 1 << 20, TIERCE_F32, TIERCE_SUM, NULL), TIERCE_RANK_LOST, "rank 0");
    check_blame(0);
    tierce_context *survivors;
    OK(tierce_shrink(ctx, &survivors));
    data[0] = value(rank, 1);
    OK(tierce_all_reduce(survivors, data, data, 1, TIERCE_F32, TIERCE_SUM, NULL));
    CHECK(tierce_rank(survivors) == rank - 1 && data[0] == value(1, 1) + value(2, 1));
    OK(tierce_destroy(survivors));
}

int main(void) {
    CHECK(strcmp(tierce_last_error(), "") == 0);
    CHECK(strcmp(tierce_version(), getenv("EXPECTED_VERSION")) == 0);
    OK(tierce_from_env(&ctx));
    rank = tierce_rank(ctx);
    CHECK(tierce_world_size(ctx) == 3);
    null_pointers_are_refused();
    bad_values_are_refused();
    a_mismatch_names_the_odd_rank();
    one_ranks_refusal_keeps_nobody_waiting();
    an_abort_gives_its_reason();
    survivors_go_on();
    return tierce_destroy(ctx);
}
