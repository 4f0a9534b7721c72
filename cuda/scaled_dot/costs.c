#include "cuda/scaled_dot/costs.h"

#include <math.h>

const sd_dot_costs sd_fitted_costs = {
#define COST(name, value, meaning) .name = (value),
#include "cuda/scaled_dot/costs.def"
#undef COST
};

static double moving(const sd_dot_costs *c, const sd_gpu *gpu, double bytes) {
    return bytes / (c->memory_speed * gpu->multiprocessors);
}

/* Two activities, of which the longer hides most of the shorter. */
static double overlapping(double a, double b) {
    return sqrt(a * a + b * b);
}

static double bytes_of(const sd_dot_problem *p, int view) {
    return (double)sd_distinct_matrices(p, view, p->batch.count) *
           (double)(view == SD_A ? p->m : p->n) * (double)p->k *
           sd_dtype_bits(sd_operand_of(p, view)->type) / 8;
}

static double c_bytes(const sd_dot_problem *p) {
    return (double)(p->batch.count * p->m * p->n) * sd_unit_bytes(p->out.c.type);
}

/* The first stages of all blocks are read at once, so each waits longer the more there are. */
static double share_of_gpu(const sd_gpu *gpu, double blocks) {
    return fmin(blocks / gpu->multiprocessors, 1);
}

static bool is_gathered(const sd_matrix *m) {
    return m->unit_stride != sd_unit_bytes(m->type);
}

/* Of a tile. Groups along K share them out. */
static double steps_of(const sd_dot_problem *p, int depth) {
    return (double)sd_ceil_div(p->k, depth * (p->groups.along_k ? p->batch.count : 1));
}

static double mma_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                       const sd_cuda_plan *plan) {
    const double step = plan->kernel == SD_CUDA_DOT_MMA_STORED   ? c->mma_step_stored
                        : plan->kernel == SD_CUDA_DOT_MMA_PLANES ? c->mma_step_planes
                        : plan->kernel == SD_CUDA_DOT_MMA_128X64 ? c->mma_step_128x64
                        : plan->kernel == SD_CUDA_DOT_MMA_64X64  ? c->mma_step_64x64
                                                                 : c->mma_step_16x64;
    const double gathering = is_gathered(&p->a) || is_gathered(&p->b) ? c->mma_step_across : 0;
    return c->mma_launch + (double)sd_ceil_div(plan->blocks, gpu->multiprocessors) *
                               (c->mma_block + steps_of(p, SD_MMA_DEPTH) * (step + gathering));
}

static double small_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                         const sd_cuda_plan *plan) {
    const double step =
        (is_gathered(&p->a) || is_gathered(&p->b) ? c->small_step_across : c->small_step) +
        (p->a.type == SOFTDOT_BF16 || p->b.type == SOFTDOT_BF16 ? c->small_step_bf16 : 0) +
        (p->a.type == SOFTDOT_F16 ? c->small_step_f16 : 0);
    return c->small_launch + (double)sd_ceil_div(plan->blocks, gpu->multiprocessors) *
                                 (c->small_block + step * (double)sd_ceil_div(p->k, SD_STEP_DEPTH));
}

static double packing_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                           double panel_bytes) {
    return moving(c, gpu,
                  (bytes_of(p, SD_A) + panel_bytes) *
                      (is_gathered(&p->a) ? c->packing_across : c->packing));
}

/* The cache lines that `bytes` of a row lie in, on average over the steps and the rows. */
static double lines_touched(const sd_matrix *m, int bytes) {
    const int64_t alignment = (m->row_stride | bytes) & -(m->row_stride | bytes);
    return 1 + (double)(bytes - alignment) / 128;
}

static double reading_weights(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p) {
    const double more_lines = is_gathered(&p->b) ? 0 : lines_touched(&p->b, 128) - 1;
    return moving(c, gpu, bytes_of(p, SD_B)) * (1 + c->memory_misaligned * more_lines);
}

