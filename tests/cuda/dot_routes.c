/* The cases of scaled dot that every backend runs, with each of a GPU's routes forced. Each route
 * takes long, so ctest runs them side by side. */
#include "tests/cuda/routes.h"
#include "tests/harness/test.h"

extern const test_case scaled_dot_cases[], storage_product_cases[], fp8_cases[], group_cases[];

static void run_common_cases(struct forcing way) {
    if (way.route == LIBRARY ? !library_level()
                             : way.route != MMA && way.route != STREAM && !on_hopper()) {
        printf("skipped: this target lacks the route\n");
        return;
    }
    forced = way;
    for (const test_case *c = scaled_dot_cases; c->name; c++)
        c->run();
    for (const test_case *c = storage_product_cases; c->name && way.route != SMALL; c++)
        c->run();
    if (way.route > SMALL)
        fp8_cases->run(); /* the products */
    for (const test_case *c = group_cases;
         c->name && (way.route == WGMMA || way.route == WGMMA_BF16); c++)
        c->run();
    force(PLANNED, 0, 0);
}

static void mma(void) {
    run_common_cases((struct forcing){.route = MMA, .small_pieces = true});
}

static void stream(void) {
    run_common_cases((struct forcing){STREAM, 8, 1, .row_warps = 3, .chains = 2});
}

static void stream_swapped(void) {
    run_common_cases((struct forcing){STREAM, 32, 2, .swapped = true, .row_warps = 4, .chains = 1});
}

static void wgmma(void) {
    run_common_cases((struct forcing){WGMMA, 64, 1, .weight_rows = 256});
}

static void wgmma_swapped(void) {
    run_common_cases((struct forcing){WGMMA, 192, 2, .swapped = true, .weight_rows = 192});
}

static void wgmma_bf16(void) {
    run_common_cases((struct forcing){.route = WGMMA_BF16});
}

static void wgmma_small(void) {
    run_common_cases((struct forcing){.route = SMALL});
}

static void cublas(void) {
    run_common_cases((struct forcing){.route = LIBRARY});
}

const test_case dot_route_cases[] = {CASE(mma),        CASE(stream),        CASE(stream_swapped),
                                     CASE(wgmma),      CASE(wgmma_swapped), CASE(wgmma_small),
                                     CASE(wgmma_bf16), CASE(cublas),        END_OF_CASES};
