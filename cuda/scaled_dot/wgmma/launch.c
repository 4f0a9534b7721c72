#include "cuda/scaled_dot/wgmma/launch.h"

#include "cuda/driver.h"
#include "cuda/scaled_dot/panel.h"

/* Rows of bytes, in one matrix or in a batch of them. */
typedef struct lines {
    const void *data;
    int64_t bytes, count, stride, batch_stride;
    int64_t half; /* as in sd_gating */
} lines;

/* Lines that have halves arrive from both in turn. An axis that does not move still needs some
 * stride. */
static bool map_lines(void *map, lines l, int64_t matrices, int box_bytes, int box_lines) {
    const int64_t row_stride = l.count > 1 ? l.stride : sd_round_up(l.bytes, 16);
    const uint64_t extent[] = {(uint64_t)l.bytes, (uint64_t)(l.half ? 2 : l.count),
                               (uint64_t)(l.half ? l.half : 1),
                               (uint64_t)(l.batch_stride ? matrices : 1)};
    const uint64_t stride[] = {(uint64_t)(sd_max(l.half, 1) * row_stride), (uint64_t)row_stride,
                               (uint64_t)(l.batch_stride ? l.batch_stride : row_stride)};
    const uint32_t box[] = {(uint32_t)box_bytes, (uint32_t)(l.half ? 2 : box_lines),
                            (uint32_t)(l.half ? box_lines / 2 : 1), 1};
    return sd_cuda_map_bytes(map, l.data, extent, stride, box);
}

static sd_scale_words scale_words_of(const sd_dot_problem *p) {
    const sd_matrix *m = &p->b;
    if (m->type == SOFTDOT_FP8)
        return (sd_scale_words){m->scale_stride, (int)sd_ceil_div(p->k, SD_STEP_DEPTH),
                                sd_unit_bytes((softdot_dtype)m->blocks.scale_type),
                                (int)sd_min(m->blocks.column_shift - 2, 30)};
    const int scales = (int)sd_scale_count(m->type, p->k);
    int access = m->scale_stride == 1 ? 4 : 1;
    while (access > 1 && (scales % access != 0 || !sd_rows_aligned(m->scales, m->scale_row_stride,
                                                                   &p->batch, SD_B_SCALES, access)))
        access /= 2;
    return (sd_scale_words){sd_scale_column_offset(m, 4), scales, access, 0};
}

/* With groups, a band of one row tile keeps the tiles that exist together at the start. */
static sd_schedule schedule_of(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const int64_t band = p->groups.bounds    ? 1
                         : plan->short_tiles ? p->m
                                             : SD_BAND_BYTES / (2 * p->k * plan->panel_columns);
    sd_dot_problem widened = *p;
    widened.n += INT64_C(64) * plan->short_tiles;
    sd_schedule s =
        sd_schedule_of(&widened, sd_tile_tokens(p, plan), plan->weight_rows, sd_max(band, 1),
                       plan->order.splits, (int)sd_ceil_div(p->k, SD_STEP_DEPTH));
    s.columns = p->n;
    if (plan->short_tiles)
        s.first_short = (int)(sd_ceil_div(widened.n, plan->weight_rows) - plan->short_tiles);
    return s;
}

/* A group's tile may be much narrower than the widest, and then takes fewer boxes. */
static int box_columns_of(const sd_dot_problem *p, int columns) {
    return !p->groups.bounds                   ? columns - columns % sd_planes_in(&p->a)
           : columns % 32 == 0 && columns > 32 ? 32
                                               : 16;
}

/* Only the device knows where the last group starts. */
static int last_box_columns_of(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    if (p->groups.bounds)
        return p->m <= 16 ? 1 : 4;
    return (int)((p->m - 1) % sd_tile_tokens(p, plan) + 1) * sd_planes_in(&p->a);
}

static sd_wgmma_args arguments_of(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const int stage_bytes = sd_wgmma_stage_bytes(p, plan->panel_columns, plan->weight_rows),
              half_bytes = SD_STEP_DEPTH * plan->panel_columns;
    const bool along_tokens = !plan->direct && !p->gating.on && p->m > 1 &&
                              p->out.c.row_stride == sd_unit_bytes(p->out.c.type);
    sd_wgmma_args args = {.schedule = schedule_of(p, plan),
                          .stages = plan->stages,
                          .stage_bytes = stage_bytes,
                          .tokens_at = stage_bytes - 2 * half_bytes,
                          .half_bytes = half_bytes,
                          .box_columns = box_columns_of(p, plan->panel_columns),
                          .last_box_columns = last_box_columns_of(p, plan),
                          .token_lines = (int)p->m * sd_planes_in(&p->a),
                          .blocks = (int)(p->k / SOFTDOT_MX_BLOCK),
                          .planes = sd_divisor_of(sd_planes_in(&p->a)),
                          .fours = sd_divisor_of(sd_ceil_div(
                              along_tokens ? sd_tile_tokens(p, plan) : plan->weight_rows, 4)),
                          .direct = plan->direct,
                          .along_tokens = along_tokens,
                          .read_once = sd_is_read_once(p, plan) && p->b.row_stride % 128 == 0,
                          .scale_words = scale_words_of(p),
                          .weights = p->b,
                          .tensor_scale = sd_scale_of_tokens(p),
                          .gating = p->gating,
                          .epilogue = sd_epilogue_of(p, 4, along_tokens)};
    args.items =
        (uint32_t)sd_schedule_blocks(&args.schedule, p->groups.bounds ? 1 : p->batch.count);
    memcpy(args.batch_stride, p->batch.stride[0], sizeof args.batch_stride);
    /* A group's tile starts at any row, and so need not start on a four. */
    args.epilogue.packed &=
        !along_tokens || (!p->groups.bounds && sd_tile_tokens(p, plan) % 4 == 0);
    return args;
}

cudaError_t sd_launch_wgmma(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                            void *workspace) {
    sd_wgmma_args args = arguments_of(p, plan);
    const sd_token_panel panel = sd_panel_of(p, plan, workspace);
    const bool packs = plan->workspace_bytes > 0;
    const lines weights = {p->b.data,       sd_units(p->b.type, p->k), p->n,
                           p->b.row_stride, args.batch_stride[SD_B],   p->gating.half};
    const lines tokens =
        packs ? (lines){panel.data,          2 * p->k,
                        p->m * panel.planes, INT64_C(2) * SD_STEP_DEPTH * panel.steps,
                        panel.batch_stride,  0}
              : (lines){p->a.data, 2 * p->k, p->m, p->a.row_stride, args.batch_stride[SD_A], 0};
    args.tokens_have_batch = tokens.batch_stride != 0;
    if (!map_lines(args.weight_map, weights, p->batch.count,
                   SD_WGMMA_ROW_BYTES(sd_dtype_bits(p->b.type)), plan->weight_rows) ||
        !map_lines(args.token_map, tokens, p->batch.count, SD_STEP_DEPTH, args.box_columns) ||
        !map_lines(args.last_token_map, tokens, p->batch.count, SD_STEP_DEPTH,
                   args.last_box_columns))
        return cudaErrorInvalidValue;

    const void *kernel = sd_wgmma_kernel(p->b.type);
    const cudaError_t error = packs ? sd_pack_tokens(&l, p, plan, &panel, kernel) : cudaSuccess;
    l.blocks[0] = plan->direct && plan->order.splits == 1
                      ? sd_min(args.items, l.gpu->multiprocessors)
                      : args.items;
    l.cluster = plan->order.splits;
    l.early = packs || p->groups.bounds;
    return error == cudaSuccess ? sd_start(&l, kernel, &args) : error;
}
