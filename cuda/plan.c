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
    {"softmax_strips_r2", SD_CUDA_STRIPS, SD_SCOPE_WARP, 2},
    {"softmax_strips_r4", SD_CUDA_STRIPS, SD_SCOPE_WARP, 4},
    {"softmax_strips_r6", SD_CUDA_STRIPS, SD_SCOPE_WARP, 6},
    {"softmax_strips_r8", SD_CUDA_STRIPS, SD_SCOPE_WARP, 8},
    {"softmax_strips_r10", SD_CUDA_STRIPS, SD_SCOPE_WARP, 10},
    {"softmax_strips_r12", SD_CUDA_STRIPS, SD_SCOPE_WARP, 12},
    {"softmax_strips_r14", SD_CUDA_STRIPS, SD_SCOPE_WARP, 14},
    {"softmax_strips_r16", SD_CUDA_STRIPS, SD_SCOPE_WARP, 16},
    {"softmax_staged_block", SD_CUDA_STAGED, SD_SCOPE_BLOCK, 0},
    {"softmax_staged_cluster", SD_CUDA_STAGED, SD_SCOPE_CLUSTER, 0},
    {"softmax_staged_split", SD_CUDA_STAGED, SD_SCOPE_SPLIT, 0},
    {"softmax_columns_block_r8", SD_CUDA_COLUMNS, SD_SCOPE_BLOCK, 8},
    {"softmax_columns_block_r16", SD_CUDA_COLUMNS, SD_SCOPE_BLOCK, 16},
    {"softmax_columns_block_r32", SD_CUDA_COLUMNS, SD_SCOPE_BLOCK, 32},
    {"softmax_columns_cluster_r8", SD_CUDA_COLUMNS, SD_SCOPE_CLUSTER, 8},
    {"softmax_columns_cluster_r16", SD_CUDA_COLUMNS, SD_SCOPE_CLUSTER, 16},
    {"softmax_columns_cluster_r32", SD_CUDA_COLUMNS, SD_SCOPE_CLUSTER, 32},
    {"softmax_columns_split_r16", SD_CUDA_COLUMNS, SD_SCOPE_SPLIT, 16},
    {"softmax_strided_block_r4", SD_CUDA_STRIDED, SD_SCOPE_BLOCK, 4},
    {"softmax_strided_block_r16", SD_CUDA_STRIDED, SD_SCOPE_BLOCK, 16},
    {"softmax_strided_block_r32", SD_CUDA_STRIDED, SD_SCOPE_BLOCK, 32},
    {"softmax_strided_cluster_r4", SD_CUDA_STRIDED, SD_SCOPE_CLUSTER, 4},
    {"softmax_strided_cluster_r16", SD_CUDA_STRIDED, SD_SCOPE_CLUSTER, 16},
    {"softmax_strided_cluster_r32", SD_CUDA_STRIDED, SD_SCOPE_CLUSTER, 32},
    {"softmax_strided_split_r16", SD_CUDA_STRIDED, SD_SCOPE_SPLIT, 16},
    {"extras_packed_warp", SD_CUDA_EXTRAS_PACKED, .scope = SD_SCOPE_WARP},
    {"extras_packed_block", SD_CUDA_EXTRAS_PACKED, .scope = SD_SCOPE_BLOCK},
    {"extras_packed_cluster", SD_CUDA_EXTRAS_PACKED, .scope = SD_SCOPE_CLUSTER},
    {"extras_packed_split", SD_CUDA_EXTRAS_PACKED, .scope = SD_SCOPE_SPLIT},
    {"extras_single_warp", SD_CUDA_EXTRAS_SINGLE, .scope = SD_SCOPE_WARP},
    {"extras_single_block", SD_CUDA_EXTRAS_SINGLE, .scope = SD_SCOPE_BLOCK},
    {"extras_single_cluster", SD_CUDA_EXTRAS_SINGLE, .scope = SD_SCOPE_CLUSTER},
    {"extras_single_split", SD_CUDA_EXTRAS_SINGLE, .scope = SD_SCOPE_SPLIT},
    {"softmax_f64", .kernel = SD_CUDA_F64},
    {"quantize", .kernel = SD_CUDA_QUANTIZE},
    {"dequantize", .kernel = SD_CUDA_DEQUANTIZE},
    {"quantize_packed", .kernel = SD_CUDA_QUANTIZE_PACKED},
    {"dequantize_packed", .kernel = SD_CUDA_DEQUANTIZE_PACKED},
    {"dot_mma_16x64", .kernel = SD_CUDA_DOT_THIN},
    {"dot_mma_64x64", .kernel = SD_CUDA_DOT_SMALL},
    {"dot_mma_128x64", .kernel = SD_CUDA_DOT_LARGE},
    {"dot_mma_planes", .kernel = SD_CUDA_DOT_PLANES},
    {"dot_mma_stored", .kernel = SD_CUDA_DOT_STORED},
    {"dot_stream_8", SD_CUDA_DOT_STREAM, .registers = 8},
    {"dot_stream_16", SD_CUDA_DOT_STREAM, .registers = 16},
    {"dot_stream_32", SD_CUDA_DOT_STREAM, .registers = 32},
    {"dot_wgmma_small", .kernel = SD_CUDA_DOT_BOTH},
    {"dot_wgmma_32x128", SD_CUDA_DOT_FUSED, .registers = 32},
    {"dot_wgmma_64x128", SD_CUDA_DOT_FUSED, .registers = 64},
    {"dot_wgmma_128x128", SD_CUDA_DOT_FUSED, .registers = 128},
    {"dot_cublas_bf16", .kernel = SD_CUDA_DOT_PANELS},
    {"dot_cublas_fp8", .kernel = SD_CUDA_DOT_FP8},
    {.name = NULL},
};

