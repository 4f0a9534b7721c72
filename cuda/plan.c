#include "cuda/plan.h"

#include "cuda/softmax/geometry.h"

#define CONVERT_THREADS 256

#define SOFTMAX(name, kernel, scope_name, scope, registers)                                        \
    {                                                                                              \
        "softmax_" #name #scope_name "_r" #registers, SD_CUDA_SOFTMAX_##kernel, SD_SCOPE_##scope,  \
            registers, false                                                                       \
    }
#define IN_SIZES(name, kernel, scope_name, scope, least)                                           \
    SOFTMAX(name, kernel, scope_name, scope, least), SOFTMAX(name, kernel, scope_name, scope, 16), \
        SOFTMAX(name, kernel, scope_name, scope, 32)
#define SHORT_LINES(name, kernel)                                                                  \
    SOFTMAX(name, kernel, , WARP, 2), SOFTMAX(name, kernel, , WARP, 4),                            \
        SOFTMAX(name, kernel, , WARP, 6), SOFTMAX(name, kernel, , WARP, 8),                        \
        SOFTMAX(name, kernel, , WARP, 10), SOFTMAX(name, kernel, , WARP, 12),                      \
        SOFTMAX(name, kernel, , WARP, 14), SOFTMAX(name, kernel, , WARP, 16)
