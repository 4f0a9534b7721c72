/* The streaming kernel's shared memory. */
#include "cuda/scaled_dot/geometry.h"

/* Whether the aligned pieces around these lines start within the view. */
static bool can_copy(const sd_dot_problem *p, int view, const void *data, int64_t stride,
                     int64_t bytes, int64_t lines) {
    if (sd_rows_aligned(data, stride, &p->batch, view, 16))
        return true;
    return stride == bytes && (uintptr_t)data % 16 == 0 &&
           (sd_loops_aligned(&p->batch, view, data, 16) ||
            (p->batch.rank == 1 && p->batch.stride[0][view] == lines * bytes));
}

static bool lies_across(const sd_matrix *m) {
    return m->unit_stride != 1;
}

bool sd_streams_densely(const sd_matrix *m) {
    return !lies_across(m) && m->type != SOFTDOT_E2M1_GGUF && sd_dtype_bits(m->type) != 6;
}

bool sd_suits_stream(const sd_dot_problem *p) {
    const sd_matrix *m = &p->b;
    const bool decodes = m->type == SOFTDOT_FP8
                             ? sd_block_columns(m) >= SD_STEP_DEPTH
                             : sd_is_quantized(m->type) && !sd_has_float_scales(m);
    if (!decodes || p->groups.bounds || p->k % SOFTDOT_MX_BLOCK != 0 || p->k == 0 ||
        p->k >= 8 * SD_MIB)
        return false;
    const int64_t units = sd_units(m->type, p->k);
    if (lies_across(m))
        return sd_is_mx(m->type) && m->row_stride == 1 &&
               can_copy(p, SD_B, m->data, m->unit_stride, p->n, units);
    const int alignment = m->type == SOFTDOT_E2M1_GGUF ? 1 : sd_dtype_bits(m->type) == 6 ? 8 : 16;
    return sd_rows_aligned(m->data, m->row_stride, &p->batch, SD_B, alignment) &&
           can_copy(p, SD_B, m->data, m->row_stride, units, p->n);
}

/* Lines that start on pieces lie back to back, and `flip` keeps neighbours in different banks. */
static sd_line_layout lay_out_densely(int64_t stride, int bytes, int flip) {
    return (sd_line_layout){stride, bytes, bytes / 16, bytes % 128 == 0 ? flip : 0};
}

/* For others, a pitch of an odd number of sectors does that. */
static sd_line_layout lay_out_loosely(int64_t stride, int64_t bytes, bool aligned, bool spread) {
    const int pieces = (int)sd_ceil_div(bytes + (aligned ? 0 : 15), 16);
    return (sd_line_layout){stride, ((pieces + 1) / 2 | spread) * 32 + (int)(stride & 31), pieces,
                            0};
}

static sd_scale_access scale_access_of(const sd_dot_problem *p) {
    const sd_matrix *m = &p->b;
    if (m->type == SOFTDOT_FP8)
        return m->blocks.scale_type == SOFTDOT_F32 ? SD_SCALES_IN_FOURS : SD_SCALES_SINGLY;
    if (m->scale_stride != 1)
        return SD_SCALES_SINGLY;
    if (!m->swizzled && can_copy(p, SD_B_SCALES, m->scales, m->scale_row_stride,
                                 sd_scale_count(m->type, p->k), p->n))
        return SD_SCALES_IN_LINES;
    return sd_rows_aligned(m->scales, m->scale_row_stride, &p->batch, SD_B_SCALES, 4)
               ? SD_SCALES_IN_FOURS
               : SD_SCALES_SINGLY;
}

static bool scales_start_on_pieces(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    return plan->scale_access == SD_SCALES_IN_LINES && plan->order.splits == 1 &&
           sd_rows_aligned(p->b.scales, p->b.scale_row_stride, &p->batch, SD_B_SCALES, 16);
}

