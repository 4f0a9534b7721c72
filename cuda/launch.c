#include "cuda/launch.h"

#include "cuda/kernels.h"

#define DEFAULT_SHARED_LIMIT (48 << 10)
#define PORTABLE_CLUSTER 8

typedef struct launch {
    const sd_gpu *gpu;
    cudaStream_t stream;
    int64_t blocks;
    int threads, shared_bytes, cluster;
    bool early; /* may start before the kernel ahead of it ends, and then waits for it itself */
} launch;

static cudaError_t start(const launch *l, const void *kernel, const void *args) {
    cudaError_t error = cudaSuccess;
    /* Always the same limit, so that threads which launch one kernel do not undo each other. */
    if (l->shared_bytes > DEFAULT_SHARED_LIMIT - SD_STATIC_SHARED)
        error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     l->gpu->shared_bytes - SD_STATIC_SHARED);
    if (l->cluster > PORTABLE_CLUSTER && error == cudaSuccess)
        error = cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    if (error != cudaSuccess)
        return error;

    cudaLaunchAttribute attributes[2];
    unsigned count = 0;
    if (l->cluster > 1)
        attributes[count++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                                    .val.clusterDim = {(unsigned)l->cluster, 1, 1}};
    if (l->early && l->gpu->arch >= 90)
        attributes[count++] =
            (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                  .val.programmaticStreamSerializationAllowed = 1};
    const cudaLaunchConfig_t config = {.gridDim = {(unsigned)l->blocks, 1, 1},
                                       .blockDim = {(unsigned)l->threads, 1, 1},
                                       .dynamicSmemBytes = (size_t)l->shared_bytes,
                                       .stream = l->stream,
                                       .attrs = attributes,
                                       .numAttrs = count};
    void *arguments[] = {(void *)args};
    return cudaLaunchKernelExC(&config, kernel, arguments);
}

static const void *softmax_kernel(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    switch (plan->kernel) {
    case SD_CUDA_ROWS: return sd_rows_kernel(p, plan);
    case SD_CUDA_RAGGED: return sd_ragged_kernel(p, plan);
    case SD_CUDA_FLAT: return sd_flat_kernel(p, plan);
    case SD_CUDA_COLUMNS: return sd_columns_kernel(p, plan);
    case SD_CUDA_STRIDED: return sd_strided_kernel(p, plan);
    default: return sd_f64_kernel();
    }
}

static sd_divisor divisor_of(int64_t divisor) {
    uint32_t shift = 0;
    while ((INT64_C(1) << shift) < divisor)
        shift++;
    const uint64_t multiplier =
        (uint64_t)((INT64_C(1) << shift) - divisor) * (UINT64_C(1) << 32) / (uint64_t)divisor + 1;
    return (sd_divisor){(uint32_t)divisor, (uint32_t)multiplier, shift};
}

static void set_indexing(sd_softmax_args *args) {
    const sd_cuda_plan *plan = &args->plan;
    const sd_loops *lines = &args->p.lines;
    const bool columns = plan->kernel == SD_CUDA_COLUMNS || plan->kernel == SD_CUDA_STRIDED;
    const bool tiles_together = columns && plan->scope == SD_SCOPE_SPLIT;
    args->per_block = divisor_of(tiles_together ? plan->blocks / plan->segments : plan->segments);
    args->per_thread = divisor_of(plan->kernel == SD_CUDA_FLAT      ? plan->inner
                                  : plan->kernel == SD_CUDA_COLUMNS ? plan->lines / 4
                                  : columns                         ? plan->lines
                                                                    : plan->lanes);
    args->two_loops = lines->rank <= 2 && lines->count <= INT32_MAX;
    if (!args->two_loops)
        return;
    args->per_line = divisor_of(lines->extent[lines->rank - 1]);
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        args->outer_stride[v] = lines->stride[0][v];
        args->inner_stride[v] = lines->stride[lines->rank - 1][v];
    }
}