const sd_cuda_variant *sd_cuda_variant_of(const sd_cuda_plan *plan) {
    const sd_cuda_variant *v = sd_cuda_variants;
    while (v->name && (v->kernel != plan->kernel || v->scope != plan->scope ||
                       v->registers != plan->registers))
        v++;
    return v;
}

static bool suits_packed(const sd_convert_problem *p) {
    const int bits = sd_dtype_bits(p->q.type);
    return sd_is_mx(p->q.type) && !p->q.swizzled && p->rows.rank == 1 &&
           p->k % SOFTDOT_MX_BLOCK == 0 && p->rows.count * p->k / SD_CHUNK < INT32_MAX &&
           p->plain_stride == sd_unit_bytes(p->plain_type) && p->q.unit_stride == 1 &&
           (p->q.scale_stride == 1 || p->k == SOFTDOT_MX_BLOCK) &&
           sd_loops_aligned(&p->rows, SD_PLAIN, p->plain, 16) &&
           sd_loops_aligned(&p->rows, SD_ELEMENTS, p->q.data, bits == 6 ? 4 : 2 * bits);
}

static void plan_convert(const sd_problem *problem, sd_cuda_plan *plan) {
    const sd_convert_problem *p = &problem->convert;
    const int64_t chunks = p->rows.count * SOFTDOT_MX_SCALES(p->k) * (SOFTDOT_MX_BLOCK / SD_CHUNK);
    const bool packed = suits_packed(p);
    if (problem->operation == SD_QUANTIZE)
        plan->kernel = packed ? SD_CUDA_QUANTIZE_PACKED : SD_CUDA_QUANTIZE;
    else
        plan->kernel = packed ? SD_CUDA_DEQUANTIZE_PACKED : SD_CUDA_DEQUANTIZE;
    plan->threads = CONVERT_THREADS;
    const int64_t each = packed                               ? SD_PACKED_CHUNKS
                         : plan->kernel == SD_CUDA_DEQUANTIZE ? SD_DEQUANTIZE_CHUNKS
                                                              : 1;
    plan->blocks = sd_ceil_div(chunks, each * CONVERT_THREADS);
}

void sd_cuda_make_plan(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan) {
    *plan = (sd_cuda_plan){.segments = 1};
    switch (problem->operation) {
    case SD_SOFTMAX: sd_cuda_plan_softmax(gpu, problem, plan); break;
    case SD_QUANTIZE:
    case SD_DEQUANTIZE: plan_convert(problem, plan); break;
    case SD_SCALED_DOT: sd_cuda_plan_dot(gpu, &problem->dot, plan); break;
    }
}
