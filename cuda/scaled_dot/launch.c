/* Queues a scaled dot. A plan that needs panels goes through the problem in pieces, which take
 * turns in the workspace. */
#include "cuda/launch.h"

#include "cuda/driver.h"
#include "cuda/scaled_dot/geometry.h"
#include "cuda/scaled_dot/library.h"

static bool is_paired(const sd_dot_problem *p) {
    const int c_bytes = sd_unit_bytes(p->c_type);
    return p->c_column_stride == c_bytes &&
           sd_rows_aligned(p->c, p->c_row_stride, &p->batch, SD_C, 2 * c_bytes);
}

static cudaError_t launch_small(sd_launch l, const sd_dot_problem *p) {
    sd_small_args args = {{p->a, p->b},
                          {(int)p->m, (int)p->n},
                          (int)(p->k / SOFTDOT_MX_BLOCK),
                          {0},
                          p->c,
                          p->c_type,
                          p->c_row_stride,
                          p->c_column_stride,
                          is_paired(p) && p->n % 2 == 0};
    memcpy(args.batch_stride, p->batch.stride[0], sizeof args.batch_stride);
    l.blocks[0] = sd_ceil_div(p->n, SD_SMALL_SIDE);
    l.blocks[1] = sd_ceil_div(p->m, SD_SMALL_SIDE);
    l.blocks[2] = p->batch.count;
    return sd_start(&l, sd_small_kernel(), &args);
}

static cudaError_t launch_mma(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    sd_dot_args args = {sd_is_packed(&p->a, &p->batch, SD_A), sd_is_packed(&p->b, &p->batch, SD_B),
                        is_paired(p), 0, *p};
    l = sd_launch_of(l.gpu, l.stream, plan);
    cudaError_t error = cudaSuccess;
    for (; args.first_batch < p->batch.count && error == cudaSuccess;
         args.first_batch += plan->piece.batch) {
        l.blocks[0] = plan->blocks / plan->piece.batch *
                      sd_min(plan->piece.batch, p->batch.count - args.first_batch);
        error = sd_start(&l, sd_mma_kernel(plan->kernel), &args);
    }
    return error;
}

/* An axis that does not move still needs some stride. */
static bool map_weights(void *map, const sd_dot_problem *p) {
    const int64_t batch_stride = p->batch.stride[0][SD_B], row_bytes = sd_units(p->b.type, p->k);
    const int64_t row_stride = p->n > 1 ? p->b.row_stride : sd_round_up(row_bytes, 16);
    const uint64_t extent[] = {(uint64_t)row_bytes, (uint64_t)p->n,
                               (uint64_t)(batch_stride ? p->batch.count : 1)};
    const uint64_t stride[] = {(uint64_t)row_stride,
                               (uint64_t)(batch_stride ? batch_stride : row_stride)};
    const uint32_t box[] = {(uint32_t)sd_units(p->b.type, SD_FUSED_DEPTH), SD_FUSED_ROWS, 1};
    return sd_cuda_map_bytes(map, p->b.data, extent, stride, box);
}

static sd_token_panel panel_of(const sd_dot_problem *p, const sd_cuda_plan *plan, void *workspace) {
    const int tile_tokens = sd_tile_tokens(p, plan);
    const int64_t steps = sd_ceil_div(p->k, SD_FUSED_DEPTH);
    const int64_t bytes =
        sd_ceil_div(p->m, tile_tokens) * steps * plan->registers * SD_FUSED_DEPTH * 2;
    return (sd_token_panel){workspace,
                            sd_distinct_matrices(p, SD_A, p->batch.count) > 1 ? bytes : 0,
                            (int)p->m,
                            tile_tokens,
                            sd_planes_of(p->a.type),
                            (int)steps};
}

/* `next` is the kernel that reads the panel. */
static cudaError_t pack_tokens(const sd_launch *l, const sd_dot_problem *p,
                               const sd_cuda_plan *plan, const sd_token_panel *panel,
                               const void *next) {
    const int64_t *stride = &p->batch.stride[0][SD_A];
    const sd_tokens_args args = {*panel,
                                 p->a,
                                 {stride[0], stride[1], stride[2]},
                                 p->k,
                                 plan->registers,
                                 plan->kernel == SD_CUDA_DOT_FUSED,
                                 sd_is_packed(&p->a, &p->batch, SD_A)};
    const sd_launch own = {
        l->gpu,
        l->stream,
        {panel->steps, sd_ceil_div(p->m, 16), sd_distinct_matrices(p, SD_A, p->batch.count)},
        .threads = 256};
    /* Two kernels can share a multiprocessor only if they divide its memory alike. */
    const void *kernels[] = {sd_tokens_kernel(), next};
    cudaError_t error = cudaSuccess;
    for (int i = 0; i < 2 && error == cudaSuccess; i++)
        error = cudaFuncSetAttribute(kernels[i], cudaFuncAttributePreferredSharedMemoryCarveout,
                                     cudaSharedmemCarveoutMaxShared);
    return error == cudaSuccess ? sd_start(&own, kernels[0], &args) : error;
}

static sd_token_output output_of(const sd_dot_problem *p, bool along_tokens) {
    const int bytes = sd_unit_bytes(p->c_type);
    const int64_t across = along_tokens ? p->c_column_stride : p->c_row_stride;
    return (sd_token_output){p->c, p->c_column_stride, p->c_row_stride, p->c_type,
                             (along_tokens || p->c_column_stride == bytes) &&
                                 sd_rows_aligned(p->c, across, &p->batch, SD_C, 4 * bytes)};
}

static bool is_read_once(const sd_dot_problem *p, int64_t token_tiles) {
    return token_tiles == 1 && sd_distinct_matrices(p, SD_B, p->batch.count) == p->batch.count;
}

