#include <stdio.h>
#include <tierce.h>

enum { COUNT = 1000000 };

static int fail(void) {
    fprintf(stderr, "%s\n", tierce_last_error());
    return 1;
}

int main(void) {
    tierce_context *ctx;
    if (tierce_from_env(&ctx)) return fail();

    static float gradients[COUNT];
    for (int i = 0; i < COUNT; i++) gradients[i] = (float)tierce_rank(ctx);
    if (tierce_all_reduce(ctx, gradients, gradients, COUNT, TIERCE_F32, TIERCE_AVG, NULL)) return fail();

    printf("the mean over %d ranks is %g\n", tierce_world_size(ctx), gradients[0]);
    return tierce_destroy(ctx);
}
