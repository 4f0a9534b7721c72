#include "cuda/scaled_dot/wgmma/launch.h"

#include "cuda/scaled_dot/maps.h"
#include "cuda/scaled_dot/panel.h"

static sd_scale_words scale_words_of(const sd_dot_problem *p) {
    const sd_matrix *m = &p->b;
    if (m->type == SOFTDOT_FP8)
        return (sd_scale_words){m->scale_stride, (int)sd_ceil_div(p->k, SD_STEP_DEPTH),
                                sd_unit_bytes((softdot_dtype)m->blocks.scale_type),
                                (int)sd_min(m->blocks.column_shift - 2, 30),
                                m->blocks.scale_type == SOFTDOT_F32};
    const int scales = (int)sd_scale_count(m->type, p->k);
    return (sd_scale_words){
        sd_scale_column_offset(m, 4), scales,
        .whole = m->scale_stride == 1 && scales % 4 == 0 &&
                 sd_rows_aligned(m->scales, m->scale_row_stride, &p->batch, SD_B_SCALES, 4)};
}

static sd_schedule schedule_of(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const int tokens = sd_tile_tokens(p, plan), steps = (int)sd_ceil_div(p->k, SD_STEP_DEPTH);
    if (plan->short_tiles)
        return sd_short_schedule_of(p, tokens, plan->weight_rows, plan->short_tiles, steps);
    return sd_schedule_of(p, tokens, plan->weight_rows, sd_band_of(p, plan), plan->order.splits,
                          steps);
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
                          .zeros = p->zeros,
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
                          .read_once = sd_is_read_once(p, plan),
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
    sd_cuda_plan tail;
    const bool is_tail = plan->tail.splits && p->n < plan->piece.n;
    if (is_tail) {
        tail = sd_wgmma_geometry(l.gpu, p, plan->panel_columns, plan->tail.weight_rows,
                                 plan->tail.splits);
        plan = &tail, l.threads = tail.threads, l.shared_bytes = tail.shared_bytes;
    }
    sd_wgmma_args args = arguments_of(p, plan);
    const sd_token_panel panel = sd_panel_of(p, plan, workspace);
    const bool packs = plan->workspace_bytes > 0;
    const sd_byte_lines weights = sd_lines_of(p, SD_B),
                        tokens = packs ? sd_panel_lines(p, &panel) : sd_lines_of(p, SD_A);
    args.tokens_have_batch = tokens.batch_stride != 0;
    sd_wgmma_maps maps;
    if (!sd_map_lines(maps.weights, weights, p->batch.count,
                      SD_WGMMA_ROW_BYTES(sd_dtype_bits(p->b.type)), plan->weight_rows) ||
        !sd_map_lines(maps.tokens, tokens, p->batch.count, SD_STEP_DEPTH, args.box_columns) ||
        !sd_map_lines(maps.last_tokens, tokens, p->batch.count, SD_STEP_DEPTH,
                      args.last_box_columns))
        return cudaErrorInvalidValue;

    const void *kernel = sd_wgmma_kernel(p->b.type, plan, args.schedule.groups > 0);
    const cudaError_t error = packs ? sd_pack_tokens(&l, p, plan, &panel, kernel) : cudaSuccess;
    l.blocks[0] = plan->direct && plan->order.splits == 1
                      ? sd_min(args.items, l.gpu->multiprocessors)
                      : args.items;
    l.cluster = plan->order.splits;
    l.early = packs || p->groups.bounds || is_tail;
    return error == cudaSuccess ? sd_start_with(&l, kernel, &maps, &args) : error;
}
