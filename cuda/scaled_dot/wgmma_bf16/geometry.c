/* What the wgmma_bf16 kernel can read, and its tiles. */
#include "cuda/scaled_dot/geometry.h"

static bool can_map_bf16(const sd_dot_problem *p, int view, bool across) {
    const sd_matrix *m = sd_operand_of(p, view);
    return m->type == SOFTDOT_BF16 && !m->scales && sd_can_map(p, view, across);
}

/* A thread loads whole blocks, an int reaches the scales of a few steps, and one piece has all of
 * N. */
static bool can_decode(const sd_dot_problem *p) {
    const sd_matrix *m = &p->b;
    return (sd_is_mx(m->type) || m->type == SOFTDOT_NVFP4) && !sd_has_float_scales(m) &&
           m->unit_stride == 1 && p->n % SOFTDOT_MX_BLOCK == 0 && p->n <= SD_MIB &&
           sd_abs(m->scale_row_stride) < SD_MIB && sd_abs(m->scale_stride) < SD_MIB &&
           sd_rows_aligned(m->data, m->row_stride, &p->batch, SD_B,
                           sd_dtype_bits(m->type) == 6 ? 8 : 16);
}

/* Outside groups along K, this does not depend on the layout of A or on its rows. A box must start
 * on a multiple of 16 bytes, so groups can only cut an operand between its lines. */
bool sd_suits_wgmma_bf16(const sd_dot_problem *p) {
    if (p->k == 0 || p->k >= 8 * SD_MIB || sd_planes_in(&p->a) > 1 || p->a.type == SOFTDOT_NVFP4)
        return false;
    if (p->blocks_along_n)
        return can_decode(p);
    if (p->groups.along_k)
        return can_map_bf16(p, SD_A, true) && can_map_bf16(p, SD_B, true);
    return can_map_bf16(p, SD_B, false) ? sd_can_map_halves(p)
                                        : can_map_bf16(p, SD_B, true) && !p->gating.half;
}

/* Narrower tiles read more, so they must spare a part of the last wave. */
static int tile_width(const sd_gpu *gpu, const sd_dot_problem *p, int rows) {
    const int narrow = SD_BF16_COLUMNS - SD_BF16_BOX;
    const int64_t down = p->batch.count * sd_ceil_div(p->m, rows) * (rows / SD_BF16_ROWS),
                  waves[] = {
                      sd_ceil_div(down * sd_ceil_div(p->n, SD_BF16_COLUMNS), gpu->multiprocessors),
                      sd_ceil_div(down * sd_ceil_div(p->n, narrow), gpu->multiprocessors)};
    return !sd_groups_of_rows(p) && !p->loss && 4 * waves[1] < 5 * waves[0] ? narrow
                                                                            : SD_BF16_COLUMNS;
}

sd_cuda_plan sd_wgmma_bf16_geometry(const sd_gpu *gpu, const sd_dot_problem *p) {
    const bool paired =
        gpu->max_cluster > 1 && !sd_groups_of_rows(p) && !p->blocks_along_n && p->m > SD_BF16_ROWS;
    sd_cuda_plan plan = {.kernel = SD_CUDA_DOT_WGMMA_BF16,
                         .threads = SD_BF16_THREADS,
                         .shared_bytes = SD_BF16_STAGES * SD_BF16_STAGE_BYTES + SD_BF16_SUM_BYTES,
                         .order = {SD_ROUTE_WGMMA_BF16, 1, 1, false},
                         .panel_columns = SD_BF16_ROWS << paired};
    if (!sd_suits_wgmma_bf16(p))
        return plan;
    const bool in_place =
        can_map_bf16(p, SD_A, false) || (can_map_bf16(p, SD_A, true) && !sd_groups_of_rows(p));
    plan.weight_rows = tile_width(gpu, p, plan.panel_columns);
    sd_cut_into_pieces(gpu, p, plan.weight_rows, !in_place, &plan);
    const bool is_cut_wrongly = p->loss ? sd_piece_count(p, &plan) > 1
                                        : p->groups.along_k && plan.piece.batch < p->batch.count;
    plan.blocks = is_cut_wrongly || plan.blocks > INT32_MAX / 2 ? 0 : plan.blocks << paired;
    return plan;
}
