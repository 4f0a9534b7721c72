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

static bool is_gathered(const sd_matrix *m) {
    return m->unit_stride != sd_unit_bytes(m->type);
}

static double mma_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                       const sd_cuda_plan *plan) {
    const double step = plan->kernel == SD_CUDA_DOT_MMA_STORED   ? c->mma_step_stored
                        : plan->kernel == SD_CUDA_DOT_MMA_PLANES ? c->mma_step_planes
                        : plan->kernel == SD_CUDA_DOT_MMA_128X64 ? c->mma_step_128x64
                        : plan->kernel == SD_CUDA_DOT_MMA_64X64  ? c->mma_step_64x64
                                                                 : c->mma_step_16x64;
    const double gathering = is_gathered(&p->a) || is_gathered(&p->b) ? c->mma_step_across : 0;
    return c->mma_launch +
           (double)sd_ceil_div(plan->blocks, gpu->multiprocessors) *
               (c->mma_block + (double)sd_ceil_div(p->k, SD_MMA_DEPTH) * (step + gathering));
}

static double small_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                         const sd_cuda_plan *plan) {
    const double step =
        (is_gathered(&p->a) || is_gathered(&p->b) ? c->small_step_across : c->small_step) +
        (p->a.type == SOFTDOT_BF16 || p->b.type == SOFTDOT_BF16 ? c->small_step_bf16 : 0);
    return c->small_launch + (double)sd_ceil_div(plan->blocks, gpu->multiprocessors) *
                                 (c->small_block + step * (double)sd_ceil_div(p->k, SD_STEP_DEPTH));
}

static double packing_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                           double panel_bytes) {
    return moving(c, gpu,
                  (bytes_of(p, SD_A) + panel_bytes) *
                      (is_gathered(&p->a) ? c->packing_across : c->packing));
}

static double wgmma_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                         const sd_cuda_plan *plan) {
    const int columns = plan->panel_columns, splits = plan->order.splits;
    const double step = c->wgmma_step + c->wgmma_step_bit * sd_dtype_bits(p->b.type) +
                        c->wgmma_step_column * columns;
    const double block = c->wgmma_block + c->wgmma_block_column * columns +
                         c->wgmma_block_split * (splits > 1) +
                         step * (double)sd_ceil_div(sd_ceil_div(p->k, SD_STEP_DEPTH), splits);
    const int64_t waves = sd_ceil_div(plan->blocks, sd_usable_multiprocessors(gpu, splits));
    const double pieces = (double)sd_piece_count(p, plan),
                 sharing = columns <= 32 && waves > 1 ? c->wgmma_sharing : 1;
    return pieces * c->wgmma_launch +
           packing_time(c, gpu, p, pieces * (double)plan->workspace_bytes) +
           overlapping(pieces * (double)waves * block * sharing,
                       moving(c, gpu, bytes_of(p, SD_B) + c_bytes(p)));
}

static double cublas_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                          const sd_cuda_plan *plan) {
    const bool fp8 = plan->kernel == SD_CUDA_DOT_CUBLAS_FP8;
    double decoded = plan->staged_c ? c->cublas_staging * c_bytes(p) : 0, read = c_bytes(p);
    for (int view = SD_A; view <= SD_B; view += SD_OPERAND_VIEWS) {
        const sd_matrix *m = sd_operand_of(p, view);
        const double panel = bytes_of(p, view) * (fp8 ? 8 : 16) / sd_dtype_bits(m->type);
        const sd_panel_layout layout = sd_panel_layout_of(p, view, 1, fp8);
        const double slowness = sd_is_stored(m) ? c->cublas_decoding_stored
                                : layout.across ? c->cublas_decoding_across
                                                : 1;
        read += panel;
        decoded += layout.in_place ? 0 : (bytes_of(p, view) + panel) * slowness;
    }
    const double flops = 2 * (double)(p->batch.count * p->m * p->n) * (double)p->k;
    const double latency = (plan->staged_c ? c->cublas_launch_staged : c->cublas_launch) +
                           (double)p->k / c->cublas_depth;
    return latency * (double)sd_piece_count(p, plan) +
           c->cublas_decoding * moving(c, gpu, decoded) +
           overlapping(
               flops / (c->cublas_speed * (fp8 ? c->cublas_fp8_gain : 1) * gpu->multiprocessors),
               moving(c, gpu, read));
}

sd_stream_model sd_stream_model_of(const sd_dot_costs *c, const sd_gpu *gpu,
                                   const sd_dot_problem *p, int columns) {
    const int planes = sd_planes_of(p->a.type), bits = sd_dtype_bits(p->b.type);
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
        .step = c->stream_step + c->stream_step_column * columns +
                (loose ? c->stream_step_bit_loose : c->stream_step_bit) * bits,
        .copy = (across ? c->stream_copy_bit_across * bits : 0) + c->stream_copy_token * tokens,
        .memory = c->stream_memory * moving(c, gpu, bytes_of(p, SD_B) + c_bytes(p)),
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
    const double waves =
        (double)sd_ceil_div(sd_ceil_div(m->row_warps, row_warps) * m->token_tiles * order.splits,
                            sd_usable_multiprocessors(m->gpu, order.splits));
    const double round = overlapping(turns * m->step + c->stream_round,
                                     order.chains * m->copy / sd_stream_copiers(multipliers));
    const double block =
        c->stream_block + c->stream_block_split * sqrt(order.splits - 1) +
        multipliers * (c->stream_warp_token * m->tokens + c->stream_warp_bit * m->bits) +
        rounds * round;
    return overlapping(c->stream_wave * waves * block, m->memory);
}

double sd_dot_time(const sd_dot_costs *c, const sd_gpu *gpu, const sd_dot_problem *p,
                   const sd_cuda_plan *plan) {
    switch (plan->order.route) {
    case SD_ROUTE_MMA: return mma_time(c, gpu, p, plan);
    case SD_ROUTE_WGMMA_SMALL: return small_time(c, gpu, p, plan);
    case SD_ROUTE_WGMMA: return wgmma_time(c, gpu, p, plan);
    case SD_ROUTE_CUBLAS: return cublas_time(c, gpu, p, plan);
    case SD_ROUTE_STREAM: break;
    }
    const sd_stream_model m = sd_stream_model_of(c, gpu, p, plan->panel_columns);
    return sd_stream_time(&m, plan->row_warps, plan->order) + m.packing +
           (double)sd_piece_count(p, plan) * m.launch;
}
