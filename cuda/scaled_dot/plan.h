/* What the scaled-dot planner and launcher both work out from a problem. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_PLAN_H
#define SOFTDOT_CUDA_SCALED_DOT_PLAN_H

#include "cuda/plan.h"

#define SD_BLAS_WORKSPACE (INT64_C(32) << 20)

/* The same product with A and B exchanged, and C transposed. */
sd_dot_problem sd_dot_swapped(const sd_dot_problem *p);

/* How an operand reaches cuBLASLt. */
typedef struct sd_panel_layout {
    bool in_place;        /* it is bf16 already */
    bool across;          /* stored [K, rows] */
    int64_t pitch, bytes; /* in bytes; of one matrix, or 0 if in place */
} sd_panel_layout;

/* `view` is SD_A or SD_B, and the panel has `rows` of its rows. */
sd_panel_layout sd_panel_layout_of(const sd_dot_problem *p, int view, int64_t rows, bool fp8);

/* The matrices of an operand in `count` steps of the last batch loop. */
static inline int64_t sd_distinct_matrices(const sd_dot_problem *p, int view, int64_t count) {
    const int64_t *stride = p->batch.stride[p->batch.rank - 1];
    return stride[view] || stride[view + 1] ? count : 1;
}

/* The fused kernel's tokens in a tile of `columns`. */
static inline int sd_tile_tokens(softdot_dtype dtype, int columns) {
    return columns / sd_planes_of(dtype) / 4 * 4;
}

sd_cuda_plan sd_mma_plan(const sd_gpu *gpu, const sd_dot_problem *p);

/* A plan that cannot be made has no blocks. For the fused kernel, B is the weights. */
sd_cuda_plan sd_small_geometry(const sd_dot_problem *p);
sd_cuda_plan sd_fused_geometry(const sd_gpu *gpu, const sd_dot_problem *p, int columns, int splits);
sd_cuda_plan sd_library_geometry(const sd_dot_problem *p, bool fp8);

#endif
