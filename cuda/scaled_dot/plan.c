/* Chooses how to compute a scaled dot, by an estimate of each way's time on an H100. */
#include <math.h>

#include "cuda/scaled_dot/geometry.h"

#define TWO_LAUNCHES 9.5 /* the least that the fused kernel or cuBLASLt takes */
#define MOST_PIECES 256  /* each costs the host a few launches */

/* The estimates are in microseconds, and fitted to timings of random products. */
static double moving(const sd_gpu *gpu, double bytes) {
    return bytes / (20e3 * gpu->multiprocessors);
}

/* Two activities, of which the longer hides most of the shorter. */
static double overlapping(double a, double b) {
    return sqrt(a * a + b * b);
}

/* Clusters leave some multiprocessors of each group idle. */
static int usable(const sd_gpu *gpu, int splits) {
    return splits == 3  ? (int)sd_max(gpu->multiprocessors * 8 / 9, splits)
           : splits > 3 ? (int)sd_max(gpu->multiprocessors * 10 / 11, splits)
                        : gpu->multiprocessors;
}

static double bytes_of(const sd_dot_problem *p, int view) {
    return (double)sd_distinct_matrices(p, view, p->batch.count) *
           (double)(view == SD_A ? p->m : p->n) * (double)p->k *
           sd_dtype_bits(sd_operand_of(p, view)->type) / 8;
}

static double c_bytes(const sd_dot_problem *p) {
    return (double)(p->batch.count * p->m * p->n) * sd_unit_bytes(p->c_type);
}

static bool is_gathered(const sd_matrix *m) {
    return m->unit_stride != sd_unit_bytes(m->type);
}

static int64_t pieces_of(const sd_dot_problem *p, const sd_cuda_plan *plan) {
    return p->batch.count / sd_last_extent(p) * sd_ceil_div(sd_last_extent(p), plan->piece.batch) *
           sd_ceil_div(p->m, plan->piece.m) * sd_ceil_div(p->n, plan->piece.n);
}

static double mma_time(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const double step = plan->kernel == SD_CUDA_DOT_STORED   ? 5
                        : plan->kernel == SD_CUDA_DOT_PLANES ? 2.7
                        : plan->kernel == SD_CUDA_DOT_LARGE  ? 1.1
                        : plan->kernel == SD_CUDA_DOT_SMALL  ? 0.6
                                                             : 0.3;
    const double gathering = is_gathered(&p->a) || is_gathered(&p->b) ? 0.35 : 0;
    return 7 + (double)sd_ceil_div(plan->blocks, gpu->multiprocessors) *
                   (0.7 + (double)sd_ceil_div(p->k, SD_DOT_TILE_DEPTH) * (step + gathering));
}

static double small_time(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const double step = (is_gathered(&p->a) || is_gathered(&p->b) ? 0.86 : 0.74) +
                        (p->a.type == SOFTDOT_BF16 || p->b.type == SOFTDOT_BF16 ? 0.12 : 0);
    return 3.6 + (double)sd_ceil_div(plan->blocks, gpu->multiprocessors) *
                     (1.3 + step * (double)sd_ceil_div(p->k, SD_FUSED_DEPTH));
}

static double packing_time(const sd_gpu *gpu, const sd_dot_problem *p, double panel_bytes) {
    return moving(gpu, (bytes_of(p, SD_A) + panel_bytes) * (is_gathered(&p->a) ? 2.2 : 1.5));
}

static double fused_time(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const int columns = plan->registers, splits = (int)plan->segments;
    const double step = 0.44 + 0.018 * sd_dtype_bits(p->b.type) + 0.002 * columns;
    const double block = 2.5 + 0.022 * columns + 0.75 * (splits > 1) +
                         step * (double)sd_ceil_div(sd_ceil_div(p->k, SD_FUSED_DEPTH), splits);
    /* Narrow tiles share a multiprocessor in pairs. */
    const int64_t waves = sd_ceil_div(plan->blocks, usable(gpu, splits));
    const double pieces = (double)pieces_of(p, plan),
                 sharing = columns <= 32 && waves > 1 ? 0.8 : 1;
    return pieces * 7.5 + packing_time(gpu, p, pieces * (double)plan->workspace_bytes) +
           overlapping(pieces * (double)waves * block * sharing,
                       moving(gpu, bytes_of(p, SD_B) + c_bytes(p)));
}