sd_wgmma_model sd_wgmma_model_of(const sd_dot_costs *c, const sd_gpu *gpu,
                                 const sd_dot_problem *p) {
    const int planes = sd_planes_in(&p->a), groups = sd_groups_of_rows(p);
    const softdot_dtype type = p->b.type;
    const double chosen = groups ? groups * -expm1(-(double)p->m / groups) : 0;
    const bool in_place = sd_wgmma_reads_in_place(p);
    return (sd_wgmma_model){
        c,
        gpu,
        p->m,
        p->n,
        groups ? 1 : p->batch.count,
        planes,
        (int)sd_ceil_div(p->k, SD_STEP_DEPTH),
        sd_wgmma_can_store_directly(p),
        {sd_wgmma_is_plain(p, SD_WGMMA_PLAIN_GROUPS), sd_wgmma_is_plain(p, SD_WGMMA_NARROW),
         sd_wgmma_is_plain(p, SD_WGMMA_COLUMNS)},
        chosen,
        .may_shorten = sd_wgmma_may_shorten(p),
        .decoding = c->wgmma_decoding * (type == SOFTDOT_E2M1    ? 1
                                         : type == SOFTDOT_NVFP4 ? c->wgmma_decoding_nvfp4
                                         : type == SOFTDOT_FP8   ? c->wgmma_decoding_fp8
                                                                 : c->wgmma_decoding_wide),
        .staging =
            c->wgmma_staging +
            (sd_rows_aligned(p->out.c.data, sd_max(p->out.c.row_stride, p->out.c.column_stride),
                             &p->batch, SD_C, 4 * sd_unit_bytes(p->out.c.type))
                 ? 0
                 : c->wgmma_staging_singly),
        .copy_column = c->wgmma_copy_line * 2 * (in_place ? lines_touched(&p->a, 128) : 1),
        .copy_warpgroup =
            c->wgmma_copy_line * 64 * lines_touched(&p->b, SD_WGMMA_ROW_BYTES(sd_dtype_bits(type))),
        .storing = c->wgmma_store * sd_unit_bytes(p->out.c.type) / planes,
        .memory = c->memory_ramp +
                  c->wgmma_memory * (reading_weights(c, gpu, p) * (groups ? chosen / groups : 1) +
                                     moving(c, gpu, c_bytes(p) / fmax(groups, 1))),
        .launch = in_place ? c->wgmma_launch + (groups ? c->wgmma_launch_grouped : 0)
                           : c->wgmma_launch_packed + packing_time(c, gpu, p,
                                                                   bytes_of(p, SD_A) * planes * 16 /
                                                                       sd_dtype_bits(p->a.type))};
}

sd_wgmma_model sd_wgmma_part_of(const sd_wgmma_model *m, int64_t n) {
    sd_wgmma_model part = *m;
    part.n = n, part.may_shorten = false;
    part.memory *= (double)n / (double)m->n;
    return part;
}

/* With groups, the last tile of each is half full on average. */
static double row_tiles(const sd_wgmma_model *m, int columns) {
    const int tokens = columns / m->planes;
    return m->groups > 0 ? fmax((double)m->m / tokens + m->groups / 2, m->groups)
                         : (double)sd_ceil_div(m->m, tokens);
}

double sd_wgmma_tiles(const sd_wgmma_model *m, int columns, int weight_rows) {
    return row_tiles(m, columns) * (double)(m->matrices * sd_ceil_div(m->n, weight_rows));
}

static double fourth(double x) {
    return x * x * x * x;
}

/* Limits of which the largest hides most of the others, given the sum of their fourth powers. */
static double slowest(double fourths) {
    return sqrt(sqrt(fourths));
}

/* What a tile takes after its last step. */
static double ending_time(const sd_wgmma_model *m, double width, double warpgroups, int splits) {
    const sd_dot_costs *c = m->c;
    if (!m->direct)
        return c->wgmma_tile_staged + m->staging * warpgroups * width +
               c->wgmma_split * (splits - 1);
    const double gathering =
        c->wgmma_gather + c->wgmma_gather_column * warpgroups * width * (splits - 1) / splits;
    return c->wgmma_tile + m->storing * warpgroups * width + (splits > 1 ? gathering : 0);
}

static double tile_time(const sd_wgmma_model *m, double width, double warpgroups, int splits) {
    const sd_dot_costs *c = m->c;
    const double step = slowest(
        fourth(warpgroups * (c->wgmma_column * width + c->wgmma_column_decoding * m->decoding)) +
        fourth(warpgroups * m->decoding) +
        fourth(c->wgmma_wait + c->wgmma_wait_decoding * m->decoding +
               c->wgmma_wait_column * width) +
        fourth(m->copy_column * width + m->copy_warpgroup * warpgroups));
    return step * (double)sd_ceil_div(m->steps, splits) +
           ending_time(m, width, warpgroups, splits) + (m->groups > 0 ? c->wgmma_tile_grouped : 0);
}

