/* Chooses how to compute a scaled dot: each route offers plans, and the lowest estimate wins. */
#include <math.h>

#include "cuda/scaled_dot/costs.h"

/* Microseconds. No route with two launches takes less, so a faster plan ends the search. */
#define TWO_LAUNCHES 9.5
#define MOST_PIECES 256 /* each costs the host a few launches */
#define MOST_SPLITS 8

typedef struct contest {
    const sd_gpu *gpu;
    const sd_k_order *required; /* NULL if any order will do */
    sd_cuda_plan best;
    double time;
} contest;

static bool is_wanted(const contest *c, sd_dot_route route, bool swapped) {
    return !c->required || (c->required->route == route && c->required->swapped == swapped);
}

static void consider(contest *c, const sd_dot_problem *p, bool swapped, sd_cuda_plan plan) {
    if (plan.blocks == 0 || plan.shared_bytes + SD_STATIC_SHARED > c->gpu->shared_bytes)
        return;
    const double time = sd_dot_time(&sd_fitted_costs, c->gpu, p, &plan);
    if (time >= c->time || sd_piece_count(p, &plan) > MOST_PIECES)
        return;
    c->best = plan;
    c->best.order.swapped = swapped;
    c->time = time;
}

static int next_splits(int splits) {
    return splits + (splits < 4 ? 1 : 4);
}

/* ---- The streaming kernel ---- */

typedef struct stream_search {
    sd_stream_model m;
    int scale_bytes; /* of a row in a step */
    int row_warps;   /* the best so far, or 0 */
    sd_k_order order;
    double time;
} stream_search;

static void try_order(stream_search *s, int row_warps, sd_k_order order) {
    const int steps = (s->m.steps + order.splits - 1) / order.splits;
    const int64_t room = s->m.gpu->shared_bytes - 4096 -
                         (int64_t)row_warps * SD_WARP * (s->scale_bytes * steps + 160);
    const int stage = order.chains * (row_warps * SD_WARP * (16 * s->m.bits + 32) +
                                      2 * SD_STEP_DEPTH * s->m.columns);
    if (INT64_C(2) * stage > room || order.chains > 2 * sd_stream_copiers(row_warps * order.chains))
        return;
    const double time = sd_stream_time(&s->m, row_warps, order);
    if (time < s->time)
        s->row_warps = row_warps, s->order = order, s->time = time;
}

static void try_chains(stream_search *s, int row_warps, int splits) {
    const int warps[] = {SD_STREAM_MULTIPLIERS, 12, 8, 4};
    const int most = (int)sd_min(sd_ceil_div(s->m.steps, splits), 8);
    for (int i = 0, last = 0; i < 4 && row_warps <= warps[i]; i++) {
        const int chains = (int)sd_min(warps[i] / row_warps, most);
        if (chains != last)
            try_order(s, row_warps, (sd_k_order){SD_ROUTE_STREAM, splits, chains, false});
        last = chains;
    }
}

/* Tries the tiles that fill whole waves, and then smaller ones if those do not fit. */
static void try_splits(stream_search *s, int splits) {
    const int64_t tiles =
        sd_max(sd_usable_multiprocessors(s->m.gpu, splits) / (s->m.token_tiles * splits), 1);
    const int64_t waves = sd_ceil_div(s->m.row_warps, tiles * SD_STREAM_MULTIPLIERS);
    const int row_warps = (int)sd_ceil_div(s->m.row_warps, tiles * waves);
    if (row_warps < SD_STREAM_MULTIPLIERS)
        try_chains(s, row_warps + 1, splits);
    try_chains(s, row_warps, splits);
    for (int fewer = row_warps; fewer > 1 && (fewer > 7 || !s->row_warps);)
        try_chains(s, fewer = (fewer + 1) / 2, splits);
}