static cudaError_t launch_fused(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                                void *workspace) {
    const sd_token_panel panel = panel_of(p, plan, workspace);
    const int64_t tiles = sd_ceil_div(p->m, panel.tile_tokens),
                  row_tiles = sd_ceil_div(p->n, SD_FUSED_ROWS);
    const bool along_tokens = p->m > 1 && p->c_row_stride == sd_unit_bytes(p->c_type);
    sd_fused_args args = {.panel = panel,
                          .scales = p->b.scales,
                          .scale_row_stride = p->b.scale_row_stride,
                          .stages = plan->stages,
                          .rows = (int)p->n,
                          .blocks = (int)(p->k / SOFTDOT_MX_BLOCK),
                          .splits = sd_divisor_of(plan->segments),
                          .token_tiles = sd_divisor_of(tiles),
                          .row_tiles = sd_divisor_of(row_tiles),
                          .tensor_scale = p->a.tensor_scale,
                          .c = output_of(p, along_tokens),
                          .along_tokens = along_tokens,
                          .read_once = is_read_once(p, tiles)};
    memcpy(args.batch_stride, p->batch.stride[0], sizeof args.batch_stride);
    if (!map_weights(args.weight_map, p))
        return cudaErrorInvalidValue;
    const void *kernel = sd_wgmma_kernel(p->b.type, plan->registers);
    const cudaError_t error = pack_tokens(&l, p, plan, &panel, kernel);
    l.blocks[0] = plan->segments * tiles * row_tiles * p->batch.count;
    l.cluster = (int)plan->segments;
    l.early = true;
    return error == cudaSuccess ? sd_start(&l, kernel, &args) : error;
}

static sd_lines lines_of(sd_line_layout l, int threads) {
    const int pieces = (int)sd_max(l.pieces, 1), together = threads / pieces;
    return (sd_lines){l.stride, l.pitch, l.flip, sd_divisor_of(pieces), sd_divisor_of(together)};
}

/* `layout` is that of the whole problem, whose alignment a piece may not show. */
static cudaError_t launch_stream(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                                 const sd_stream_layout *layout, void *workspace) {
    const int tile_rows = plan->groups * SD_WARP, multipliers = tile_rows * plan->slices;
    const int64_t tiles = sd_ceil_div(p->m, sd_tile_tokens(p, plan)),
                  row_tiles = sd_ceil_div(p->n, tile_rows);
    sd_stream_args args = {.splits = sd_divisor_of(plan->segments),
                           .token_tiles = sd_divisor_of(tiles),
                           .row_tiles = sd_divisor_of(row_tiles),
                           .groups = sd_divisor_of(plan->groups),
                           .share = sd_divisor_of(sd_ceil_div(tile_rows / 4, plan->segments)),
                           .multipliers = multipliers,
                           .tile_rows = tile_rows,
                           .slices = plan->slices,
                           .stages = plan->stages,
                           .rows = (int)p->n,
                           .blocks = (int)(p->k / SOFTDOT_MX_BLOCK),
                           .stage_bytes = layout->stage_bytes,
                           .tokens_at = layout->tokens_at,
                           .scales_at = plan->stages * layout->stage_bytes,
                           .scale_access = plan->scale_access,
                           .whole_words =
                               sd_rows_aligned(p->b.data, p->b.unit_stride, &p->batch, SD_B, 4),
                           .read_once = is_read_once(p, tiles),
                           .weight_lines = lines_of(layout->weights, plan->threads - multipliers),
                           .token_lines = lines_of(layout->tokens, plan->threads - multipliers),
                           .scale_lines = lines_of(layout->scales, plan->threads - multipliers),
                           .panel = panel_of(p, plan, workspace),
                           .weights = p->b,
                           .tensor_scale = p->a.tensor_scale,
                           .c = output_of(p, false)};
    memcpy(args.batch_stride, p->batch.stride[0], sizeof args.batch_stride);
    const void *kernel = sd_stream_kernel(p->b.type, layout->across, plan->registers);
    cudaError_t error = cudaSuccess;
    if (plan->workspace_bytes) {
        error = pack_tokens(&l, p, plan, &args.panel, kernel);
        l.early = true;
    } else {
        args.panel.data = p->a.data;
        args.panel.batch_stride = args.batch_stride[SD_A];
    }
    l.blocks[0] = plan->segments * tiles * row_tiles * p->batch.count;
    l.cluster = (int)plan->segments;
    return error == cudaSuccess ? sd_start(&l, kernel, &args) : error;
}

cudaError_t sd_launch_dot(sd_launch l, const sd_dot_problem *given, const sd_cuda_plan *plan,
                          void *workspace) {
    if (plan->kernel == SD_CUDA_DOT_BOTH)
        return launch_small(l, given);
    if (plan->piece.m == 0)
        return launch_mma(l, given, plan);
    const sd_dot_problem p = plan->swapped ? sd_dot_swapped(given) : *given;
    const bool streams = plan->kernel == SD_CUDA_DOT_STREAM;
    const sd_stream_layout layout = streams ? sd_stream_layout_of(&p, plan) : (sd_stream_layout){0};
    cudaError_t error = cudaSuccess;
    sd_dot_problem piece;
    for (sd_piece_cursor at = {0}; error == cudaSuccess && sd_next_piece(&p, plan, &at, &piece);)
        error = streams ? launch_stream(l, &piece, plan, &layout, workspace)
                : plan->kernel == SD_CUDA_DOT_FUSED ? launch_fused(l, &piece, plan, workspace)
                                                    : sd_launch_library(l, &piece, plan, workspace);
    return error;
}