sd_stream_layout sd_stream_layout_of(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const sd_matrix *m = &p->b;
    const bool gguf = m->type == SOFTDOT_E2M1_GGUF;
    const int bits = sd_dtype_bits(m->type), rows = plan->row_warps * SD_WARP,
              depth = plan->order.chains * SD_STEP_DEPTH;
    const int units = (int)sd_units(m->type, depth);
    sd_stream_layout l = {.across = lies_across(m), .scale_mask = -1};
    const int64_t stride = l.across ? m->unit_stride : m->row_stride;
    const bool aligned = !gguf && sd_rows_aligned(m->data, stride, &p->batch, SD_B, 16);
    l.weights = !sd_streams_densely(m)
                    ? lay_out_loosely(stride, l.across ? rows : units, aligned, !l.across)
                    : lay_out_densely(stride, units, bits == 4 ? 64 : 16);
    l.tokens = lay_out_densely(sd_is_plain_bf16(p, SD_A) ? p->a.row_stride
                                                         : 2 * sd_round_up(p->k, SD_STEP_DEPTH),
                               2 * depth, 32);
    l.tokens_at = (int)sd_round_up(
        (l.across ? units * l.weights.pitch + depth : rows * l.weights.pitch) + 64, 128);
    l.stage_bytes = l.tokens_at + plan->panel_columns * l.tokens.pitch;
    if (gguf)
        return l;
    const int64_t steps = sd_ceil_div(sd_ceil_div(p->k, SD_STEP_DEPTH), plan->order.splits);
    const int64_t columns = sd_scale_count(m->type, steps * SD_STEP_DEPTH);
    int64_t kept = sd_round_up(columns + 15, SD_STREAM_SCALES);
    /* All the scales of a long K would leave little room for stages. */
    const int live = sd_power_of_two_from(
        sd_scale_count(m->type, (int64_t)SD_STREAM_STAGES * depth) + SD_STREAM_SCALES);
    if (live < columns && scales_start_on_pieces(p, plan))
        kept = live, l.scale_mask = live - 1;
    l.scales = lay_out_loosely(m->scale_row_stride, kept, true, true);
    l.scales.pieces = SD_STREAM_SCALES / 16;
    if (plan->scale_access != SD_SCALES_IN_LINES)
        l.scales.pitch = (int)columns | 4;
    l.scale_bytes = (int)sd_min((int64_t)rows * l.scales.pitch + 64, SD_MIB);
    return l;
}

sd_cuda_plan sd_stream_geometry(const sd_gpu *gpu, const sd_dot_problem *p, int columns,
                                int row_warps, sd_k_order order) {
    const int64_t steps = sd_ceil_div(p->k, SD_STEP_DEPTH);
    const int multipliers = row_warps * order.chains, rows = row_warps * SD_WARP;
    const int copiers = sd_stream_copiers(multipliers), warps = multipliers + copiers;
    sd_cuda_plan plan = {.kernel = SD_CUDA_DOT_STREAM,
                         .threads = warps * SD_WARP,
                         .order = order,
                         .panel_columns = columns,
                         .row_warps = row_warps};
    if (!sd_suits_stream(p) || steps < order.splits || order.splits > gpu->max_cluster ||
        warps > SD_STREAM_WARPS)
        return plan;
    sd_cut_into_pieces(gpu, p, rows, !sd_is_plain_bf16(p, SD_A), &plan);

    plan.scale_access = scale_access_of(p);
    const sd_stream_layout l = sd_stream_layout_of(p, &plan);
    const int bias_bytes = sd_keeps_bias(p) ? (int)sizeof(float) * rows : 0;
    const int room = gpu->shared_bytes - 2 * SD_STATIC_SHARED - l.scale_bytes - bias_bytes;
    const int64_t rounds = sd_ceil_div(sd_ceil_div(steps, order.splits), order.chains);
    /* More on their way than memory needs only delay the first. */
    const int64_t useful = l.tokens_at < 16 << 10
                               ? SD_STREAM_STAGES
                               : sd_min(sd_max(sd_ceil_div(90 << 10, l.tokens_at), 2), 4);
    plan.stages = (int)sd_min(sd_min(room / l.stage_bytes, useful), rounds);
    const int64_t inbox = order.splits > 1 ? sd_round_up(rows, INT64_C(4) * order.splits) : 0;
    plan.shared_bytes = (int)sd_max(plan.stages * l.stage_bytes + l.scale_bytes,
                                    (int64_t)sizeof(float) * columns *
                                        ((int64_t)order.chains * (rows + 4) + inbox));
    plan.shared_bytes = (int)sd_round_up(plan.shared_bytes, 16) + bias_bytes;
    /* Each piece of a line needs a thread. */
    if (plan.stages < sd_min(rounds, 2) || l.tokens.pieces > copiers * SD_WARP)
        plan.blocks = 0;
    return plan;
}
