/* Chooses the sizes of tiles and panels. */
#include "cpu/softmax/tile.h"

#define NARROWEST INT64_C(32) /* columns: two cache lines of f32 */
#define FOLDED_WIDTH INT64_C(128)
#define SEGMENTS 256 /* the most partial results that are kept for a line */

/* Whether each line's next element follows on the last line's, in all views. */
static bool is_dense(const sd_loops *lines, const int64_t *step, int views) {
    const int last = lines->rank - 1;
    for (int v = 0; v < views && lines->extent[last] > 1; v++)
        if (step[v] != lines->extent[last] * lines->stride[last][v])
            return false;
    return true;
}

static int64_t fold_of(const sd_problem *problem, int64_t lines) {
    const sd_softmax_problem *p = &problem->softmax;
    const sd_softmax_extras *e = sd_extras_of(problem);
    if (lines >= NARROWEST || e->causal || !is_dense(&p->lines, p->step, SD_SOFTMAX_VIEWS) ||
        !is_dense(&e->lines, e->step, SD_MASK + 1))
        return 1;
    /* Each line's columns are merged one by one, which short lines would not repay. */
    const int64_t most = sd_min(FOLDED_WIDTH / lines, sd_ceil_div(p->length, 16));
    for (int64_t fold = most; 2 * fold > most; fold--)
        if (fold * lines % SD_WIDEST_VECTOR == 0)
            return fold;
    return most;
}

/* Decides how lines are cut, which is all that the bits of the result depend on. */
static void cut_lines(const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    const int last = p->lines.rank - 1;
    const int64_t lines = p->lines.extent[last];
    /* A few short lines make too small a tile. It is faster to gather along the axis before. */
    const bool tiny =
        last > 0 && lines < 8 && lines * p->length < 256 && p->lines.extent[last - 1] > lines;
    plan->inner = tiny ? lines : 1;
    plan->fold = tiny || plan->along ? 1 : fold_of(problem, lines);
    const int64_t rows = sd_ceil_div(p->length, plan->fold);
    const int64_t usual = plan->along ? SD_LINE_BLOCK : plan->fold > 1 ? 64 : 128;
    const int64_t even = sd_ceil_div(rows, sd_min(sd_ceil_div(rows, usual), SEGMENTS));
    plan->tile_rows = plan->along ? sd_min(sd_round_up(even, 128), sd_min(rows, SD_LINE_BLOCK))
                                  : sd_min(sd_round_up(even, 8), sd_min(rows, 512));
    plan->segments = sd_min(sd_panel_count(p, plan), SEGMENTS);
}

/* The widest tile, up to `most` lines, that cuts the extent evenly. */
static int64_t tile_width(const sd_softmax_problem *p, const sd_cpu_plan *plan, int64_t most) {
    const int64_t extent = sd_extent_across(p, plan), unit = plan->along ? 1 : NARROWEST;
    most = sd_min(most, plan->along ? SD_LINE_BLOCK / plan->tile_rows : most);
    most = sd_max(sd_min(most, SD_PANEL_WIDTH) / unit * unit, unit);
    return sd_min(sd_round_up(sd_ceil_div(extent, sd_ceil_div(extent, most)), unit), extent);
}

static void plan_split(const sd_cpu *cpu, const sd_softmax_problem *p, int64_t line_bytes,
                       sd_cpu_plan *plan) {
    const int64_t budget = sd_keep_budget(cpu, plan->threads), fitting = budget / line_bytes;
    plan->keep &= fitting >= sd_min(sd_extent_across(p, plan), plan->along ? 1 : NARROWEST);
    plan->tile_columns = tile_width(p, plan, plan->keep ? fitting : SD_PANEL_WIDTH);
    plan->kernel = plan->along ? (plan->keep ? "softmax_lines_split" : "softmax_lines_twice")
                               : (plan->keep ? "softmax_columns_split" : "softmax_columns_twice");
    plan->run = sd_run_split_tiles;
    const int64_t tile_bytes = plan->segments * sd_segment_bytes(p, plan);
    plan->wave = sd_min(sd_tile_count(p, plan),
                        sd_min(sd_ceil_div(INT64_C(32) * plan->threads, plan->segments),
                               sd_max(budget / tile_bytes, 1)));
    plan->shared_bytes = plan->wave * tile_bytes;
}

void sd_cpu_plan_tiles(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan) {
    const sd_softmax_problem *p = &problem->softmax;
    cut_lines(problem, plan);
    const int64_t line_bytes = p->length * (1 + p->backward) * (int64_t)sizeof(float);
    /* The lines that one thread's cache holds, and how many of them a tile wants. */
    const int64_t fitting =
        (plan->along ? sd_keep_budget(cpu, 1) : cpu->topology->l2_bytes / 2) / line_bytes;
    const int64_t wanted = plan->along ? 1 : sd_min(sd_extent_across(p, plan), 2 * NARROWEST);
    const bool carries_values =
        sd_extras_of(problem)->stage == SD_WHOLE && !(plan->along && p->backward);

    plan->keep = carries_values && plan->segments == sd_panel_count(p, plan);
    plan->tile_columns = tile_width(p, plan, sd_min(fitting, p->lines.count / plan->threads));
    if (plan->segments == 1 || ((plan->keep || !carries_values) && fitting >= wanted &&
                                !sd_shares_unevenly(sd_tile_count(p, plan), plan->threads))) {
        plan->kernel = plan->along ? "softmax_lines" : "softmax_columns";
        plan->run = sd_run_whole_tiles;
        plan->threads = (int)sd_min(plan->threads, sd_tile_count(p, plan));
    } else {
        plan_split(cpu, p, line_bytes, plan);
    }
    plan->thread_bytes = sd_tile_thread_bytes(p, plan);
}
