/* Chooses how to compute a scaled dot: each route offers plans, and the lowest estimate wins. */
#include <math.h>

#include "cuda/scaled_dot/costs.h"

/* Microseconds. No route with two launches takes less, so a faster plan ends the search. */
#define TWO_LAUNCHES 9.5
#define MOST_PIECES 256 /* each costs the host a few launches */
#define MOST_SPLITS 8
/* Only the device knows how many rows are zeros. A kernel that skips them is preferred as if this
 * share of the work were left. */
#define LEFT_BY_ZEROS 0.6
#define LONGEST_REPRODUCIBLE (1 << 19) /* K for which any panel of tokens fits a workspace */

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
    const bool skips = p->zeros.from &&
                       (plan.kernel == SD_CUDA_DOT_WGMMA || plan.kernel == SD_CUDA_DOT_WGMMA_BF16);
    const double time =
        sd_dot_time(&sd_fitted_costs, c->gpu, p, &plan) * (skips ? LEFT_BY_ZEROS : 1);
    if (time >= c->time || (!c->required && sd_piece_count(p, &plan) > MOST_PIECES))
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
    int padding;     /* that such a row of weights may need in a stage */
    int row_warps;   /* the best so far, or 0 */
    sd_k_order order;
    double time;
} stream_search;

static void try_order(stream_search *s, int row_warps, sd_k_order order) {
    const int steps = (s->m.steps + order.splits - 1) / order.splits;
    const int64_t room = s->m.gpu->shared_bytes - 4096 -
                         (int64_t)row_warps * SD_WARP * (s->scale_bytes * steps + 160);
    const int stage = order.chains * (row_warps * SD_WARP * (16 * s->m.bits + s->padding) +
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
    const int planes = sd_planes_in(&p->a);
    const int columns = p->m <= 8 / planes ? 8 : p->m <= 16 / planes ? 16 : 32;
    stream_search s = {sd_stream_model_of(&sd_fitted_costs, c->gpu, p, columns),
                       .scale_bytes =
                           p->b.scales ? (int)sd_scale_count(p->b.type, SD_STEP_DEPTH) : 0,
                       .padding = sd_streams_densely(&p->b) ? 0 : 32};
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

/* ---- The wgmma kernel ---- */

typedef struct wgmma_search {
    sd_wgmma_model m;
    int columns, weight_rows, splits; /* the best so far, or zeros */
    double time;
} wgmma_search;

static void try_tile(wgmma_search *s, int columns, int weight_rows, int splits) {
    const double time = sd_wgmma_time(&s->m, columns, weight_rows, splits);
    if (time < s->time)
        s->columns = columns, s->weight_rows = weight_rows, s->splits = splits, s->time = time;
}

/* K is split only within one wave. Clusters of more than five often find no room in it. */
static void try_columns(wgmma_search *s, const sd_k_order *required, int columns) {
    const sd_gpu *gpu = s->m.gpu;
    const int most = (int)sd_min(sd_min(gpu->max_cluster, 5), s->m.steps);
    for (int rows = SD_WGMMA_ROWS_FOR(columns); rows > 0; rows -= 64) {
        try_tile(s, columns, rows, required ? required->splits : 1);
        const double tiles = sd_wgmma_tiles(&s->m, columns, rows);
        for (int splits = 2; !required && splits <= most &&
                             tiles * splits <= sd_usable_multiprocessors(gpu, splits);
             splits++)
            try_tile(s, columns, rows, splits);
    }
}

/* Where the tallest tiles need only one wave, they beat a tail by more than the estimates see. */
static void consider_tails(contest *c, const sd_dot_problem *p, bool swapped,
                           const sd_wgmma_model *m, int columns) {
    if (sd_wgmma_tiles(m, columns, SD_WGMMA_ROWS_FOR(columns)) <= c->gpu->multiprocessors)
        return;
    for (int rows = SD_WGMMA_ROWS_FOR(columns); rows > 64 && !c->required; rows -= 64) {
        const int64_t before = sd_rows_before_tail(c->gpu, p, columns, rows);
        if (before == 0)
            continue;
        wgmma_search tail = {sd_wgmma_part_of(m, p->n - before), .time = INFINITY};
        try_columns(&tail, NULL, columns);
        sd_cuda_plan plan = sd_wgmma_geometry(c->gpu, p, columns, rows, 1);
        if (plan.blocks > 0)
            sd_add_tail(&plan, before, tail.weight_rows, tail.splits);
        consider(c, p, swapped, plan);
    }
}

/* Tries as few narrow tiles of tokens as hold them, then more and narrower ones, and then each wide
 * one that makes them fewer. */
static void consider_wgmma(contest *c, const sd_dot_problem *p, bool swapped) {
    wgmma_search s = {sd_wgmma_model_of(&sd_fitted_costs, c->gpu, p), .time = INFINITY};
    const int planes = sd_planes_in(&p->a);
    const int64_t fewest = sd_ceil_div(p->m, SD_WGMMA_NARROW / planes);
    const int64_t counts[] = {fewest, fewest + 1, 2 * fewest, 4 * fewest};
    /* A narrow tile takes room for many columns, and leaves less for the stages of weights. */
    const int widest = (int)sd_min(sd_round_up(p->m * planes, 16), SD_WGMMA_NARROW);
    for (int i = 0, last = 0; i < 4; i++) {
        const int columns = p->groups.bounds
                                ? (int)sd_round_up(widest >> i, 16)
                                : (int)sd_round_up(sd_ceil_div(p->m, counts[i]) * planes, 16);
        if (columns != last)
            try_columns(&s, c->required, last = columns);
        if (i == 0)
            consider_tails(c, p, swapped, &s.m, columns);
    }
    for (int columns = SD_WGMMA_NARROW + 16; columns <= SD_WGMMA_COLUMNS && !p->groups.bounds;
         columns += 16)
        if (sd_ceil_div(p->m, columns / planes) < sd_ceil_div(p->m, (columns - 16) / planes))
            try_columns(&s, c->required, columns), consider_tails(c, p, swapped, &s.m, columns);
    consider(c, p, swapped, sd_wgmma_geometry(c->gpu, p, s.columns, s.weight_rows, s.splits));
}

/* ---- All routes ---- */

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
    if (is_wanted(c, SD_ROUTE_WGMMA_BF16, swapped) && gpu->arch >= 90 && !swapped)
        consider(c, p, swapped, sd_wgmma_bf16_geometry(gpu, p));
    if (is_wanted(c, SD_ROUTE_STREAM, swapped) && sd_suits_stream(p))
        consider_stream(c, p, swapped);
    /* FP8's scales make the wgmma kernel wait in every step, which few tokens cannot hide. */
    const int few = p->b.type == SOFTDOT_FP8 ? 16 : 8;
    const bool streams_few =
        c->best.kernel == SD_CUDA_DOT_STREAM && sd_min(p->m * sd_planes_in(&p->a), p->n) <= few;
    if (is_wanted(c, SD_ROUTE_WGMMA, swapped) && gpu->arch >= 90 && !streams_few &&
        sd_suits_wgmma(p) && c->time > sd_fitted_costs.wgmma_launch + sd_fitted_costs.wgmma_tile)
        consider_wgmma(c, p, swapped);
}

/* The order of a reproducible product depends on B alone. K is split only where too few rows of
 * weights would leave much of the GPU idle, since a split slows the products of many tokens. */
static sd_k_order reproducible_order(const sd_gpu *gpu, const sd_dot_problem *p) {
    const bool hopper = gpu->arch >= 90 && p->k <= LONGEST_REPRODUCIBLE;
    if (hopper && p->k <= LONGEST_REPRODUCIBLE / 4 && sd_suits_wgmma_bf16(p))
        return (sd_k_order){SD_ROUTE_WGMMA_BF16, 1, 1, false};
    if (!hopper || !sd_suits_wgmma(p))
        return (sd_k_order){SD_ROUTE_MMA, 1, 1, false};
    const bool splits = gpu->max_cluster > 1 && p->k >= 4096 && p->n <= 4096 && p->k >= p->n;
    return (sd_k_order){SD_ROUTE_WGMMA, splits ? 2 : 1, 1, false};
}

void sd_cuda_plan_dot(const sd_gpu *gpu, const sd_dot_problem *p, const sd_k_order *required,
                      sd_cuda_plan *plan) {
    if (sd_may_decline(p)) {
        *plan = gpu->arch >= 90 ? sd_wgmma_bf16_geometry(gpu, p) : (sd_cuda_plan){.blocks = 0};
        return;
    }
    sd_k_order order;
    if (p->reproducible) {
        order = reproducible_order(gpu, p);
        required = &order;
    }
    contest c = {gpu, required, sd_mma_geometry(gpu, p), INFINITY};
    if (is_wanted(&c, SD_ROUTE_MMA, false))
        c.time = sd_dot_time(&sd_fitted_costs, gpu, p, &c.best);
    if (is_wanted(&c, SD_ROUTE_WGMMA_SMALL, false) && gpu->arch >= 90)
        consider(&c, p, false, sd_wgmma_small_geometry(p));
    if (p->k > 0) {
        const sd_dot_problem swapped = sd_dot_swapped(p);
        consider_one_way(&c, p, false);
        if (!p->groups.bounds)
            consider_one_way(&c, &swapped, true);
    }
    *plan = c.best;
}