static cudaError_t launch_softmax(launch l, const sd_softmax_problem *p, const sd_cuda_plan *plan,
                                  char *workspace) {
    const void *kernel = softmax_kernel(p, plan);
    sd_softmax_args args = {.plan = *plan, .p = *p};
    set_indexing(&args);
    if (plan->kernel != SD_CUDA_F64)
        args.factors = sd_softmax_factors_of(p->scale);
    if (plan->scope != SD_SCOPE_SPLIT) {
        l.cluster = (int)plan->segments;
        return start(&l, kernel, &args);
    }
    args.phase = SD_PHASE_MEASURE;
    args.partials = workspace;
    args.partial_count = plan->segments;
    cudaError_t error = start(&l, kernel, &args);
    l.early = true;
    if (plan->premerge && error == cudaSuccess) {
        launch merge = l;
        merge.threads = SD_MERGE_THREADS;
        merge.blocks = sd_ceil_div(p->lines.count, SD_MERGE_THREADS / SD_WARP);
        merge.shared_bytes = 0;
        args.merged = workspace + p->lines.count * plan->segments * (int64_t)sizeof(float2);
        error = start(&merge, sd_merge_kernel(p), &args);
        args.partials = args.merged;
        args.partial_count = 1;
    }
    args.phase = SD_PHASE_FINISH;
    return error == cudaSuccess ? start(&l, kernel, &args) : error;
}

/* Whether a view's rows all start on a multiple of `alignment` bytes. */
static bool rows_aligned(const void *data, int64_t row_stride, const sd_loops *loops, int view,
                         int alignment) {
    uintptr_t bits = (uintptr_t)data | (uintptr_t)row_stride;
    for (int d = 0; d < loops->rank; d++)
        bits |= (uintptr_t)loops->stride[d][view];
    return bits % (uintptr_t)alignment == 0;
}

static bool is_packed(const sd_matrix *m, const sd_loops *loops, int view) {
    return m->unit_stride == sd_unit_bytes(m->type) &&
           rows_aligned(m->data, m->row_stride, loops, view,
                        sd_chunk_alignment(sd_dtype_bits(m->type)));
}

static cudaError_t launch_convert(const launch *l, const sd_problem *problem) {
    const sd_convert_problem *p = &problem->convert;
    const sd_matrix plain = {
        .data = p->plain, .type = p->plain_type, .unit_stride = p->plain_stride};
    const sd_convert_args args = {is_packed(&plain, &p->rows, SD_PLAIN),
                                  is_packed(&p->q, &p->rows, SD_ELEMENTS), *p};
    return start(l,
                 problem->operation == SD_QUANTIZE ? sd_quantize_kernel() : sd_dequantize_kernel(),
                 &args);
}

static cudaError_t launch_dot(const launch *l, const sd_dot_problem *p, sd_cuda_kernel kernel) {
    const int c_bytes = sd_unit_bytes(p->c_type);
    const bool paired = p->c_column_stride == c_bytes &&
                        rows_aligned(p->c, p->c_row_stride, &p->batch, SD_C, 2 * c_bytes);
    const sd_dot_args args = {is_packed(&p->a, &p->batch, SD_A), is_packed(&p->b, &p->batch, SD_B),
                              paired, *p};
    return start(l, sd_mma_kernel(kernel), &args);
}

cudaError_t sd_cuda_launch(const sd_gpu *gpu, const sd_problem *problem, const sd_cuda_plan *plan,
                           cudaStream_t stream, void *workspace) {
    if (plan->blocks > INT32_MAX)
        return cudaErrorInvalidConfiguration;
    const launch l = {gpu, stream, plan->blocks, plan->threads, plan->shared_bytes, 1, false};
    switch (problem->operation) {
    case SD_SOFTMAX: return launch_softmax(l, &problem->softmax, plan, workspace);
    case SD_SCALED_DOT: return launch_dot(&l, &problem->dot, plan->kernel);
    default: return launch_convert(&l, problem);
    }
}