#define IN_SCOPES(name, kernel, suffix)                                                            \
    {"softmax_" #name "_warp" suffix, SD_CUDA_SOFTMAX_##kernel, SD_SCOPE_WARP, 0, true},           \
        {"softmax_" #name "_block" suffix, SD_CUDA_SOFTMAX_##kernel, SD_SCOPE_BLOCK, 0, true},     \
        {"softmax_" #name "_cluster" suffix, SD_CUDA_SOFTMAX_##kernel, SD_SCOPE_CLUSTER, 0, true}, \
    {                                                                                              \
        "softmax_" #name "_split" suffix, SD_CUDA_SOFTMAX_##kernel, SD_SCOPE_SPLIT, 0, true        \
    }
#define SHORT_ROWS(name, kernel, scope, values)                                                    \
    {                                                                                              \
        "softmax_" name "_options_r" #values, SD_CUDA_SOFTMAX_##kernel, SD_SCOPE_##scope, values,  \
            true                                                                                   \
    }

const sd_cuda_variant sd_cuda_variants[] = {
    SOFTMAX(rows, ROWS, _warp, WARP, 8),
    SOFTMAX(rows, ROWS, _warp, WARP, 16),
    IN_SIZES(rows, ROWS, _block, BLOCK, 8),
    IN_SIZES(rows, ROWS, _cluster, CLUSTER, 8),
    IN_SCOPES(rows, ROWS, "_options"),
    SHORT_ROWS("rows_warp", ROWS, WARP, 24),
    SHORT_ROWS("rows_warp", ROWS, WARP, 32),
    SHORT_ROWS("rows_block", ROWS, BLOCK, 24),
    SHORT_ROWS("rows_block", ROWS, BLOCK, 32),
    IN_SIZES(ragged, RAGGED, _warp, WARP, 8),
    IN_SIZES(ragged, RAGGED, _block, BLOCK, 8),
    IN_SIZES(ragged, RAGGED, _cluster, CLUSTER, 8),
    SOFTMAX(ragged, RAGGED, _split, SPLIT, 32),
    IN_SCOPES(ragged, RAGGED, "_options"),
    SHORT_ROWS("ragged_warp", RAGGED, WARP, 24),
    SHORT_ROWS("ragged_warp", RAGGED, WARP, 32),
    SHORT_ROWS("ragged_block", RAGGED, BLOCK, 24),
    SHORT_ROWS("ragged_block", RAGGED, BLOCK, 32),
    {"softmax_sweep_block", SD_CUDA_SOFTMAX_SWEEP, SD_SCOPE_BLOCK, .options = true},
    {"softmax_sweep_cluster", SD_CUDA_SOFTMAX_SWEEP, SD_SCOPE_CLUSTER, .options = true},
    SHORT_LINES(flat, FLAT),
    {"softmax_flat_options", SD_CUDA_SOFTMAX_FLAT, .options = true},
    IN_SIZES(columns4, COLUMNS4, _block, BLOCK, 8),
    IN_SIZES(columns4, COLUMNS4, _cluster, CLUSTER, 8),
    SOFTMAX(columns4, COLUMNS4, _split, SPLIT, 16),
    IN_SIZES(columns1, COLUMNS1, _block, BLOCK, 4),
    IN_SIZES(columns1, COLUMNS1, _cluster, CLUSTER, 4),
    SOFTMAX(columns1, COLUMNS1, _split, SPLIT, 16),
    SHORT_LINES(strips, STRIPS),
    {"softmax_staged_block", SD_CUDA_SOFTMAX_STAGED, .scope = SD_SCOPE_BLOCK},
    {"softmax_staged_cluster", SD_CUDA_SOFTMAX_STAGED, .scope = SD_SCOPE_CLUSTER},
    {"softmax_staged_split", SD_CUDA_SOFTMAX_STAGED, .scope = SD_SCOPE_SPLIT},
    IN_SCOPES(any_strides, ANY_STRIDES, ""),
    {"softmax_f64", .kernel = SD_CUDA_SOFTMAX_F64},
    {"loss_rows", .kernel = SD_CUDA_LOSS_ROWS},
    {"sample", .kernel = SD_CUDA_SAMPLE},
    {"top_k", .kernel = SD_CUDA_TOP_K},
    {"glue", .kernel = SD_CUDA_GLUE},
    {"quantize", .kernel = SD_CUDA_QUANTIZE},
    {"dequantize", .kernel = SD_CUDA_DEQUANTIZE},
    {"quantize_packed", .kernel = SD_CUDA_QUANTIZE_PACKED},
    {"dequantize_packed", .kernel = SD_CUDA_DEQUANTIZE_PACKED},
    {"fp8_quantize", .kernel = SD_CUDA_FP8_QUANTIZE},
    {"dot_mma_16x64", .kernel = SD_CUDA_DOT_MMA_16X64},
    {"dot_mma_64x64", .kernel = SD_CUDA_DOT_MMA_64X64},
    {"dot_mma_128x64", .kernel = SD_CUDA_DOT_MMA_128X64},
    {"dot_mma_planes", .kernel = SD_CUDA_DOT_MMA_PLANES},
    {"dot_mma_stored", .kernel = SD_CUDA_DOT_MMA_STORED},
    {"dot_stream_8", SD_CUDA_DOT_STREAM, .size = 8},
    {"dot_stream_16", SD_CUDA_DOT_STREAM, .size = 16},
    {"dot_stream_32", SD_CUDA_DOT_STREAM, .size = 32},
    {"dot_wgmma_small", .kernel = SD_CUDA_DOT_WGMMA_SMALL},
    {"dot_wgmma", .kernel = SD_CUDA_DOT_WGMMA},
    {"dot_wgmma_bf16", .kernel = SD_CUDA_DOT_WGMMA_BF16},
    {"dot_cublas_bf16", .kernel = SD_CUDA_DOT_CUBLAS_BF16},
    {"dot_cublas_f16", .kernel = SD_CUDA_DOT_CUBLAS_F16},
    {"dot_cublas_f32", .kernel = SD_CUDA_DOT_CUBLAS_F32},
    {"dot_cublas_fp8", .kernel = SD_CUDA_DOT_CUBLAS_FP8},
    {.name = NULL},
};

const sd_cuda_variant *sd_cuda_variant_of(const sd_cuda_plan *plan) {
    const sd_cuda_scope scope =
        plan->kernel == SD_CUDA_SOFTMAX_F64                                      ? SD_SCOPE_WARP
        : plan->kernel == SD_CUDA_SOFTMAX_SWEEP && plan->scope == SD_SCOPE_SPLIT ? SD_SCOPE_BLOCK
                                                                                 : plan->scope;
    const int size = plan->kernel == SD_CUDA_DOT_STREAM ? plan->panel_columns
                     : plan->options && !plan->plain    ? 0
                                                        : plan->registers;
    const sd_cuda_variant *v = sd_cuda_variants;
    while (v->name && (v->kernel != plan->kernel || v->scope != scope || v->size != size ||
                       v->options != plan->options))
        v++;
    return v;
}

static bool suits_packed(const sd_convert_problem *p, bool quantizes) {
    const int bits = sd_dtype_bits(p->q.type);
    const bool gguf = p->q.type == SOFTDOT_E2M1_GGUF;
    return sd_has_packed_decoder(&p->q) && (sd_is_mx(p->q.type) || !quantizes) &&
           p->rows.rank == 1 && p->k % SOFTDOT_MX_BLOCK == 0 &&
           p->rows.count * p->k / SD_CHUNK < INT32_MAX &&
           p->plain_stride == sd_unit_bytes(p->plain_type) && p->q.unit_stride == 1 &&
           (p->q.scale_stride == 1 || p->k == SOFTDOT_MX_BLOCK || gguf) &&
           sd_loops_aligned(&p->rows, SD_PLAIN, p->plain, 16) &&
           sd_loops_aligned(&p->rows, SD_ELEMENTS, p->q.data,
                            gguf        ? 1
                            : bits == 6 ? 4
                                        : 2 * bits);
}

static void plan_convert(const sd_problem *problem, sd_cuda_plan *plan) {
    const sd_convert_problem *p = &problem->convert;
    if (problem->operation == SD_QUANTIZE && p->q.type == SOFTDOT_FP8) {
        plan->kernel = SD_CUDA_FP8_QUANTIZE;
        plan->blocks = sd_fp8_blocks(p);
        plan->threads =
            p->q.blocks.row_shift + p->q.blocks.column_shift > 2 ? CONVERT_THREADS : SD_WARP;
        return;
    }
    const int64_t chunks = p->rows.count * SOFTDOT_MX_SCALES(p->k) * (SOFTDOT_MX_BLOCK / SD_CHUNK);
    const bool packed = suits_packed(p, problem->operation == SD_QUANTIZE);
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

static void plan_items(sd_cuda_kernel kernel, int64_t items, sd_cuda_plan *plan) {
    plan->kernel = kernel;
    plan->threads = SD_ITEM_THREADS;
    plan->blocks = sd_ceil_div(items, SD_ITEM_THREADS);
}

/* As many threads up to `most` as give each about eight values. */
static int threads_for(int64_t length, int most) {
    return (int)sd_max(sd_power_of_two_from(sd_min(sd_ceil_div(length, 8), most)), SD_WARP);
}

static void plan_top_k(const sd_softmax_problem *p, sd_cuda_plan *plan) {
    plan->kernel = SD_CUDA_TOP_K;
    plan->blocks = p->lines.count;
    plan->threads = threads_for(p->length, 1024);
    plan->shared_bytes = 2 * SOFTDOT_MAX_TOP_K * (int)sizeof(uint64_t);
}

/* A row takes as few blocks as fit a multiprocessor two at a time, or more if the GPU would be
 * idle. */
static void plan_sample(const sd_gpu *gpu, const sd_softmax_problem *p, sd_cuda_plan *plan) {
    const int64_t shared_run = 52, covered = p->length + 3;
    plan->kernel = SD_CUDA_SAMPLE;
    plan->threads = threads_for(p->length, SD_SAMPLER_THREADS);
    const int64_t fewest = sd_ceil_div(covered, plan->threads * shared_run),
                  idle = sd_min(gpu->multiprocessors / sd_max(p->lines.count, 1),
                                covered / (INT64_C(12) * plan->threads));
    plan->segments = sd_min(sd_max(fewest, idle), gpu->max_cluster);
    const int64_t run = 4 * (sd_ceil_div(covered, 4 * plan->segments * plan->threads) | 1);
    plan->run = (int)run;
    plan->segments = sd_ceil_div(covered, run * plan->threads);
    plan->blocks = p->lines.count * plan->segments;
    plan->shared_bytes = sd_sampler_bytes(plan);
    const int64_t held_bytes = run * plan->threads * (int64_t)sizeof(float);
    plan->holds_row = run <= SD_LONGEST_HELD_RUN &&
                      plan->shared_bytes + held_bytes + SD_STATIC_SHARED <= gpu->shared_bytes;
    plan->shared_bytes += plan->holds_row ? (int)held_bytes : 0;
}

/* Many items get few threads each, since every thread has to find its item's rows. A sum's order
 * must not depend on the number of items. */
static void plan_glue(const sd_gpu *gpu, const sd_glue_problem *p, sd_cuda_plan *plan) {
    const bool many = p->items > INT64_C(8) * gpu->multiprocessors;
    plan->kernel = SD_CUDA_GLUE;
    plan->blocks = p->step == SD_GLUE_FILL ? sd_min(p->items, gpu->multiprocessors) : p->items;
    plan->threads = threads_for(p->columns, p->step == SD_GLUE_ACTIVATE_GRADIENT ||
                                                    (many && p->step != SD_GLUE_FILL)
                                                ? 2 * SD_WARP
                                                : SD_GLUE_THREADS);
    if (p->step == SD_GLUE_BOUNDS)
        plan->blocks = sd_min(1 + p->routing.tokens / 16, gpu->multiprocessors),
        plan->threads = 128;
    if (p->step == SD_GLUE_SORT)
        plan->blocks = p->routing.groups + 1,
        plan->threads = threads_for(8 * p->routing.tokens, 1024);
}

void sd_cuda_make_plan(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan) {
    *plan = (sd_cuda_plan){.blocks = 0};
    switch (problem->operation) {
    case SD_SOFTMAX: sd_cuda_plan_softmax(gpu, problem, plan); break;
    case SD_LOSS_ROWS:
        plan_items(SD_CUDA_LOSS_ROWS, sd_loss_items(&problem->softmax, problem->loss), plan);
        break;
    case SD_SAMPLE: plan_sample(gpu, &problem->softmax, plan); break;
    case SD_TOP_K: plan_top_k(&problem->softmax, plan); break;
    case SD_QUANTIZE:
    case SD_DEQUANTIZE: plan_convert(problem, plan); break;
    case SD_SCALED_DOT: sd_cuda_plan_dot(gpu, &problem->dot, NULL, plan); break;
    case SD_GLUE: plan_glue(gpu, &problem->glue, plan); break;
    }
}
