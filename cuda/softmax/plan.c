/* Chooses a softmax kernel and its sizes. The tables and limits were measured on an H100. */
#include "backends/softmax/exp_log.h"
#include "cuda/softmax/geometry.h"

#define ANY INT64_MAX

/* A grid with fewer threads than this for each multiprocessor waits on latency, not on memory, and
 * gains by spreading the same data over more of them. */
#define BUSY_THREADS 256

static bool leaves_gpu_idle(const sd_gpu *gpu, const sd_cuda_plan *plan) {
    return plan->blocks * plan->threads < (int64_t)gpu->multiprocessors * BUSY_THREADS;
}

/* The most blocks that may hold a line together. They add a reproducible sum in 64 bits. */
static int most_segments(const sd_gpu *gpu, const sd_softmax_problem *p,
                         const sd_softmax_options *o) {
    return o->reproducible && p->length > INT64_C(1) << 18 ? 1 : gpu->max_cluster;
}

/* Turns a plan with options into a split, as slices always are. launch.c lays out its workspace. */
static sd_cuda_plan as_split(const sd_softmax_problem *p, const sd_softmax_options *o,
                             sd_cuda_plan plan) {
    const int64_t slots = (o->stage == SD_READS_STATS ? 0 : plan.segments) +
                          (o->stage != SD_WRITES_STATS) + (o->reproducible ? SD_LIMBS : 0);
    plan.scope = SD_SCOPE_SPLIT;
    plan.premerge = true;
    plan.workspace_bytes = p->lines.count * slots * 8;
    return plan;
}

/* ---- Contiguous lines ---- */

/* The first entry that covers the bytes that hold one input row applies. */
typedef struct row_choice {
    int64_t up_to;
    int registers, threads;
} row_choice;

enum { PLAIN, RAGGED, WITH_OPTIONS, KINDS };

static const row_choice row_choices[2][KINDS][4] = {
    /* Forward. A longer prologue wants more work a thread. Small blocks overlap their phases
     * better, which with options pays for a cluster of more than two. */
    {{{2 * SD_KIB, 8, 64}, {16 * SD_KIB, 16, 256}, {ANY, 32, 256}},
     {{256, 8, 128}, {512, 16, 128}, {4 * SD_KIB, 32, 128}, {ANY, 32, 256}},
     {{128, 8, 128}, {4 * SD_KIB, 32, 128}, {64 * SD_KIB, 32, 256}, {ANY, 32, 128}}},
    /* Backward, where a thread holds twice as much. */
    {{{512, 8, 64}, {1 * SD_KIB, 16, 64}, {128 * SD_KIB, 8, 256}, {ANY, 32, 128}},
     {{256, 8, 128}, {2 * SD_KIB, 16, 128}, {ANY, 32, 128}},
     {{128, 8, 128}, {2 * SD_KIB, 16, 128}, {32 * SD_KIB, 16, 256}, {ANY, 16, 128}}},
};

/* Whether a finish writes a gradient, but going forward. Rows beyond SHORT_GRADIENT are swept. */
#define SHORT_GRADIENT 512
static bool is_loss_gradient(const sd_softmax_problem *p) {
    return sd_is_gradient(p) && !sd_is_backward(p);
}

static sd_cuda_plan plan_rows(const sd_gpu *gpu, const sd_problem *problem) {
    const sd_softmax_problem *p = &problem->softmax;
    const sd_softmax_options *o = sd_options_of(problem);
    const bool options = problem->options != NULL, backward = sd_is_backward(p);
    const int64_t row_bytes = p->length * sd_softmax_bytes(p, SD_IN);
    const bool ragged = options ? sd_rows_have_edges(p) : !sd_rows_are_plain(p);
    const row_choice *choice = row_choices[backward][options  ? WITH_OPTIONS
                                                     : ragged ? RAGGED
                                                              : PLAIN];
    while (choice->up_to < (options ? 4 * p->length : row_bytes))
        choice++;
    const int skew = ragged && row_bytes > 16 * SD_KIB && !sd_rows_start_on(p, 128) ? 7 : 0;
    sd_sizes sizes = {choice->registers, choice->threads, .skew = skew, .options = options};
    sizes.registers = is_loss_gradient(p) ? SD_FEW_VALUES : sizes.registers;
    /* Packs of a wider output hold half as much input, and twice the addresses would spill. */
    const bool widens = p->out_type != p->in_type;
    if (widens && !options && row_bytes <= 64 * SD_KIB &&
        (backward || (ragged && sizes.registers == 32)))
        sizes = (sd_sizes){backward ? 8 : 16, 256, .skew = skew};
    sd_cuda_plan plan = sd_rows_geometry(p, sizes);

    /* Larger blocks overlap their phases less well, but still beat reading twice. */
    const int most = most_segments(gpu, p, o);
    while (plan.segments > most &&
           sizes.threads < (options ? 512 : SD_THREAD_LIMIT(backward, sizes.registers))) {
        sizes.threads *= 2;
        plan = sd_rows_geometry(p, sizes);
    }
    if (plan.segments > most || o->stage != SD_WHOLE_LINES) {
        plan = sd_rows_geometry(p, (sd_sizes){options ? sizes.registers : 32, 256, .skew = skew,
                                              .rounds = 1, .options = options});
        return options ? as_split(p, o, plan) : plan;
    }

    /* A row within a warp needs no barrier, which outweighs having more threads. */
    sizes.threads = plan.scope == SD_SCOPE_WARP ? sizes.threads : 512;
    while (leaves_gpu_idle(gpu, &plan) && sizes.registers > 8) {
        sizes.registers = options ? SD_FEW_VALUES : sizes.registers / 2;
        const sd_cuda_plan finer = sd_rows_geometry(p, sizes);
        if (finer.segments > most || (plan.scope == SD_SCOPE_WARP && finer.scope != SD_SCOPE_WARP))
            break;
        plan = finer;
    }
    return plan;
}

