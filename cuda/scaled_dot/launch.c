/* Queues a scaled dot. A plan that needs panels goes through the problem in pieces, which take
 * turns in the workspace. */
#include "cuda/launch.h"

#include "backends/loops.h"
#include "cuda/driver.h"
#include "cuda/scaled_dot/blas.h"
#include "cuda/scaled_dot/geometry.h"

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

/* An operand with K contiguous, or with no contiguous axis, is simply dequantised. */
static cudaError_t dequantize(const sd_launch *l, const sd_panel_args *a, int64_t count) {
    sd_problem problem = {SD_DEQUANTIZE, .convert = {a->to, SOFTDOT_BF16, 2, a->from, .k = a->k}};
    const bool swizzled = a->from.swizzled;
    const int64_t row[SD_MAX_VIEWS] = {
        a->to_pitch, a->from.row_stride,
        swizzled ? 0 : a->from.scale_row_stride, [SD_ROW] = swizzled};
    const int64_t matrix[SD_MAX_VIEWS] = {a->to_batch_stride, a->batch_stride[0],
                                          a->batch_stride[1], a->batch_stride[2]};
    sd_add_loop(&problem.convert.rows, count, matrix);
    sd_add_loop(&problem.convert.rows, a->rows, row);
    sd_finish_loops(&problem.convert.rows);
    sd_cuda_plan plan;
    sd_cuda_make_plan(l->gpu, &problem, &plan);
    sd_launch own = sd_launch_of(l->gpu, l->stream, &plan);
    own.early = l->early;
    return sd_launch_convert(&own, &problem, &plan, true);
}

/* Makes an operand ready for cuBLASLt, taking what room it needs from `*workspace`. */
static cudaError_t prepare(sd_launch l, const sd_dot_problem *p, int view, bool fp8,
                           char **workspace, sd_blas_operand *operand) {
    const sd_matrix *m = sd_operand_of(p, view);
    const int64_t rows = view == SD_A ? p->m : p->n, *stride = &p->batch.stride[0][view];
    const int64_t count = sd_distinct_matrices(p, view, p->batch.count);
    const sd_panel_layout layout = sd_panel_layout_of(p, view, rows, fp8);
    if (layout.in_place) {
        *operand = (sd_blas_operand){m->data, NULL, layout.across, layout.pitch, stride[0]};
        return cudaSuccess;
    }
    sd_panel_args args = {*m,           {stride[0], stride[1], stride[2]}, rows, p->k, *workspace,
                          layout.pitch, .to_batch_stride = layout.bytes};
    args.row_scales = fp8 ? (float *)(args.to + sd_round_up(rows * layout.pitch, 256)) : NULL;
    args.packed = sd_rows_aligned(m->data, m->unit_stride, &p->batch, view, 8);
    *operand = (sd_blas_operand){args.to, args.row_scales, layout.across, layout.pitch,
                                 count > 1 ? layout.bytes : 0};
    *workspace += count * layout.bytes;
    if (!fp8 && !layout.across)
        return dequantize(&l, &args, count);
    l.blocks[0] = sd_ceil_div(rows, fp8 ? 8 : 256);
    l.blocks[1] = fp8 ? 1 : sd_ceil_div(p->k, INT64_C(2) * SOFTDOT_MX_BLOCK);
    l.blocks[2] = count;
    return sd_start(&l, fp8 ? sd_fold_kernel(m->type) : sd_across_kernel(m->type), &args);
}

/* p with its C at `memory`. A panel of B has room for whole eights of rows, whose products go
 * unused. */
static sd_dot_problem with_staged_c(const sd_dot_problem *p, char *memory, bool b_in_place) {
    sd_dot_problem q = *p;
    q.c = memory;
    q.c_type = SOFTDOT_F32;
    q.c_column_stride = sizeof(float);
    q.c_row_stride = sd_staged_pitch(p->n);
    q.batch.stride[0][SD_C] = p->m * q.c_row_stride;
    q.n = b_in_place ? p->n : sd_round_up(p->n, 8);
    return q;
}