static void consider_stream(contest *c, const sd_dot_problem *p, bool swapped) {
    const int planes = sd_planes_of(p->a.type);
    const int columns = p->m <= 8 / planes ? 8 : p->m <= 16 / planes ? 16 : 32;
    stream_search s = {sd_stream_model_of(&sd_fitted_costs, c->gpu, p, columns),
                       .scale_bytes =
                           p->b.scales ? (int)sd_scale_count(p->b.type, SD_STEP_DEPTH) : 0};
    s.time = c->time - s.m.launch - s.m.packing;
    /* No choice of sizes has the multiprocessors' four schedulers do less. */
    const double least = (double)(s.m.row_warps * s.m.token_tiles) * s.m.steps * s.m.step /
                         (4 * c->gpu->multiprocessors);
    if (least + sd_fitted_costs.stream_block > s.time)
        return;
    for (int row_warps = 1; c->required && row_warps * c->required->chains <= SD_STREAM_MULTIPLIERS;
         row_warps++)
        try_order(&s, row_warps, *c->required);
    const int64_t most = sd_min(sd_min(c->gpu->max_cluster, MOST_SPLITS), s.m.steps);
    for (int splits = 1; !c->required && splits <= most; splits = next_splits(splits))
        try_splits(&s, splits);
    if (s.row_warps)
        consider(c, p, swapped, sd_stream_geometry(c->gpu, p, columns, s.row_warps, s.order));
}

/* ---- The other routes ---- */

static void consider_wgmma(contest *c, const sd_dot_problem *p, bool swapped) {
    const int planes = sd_planes_of(p->a.type);
    for (int columns = 32; columns <= 128; columns *= 2) {
        const int64_t blocks =
            p->batch.count * sd_ceil_div(p->m * planes, columns) * sd_ceil_div(p->n, SD_WGMMA_ROWS);
        for (int splits = 1; splits <= MOST_SPLITS; splits = next_splits(splits))
            if (c->required
                    ? splits == c->required->splits
                    : splits == 1 || blocks * splits <= INT64_C(4) * c->gpu->multiprocessors)
                consider(c, p, swapped, sd_wgmma_geometry(c->gpu, p, columns, splits));
        if (columns / planes >= sd_round_up(p->m, 4))
            break;
    }
}

/* With A as the tokens. */
static void consider_one_way(contest *c, const sd_dot_problem *p, bool swapped) {
    const sd_gpu *gpu = c->gpu;
    /* Planning must not take the host as long as a small product takes the GPU. */
    const bool has_time = c->time > TWO_LAUNCHES;
    if (is_wanted(c, SD_ROUTE_CUBLAS, swapped)) {
        if (gpu->library >= SD_LIBRARY_BF16 && has_time)
            consider(c, p, swapped, sd_cublas_geometry(gpu, p, false));
        if (gpu->library >= SD_LIBRARY_FP8 && gpu->arch >= 90 && p->fast)
            consider(c, p, swapped, sd_cublas_geometry(gpu, p, true));
    }
    if (is_wanted(c, SD_ROUTE_STREAM, swapped) && sd_suits_stream(p))
        consider_stream(c, p, swapped);
    const bool streams_few =
        c->best.kernel == SD_CUDA_DOT_STREAM && sd_min(p->m * sd_planes_of(p->a.type), p->n) <= 16;
    if (is_wanted(c, SD_ROUTE_WGMMA, swapped) && gpu->arch >= 90 && has_time && !streams_few &&
        sd_suits_wgmma(p))
        consider_wgmma(c, p, swapped);
}

void sd_cuda_plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, const sd_k_order *required,
                      sd_cuda_plan *plan) {
    contest c = {gpu, required, sd_mma_geometry(gpu, p), INFINITY};
    if (sd_needs_mma(p)) {
        *plan = c.best;
        return;
    }
    if (is_wanted(&c, SD_ROUTE_MMA, false))
        c.time = sd_dot_time(&sd_fitted_costs, gpu, p, &c.best);
    if (is_wanted(&c, SD_ROUTE_WGMMA_SMALL, false) && gpu->arch >= 90)
        consider(&c, p, false, sd_wgmma_small_geometry(p));
    if (p->k > 0) {
        const sd_dot_problem swapped = sd_dot_swapped(p);
        consider_one_way(&c, p, false);
        consider_one_way(&c, &swapped, true);
    }
    *plan = c.best;
}