static bool suits_option_rows(const sd_softmax_problem *p) {
    return sd_rows_share_packs(p) && p->length >= 8 && p->length < SD_LONGEST_SEGMENT;
}

static bool is_contiguous_or_absent(const sd_softmax_options *o, int view) {
    return !sd_has(o, view) || o->view[view].step == sd_unit_bytes(o->view[view].type);
}

static bool suits_short_rows(const sd_softmax_problem *p, const sd_softmax_options *o) {
    return (p->finish == SD_FINISH_SOFTMAX || p->finish == SD_FINISH_LOG_SOFTMAX) &&
           sd_softmax_bytes(p, SD_OUT) == 2 && sd_has_two_loops(p) && suits_option_rows(p) &&
           !o->reproducible && o->stage == SD_WHOLE_LINES && !(o->present & ~SD_SHORT_VIEWS) &&
           o->cap <= SD_LARGEST_FAST_CAP && is_contiguous_or_absent(o, SD_BIAS) &&
           is_contiguous_or_absent(o, SD_MASK);
}

/* A thread pays for the values that it lacks too, so it takes fewer if no more lanes are needed. */
static bool plan_short_rows(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    if (!problem->options || !suits_short_rows(p, problem->options))
        return false;
    *plan = plan_rows(gpu, problem);
    if (plan->segments > 1 || plan->registers == SD_FEW_VALUES || plan->skew ||
        plan->threads > SD_SHORT_THREADS(plan->scope))
        return false;
    const sd_cuda_plan fewer =
        sd_rows_geometry(p, (sd_sizes){SD_FEWER_VALUES, plan->threads, .options = true});
    if (fewer.lanes == plan->lanes && fewer.segments == 1)
        *plan = fewer;
    /* More warps of the bare version fit, which counts where each has a row of many values. */
    plan->plain = !sd_is_bare(p, problem->options, plan) || plan->scope != SD_SCOPE_WARP ||
                  plan->registers == SD_FEWER_VALUES;
    return true;
}

/* A warp of the short versions takes as long whatever it holds. With fewer elements than this, the
 * flat kernel is faster. */
#define WARP_ELEMENTS 660
static bool beats_flat(const sd_softmax_problem *p, const sd_cuda_plan *plan) {
    return p->length * SD_WARP >= (int64_t)WARP_ELEMENTS * plan->lanes;
}

/* A gradient that is only a softmax times a factor can keep long rows packed in registers, as a
 * softmax without options does. */
static bool plan_with_factor(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    const sd_softmax_options *o = sd_options_of(problem);
    if (p->finish != SD_FINISH_LOGSUMEXP_GRADIENT || !sd_softmax_adjacent(p, p->step) ||
        sd_narrows(p) || (o->present & ~(1U << SD_STATISTICS)) != 1U << SD_UPSTREAM ||
        o->cap != 0 || o->causal || o->zero_empty || o->reproducible || o->stage != SD_WHOLE_LINES)
        return false;
    sd_problem plain = {SD_SOFTMAX, .softmax = *p};
    plain.softmax.finish = SD_FINISH_SOFTMAX;
    *plan = plan_rows(gpu, &plain);
    plan->kernel = SD_CUDA_SOFTMAX_RAGGED;
    return plan->registers == 32 && plan->scope != SD_SCOPE_WARP && plan->scope != SD_SCOPE_SPLIT;
}

