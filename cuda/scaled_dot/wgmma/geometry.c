/* The wgmma kernel's tiles and shared memory. */
#include "cuda/scaled_dot/geometry.h"

bool sd_can_map(const sd_dot_problem *p, int view, bool across) {
    const sd_matrix *m = sd_operand_of(p, view);
    const int64_t batch_stride = p->batch.stride[p->batch.rank - 1][view], far = INT64_C(1) << 40;
    const int64_t lines = across         ? p->k
                          : view == SD_A ? p->m
                                         : p->n,
                  stride = across ? m->unit_stride : m->row_stride;
    return (across ? m->row_stride : m->unit_stride) == sd_unit_bytes(m->type) &&
           sd_rows_aligned(m->data, stride, &p->batch, view, 16) &&
           (lines == 1 || (stride > 0 && stride < far)) && batch_stride >= 0 && batch_stride < far;
}

bool sd_can_map_halves(const sd_dot_problem *p) {
    return !p->gating.on || (p->n <= SD_MIB && p->b.row_stride <= SD_MIB);
}

/* A tile's scales must lie within the reach of an int, and FP8's must last for whole steps. */
bool sd_suits_wgmma(const sd_dot_problem *p) {
    const sd_matrix *m = &p->b;
    const bool decodes = m->type == SOFTDOT_FP8 ? sd_block_columns(m) >= SD_STEP_DEPTH
                                                : sd_is_mx(m->type) || m->type == SOFTDOT_NVFP4;
    return decodes && p->k > 0 && p->k % SOFTDOT_MX_BLOCK == 0 && p->k < 8 * SD_MIB &&
           !p->groups.along_k && sd_can_map(p, SD_B, false) &&
           sd_abs(m->scale_row_stride) < INT32_MAX / 2 / (SD_WGMMA_ROWS + p->gating.half) &&
           sd_can_map_halves(p) && sd_abs(m->scale_stride) < SD_MIB;
}

bool sd_wgmma_reads_in_place(const sd_dot_problem *p) {
    return sd_is_plain_bf16(p, SD_A) && sd_can_map(p, SD_A, false);
}

bool sd_wgmma_can_store_directly(const sd_dot_problem *p) {
    const int bytes = sd_unit_bytes(p->out.c.type);
    return sd_planes_in(&p->a) <= 2 && p->n % 2 == 0 && p->out.c.column_stride == bytes &&
           sd_rows_aligned(p->out.c.data, p->out.c.row_stride, &p->batch, SD_C, 2 * bytes) &&
           p->out.bias.row_stride == 0;
}

/* Only the formats of most checkpoints have them, since they take long to compile. */
bool sd_wgmma_is_plain(const sd_dot_problem *p, int columns) {
    const softdot_dtype type = p->b.type;
    const bool usual = type == SOFTDOT_FP8 || ((sd_dtype_bits(type) == 4 || type == SOFTDOT_E4M3) &&
                                               p->b.scale_stride == 1);
    return usual && sd_wgmma_can_store_directly(p) && !p->zeros.from && !sd_scale_of_tokens(p) &&
           (sd_planes_in(&p->a) == 1 || columns > SD_WGMMA_NARROW) &&
           (!sd_groups_of_rows(p) || columns <= SD_WGMMA_PLAIN_GROUPS);
}

int sd_wgmma_stage_bytes(const sd_dot_problem *p, int columns, int weight_rows) {
    return weight_rows * SD_WGMMA_ROW_BYTES(sd_dtype_bits(p->b.type)) + 2 * SD_STEP_DEPTH * columns;
}

/* With one band, the short tiles come last. */
bool sd_wgmma_may_shorten(const sd_dot_problem *p) {
    return sd_wgmma_can_store_directly(p) && p->batch.count == 1 && !p->groups.bounds &&
           p->m * p->k * 2 * sd_planes_in(&p->a) <= SD_BAND_BYTES;
}

