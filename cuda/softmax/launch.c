/* Queues a softmax: one launch, or the two or three of a split. */
#include "cuda/launch.h"

static const void *softmax_kernel(const sd_softmax_args *args) {
    const sd_softmax_problem *p = &args->p;
    const sd_cuda_plan *plan = &args->plan;
    switch (plan->kernel) {
    case SD_CUDA_RAGGED: return sd_ragged_kernel(p, plan);
    case SD_CUDA_FLAT: return sd_flat_kernel(p, plan);
    case SD_CUDA_STRIPS: return sd_strips_kernel(p);
    case SD_CUDA_STAGED: return sd_staged_kernel(p, args->phase);
    case SD_CUDA_COLUMNS: return sd_columns_kernel(p, plan);
    default: return sd_strided_kernel(p, plan);
    }
}

static bool takes_tiles(const sd_cuda_plan *plan) {
    return plan->depth > 0;
}

/* As many lanes as the threads allow, while each still has two of `count` partials to take. */
static int log_group(int threads, int lines, int64_t count) {
    int log = 0;
    while (log < 5 && lines << (log + 1) <= threads && 2 << log < count)
        log++;
    return log;
}

static void set_indexing(sd_softmax_args *args) {
    const sd_cuda_plan *plan = &args->plan;
    const sd_loops *lines = &args->p.lines;
    const bool tiles_together = takes_tiles(plan) && plan->scope == SD_SCOPE_SPLIT;
    args->per_block =
        sd_divisor_of(tiles_together ? plan->blocks / plan->segments : plan->segments);
    args->per_thread = sd_divisor_of(plan->kernel == SD_CUDA_FLAT      ? plan->inner
                                     : plan->kernel == SD_CUDA_COLUMNS ? plan->lines / 4
                                     : plan->kernel == SD_CUDA_STRIDED ? plan->lines
                                     : plan->kernel == SD_CUDA_STAGED  ? plan->window.across
                                                                       : plan->lanes);
    const int lines_here = sd_window_lines(plan);
    args->log_group_of_lanes = log_group(plan->threads, lines_here, plan->lanes);
    args->log_group_of_blocks = log_group(plan->threads, plan->owned ? plan->owned : lines_here,
                                          plan->premerge ? 1 : plan->segments);
    args->two_loops = lines->rank <= 2 && lines->count <= INT32_MAX;
    if (!args->two_loops)
        return;
    args->per_line = sd_divisor_of(lines->extent[lines->rank - 1]);
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        args->outer_stride[v] = lines->stride[0][v];
        args->inner_stride[v] = lines->stride[lines->rank - 1][v];
    }
}

static void set_staging(sd_softmax_args *args) {
    const sd_softmax_problem *p = &args->p;
    args->staging = sd_staging_of(p, &args->plan);
    args->slab_lines = p->lines.extent[p->lines.rank - 1];
    args->per_slab = sd_divisor_of(args->plan.blocks / args->plan.segments /
                                   (p->lines.count / args->slab_lines));
    args->per_lines = sd_divisor_of(args->plan.lines);
    args->per_lanes = sd_divisor_of(args->plan.lanes);
}

/* Leaves one partial for each line. */
static cudaError_t launch_merge(sd_launch l, sd_softmax_args *args) {
    const int64_t lines = args->p.lines.count;
    args->merged = (float2 *)args->partials.data + lines * args->partials.count;
    sd_softmax_args own = *args;
    own.plan.lines = 1;
    while (own.plan.lines < SD_WARP && lines > (int64_t)own.plan.lines * l.gpu->multiprocessors)
        own.plan.lines *= 2;
    l.threads = SD_MERGE_THREADS;
    l.blocks[0] = sd_ceil_div(lines, own.plan.lines);
    l.shared_bytes = 0;
    args->partials = (sd_partials){args->merged, 1, 1, 1};
    return sd_start(&l, sd_merge_kernel(&own.p), &own);
}

static cudaError_t launch_split(sd_launch l, sd_softmax_args *args) {
    sd_cuda_plan *plan = &args->plan;
    args->phase = SD_PHASE_MEASURE;
    cudaError_t error = sd_start(&l, softmax_kernel(args), args);
    l.early = true;
    if (plan->premerge && error == cudaSuccess)
        error = launch_merge(l, args);
    args->phase = SD_PHASE_FINISH;
    if (takes_tiles(plan)) {
        /* Long segments only keep the partials few. Each round of one now gets its own block. */
        l.blocks[0] = plan->blocks / plan->segments * sd_ceil_div(plan->reach, plan->depth);
        plan->span = plan->depth;
    }
    return error == cudaSuccess ? sd_start(&l, softmax_kernel(args), args) : error;
}

static cudaError_t launch_plain_rows(const sd_launch *l, const sd_softmax_problem *p,
                                     const sd_cuda_plan *plan) {
    sd_plain_rows_args args = {
        .factors = sd_softmax_factors_of(p->scale),
        .per_block = sd_divisor_of(plan->segments),
        .per_thread = sd_divisor_of(plan->lanes),
        .plan = {plan->lines, plan->lanes, (int)plan->segments, (int)plan->span},
        .p = {.length = (int)p->length, .lines.count = (int)p->lines.count, .log = p->log}};
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        args.p.data[v] = p->data[v];
        args.stride[v] = p->lines.stride[0][v];
    }
    return sd_start(l, sd_rows_kernel(p, plan), &args);
}

cudaError_t sd_launch_softmax(sd_launch l, const sd_softmax_problem *p, const sd_cuda_plan *plan,
                              void *workspace) {
    const int count = (int)plan->segments;
    l.cluster = plan->scope == SD_SCOPE_CLUSTER ? count : 1;
    if (plan->kernel == SD_CUDA_ROWS)
        return launch_plain_rows(&l, p, plan);
    sd_softmax_args args = {.plan = *plan, .p = *p};
    set_indexing(&args);
    if (plan->kernel == SD_CUDA_STRIPS || plan->kernel == SD_CUDA_STAGED)
        set_staging(&args);
    args.factors = sd_softmax_factors_of(p->scale);
    /* Neighbouring threads use neighbouring partials. */
    args.partials = takes_tiles(plan) ? (sd_partials){workspace, 1, p->lines.count, count}
                                      : (sd_partials){workspace, count, 1, count};
    return plan->scope == SD_SCOPE_SPLIT ? launch_split(l, &args)
                                         : sd_start(&l, softmax_kernel(&args), &args);
}
