/* Queues a softmax: one launch, or the two to five of a split. */
#include "cuda/launch.h"

#include "cuda/softmax/args.h"
#include "cuda/softmax/geometry.h"

#define MERGE_THREADS 512

static const void *kernel_of(const sd_softmax_args *args, const sd_softmax_options *o) {
    const sd_softmax_problem *p = &args->p;
    const sd_cuda_plan *plan = &args->plan;
    switch (plan->kernel) {
    case SD_CUDA_SOFTMAX_F64: return sd_f64_kernel();
    case SD_CUDA_SOFTMAX_ANY_STRIDES:
        return sd_any_strides_kernel(p, plan, o->reproducible, sd_is_bare(p, o, plan));
    case SD_CUDA_SOFTMAX_SWEEP: return sd_sweep_kernel(p, o);
    case SD_CUDA_SOFTMAX_STRIPS: return sd_strips_kernel(p);
    case SD_CUDA_SOFTMAX_STAGED: return sd_staged_kernel(p, args->phase);
    case SD_CUDA_SOFTMAX_COLUMNS4: return sd_columns4_kernel(p, plan);
    case SD_CUDA_SOFTMAX_COLUMNS1: return sd_columns1_kernel(p, plan);
    default:
        if (plan->plain)
            return sd_short_rows_kernel(plan);
        if (plan->kernel != SD_CUDA_SOFTMAX_FLAT && sd_is_bare(p, o, plan))
            return sd_bare_kernel(p, plan, o->reproducible);
        return o->reproducible                        ? sd_reproducible_kernel(p, plan)
               : plan->options                        ? sd_options_kernel(p, plan)
               : plan->kernel == SD_CUDA_SOFTMAX_FLAT ? sd_flat_kernel(p, plan)
                                                      : sd_ragged_kernel(p, plan);
    }
}

static bool takes_tiles(const sd_cuda_plan *plan) {
    return plan->depth > 0;
}

/* Whether neighbouring threads have neighbouring lines. */
static bool interleaves(const sd_cuda_plan *plan) {
    return takes_tiles(plan) || (plan->inner > 1 && plan->kernel == SD_CUDA_SOFTMAX_ANY_STRIDES);
}

static sd_teams teams_of(const sd_cuda_plan *plan) {
    const int inner = plan->kernel == SD_CUDA_SOFTMAX_ANY_STRIDES ? plan->inner : 1;
    const bool in_warp = plan->lanes * inner <= SD_WARP && plan->segments == 1;
    const bool tiles_together = interleaves(plan) && plan->scope == SD_SCOPE_SPLIT;
    return (sd_teams){
        in_warp ? SD_SCOPE_WARP : plan->scope,
        plan->lines,
        plan->lanes,
        (int)plan->segments,
        __builtin_ctz((unsigned)inner),
        in_warp ? __builtin_ctz((unsigned)(plan->lanes * inner)) : 10,
        tiles_together,
        sd_divisor_of(tiles_together ? plan->blocks / plan->segments : plan->segments)};
}

/* As many lanes as the threads allow, while each still has two of `count` partials to take. */
static int log_group(int threads, int lines, int64_t count) {
    int log = 0;
    while (log < 5 && lines << (log + 1) <= threads && 2 << log < count)
        log++;
    return log;
}

static void set_tiles(sd_softmax_args *args) {
    const sd_cuda_plan *plan = &args->plan;
    args->per_thread = sd_divisor_of(plan->kernel == SD_CUDA_SOFTMAX_FLAT       ? plan->inner
                                     : plan->kernel == SD_CUDA_SOFTMAX_COLUMNS4 ? plan->lines / 4
                                     : plan->kernel == SD_CUDA_SOFTMAX_STAGED   ? plan->pane.across
                                                                                : plan->lines);
    args->per_lanes = sd_divisor_of(plan->lanes);
    const int lines_here = sd_pane_lines(plan);
    args->log_group_of_lanes = log_group(plan->threads, lines_here, plan->lanes);
    args->log_group_of_blocks = log_group(plan->threads, plan->owned ? plan->owned : lines_here,
                                          plan->premerge ? 1 : plan->segments);
    if (plan->kernel != SD_CUDA_SOFTMAX_STRIPS && plan->kernel != SD_CUDA_SOFTMAX_STAGED)
        return;
    args->staging = sd_staging_of(&args->p, plan);
    args->slab_lines = sd_slab_lines(&args->p);
    args->per_slab =
        sd_divisor_of(plan->blocks / plan->segments / (args->p.lines.count / args->slab_lines));
    args->per_lines = sd_divisor_of(plan->lines);
}

static void set_short_cut(sd_softmax_args *args) {
    const sd_loops *lines = &args->p.lines;
    args->two_loops = sd_has_two_loops(&args->p);
    if (!args->two_loops)
        return;
    args->per_line = sd_divisor_of(lines->extent[lines->rank - 1]);
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        args->outer_stride[v] = lines->stride[0][v];
        args->inner_stride[v] = lines->stride[lines->rank - 1][v];
    }
}

/* Leaves one partial for each line. A block takes more lines where there are enough for all. */
static cudaError_t launch_merge(sd_launch l, sd_softmax_args args, const sd_softmax_options *o) {
    const int64_t lines = args.p.lines.count;
    const int inner =
        sd_power_of_two_from(sd_min(sd_ceil_div(lines, l.gpu->multiprocessors), SD_WARP));
    const int lanes = sd_power_of_two_from(sd_min(args.partials.count / 2, MERGE_THREADS / inner));
    sd_cuda_plan own = sd_team_geometry(&args.p, SD_CUDA_SOFTMAX_ANY_STRIDES, lanes, inner, 1);
    args.teams = teams_of(&own);
    l.blocks[0] = own.blocks, l.threads = own.threads, l.shared_bytes = own.shared_bytes;
    return sd_start_with(&l, sd_merge_kernel(args.plan.options), &args, o);
}

