#include "cuda/plan.h"

#define CONVERT_THREADS 256

const sd_cuda_variant sd_cuda_variants[] = {
    {"softmax_rows_warp_r8", SD_CUDA_ROWS, SD_SCOPE_WARP, 8},
    {"softmax_rows_warp_r16", SD_CUDA_ROWS, SD_SCOPE_WARP, 16},
    {"softmax_rows_block_r8", SD_CUDA_ROWS, SD_SCOPE_BLOCK, 8},
    {"softmax_rows_block_r16", SD_CUDA_ROWS, SD_SCOPE_BLOCK, 16},
    {"softmax_rows_block_r32", SD_CUDA_ROWS, SD_SCOPE_BLOCK, 32},
    {"softmax_rows_cluster_r8", SD_CUDA_ROWS, SD_SCOPE_CLUSTER, 8},
    {"softmax_rows_cluster_r16", SD_CUDA_ROWS, SD_SCOPE_CLUSTER, 16},
    {"softmax_rows_cluster_r32", SD_CUDA_ROWS, SD_SCOPE_CLUSTER, 32},
    {"softmax_ragged_warp_r8", SD_CUDA_RAGGED, SD_SCOPE_WARP, 8},
    {"softmax_ragged_warp_r16", SD_CUDA_RAGGED, SD_SCOPE_WARP, 16},
    {"softmax_ragged_warp_r32", SD_CUDA_RAGGED, SD_SCOPE_WARP, 32},
    {"softmax_ragged_block_r8", SD_CUDA_RAGGED, SD_SCOPE_BLOCK, 8},
    {"softmax_ragged_block_r16", SD_CUDA_RAGGED, SD_SCOPE_BLOCK, 16},
    {"softmax_ragged_block_r32", SD_CUDA_RAGGED, SD_SCOPE_BLOCK, 32},
    {"softmax_ragged_cluster_r8", SD_CUDA_RAGGED, SD_SCOPE_CLUSTER, 8},
    {"softmax_ragged_cluster_r16", SD_CUDA_RAGGED, SD_SCOPE_CLUSTER, 16},
    {"softmax_ragged_cluster_r32", SD_CUDA_RAGGED, SD_SCOPE_CLUSTER, 32},
    {"softmax_ragged_split_r32", SD_CUDA_RAGGED, SD_SCOPE_SPLIT, 32},
    {"softmax_flat_r2", SD_CUDA_FLAT, SD_SCOPE_WARP, 2},
    {"softmax_flat_r4", SD_CUDA_FLAT, SD_SCOPE_WARP, 4},
    {"softmax_flat_r6", SD_CUDA_FLAT, SD_SCOPE_WARP, 6},
    {"softmax_flat_r8", SD_CUDA_FLAT, SD_SCOPE_WARP, 8},
    {"softmax_flat_r10", SD_CUDA_FLAT, SD_SCOPE_WARP, 10},
    {"softmax_flat_r12", SD_CUDA_FLAT, SD_SCOPE_WARP, 12},
    {"softmax_flat_r14", SD_CUDA_FLAT, SD_SCOPE_WARP, 14},
    {"softmax_flat_r16", SD_CUDA_FLAT, SD_SCOPE_WARP, 16},
    {"softmax_columns_block_r8", SD_CUDA_COLUMNS, SD_SCOPE_BLOCK, 8},
    {"softmax_columns_block_r16", SD_CUDA_COLUMNS, SD_SCOPE_BLOCK, 16},
    {"softmax_columns_block_r32", SD_CUDA_COLUMNS, SD_SCOPE_BLOCK, 32},
    {"softmax_columns_cluster_r16", SD_CUDA_COLUMNS, SD_SCOPE_CLUSTER, 16},
    {"softmax_columns_cluster_r32", SD_CUDA_COLUMNS, SD_SCOPE_CLUSTER, 32},
    {"softmax_columns_split_r16", SD_CUDA_COLUMNS, SD_SCOPE_SPLIT, 16},
    {"softmax_strided_block_r4", SD_CUDA_STRIDED, SD_SCOPE_BLOCK, 4},
    {"softmax_strided_block_r16", SD_CUDA_STRIDED, SD_SCOPE_BLOCK, 16},
    {"softmax_strided_block_r32", SD_CUDA_STRIDED, SD_SCOPE_BLOCK, 32},
    {"softmax_strided_cluster_r16", SD_CUDA_STRIDED, SD_SCOPE_CLUSTER, 16},
    {"softmax_strided_cluster_r32", SD_CUDA_STRIDED, SD_SCOPE_CLUSTER, 32},
    {"softmax_strided_split_r16", SD_CUDA_STRIDED, SD_SCOPE_SPLIT, 16},
    {"softmax_f64", .kernel = SD_CUDA_F64},
    {"quantize", .kernel = SD_CUDA_QUANTIZE},
    {"dequantize", .kernel = SD_CUDA_DEQUANTIZE},
    {"dot_mma_16x64", .kernel = SD_CUDA_DOT_THIN},
    {"dot_mma_64x64", .kernel = SD_CUDA_DOT_SMALL},
    {"dot_mma_128x64", .kernel = SD_CUDA_DOT_LARGE},
    {"dot_mma_planes", .kernel = SD_CUDA_DOT_PLANES},
    {.name = NULL},
};

