/* The tokens of the wgmma and streaming kernels, where those cannot read them in place. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_PANEL_H
#define SOFTDOT_CUDA_SCALED_DOT_PANEL_H

#include "cuda/launch.h"
#include "cuda/scaled_dot/args.h"
#include "cuda/scaled_dot/geometry.h"

sd_token_panel sd_panel_of(const sd_dot_problem *p, const sd_cuda_plan *plan, void *workspace);

/* `next` is the kernel that reads the panel. */
cudaError_t sd_pack_tokens(const sd_launch *l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                           const sd_token_panel *panel, const void *next);

/* Whether no two blocks read the same weights. */
static inline bool sd_is_read_once(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    return p->m <= (int64_t)sd_tile_tokens(p, plan) * sd_max(sd_groups_of_rows(p) / 2, 1) &&
           sd_distinct_matrices(p, SD_B, p->batch.count) == p->batch.count;
}

#endif