static double library_time(const sd_gpu *gpu, const sd_dot_problem *p, const sd_cuda_plan *plan) {
    const bool fp8 = plan->kernel == SD_CUDA_DOT_FP8;
    double decoded = plan->staged_c ? 2.7 * c_bytes(p) : 0, read = c_bytes(p);
    for (int view = SD_A; view <= SD_B; view += SD_OPERAND_VIEWS) {
        const sd_matrix *m = sd_operand_of(p, view);
        const double panel = bytes_of(p, view) * (fp8 ? 8 : 16) / sd_dtype_bits(m->type);
        const sd_panel_layout layout = sd_panel_layout_of(p, view, 1, fp8);
        read += panel;
        decoded += layout.in_place ? 0
                                   : (bytes_of(p, view) + panel) * (sd_is_stored(m) ? 2
                                                                    : layout.across ? 1.1
                                                                                    : 1);
    }
    const double flops = 2 * (double)(p->batch.count * p->m * p->n) * (double)p->k;
    return ((plan->staged_c ? 11.7 : 9.2) + (double)p->k / 2048) * (double)pieces_of(p, plan) +
           0.75 * moving(gpu, decoded) +
           overlapping(flops / (5.9e6 * (fp8 ? 1.5 : 1) * gpu->multiprocessors), moving(gpu, read));
}

/* ---- The streaming kernel, which has too many sizes to make a plan of each ---- */

typedef struct stream_search {
    const sd_gpu *gpu;
    int columns, tokens, steps, bits;
    int64_t groups, tiles;               /* of 32 rows; of tokens, in all the batch */
    double step, across, memory, scales; /* the last in bytes for a row and a step */
    sd_stream_sizes best;
    double time;
} stream_search;

static void try_blocks(stream_search *s, int groups, int splits) {
    const int steps = (s->steps + splits - 1) / splits, most_slices = (int)sd_min(steps, 8);
    const double waves = (double)sd_ceil_div(sd_ceil_div(s->groups, groups) * s->tiles * splits,
                                             usable(s->gpu, splits));
    const double room = s->gpu->shared_bytes - 4096 - groups * SD_WARP * (s->scales * steps + 160);
    const int warps[] = {SD_STREAM_WARPS - 2, 12, 8, 4};
    for (int i = 0, last = 0; i < 4 && groups <= warps[i]; i++) {
        const int slices = (int)sd_min(warps[i] / groups, most_slices),
                  multipliers = groups * slices;
        const int stage =
            slices * (groups * SD_WARP * (16 * s->bits + 32) + 2 * SD_FUSED_DEPTH * s->columns);
        if (slices == last || 2 * stage > room || slices > 2 * sd_stream_copiers(multipliers))
            continue;
        last = slices;
        const int turns = (multipliers + 3) / 4, rounds = (steps + slices - 1) / slices;
        const double round =
            overlapping(turns * s->step + 0.16,
                        slices * (s->across + 0.0032 * s->tokens) / sd_stream_copiers(multipliers));
        const double block = 1.1 + sqrt(splits - 1) +
                             multipliers * (0.0017 * s->tokens + 0.044 * s->bits) + rounds * round;
        const double time = overlapping(1.04 * waves * block, s->memory);
        if (time < s->time) {
            s->best = (sd_stream_sizes){s->columns, groups, slices, splits};
            s->time = time;
        }
    }
}

/* Sets the time if it finds a plan. */
static sd_cuda_plan plan_stream(const sd_gpu *gpu, const sd_dot_problem *p, double limit,
                                double *time) {
    const int planes = sd_planes_of(p->a.type), bits = sd_dtype_bits(p->b.type);
    const int columns = p->m <= 8 / planes ? 8 : p->m <= 16 / planes ? 16 : 32;
    const bool across = is_gathered(&p->b), loose = across && p->b.unit_stride % 4 != 0;
    const bool in_place = sd_is_plain_bf16(p, SD_A);
    const double launching = in_place ? 4.2 : 6.5;
    const double packing =
        in_place ? 0
                 : packing_time(gpu, p, bytes_of(p, SD_A) * planes * 16 / sd_dtype_bits(p->a.type));
    stream_search s = {gpu,
                       columns,
                       (int)sd_min(p->m * planes, columns),
                       (int)sd_ceil_div(p->k, SD_FUSED_DEPTH),
                       bits,
                       sd_ceil_div(p->n, SD_WARP),
                       p->batch.count * sd_ceil_div(p->m, columns / planes),
                       .step = 0.304 + 0.006 * columns + (loose ? 0.02 : 0.014) * bits,
                       .across = across ? 0.14 * bits : 0,
                       .memory = 0.43 * moving(gpu, bytes_of(p, SD_B) + c_bytes(p)),
                       .scales =
                           p->b.scales ? (double)sd_scale_count(p->b.type, SD_FUSED_DEPTH) : 0,
                       .time = limit - launching - packing};
    const int most_groups = SD_STREAM_WARPS - 2;
    /* No choice of sizes has the multiprocessors' four schedulers do less. */
    if ((double)(s.groups * s.tiles) * s.steps * s.step / (4 * gpu->multiprocessors) + 1.1 > s.time)
        return (sd_cuda_plan){.blocks = 0};
    for (int splits = 1; splits <= sd_min(sd_min(gpu->max_cluster, 8), s.steps);
         splits += splits < 4 ? 1 : 4) {
        const int64_t row_tiles = sd_max(usable(gpu, splits) / (s.tiles * splits), 1);
        const int64_t waves = sd_ceil_div(s.groups, row_tiles * most_groups);
        const int groups = (int)sd_ceil_div(s.groups, row_tiles * waves);
        if (groups < most_groups)
            try_blocks(&s, groups + 1, splits);
        try_blocks(&s, groups, splits);
        for (int fewer = groups; fewer > 1 && (fewer > 7 || !s.best.groups);)
            try_blocks(&s, fewer = (fewer + 1) / 2, splits);
    }
    if (!s.best.groups)
        return (sd_cuda_plan){.blocks = 0};
    const sd_cuda_plan plan = sd_stream_geometry(gpu, p, s.best);
    if (plan.blocks)
        *time = s.time + packing + (double)pieces_of(p, &plan) * launching;
    return plan;
}

