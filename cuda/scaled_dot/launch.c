/* Queues a scaled dot. A plan that needs panels goes through the problem in pieces, which take
 * turns in the workspace. */
#include "cuda/launch.h"

#include "backends/loops.h"
#include "cuda/driver.h"
#include "cuda/scaled_dot/blas.h"
#include "cuda/scaled_dot/plan.h"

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
    const sd_dot_args args = {sd_is_packed(&p->a, &p->batch, SD_A),
                              sd_is_packed(&p->b, &p->batch, SD_B), is_paired(p), *p};
    l = sd_launch_of(l.gpu, l.stream, plan);
    return sd_start(&l, sd_mma_kernel(plan->kernel), &args);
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

static cudaError_t launch_fused(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                                void *workspace) {
    const int columns = plan->registers, tile_tokens = sd_tile_tokens(p->a.type, columns);
    const int64_t *stride = p->batch.stride[0], steps = sd_ceil_div(p->k, SD_FUSED_DEPTH);
    const int64_t tiles = sd_ceil_div(p->m, tile_tokens),
                  row_tiles = sd_ceil_div(p->n, SD_FUSED_ROWS);
    const int64_t panels = sd_distinct_matrices(p, SD_A, p->batch.count);
    const sd_token_panel panel = {workspace,
                                  panels > 1 ? tiles * steps * columns * SD_FUSED_DEPTH * 2 : 0,
                                  (int)p->m,
                                  tile_tokens,
                                  sd_planes_of(p->a.type),
                                  (int)steps};
    const sd_tokens_args packing = {panel,   p->a,      {stride[SD_A], stride[SD_A_SCALES]}, p->k,
                                    columns, p->b.type, sd_is_packed(&p->a, &p->batch, SD_A)};
    const sd_launch first = {
        l.gpu, l.stream, {steps, sd_ceil_div(p->m, 16), panels}, .threads = 256};
    /* Two kernels can share a multiprocessor only if they divide its memory alike. */
    const void *kernels[] = {sd_tokens_kernel(), sd_wgmma_kernel(p->b.type, columns)};
    cudaError_t error = cudaSuccess;
    for (int i = 0; i < 2 && error == cudaSuccess; i++)
        error = cudaFuncSetAttribute(kernels[i], cudaFuncAttributePreferredSharedMemoryCarveout,
                                     cudaSharedmemCarveoutMaxShared);
    if (error == cudaSuccess)
        error = sd_start(&first, kernels[0], &packing);
    if (error != cudaSuccess)
        return error;

    const int c_bytes = sd_unit_bytes(p->c_type);
    const bool along_tokens = p->m > 1 && p->c_row_stride == c_bytes;
    sd_fused_args args = {
        .panel = panel,
        .scales = p->b.scales,
        .scale_row_stride = p->b.scale_row_stride,
        .stages = plan->stages,
        .rows = (int)p->n,
        .blocks = (int)(p->k / SOFTDOT_MX_BLOCK),
        .splits = sd_divisor_of(plan->segments),
        .token_tiles = sd_divisor_of(tiles),
        .row_tiles = sd_divisor_of(row_tiles),
        .c = p->c,
        .c_type = p->c_type,
        .c_row_stride = p->c_column_stride,
        .c_token_stride = p->c_row_stride,
        .along_tokens = along_tokens,
        .c_packed = (along_tokens || p->c_column_stride == c_bytes) &&
                    sd_rows_aligned(p->c, along_tokens ? p->c_column_stride : p->c_row_stride,
                                    &p->batch, SD_C, 4 * c_bytes)};
    memcpy(args.batch_stride, stride, sizeof args.batch_stride);
    if (!map_weights(args.weight_map, p))
        return cudaErrorInvalidValue;
    l.blocks[0] = plan->segments * tiles * row_tiles * p->batch.count;
    l.cluster = (int)plan->segments;
    l.early = true;
    return sd_start(&l, kernels[1], &args);
}

