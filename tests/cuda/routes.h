/* Forces a scaled dot onto one route. Small products would never choose most routes, so the linker
 * puts this file between the backend and both its planner and cuBLASLt. */
#ifndef SOFTDOT_TESTS_CUDA_ROUTES_H
#define SOFTDOT_TESTS_CUDA_ROUTES_H

#include "cuda/plan.h"

typedef enum route { PLANNED, MMA, SMALL, STREAM, WGMMA, WGMMA_BF16, LIBRARY } route;

/* A route that cannot serve a problem leaves it to mma.sync. */
extern struct forcing {
    route route;
    int columns, splits;
    bool swapped, small_pieces;
    int row_warps, chains, weight_rows;
    int tail_splits;         /* for a wgmma product's weights from row 256 on, or 0 */
    const sd_k_order *order; /* that a planned product must have, or NULL */
    enum { SERVES, REFUSES_TO_PLAN, REFUSES_TO_RUN } library;
} forced;

void force(route r, int columns, int splits);

/* What the target may ask of cuBLASLt. If it may ask anything, cuBLASLt must be installed. */
sd_library library_level(void);
bool on_hopper(void);

/* Counts the products that cuBLASLt has queued for this thread. */
extern _Thread_local int library_products;

#endif
