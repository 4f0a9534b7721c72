#include "cuda/launch.h"

#define DEFAULT_SHARED_LIMIT (48 << 10)
#define PORTABLE_CLUSTER 8

cudaError_t sd_start_with(const sd_launch *l, const void *kernel, const void *args,
                          const void *more) {
    /* CUDA refuses an empty grid. An empty tensor has one, and may still get a tensor scale. */
    if (l->blocks[0] == 0)
        return cudaSuccess;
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
    const cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)l->blocks[0], (unsigned)l->blocks[1], (unsigned)l->blocks[2]},
        .blockDim = {(unsigned)l->threads, 1, 1},
        .dynamicSmemBytes = (size_t)l->shared_bytes,
        .stream = l->stream,
        .attrs = attributes,
        .numAttrs = count};
    void *arguments[] = {(void *)args, (void *)more};
    return cudaLaunchKernelExC(&config, kernel, arguments);
}

static cudaError_t launch_packed(const sd_launch *l, const sd_problem *problem) {
    const sd_convert_problem *p = &problem->convert;
    const int64_t *stride = p->rows.stride[0], per_row = p->k / SD_CHUNK;
    const sd_packed_args args = {p->plain,
                                 p->q.data,
                                 p->q.scales,
                                 {stride[SD_PLAIN], stride[SD_ELEMENTS], stride[SD_SCALES]},
                                 sd_divisor_of(per_row),
                                 (uint32_t)(per_row * p->rows.count),
                                 p->rounding};
    return sd_start(
        l, sd_packed_kernel(problem->operation == SD_QUANTIZE, p->plain_type, p->q.type), &args);
}

static cudaError_t measure_tensor_scales(const sd_launch *l, const sd_convert_args *args) {
    sd_measured_args scales = {(char *)args->p.q.tensor_scale, *args->p.measured, false};
    sd_launch each = *l, few = *l;
    few.blocks[0] = sd_min(args->blocks, INT64_C(8) * l->gpu->multiprocessors);
    each.blocks[0] = sd_ceil_div(scales.loops.count, l->threads);
    cudaError_t error = sd_start(&each, sd_measured_kernel(), &scales);
    if (error == cudaSuccess)
        error = sd_start(&few, sd_amax_kernel(), args);
    scales.finish = true;
    return error == cudaSuccess ? sd_start(&each, sd_measured_kernel(), &scales) : error;
}

cudaError_t sd_launch_convert(const sd_launch *l, const sd_problem *problem,
                              const sd_cuda_plan *plan, bool for_product) {
    if (plan->kernel == SD_CUDA_QUANTIZE_PACKED || plan->kernel == SD_CUDA_DEQUANTIZE_PACKED)
        return launch_packed(l, problem);
    const sd_convert_problem *p = &problem->convert;
    if (plan->kernel == SD_CUDA_FP8_QUANTIZE)
        return sd_start(l, sd_quantize_fp8_kernel(), p);
    const sd_matrix plain = {
        .data = p->plain, .type = p->plain_type, .unit_stride = p->plain_stride};
    const sd_convert_args args = {sd_is_packed(&plain, &p->rows, SD_PLAIN),
                                  sd_is_packed(&p->q, &p->rows, SD_ELEMENTS), for_product,
                                  plan->blocks, *p};
    if (problem->operation == SD_DEQUANTIZE)
        return sd_start(l, sd_dequantize_kernel(), &args);
    const cudaError_t error = p->measured ? measure_tensor_scales(l, &args) : cudaSuccess;
    return error == cudaSuccess ? sd_start(l, sd_quantize_kernel(), &args) : error;
}

static cudaError_t launch_select(sd_launch l, const sd_problem *problem, const sd_cuda_plan *plan) {
    const bool samples = problem->operation == SD_SAMPLE;
    l.cluster = samples ? (int)plan->segments : 1;
    return sd_start_with(&l, samples ? sd_sample_kernel(plan->holds_row) : sd_top_k_kernel(),
                         &(sd_select_args){problem->softmax, *problem->select, *plan},
                         problem->options);
}

cudaError_t sd_cuda_launch(const sd_gpu *gpu, const sd_problem *problem, const sd_cuda_plan *plan,
                           cudaStream_t stream, void *workspace) {
    if (plan->blocks > INT32_MAX)
        return cudaErrorInvalidConfiguration;
    sd_launch l = sd_launch_of(gpu, stream, plan);
    if (problem->operation == SD_SOFTMAX)
        return sd_launch_softmax(l, problem, plan, workspace);
    l.early = problem->operation == SD_LOSS_ROWS || problem->operation == SD_GLUE;
    if (problem->operation == SD_LOSS_ROWS)
        return sd_start_with(&l, sd_loss_rows_kernel(),
                             &(sd_loss_args){problem->softmax, *problem->loss}, problem->options);
    if (problem->operation == SD_SAMPLE || problem->operation == SD_TOP_K)
        return launch_select(l, problem, plan);
    if (problem->operation == SD_GLUE)
        return sd_start(&l, sd_glue_kernel(problem->glue.step), &problem->glue);
    if (problem->operation == SD_SCALED_DOT)
        return sd_launch_dot(l, &problem->dot, plan, workspace);
    return sd_launch_convert(&l, problem, plan, false);
}