/* An operand with K contiguous, or with no contiguous axis, is simply dequantised. */
static cudaError_t dequantize(const sd_launch *l, const sd_panel_args *a, int64_t count) {
    sd_problem problem = {SD_DEQUANTIZE, .convert = {a->to, SOFTDOT_BF16, 2, a->from, .k = a->k}};
    const int64_t row[SD_MAX_VIEWS] = {a->to_pitch, a->from.row_stride, a->from.scale_row_stride};
    const int64_t matrix[SD_MAX_VIEWS] = {a->to_batch_stride, a->batch_stride[0],
                                          a->batch_stride[1]};
    sd_add_loop(&problem.convert.rows, count, matrix);
    sd_add_loop(&problem.convert.rows, a->rows, row);
    sd_finish_loops(&problem.convert.rows);
    sd_cuda_plan plan;
    sd_cuda_make_plan(l->gpu, &problem, &plan);
    sd_launch own = sd_launch_of(l->gpu, l->stream, &plan);
    own.early = l->early;
    return sd_launch_convert(&own, &problem, &plan);
}

/* Makes an operand ready for cuBLASLt, taking what room it needs from `*workspace`. */
static cudaError_t prepare(sd_launch l, const sd_dot_problem *p, int view, bool fp8,
                           char **workspace, sd_blas_operand *operand) {
    const sd_matrix *m = view == SD_A ? &p->a : &p->b;
    const int64_t rows = view == SD_A ? p->m : p->n, *stride = &p->batch.stride[0][view];
    const int64_t count = sd_distinct_matrices(p, view, p->batch.count);
    const sd_panel_layout layout = sd_panel_layout_of(p, view, rows, fp8);
    if (layout.in_place) {
        *operand = (sd_blas_operand){m->data, NULL, layout.across, layout.pitch, stride[0]};
        return cudaSuccess;
    }
    sd_panel_args args = {*m,           {stride[0], stride[1]},         rows, p->k, *workspace,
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

static cudaError_t launch_library(sd_launch l, const sd_dot_problem *p, const sd_cuda_plan *plan,
                                  char *workspace) {
    const bool fp8 = plan->kernel == SD_CUDA_DOT_FP8;
    sd_blas_operand a, b;
    char *next = workspace + SD_BLAS_WORKSPACE;
    cudaError_t error = prepare(l, p, SD_A, fp8, &next, &a);
    l.early = next > workspace + SD_BLAS_WORKSPACE; /* B is decoded beside A */
    if (error == cudaSuccess)
        error = prepare(l, p, SD_B, fp8, &next, &b);
    if (error != cudaSuccess || sd_blas_multiply(p, &a, &b, workspace, SD_BLAS_WORKSPACE, l.stream))
        return error;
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
    q.a = sd_matrix_at(&p->a, offset[SD_A] + row * p->a.row_stride,
                       offset[SD_A_SCALES] + row * p->a.scale_row_stride);
    q.b = sd_matrix_at(&p->b, offset[SD_B] + column * p->b.row_stride,
                       offset[SD_B_SCALES] + column * p->b.scale_row_stride);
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
    if (plan->workspace_bytes == 0)
        return launch_mma(l, given, plan);
    const sd_dot_problem p = plan->swapped ? sd_dot_swapped(given) : *given;
    cudaError_t error = cudaSuccess;
    for (int64_t batch = 0; batch < p.batch.count;
         batch += piece_at(&p, plan, batch, 0, 0).batch.count)
        for (int64_t row = 0; row < p.m; row += plan->piece.m)
            for (int64_t column = 0; column < p.n && error == cudaSuccess;
                 column += plan->piece.n) {
                const sd_dot_problem piece = piece_at(&p, plan, batch, row, column);
                error = plan->kernel == SD_CUDA_DOT_FUSED
                            ? launch_fused(l, &piece, plan, workspace)
                            : launch_library(l, &piece, plan, workspace);
            }
    return error;
}