int64_t sd_short_tiles(const sd_gpu *gpu, int64_t down, int64_t n, int weight_rows) {
    const int64_t units = sd_ceil_div(n, 64), height = weight_rows / 64;
    const int64_t waves = sd_ceil_div(down * sd_ceil_div(units, height), gpu->multiprocessors);
    const int64_t across = waves * gpu->multiprocessors / down, spare = across * height - units;
    return waves > 1 && height > 1 && spare < across && spare * down >= gpu->multiprocessors ? spare
                                                                                             : 0;
}

int64_t sd_rows_before_tail(const sd_gpu *gpu, const sd_dot_problem *p, int columns,
                            int weight_rows) {
    const int64_t down = sd_ceil_div(p->m, columns),
                  waves = down * (p->n / weight_rows) / gpu->multiprocessors,
                  rows = waves * gpu->multiprocessors / down * weight_rows;
    const int64_t left = down * sd_ceil_div(p->n - rows, 64);
    return left > 0 && 2 * left <= gpu->multiprocessors && rows > p->n - rows && p->n <= SD_MIB &&
                   rows % sd_grain_of(&p->b, p->n, 1) == 0 && sd_wgmma_may_shorten(p) &&
                   sd_wgmma_reads_in_place(p)
               ? rows
               : 0;
}

void sd_add_tail(sd_cuda_plan *plan, int64_t rows_before, int weight_rows, int splits) {
    plan->blocks =
        sd_ceil_div(plan->piece.m, plan->panel_columns) * (rows_before / plan->weight_rows);
    plan->piece.n = rows_before, plan->short_tiles = 0;
    plan->tail.weight_rows = weight_rows, plan->tail.splits = splits;
}

sd_cuda_plan sd_wgmma_geometry(const sd_gpu *gpu, const sd_dot_problem *p, int columns,
                               int weight_rows, int splits) {
    const int64_t steps = sd_ceil_div(p->k, SD_STEP_DEPTH);
    sd_cuda_plan plan = {.kernel = SD_CUDA_DOT_WGMMA,
                         .threads = SD_WGMMA_THREADS(weight_rows),
                         .order = {SD_ROUTE_WGMMA, splits, 1, false},
                         .panel_columns = columns,
                         .weight_rows = weight_rows,
                         .direct = sd_wgmma_can_store_directly(p)};
    if (!sd_suits_wgmma(p) || steps < splits || splits > gpu->max_cluster ||
        weight_rows > SD_WGMMA_ROWS_FOR(columns))
        return plan;
    sd_cut_into_pieces(gpu, p, weight_rows, !sd_wgmma_reads_in_place(p), &plan);
    if (splits == 1 && sd_wgmma_may_shorten(p) && plan.piece.m == p->m && plan.piece.n == p->n)
        plan.short_tiles = (int)sd_short_tiles(gpu, sd_ceil_div(p->m, sd_tile_tokens(p, &plan)),
                                               p->n, weight_rows);

    const int stage = sd_wgmma_stage_bytes(p, columns, weight_rows);
    const int after = SD_KEPT_BIAS_BYTES + SD_COMING_SCALE_BYTES(weight_rows) +
                      (sd_dtype_bits(p->b.type) == 4 ? SD_PAIR_TABLE_BYTES : 0);
    const int room = gpu->shared_bytes - SD_STATIC_SHARED - after;
    plan.stages = (int)sd_min(room / stage, SD_MOST_STAGES);
    /* The sums then take the place of the stages, with planes and lines padded to fours. */
    const int sums = (int)sizeof(float) * (columns + 16) * (weight_rows + 4);
    if (plan.direct && splits > 1 &&
        sd_round_up(weight_rows / 16, splits) * 16 * columns * 4 > (int64_t)plan.stages * stage)
        plan.direct = false;
    plan.plain = plan.direct && sd_wgmma_is_plain(p, columns);
    plan.shared_bytes = (int)sd_max(plan.stages * stage + after, plan.direct ? 0 : sums);
    return plan;
}