/* With fewer rows, only a split reaches every multiprocessor. */
static bool suits_sweep(const sd_gpu *gpu, const sd_softmax_problem *p,
                        const sd_softmax_options *o) {
    if (!sd_rows_share_packs(p) || p->length >= SD_LONGEST_SEGMENT || o->reproducible)
        return false;
    if (is_loss_gradient(p))
        return p->length > SHORT_GRADIENT || sd_narrows(p);
    return !sd_writes_elements(p, o) && o->stage == SD_WHOLE_LINES && p->length > 2048 &&
           p->lines.count * gpu->max_cluster >= INT64_C(2) * gpu->multiprocessors;
}

/* A thread should take many packs, but there must be waves enough for the last to count for little.
 * The segments that are read twice must stay in L2 together. */
static sd_cuda_plan plan_sweep(const sd_gpu *gpu, const sd_softmax_problem *p,
                               const sd_softmax_options *o) {
    const bool known = o->stage == SD_READS_STATS, twice = sd_is_gradient(p) && !known;
    const int64_t turns =
        sd_ceil_div(p->length * sd_softmax_bytes(p, SD_OUT), INT64_C(16) * SD_SWEEP_PACKS);
    const int64_t busy = sd_ceil_div(INT64_C(3) * 1024 * gpu->multiprocessors, p->lines.count);
    const int64_t lanes = sd_min(sd_max(busy, twice   ? turns * 2 / 7
                                              : known ? turns / 2
                                                      : 1),
                                 turns);
    const int threads =
        (int)sd_min(sd_power_of_two_from(sd_min(sd_max(lanes, SD_WARP), 1024)), SD_SWEEP_THREADS);
    const int64_t segments = sd_ceil_div(lanes, threads);
    sd_cuda_plan plan =
        sd_sweep_geometry(p, threads, known ? segments : sd_min(segments, gpu->max_cluster));
    return known ? as_split(p, o, plan) : plan;
}

/* ---- Short lines of a dense tensor ---- */

/* Within 1% of a multiple of 256, eight or more of a warp's shares start in the same bank. */
static bool crowds_banks(int64_t length) {
    return 100 * sd_abs((length + 128) % 256 - 128) <= length;
}

static bool suits_flat(const sd_softmax_problem *p, const sd_softmax_options *o) {
    const int64_t inner = sd_dense_inner(p), bytes = sd_softmax_bytes(p, SD_IN);
    const bool widens = p->out_type != p->in_type;
    if (o)
        return inner == 1 && o->stage == SD_WHOLE_LINES && !sd_narrows(p) &&
               p->length <= INT64_C(16) * SD_WARP &&
               (!sd_rows_share_packs(p) || (sd_rows_have_edges(p) && !crowds_banks(p->length)));
    if (inner == 1)
        return sd_rows_are_plain(p) ? widens && p->length <= 16
                                    : p->length <= (bytes == 4                    ? 256
                                                    : sd_is_backward(p) || widens ? 128
                                                                                  : 224);
    /* All views of a slab are in shared memory together. */
    const int64_t shared =
        inner * p->length * (bytes * (1 + sd_is_backward(p)) + sd_softmax_bytes(p, SD_OUT));
    if (inner == 0 || p->length > INT64_C(16) * SD_WARP)
        return false;
    if (sd_lines_come_in_fours(p))
        return inner < 16 && shared <= 20 * SD_KIB;
    return shared <= (p->lines.count > 64 * inner ? 64 : 20) * SD_KIB;
}

/* Enough that each has at most `most` elements. */
static int flat_lanes(const sd_softmax_problem *p, int most) {
    int lanes = sd_power_of_two_from(sd_ceil_div(p->length, most));
    /* Shares of a multiple of 32 bytes would all start in the same few banks. */
    while (lanes < SD_WARP && p->length * sd_softmax_bytes(p, SD_IN) % (INT64_C(32) * lanes) == 0)
        lanes *= 2;
    return lanes;
}

static sd_cuda_plan plan_flat(const sd_softmax_problem *p) {
    const int64_t bytes = p->length * sd_softmax_bytes(p, SD_IN), inner = sd_dense_inner(p);
    const bool long_halves = inner == 1 && p->length > 128 && bytes == 2 * p->length;
    const int threads = bytes * inner > 8 * SD_KIB ? 256 : long_halves ? 64 : 128;
    return sd_flat_geometry(p, threads, flat_lanes(p, 16), 8 * SD_KIB);
}

