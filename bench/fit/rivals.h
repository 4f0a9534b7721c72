/* The plans for a product that come close enough to the best to be worth timing. */
#ifndef SOFTDOT_BENCH_FIT_RIVALS_H
#define SOFTDOT_BENCH_FIT_RIVALS_H

#include "cuda/scaled_dot/costs.h"

#define ROUTES (SD_ROUTE_CUBLAS + 1)
#define MOST_RIVALS 20 /* of a route */

typedef struct rivals {
    int count;
    struct {
        sd_cuda_plan plan;
        double estimate;
    } best[MOST_RIVALS]; /* the lowest estimate first */
} rivals;

void find_rivals(const sd_gpu *gpu, const sd_dot_problem *p, rivals of_route[ROUTES]);

// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's name for the planner
void __real_sd_cuda_plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, const sd_k_order *order,
                             sd_cuda_plan *plan);

#endif
