/* Queues a softmax with extras, or one in double precision. */
#include "cuda/launch.h"
#include "cuda/softmax/geometry.h"

static void set_team(sd_extras_args *args, int lines, int lanes, int inner) {
    args->lines = lines, args->lanes = lanes, args->inner = inner;
    args->log_inner = __builtin_ctz((unsigned)inner);
    args->log_team = lanes * inner <= SD_WARP ? __builtin_ctz((unsigned)(lanes * inner)) : 10;
    args->whole_warps = inner == 1 && lanes >= SD_WARP;
    args->from_warps = lines * lanes / SD_WARP * inner;
}

/* From the partials or the slices' statistics, to each line's totals or statistics. */
static cudaError_t launch_totals(sd_launch l, sd_extras_args args) {
    const int lanes =
        args.e.stage == SD_FINISH ? 1 : sd_power_of_two_from(sd_min(args.segments / 2, 1024));
    l.threads = lanes > SD_WARP ? lanes : 128;
    set_team(&args, l.threads / lanes, lanes, 1);
    l.blocks[0] = sd_ceil_div(args.p.lines.count, args.lines);
    l.shared_bytes = 2 * (SD_WARP + 16) * (int)sizeof(double);
    return sd_start(&l, sd_totals_kernel(), &args);
}

static cudaError_t launch_split(sd_launch l, sd_extras_args *args, const void *kernel,
                                float2 *workspace) {
    const int64_t lines = args->p.lines.count;
    const sd_stage stage = args->e.stage;
    args->partials = workspace;
    args->totals = workspace += stage == SD_FINISH ? 0 : lines * args->segments;
    args->limbs = args->e.reproducible ? workspace + lines : NULL;
    args->phase = SD_PHASE_MEASURE;
    cudaError_t error = stage == SD_FINISH ? cudaSuccess : sd_start(&l, kernel, args);
    l.early = stage != SD_FINISH;
    if (error == cudaSuccess)
        error = launch_totals(l, *args);
    l.early = true;
    args->phase = SD_PHASE_SUM;
    if (error == cudaSuccess && args->e.reproducible)
        error = sd_start(&l, kernel, args);
    args->phase = SD_PHASE_FINISH;
    return error == cudaSuccess && stage != SD_MEASURE ? sd_start(&l, kernel, args) : error;
}

cudaError_t sd_launch_extras(sd_launch l, const sd_problem *problem, const sd_cuda_plan *plan,
                             void *workspace) {
    const sd_softmax_problem *p = &problem->softmax;
    sd_extras_args args = {.lines = plan->lines, .lanes = plan->lanes, .p = *p};
    if (problem->extras)
        args.e = *problem->extras;
    if (plan->kernel == SD_CUDA_F64)
        return sd_start(&l, sd_f64_kernel(), &args);

    const sd_softmax_factors f = args.factors =
        sd_softmax_factors_of(sd_remaining_scale(p, &args.e));
    args.bias_scale = (float)p->scale;
    args.gain2 = p->log ? f.gain2 : f.gain2 * f.shrink;
    args.lowest = -127 / args.gain2;
    set_team(&args, plan->lines, plan->lanes, plan->inner);
    args.segments = (int)plan->segments;
    const bool clustered = plan->scope == SD_SCOPE_CLUSTER;
    args.from_blocks = clustered ? args.segments * plan->inner : 0;
    args.overlaid = args.e.data[SD_BIAS] || args.e.data[SD_MASK] || args.e.causal;
    args.tiles_together = plan->inner > 1 && !clustered;
    args.per_block =
        sd_divisor_of(args.tiles_together ? plan->blocks / plan->segments : plan->segments);
    args.few_lines = p->lines.count <= INT32_MAX;
    for (int d = 1; d < p->lines.rank && args.few_lines; d++)
        args.extent[d] = sd_divisor_of(p->lines.extent[d]);
    l.cluster = clustered ? args.segments : 1;
    const void *kernel = sd_extras_kernel(
        &args, plan, plan->kernel == SD_CUDA_EXTRAS_PACKED && sd_rows_have_edges(p));
    return plan->scope == SD_SCOPE_SPLIT ? launch_split(l, &args, kernel, workspace)
                                         : sd_start(&l, kernel, &args);
}