static sd_cuda_plan plan_flat_options(const sd_softmax_problem *p, const sd_softmax_options *o) {
    const bool backward = sd_is_backward(p);
    const int in_bytes = sd_softmax_bytes(p, SD_IN);
    /* The largest shares spill a little, which only the cheaper traffic of halves makes up for. */
    const int most = in_bytes == 4 && !backward ? 24 : SD_MANY_VALUES(backward);
    const int64_t tile = sd_runs_coincide(p) && !backward ? 16 * SD_KIB : 8 * SD_KIB;
    /* The records of very short lines would outgrow the tile. */
    const int64_t limit = o->present || o->causal ? SD_FLAT_THREADS * p->length * in_bytes : ANY;
    sd_cuda_plan plan =
        sd_flat_geometry(p, SD_FLAT_THREADS, flat_lanes(p, most), (int)sd_min(tile, limit));
    plan.options = true;
    plan.registers = (int)sd_round_up(plan.registers, SD_FLAT_GRAIN);
    return plan;
}

/* ---- Any strides ---- */

/* As few segments, and then as few threads up to `threads`, as hold a line. */
static sd_cuda_plan strided(const sd_softmax_problem *p, int values, int inner, int threads) {
    const int64_t holders = sd_ceil_div(p->length, values),
                  segments = sd_ceil_div(holders, threads / inner);
    sd_cuda_plan plan = sd_team_geometry(p, SD_CUDA_SOFTMAX_ANY_STRIDES,
                                         sd_ceil_div(holders, segments), inner, segments);
    plan.options = true;
    plan.registers = values;
    return plan;
}

static sd_cuda_plan plan_any_strides(const sd_gpu *gpu, const sd_softmax_problem *p,
                                     const sd_softmax_options *o) {
    const bool across = p->lines.count > 1 && sd_abs(p->lines.stride[p->lines.rank - 1][SD_OUT]) <
                                                  sd_abs(p->step[SD_OUT]);
    const int bytes = sd_softmax_bytes(p, SD_IN), most = most_segments(gpu, p, o);
    /* Short lines get more lanes, whose stores then fill sectors. */
    const int values = p->length <= (across ? SD_FEW_VALUES : 128)
                           ? SD_FEW_VALUES
                           : SD_MANY_VALUES(sd_is_backward(p));
    int inner = across ? sd_power_of_two_from(sd_min(sd_slab_lines(p), SD_WARP)) : 1;
    int threads = across || p->length <= INT64_C(512) * values ? 256 : 128;
    sd_cuda_plan plan = strided(p, values, inner, threads);

    /* In a split a segment of a line has at least 2 KiB, which keeps the partials few. */
    const sd_cuda_plan split = strided(p, values, (int)sd_min(inner, INT64_C(8) * bytes),
                                       !across             ? 256
                                       : sd_is_backward(p) ? 1024
                                                           : 512);
    if (o->stage != SD_WHOLE_LINES)
        return as_split(p, o, split);
    /* Larger blocks and narrower tiles are slower, but still beat reading again. */
    while (plan.segments > most) {
        if (threads >= 512 && inner > 1 &&
            inner * bytes > (o->reproducible || gpu->max_cluster == 1 ? 16 : 32))
            inner /= 2;
        else if (threads < 1024)
            threads *= 2;
        else
            return as_split(p, o, split);
        plan = strided(p, values, inner, threads);
    }
    const sd_cuda_plan finer = strided(p, SD_FEW_VALUES, inner, 512);
    return leaves_gpu_idle(gpu, &plan) && finer.segments <= most ? finer : plan;
}

static sd_cuda_plan plan_f64(const sd_softmax_problem *p) {
    const bool many_columns = !sd_softmax_adjacent(p, p->step) && p->lines.count > 8192;
    const int lanes = p->length < SD_WARP || many_columns ? 1 : p->length < 2048 ? SD_WARP : 256;
    return sd_team_geometry(p, SD_CUDA_SOFTMAX_F64, lanes, 1, 1);
}

void sd_cuda_plan_softmax(const sd_gpu *gpu, const sd_problem *problem, sd_cuda_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    const sd_softmax_options *o = problem->options;
    if (sd_softmax_needs_f64(p, sd_options_of(problem))) {
        *plan = plan_f64(p);
        return;
    }
    if (plan_short_rows(gpu, problem, plan) && (!suits_flat(p, o) || beats_flat(p, plan)))
        return;
    if (suits_flat(p, o)) {
        *plan = o ? plan_flat_options(p, o) : plan_flat(p);
    } else if (plan_with_factor(gpu, problem, plan)) {
        return;
    } else if (o && suits_sweep(gpu, p, o)) {
        *plan = plan_sweep(gpu, p, o);
    } else if (o ? suits_option_rows(p) : sd_softmax_adjacent(p, p->step)) {
        *plan = plan_rows(gpu, problem);
    } else if (!o && sd_lines_are_neighbours(p)) {
        *plan = sd_plan_columns(gpu, p);
    } else {
        *plan = plan_any_strides(gpu, p, sd_options_of(problem));
    }
    if (plan->options)
        sd_add_records(sd_options_of(problem), plan);
}