/* The workspace holds each segment's partial, each line's, and the limbs of reproducible sums. */
static cudaError_t launch_split(sd_launch l, sd_softmax_args *args, const sd_softmax_options *o,
                                float2 *workspace) {
    sd_cuda_plan *plan = &args->plan;
    const int64_t lines = args->p.lines.count;
    const bool measures = o->stage != SD_READS_STATS;
    const int count = measures ? (int)plan->segments : 0;
    args->partials = interleaves(plan) ? (sd_split_partials){workspace, 1, lines, count}
                                       : (sd_split_partials){workspace, count, 1, count};
    args->merged = workspace + lines * count;
    args->limbs = o->reproducible ? workspace + lines * (count + 1) : NULL;
    args->phase = sd_first_phase(o);
    cudaError_t error = measures ? sd_start_with(&l, kernel_of(args, o), args, o) : cudaSuccess;
    l.early = measures;
    if (plan->premerge && error == cudaSuccess) {
        error = launch_merge(l, *args, o);
        if (!plan->options)
            args->partials = (sd_split_partials){args->merged, 1, 1, 1};
    }
    l.early = true;
    args->phase = SD_PHASE_MEASURE;
    if (o->reproducible && error == cudaSuccess)
        error = sd_start_with(&l, kernel_of(args, o), args, o);
    if (error != cudaSuccess || o->stage == SD_WRITES_STATS)
        return error;

    args->phase = SD_PHASE_FINISH;
    if (sd_has_moments(&args->p, o)) {
        error = sd_start_with(&l, kernel_of(args, o), args, o);
        return error == cudaSuccess ? launch_merge(l, *args, o) : error;
    }
    if (takes_tiles(plan)) {
        /* Long segments only keep the partials few. Each round of one now gets its own block. */
        l.blocks[0] = plan->blocks / plan->segments * sd_ceil_div(plan->reach, plan->depth);
        plan->span = plan->depth;
    } else if (!sd_writes_elements(&args->p, o)) {
        /* Only the first segment has anything to write, and it needs no elements for that. */
        l.blocks[0] = plan->blocks /= plan->segments;
        plan->segments = 1;
        args->teams.per_block = teams_of(plan).per_block;
        args->p.length = 0;
    }
    return sd_start_with(&l, kernel_of(args, o), args, o);
}

static cudaError_t launch_plain_rows(const sd_launch *l, const sd_softmax_problem *p,
                                     const sd_cuda_plan *plan, sd_softmax_factors factors) {
    sd_plain_rows_args args = {
        factors, .teams = teams_of(plan), .plan = {(int)plan->span},
        .p = {.length = (int)p->length, .lines.count = (int)p->lines.count, .finish = p->finish}};
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        args.p.data[v] = p->data[v];
        args.stride[v] = p->lines.stride[0][v];
    }
    return sd_start(l, sd_rows_kernel(p, plan), &args);
}

static cudaError_t launch_plain_columns(const sd_launch *l, const sd_softmax_args *full,
                                        const sd_softmax_options *o) {
    const sd_softmax_problem *p = &full->p;
    const sd_cuda_plan *plan = &full->plan;
    const sd_plain_columns_args args = {full->factors,
                                        .segments = full->teams.per_block,
                                        .per_thread = full->per_thread,
                                        .lines = plan->lines,
                                        .lanes = plan->lanes,
                                        .span = (int)plan->span,
                                        .owned = plan->owned,
                                        .table_at = plan->pane.table_at,
                                        .log_group_of_lanes = full->log_group_of_lanes,
                                        .log_group_of_blocks = full->log_group_of_blocks,
                                        .length = (int)p->length,
                                        .columns = (int)p->lines.count,
                                        .data = {p->data[0], p->data[1]},
                                        .step = {p->step[0], p->step[1]}};
    return sd_start(l, kernel_of(full, o), &args);
}

cudaError_t sd_launch_softmax(sd_launch l, const sd_problem *problem, const sd_cuda_plan *plan,
                              void *workspace) {
    const sd_softmax_problem *p = &problem->softmax;
    const sd_softmax_options *o = sd_options_of(problem);
    const sd_softmax_factors factors = sd_factors_of(p, o, p->scale);
    l.cluster = plan->scope == SD_SCOPE_CLUSTER ? (int)plan->segments : 1;
    if (plan->kernel == SD_CUDA_SOFTMAX_ROWS && !plan->options)
        return launch_plain_rows(&l, p, plan, factors);
    sd_softmax_options none;
    if (plan->options && !problem->options) {
        none = *o;
        sd_set_reciprocals(&none, &p->lines);
        o = &none;
    }
    sd_softmax_args args = {factors, .phase = SD_PHASE_ALL, .teams = teams_of(plan), .plan = *plan,
                            .p = *p};
    set_short_cut(&args);
    set_tiles(&args);
    if (plan->plain && !plan->options)
        return launch_plain_columns(&l, &args, o);
    return plan->scope == SD_SCOPE_SPLIT ? launch_split(l, &args, o, workspace)
                                         : sd_start_with(&l, kernel_of(&args, o), &args, o);
}
