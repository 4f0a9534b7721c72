#include "bench/fit/rivals.h"

#define SLOWEST 1.5 /* times the best estimate */
#define LONG 300    /* microseconds; a product that takes longer has fewer rivals */

typedef struct search {
    const sd_gpu *gpu;
    const sd_dot_problem *p;
    double limit;
    int most;
    rivals *of_route;
} search;

static void offer(const search *s, sd_cuda_plan plan) {
    if (plan.blocks == 0 || plan.shared_bytes + SD_STATIC_SHARED > s->gpu->shared_bytes)
        return;
    const double estimate = sd_dot_time(&sd_fitted_costs, s->gpu, s->p, &plan);
    rivals *r = &s->of_route[plan.order.route];
    if (estimate > s->limit || (r->count == s->most && estimate >= r->best[s->most - 1].estimate))
        return;
    r->count += r->count < s->most;
    int at = r->count - 1;
    for (; at > 0 && r->best[at - 1].estimate > estimate; at--)
        r->best[at] = r->best[at - 1];
    r->best[at].plan = plan, r->best[at].estimate = estimate;
}

static void offer_streams(const search *s, int splits) {
    const int64_t width = s->p->m * sd_planes_in(&s->p->a);
    const int columns = width <= 8 ? 8 : width <= 16 ? 16 : 32;
    for (int chains = 1; chains <= 8; chains++)
        for (int row_warps = 1; row_warps * chains <= SD_STREAM_MULTIPLIERS; row_warps++)
            offer(s, sd_stream_geometry(s->gpu, s->p, columns, row_warps,
                                        (sd_k_order){SD_ROUTE_STREAM, splits, chains, false}));
}

static void offer_tiles(const search *s, int columns, int rows) {
    const int64_t before = sd_rows_before_tail(s->gpu, s->p, columns, rows);
    for (int splits = 1; splits <= 5; splits++) {
        const sd_cuda_plan plan = sd_wgmma_geometry(s->gpu, s->p, columns, rows, splits);
        if (splits == 1 || plan.blocks <= sd_usable_multiprocessors(s->gpu, splits))
            offer(s, plan);
    }
    sd_cuda_plan plan = sd_wgmma_geometry(s->gpu, s->p, columns, rows, 1);
    for (int splits = 1; splits <= 4 && before > 0 && plan.blocks > 0; splits *= 2)
        sd_add_tail(&plan, before, 64, splits), offer(s, plan);
}

void find_rivals(const sd_gpu *gpu, const sd_dot_problem *p, rivals of_route[ROUTES]) {
    sd_cuda_plan plan;
    __real_sd_cuda_plan_dot(gpu, p, NULL, &plan);
    const sd_dot_problem seen = plan.order.swapped ? sd_dot_swapped(p) : *p;
    const double best = sd_dot_time(&sd_fitted_costs, gpu, &seen, &plan);
    const search s = {gpu, p, SLOWEST * best, best < LONG ? MOST_RIVALS : 5, of_route};
    for (int route = 0; route < ROUTES; route++) {
        of_route[route].count = 0;
        __real_sd_cuda_plan_dot(gpu, p, &(sd_k_order){(sd_dot_route)route, 1, 1, false}, &plan);
        if ((int)plan.order.route == route && route != SD_ROUTE_STREAM && route != SD_ROUTE_WGMMA)
            offer(&s, plan);
    }
    for (int splits = 1; splits <= 8; splits += splits < 4 ? 1 : 4)
        offer_streams(&s, splits);
    /* Each width must need fewer tiles than the one before. */
    const int planes = sd_planes_in(&p->a);
    for (int columns = 16; columns <= SD_WGMMA_COLUMNS && gpu->arch >= 90; columns += 16)
        if (columns == 16 ||
            sd_ceil_div(p->m, columns / planes) < sd_ceil_div(p->m, (columns - 16) / planes))
            for (int rows = 64; rows <= SD_WGMMA_ROWS_FOR(columns); rows += 64)
                offer_tiles(&s, columns, rows);
}