double sd_wgmma_time(const sd_wgmma_model *m, int columns, int weight_rows, int splits) {
    const double warpgroups = weight_rows / 64.0, tiles = sd_wgmma_tiles(m, columns, weight_rows),
                 down = row_tiles(m, columns);
    const double waves = ceil(tiles * splits / sd_usable_multiprocessors(m->gpu, splits));
    /* The tiles of one wave wait for the widest, and over many waves they even out. */
    const double average = fmin((double)(m->m * m->planes) / down + 8, columns);
    const double width = m->groups > 0 ? average : average + (columns - average) / waves;
    double time = waves * tile_time(m, width, warpgroups, splits);
    if (m->may_shorten && splits == 1 && waves > 1) {
        const int64_t tiles_down = (int64_t)down,
                      short_waves = sd_short_tiles(m->gpu, tiles_down, m->n, weight_rows) *
                                    tiles_down / m->gpu->multiprocessors;
        time += (double)short_waves * (tile_time(m, width, warpgroups - 1, 1) - time / waves);
    }
    /* Nothing is read during the last ending, so memory hides none of it. */
    const sd_dot_costs *c = m->c;
    const double ending = ending_time(m, width, warpgroups, splits);
    const bool plain = m->plain[(columns > SD_WGMMA_PLAIN_GROUPS) + (columns > SD_WGMMA_NARROW)];
    const double steps = (time - ending) * (plain ? 1 : c->wgmma_general_steps);
    return m->launch +
           (c->wgmma_first_step * warpgroups + c->wgmma_first_step_split * (splits - 1)) *
               share_of_gpu(m->gpu, tiles * splits) +
           slowest(fourth(steps) + fourth(m->memory)) + ending +
           (plain ? 0 : c->wgmma_general * (splits > 1 ? c->wgmma_general_split : 1));
}

static double wgmma_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                         const sd_cuda_plan *plan) {
    const sd_wgmma_model m = sd_wgmma_model_of(c, gpu, p);
    const int columns = plan->panel_columns;
    if (!plan->tail.splits)
        return sd_wgmma_time(&m, columns, plan->weight_rows, plan->order.splits) +
               (double)(sd_piece_count(p, plan) - 1) * c->wgmma_launch;
    const sd_wgmma_model head = sd_wgmma_part_of(&m, plan->piece.n),
                         tail = sd_wgmma_part_of(&m, p->n - plan->piece.n);
    return sd_wgmma_time(&head, columns, plan->weight_rows, 1) +
           sd_wgmma_time(&tail, columns, plan->tail.weight_rows, plan->tail.splits) -
           c->wgmma_launch + c->wgmma_launch_tail;
}

static double wgmma_bf16_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                              const sd_cuda_plan *plan) {
    const double pieces = (double)sd_piece_count(p, plan);
    const double waves = (double)sd_ceil_div(plan->blocks, gpu->multiprocessors);
    return pieces *
           (c->bf16_launch +
            waves * (c->bf16_tile + c->bf16_step * steps_of(p, SD_BF16_BOX) * plan->weight_rows /
                                        SD_BF16_COLUMNS) +
            (plan->workspace_bytes ? packing_time(c, gpu, p, (double)plan->workspace_bytes) : 0));
}

/* cuBLASLt has its fast kernels only if each contiguous axis has whole eights of elements. Only a
 * panel of B is padded to that, and only along its rows. */
static double cublas_alignment_gain(const sd_dot_costs *c, const sd_dot_problem *p,
                                    softdot_dtype type) {
    const sd_panel_layout a = sd_panel_layout_of(p, SD_A, 1, type),
                          b = sd_panel_layout_of(p, SD_B, 1, type);
    const int64_t lengths =
        (a.across ? p->m : 0) | (b.in_place ? p->n : 0) | (a.across && b.across ? 0 : p->k);
    return lengths % 2 ? c->cublas_odd_gain : lengths % 8 ? c->cublas_even_gain : 1;
}

static double cublas_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                          const sd_cuda_plan *plan) {
    const softdot_dtype type = sd_panel_type(plan->kernel);
    double decoded = plan->staged_c ? c->cublas_staging * c_bytes(p) : 0, read = c_bytes(p);
    double latency = (plan->staged_c ? c->cublas_launch_staged : c->cublas_launch) +
                     (type == SOFTDOT_F32 ? c->cublas_launch_f32 : 0) +
                     (double)p->k / c->cublas_depth;
    bool decodes = false;
    for (int view = SD_A; view <= SD_B; view += SD_OPERAND_VIEWS) {
        const sd_matrix *m = sd_operand_of(p, view);
        const double panel = bytes_of(p, view) * sd_dtype_bits(type) / sd_dtype_bits(m->type);
        const sd_panel_layout layout = sd_panel_layout_of(p, view, 1, type);
        const double slowness = !sd_has_packed_decoder(m) ? c->cublas_decoding_stored
                                : layout.across           ? c->cublas_decoding_across
                                                          : 1;
        read += panel;
        decoded += layout.in_place ? 0 : (bytes_of(p, view) + panel) * slowness;
        decodes |= !layout.in_place;
    }
    latency += decodes ? c->cublas_launch_decoding : 0;
    /* Few rows still take a whole tile. */
    const double flops =
        2 * (double)(p->batch.count * sd_max(p->m, 64) * sd_max(p->n, 64)) * (double)p->k;
    const double gain = type == SOFTDOT_E4M3  ? c->cublas_fp8_gain
                        : type == SOFTDOT_F32 ? c->cublas_f32_gain
                                              : cublas_alignment_gain(c, p, type);
    return latency * (double)sd_piece_count(p, plan) +
           c->cublas_decoding * moving(c, gpu, decoded) +
           overlapping(flops / (c->cublas_speed * gain * gpu->multiprocessors),
                       moving(c, gpu, read));
}