static cudaError_t copy_to_c(const sd_launch *l, const sd_dot_problem *p,
                             const sd_dot_problem *staged) {
    const int64_t runs = sd_ceil_div(p->n, SD_COPY_OUT_RUN);
    const sd_copy_out_args args = {(const float *)staged->c,
                                   staged->c_row_stride / (int64_t)sizeof(float),
                                   (unsigned)p->m,
                                   (int)p->n,
                                   sd_divisor_of(runs),
                                   p->c,
                                   p->c_type,
                                   p->batch.stride[0][SD_C],
                                   p->c_row_stride,
                                   p->c_column_stride};
    const sd_launch own = {l->gpu,
                           l->stream,
                           {sd_ceil_div(p->m * runs, 256 / SD_WARP), p->batch.count, 1},
                           .threads = 256};
    return sd_start(&own, sd_copy_out_kernel(), &args);
}

static cudaError_t launch_library(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                                  char *workspace) {
    const bool fp8 = plan->kernel == SD_CUDA_DOT_FP8;
    sd_blas_operand a, b;
    float *alpha =
        p->a.tensor_scale || p->b.tensor_scale ? (float *)(workspace + SD_BLAS_WORKSPACE) : NULL;
    char *const panels = workspace + SD_BLAS_WORKSPACE + SD_ALPHA_BYTES, *next = panels;
    cudaError_t error = prepare(l, p, SD_A, fp8, &next, &a);
    l.early = next > panels; /* B is decoded beside A */
    if (error == cudaSuccess)
        error = prepare(l, p, SD_B, fp8, &next, &b);
    if (error == cudaSuccess && alpha)
        error = sd_start(&(sd_launch){l.gpu, l.stream, {1, 1, 1}, .threads = 1, .early = true},
                         sd_alpha_kernel(),
                         &(sd_alpha_args){{p->a.tensor_scale, p->b.tensor_scale}, alpha});
    if (error != cudaSuccess)
        return error;
    const sd_dot_problem q = plan->staged_c ? with_staged_c(p, next, b.data == p->b.data) : *p;
    if (sd_blas_multiply(&q, &a, &b, alpha, workspace, SD_BLAS_WORKSPACE, l.stream))
        return plan->staged_c ? copy_to_c(&l, p, &q) : cudaSuccess;
    const sd_cuda_plan own = sd_mma_plan(l.gpu, p);
    return launch_mma(l, p, &own);
}

/* The piece that begins at step `batch` of the loops, and at this row and column of C. */
static sd_dot_problem piece_at(const sd_dot_problem *p, const sd_cuda_plan *plan, int64_t batch,
                               int64_t row, int64_t column) {
    const int last = p->batch.rank - 1;
    int64_t offset[SD_DOT_VIEWS];
    sd_loop_offsets(&p->batch, batch, SD_DOT_VIEWS, offset);
    sd_dot_problem q = *p;
    offset[SD_A] += row * p->a.row_stride;
    offset[SD_A_SCALES] += sd_scale_row_offset(&p->a, row);
    offset[SD_B] += column * p->b.row_stride;
    offset[SD_B_SCALES] += sd_scale_row_offset(&p->b, column);
    q.a = sd_matrix_at(&p->a, offset + SD_A);
    q.b = sd_matrix_at(&p->b, offset + SD_B);
    q.c += offset[SD_C] + row * p->c_row_stride + column * p->c_column_stride;
    q.m = sd_min(plan->piece.m, p->m - row);
    q.n = sd_min(plan->piece.n, p->n - column);
    q.batch.rank = 1;
    q.batch.count = q.batch.extent[0] =
        sd_min(plan->piece.batch, p->batch.extent[last] - batch % p->batch.extent[last]);
    memcpy(q.batch.stride[0], p->batch.stride[last], sizeof q.batch.stride[0]);
    return q;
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
    for (int64_t batch = 0; batch < p.batch.count;
         batch += piece_at(&p, plan, batch, 0, 0).batch.count)
        for (int64_t row = 0; row < p.m; row += plan->piece.m)
            for (int64_t column = 0; column < p.n && error == cudaSuccess;
                 column += plan->piece.n) {
                const sd_dot_problem piece = piece_at(&p, plan, batch, row, column);
                error = streams ? launch_stream(l, &piece, plan, &layout, workspace)
                        : plan->kernel == SD_CUDA_DOT_FUSED
                            ? launch_fused(l, &piece, plan, workspace)
                            : launch_library(l, &piece, plan, workspace);
            }
    return error;
}