const sd_cuda_variant *sd_cuda_variant_of(const sd_cuda_plan *plan) {
    const sd_cuda_variant *v = sd_cuda_variants;
    while (v->name && (v->kernel != plan->kernel || v->scope != plan->scope ||
                       v->registers != plan->registers))
        v++;
    return v;
}

static void plan_convert(const sd_problem *problem, sd_cuda_plan *plan) {
    const sd_convert_problem *p = &problem->convert;
    const int64_t chunks = p->rows.count * SOFTDOT_MX_SCALES(p->k) * (SOFTDOT_MX_BLOCK / SD_CHUNK);
    plan->kernel = problem->operation == SD_QUANTIZE ? SD_CUDA_QUANTIZE : SD_CUDA_DEQUANTIZE;
    plan->threads = CONVERT_THREADS;
    plan->blocks = sd_ceil_div(chunks, CONVERT_THREADS);
}

static const struct {
    int m, n, warps, a_warps, b_warps, planes;
} dot_tiles[SD_CUDA_KERNELS] = {
    [SD_CUDA_DOT_THIN] = {SD_DOT_THIN},
    [SD_CUDA_DOT_SMALL] = {SD_DOT_SMALL},
    [SD_CUDA_DOT_LARGE] = {SD_DOT_LARGE},
    [SD_CUDA_DOT_PLANES] = {SD_DOT_PLANES},
};

static int64_t dot_blocks(const sd_dot_problem *p, sd_cuda_kernel kernel) {
    return p->batch.count * sd_ceil_div(p->m, dot_tiles[kernel].m) *
           sd_ceil_div(p->n, dot_tiles[kernel].n);
}

static bool exact_in_bf16(softdot_dtype dtype) {
    return sd_is_mx(dtype) || dtype == SOFTDOT_BF16;
}

static void plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, sd_cuda_plan *plan) {
    if (!exact_in_bf16(p->a.type) || !exact_in_bf16(p->b.type))
        plan->kernel = SD_CUDA_DOT_PLANES;
    else if (p->m <= dot_tiles[SD_CUDA_DOT_THIN].m)
        plan->kernel = SD_CUDA_DOT_THIN;
    else if (p->m > dot_tiles[SD_CUDA_DOT_SMALL].m &&
             4 * dot_blocks(p, SD_CUDA_DOT_LARGE) >= INT64_C(3) * gpu->multiprocessors)
        plan->kernel = SD_CUDA_DOT_LARGE;
    else
        plan->kernel = SD_CUDA_DOT_SMALL;
    const sd_cuda_kernel k = plan->kernel;
    const int stages = 2, row_bytes = SD_DOT_TILE_DEPTH * 2;
    plan->threads = (dot_tiles[k].warps + dot_tiles[k].a_warps + dot_tiles[k].b_warps) * SD_WARP;
    plan->blocks = dot_blocks(p, k);
    plan->shared_bytes =
        stages * dot_tiles[k].planes * (dot_tiles[k].m + dot_tiles[k].n) * row_bytes;
}

void sd_cuda_make_plan(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan) {
    *plan = (sd_cuda_plan){.segments = 1};
    switch (problem->operation) {
    case SD_SOFTMAX: sd_cuda_plan_softmax(gpu, &problem->softmax, plan); break;
    case SD_QUANTIZE:
    case SD_DEQUANTIZE: plan_convert(problem, plan); break;
    case SD_SCALED_DOT: plan_dot(gpu, &problem->dot, plan); break;
    }
}