sd_stream_model sd_stream_model_of(const sd_dot_costs *c, const sd_gpu *gpu,
                                   const sd_dot_problem *p, int columns) {
    const int planes = sd_planes_in(&p->a), bits = sd_dtype_bits(p->b.type);
    const int tokens = (int)sd_min(p->m * planes, columns);
    const bool across = is_gathered(&p->b), loose = across && p->b.unit_stride % 4 != 0;
    const bool in_place = sd_is_plain_bf16(p, SD_A);
    return (sd_stream_model){
        c,
        gpu,
        columns,
        tokens,
        (int)sd_ceil_div(p->k, SD_STEP_DEPTH),
        bits,
        sd_ceil_div(p->n, SD_WARP),
        p->batch.count * sd_ceil_div(p->m, columns / planes),
        .step = c->stream_step + c->stream_step_column * columns * columns +
                (loose ? c->stream_step_bit_loose : c->stream_step_bit) * bits +
                (sd_is_mx(p->b.type) ? 0 : c->stream_step_scales),
        .copy = (across ? c->stream_copy_bit_across * bits : 0) + c->stream_copy_token * tokens,
        .memory = c->memory_ramp +
                  c->stream_memory * (reading_weights(c, gpu, p) + moving(c, gpu, c_bytes(p))),
        .packing = in_place
                       ? 0
                       : packing_time(c, gpu, p,
                                      bytes_of(p, SD_A) * planes * 16 / sd_dtype_bits(p->a.type)),
        .launch = in_place ? c->stream_launch : c->stream_launch_packed};
}

double sd_stream_time(const sd_stream_model *m, int row_warps, sd_k_order order) {
    const sd_dot_costs *c = m->c;
    const int steps = (m->steps + order.splits - 1) / order.splits,
              multipliers = row_warps * order.chains;
    /* Warps take turns on a multiprocessor's four schedulers. */
    const int turns = (multipliers + 3) / 4, rounds = (steps + order.chains - 1) / order.chains;
    const int64_t blocks = sd_ceil_div(m->row_warps, row_warps) * m->token_tiles * order.splits;
    const double waves =
        (double)sd_ceil_div(blocks, sd_usable_multiprocessors(m->gpu, order.splits));
    /* Two warps that copy go to the schedulers with fewer turns, but four share every one. */
    const bool shares = sd_stream_copiers(multipliers) == 4;
    const double round =
        overlapping(turns * m->step + (shares ? c->stream_round : c->stream_round_apart),
                    order.chains * m->copy / sd_stream_copiers(multipliers));
    const double tokens = order.chains * c->stream_line * 2 * m->tokens;
    const double ending =
        c->stream_block + c->stream_chain * order.chains +
        (order.splits > 1 ? c->stream_split + c->stream_split_warp * row_warps : 0) +
        multipliers * (c->stream_warp_token * m->tokens +
                       c->stream_warp_bit * m->bits * share_of_gpu(m->gpu, (double)blocks));
    const double block = ending + rounds * slowest(fourth(round) + fourth(tokens));
    const double memory = m->memory * (order.chains * m->bits < 8 ? c->stream_memory_narrow : 1);
    return slowest(fourth(c->stream_wave * (waves * block - ending)) + fourth(memory)) + ending;
}

double sd_dot_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                   const sd_cuda_plan *plan) {
    switch (plan->order.route) {
    case SD_ROUTE_MMA: return mma_time(c, gpu, p, plan);
    case SD_ROUTE_WGMMA_SMALL: return small_time(c, gpu, p, plan);
    case SD_ROUTE_WGMMA: return wgmma_time(c, gpu, p, plan);
    case SD_ROUTE_WGMMA_BF16: return wgmma_bf16_time(c, gpu, p, plan);
    case SD_ROUTE_CUBLAS: return cublas_time(c, gpu, p, plan);
    case SD_ROUTE_STREAM: break;
    }
    const sd_stream_model m = sd_stream_model_of(c, gpu, p, plan->panel_columns);
    return sd_stream_time(&m, plan->row_warps, plan->order) + m.packing +
           (double)sd_piece_count(p, plan) * m.launch;
}
