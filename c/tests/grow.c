// In an elastic job of two ranks that may restart, rank 1 fails, and joins again.
#include "check.h"

int main(void) {
    tierce_context *ctx;
    OK(tierce_from_env(&ctx));
    int is_newcomer = getenv("TIERCE_JOIN") != NULL;
    if (!is_newcomer) {
        if (tierce_rank(ctx) == 1) _Exit(1);
        tierce_context *alone;
        CHECK(tierce_barrier(ctx) == TIERCE_RANK_LOST);
        OK(tierce_shrink(ctx, &alone));
        OK(tierce_destroy(ctx));
        for (ctx = NULL; !ctx;) OK(tierce_grow(alone, &ctx));
        OK(tierce_destroy(alone));
    }
    CHECK(tierce_rank(ctx) == is_newcomer && tierce_world_size(ctx) == 2);
    float data = value(tierce_rank(ctx), 1);
    OK(tierce_all_reduce(ctx, &data, &data, 1, TIERCE_F32, TIERCE_SUM, NULL));
    CHECK(data == sum(2, 1));
    return tierce_destroy(ctx);
}