/* ---- The choice ---- */

typedef struct contest {
    const sd_gpu *gpu;
    sd_cuda_plan best;
    double time;
} contest;

static void enter(contest *c, const sd_dot_problem *p, bool swapped, const sd_cuda_plan *plan,
                  double time) {
    if (time >= c->time || pieces_of(p, plan) > MOST_PIECES ||
        plan->shared_bytes + SD_STATIC_SHARED > c->gpu->shared_bytes)
        return;
    c->best = *plan;
    c->best.swapped = swapped;
    c->time = time;
}

static void consider(contest *c, const sd_dot_problem *p, bool swapped, sd_cuda_plan plan) {
    if (plan.blocks > 0)
        enter(c, p, swapped, &plan,
              plan.kernel == SD_CUDA_DOT_FUSED  ? fused_time(c->gpu, p, &plan)
              : plan.kernel == SD_CUDA_DOT_BOTH ? small_time(c->gpu, p, &plan)
                                                : library_time(c->gpu, p, &plan));
}

/* With A as the tokens. */
static void consider_one_way(contest *c, const sd_dot_problem *p, bool swapped) {
    const sd_gpu *gpu = c->gpu;
    /* Planning must not take the host as long as a small product takes the GPU. */
    const bool has_time = c->time > TWO_LAUNCHES;
    if (gpu->library >= SD_LIBRARY_BF16 && has_time)
        consider(c, p, swapped, sd_library_geometry(gpu, p, false));
    if (gpu->library >= SD_LIBRARY_FP8 && gpu->arch >= 90 && p->fast)
        consider(c, p, swapped, sd_library_geometry(gpu, p, true));
    if (sd_suits_stream(p)) {
        double time = INFINITY;
        const sd_cuda_plan plan = plan_stream(gpu, p, c->time, &time);
        if (plan.blocks > 0)
            enter(c, p, swapped, &plan, time);
    }
    const int64_t needed = p->m * sd_planes_of(p->a.type);
    if (gpu->arch < 90 || !has_time || !sd_suits_fused(p) ||
        (c->best.kernel == SD_CUDA_DOT_STREAM && sd_min(needed, p->n) <= 16))
        return;
    for (int columns = 32; columns <= 128; columns *= 2) {
        const int64_t blocks =
            p->batch.count * sd_ceil_div(needed, columns) * sd_ceil_div(p->n, SD_FUSED_ROWS);
        for (int splits = 1;
             splits == 1 || (splits <= 8 && blocks * splits <= INT64_C(4) * gpu->multiprocessors);
             splits += splits < 4 ? 1 : 4)
            consider(c, p, swapped, sd_fused_geometry(gpu, p, columns, splits));
        if (columns / sd_planes_of(p->a.type) >= sd_round_up(p->m, 4))
            break;
    }
}

void sd_cuda_plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, sd_cuda_plan *plan) {
    contest c = {gpu, .best = sd_mma_plan(gpu, p)};
    c.time = mma_time(gpu, p, &c.best);
    if (gpu->arch >= 90)
        consider(&c, p, false, sd_small_geometry(p));
    if (p->k > 0) {
        const sd_dot_problem swapped = sd_dot_swapped(p);
        consider_one_way(&c, p, false);
        consider_one_way(&c, &swapped, true);
    }
    *plan = c.best;
}
