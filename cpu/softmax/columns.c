/* Loop nests for lines that are strided, or shorter than a vector.
 *
 * A tile is a set of neighbouring lines, copied to a panel of floats with one line down each
 * column. A tile that fits the cache is read once. A longer one is cut into panels and read twice.
 * Where the view is dense and narrow, several of its rows lie side by side in one row of the panel
 * (the fold), so that vectors are full. */
#include "cpu/softmax/softmax.h"

#define NARROWEST INT64_C(32)   /* columns: two cache lines of f32 */
#define SPLIT_ROWS INT64_C(256) /* in each panel of a long tile */
#define SEGMENTS 64             /* the most partial results that are kept for a line */
#define FOLDED_WIDTH 128

typedef struct tile {
    const sd_cpu_job *job;
    const sd_softmax_problem *p;
    sd_softmax_math math;
    char *at[SD_SOFTMAX_VIEWS];
    int64_t lines; /* panel column c belongs to line c % lines */
    sd_panel panel[SD_SOFTMAX_VIEWS];
    _Alignas(SD_CACHE_LINE) float max[SD_PANEL_WIDTH];
    float sum[SD_PANEL_WIDTH], factor[SD_PANEL_WIDTH], offset[SD_PANEL_WIDTH];
} tile;

static int64_t last_extent(const sd_softmax_problem *p) {
    return p->lines.extent[p->lines.rank - 1];
}

static int64_t tiles_across(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return sd_ceil_div(last_extent(p), plan->tile_columns);
}

static int64_t tile_count(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return p->lines.count / last_extent(p) * tiles_across(p, plan);
}

static int64_t panel_count(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return sd_ceil_div(p->length, plan->tile_rows * plan->fold);
}

static int64_t panel_floats(const sd_cpu_plan *plan) {
    return plan->tile_rows * sd_round_up(plan->tile_columns * plan->fold, SD_WIDEST_VECTOR);
}

static void start_thread(tile *t, const sd_cpu_job *job, int thread) {
    *t = (tile){.job = job, .p = &job->problem->softmax, .math = sd_math_of(job)};
    float *scratch = sd_thread_scratch(job, thread);
    t->panel[SD_IN].values = scratch;
    t->panel[SD_GRAD].values = scratch + (t->p->backward ? panel_floats(&job->plan) : 0);
    t->panel[SD_OUT].values = t->panel[SD_GRAD].values;
}

static void start_tile(tile *t, int64_t index) {
    const sd_cpu_plan *plan = &t->job->plan;
    const int64_t across = tiles_across(t->p, plan), first = index % across * plan->tile_columns;
    sd_line_at(t->p, index / across * last_extent(t->p) + first, t->at);
    t->lines = sd_min(plan->tile_columns, last_extent(t->p) - first);
}

/* Repeats each line's value in all of its columns. */
static void spread(const tile *t, float *values) {
    for (int64_t c = t->lines; c < t->panel[SD_IN].width; c++)
        values[c] = values[c - t->lines];
}

/* Loads panel `index` of the tile and measures its columns. */
static void load_panel(tile *t, int64_t index) {
    const sd_softmax_problem *p = t->p;
    const sd_cpu_kernels *kernels = t->job->kernels;
    const int64_t fold = t->job->plan.fold, first = index * t->job->plan.tile_rows * fold;
    const int64_t length = sd_min(t->job->plan.tile_rows * fold, p->length - first);
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        sd_panel *panel = &t->panel[v];
        panel->data = t->at[v] + first * p->step[v];
        panel->row_stride = p->step[v] * fold;
        panel->column_stride = p->lines.stride[p->lines.rank - 1][v];
        if (last_extent(p) == 1)
            panel->column_stride = p->step[v];
        panel->rows = sd_ceil_div(length, fold);
        panel->width = t->lines * fold;
        panel->last_width = t->lines * (length - (panel->rows - 1) * fold);
        panel->pitch = sd_round_up(panel->width, kernels->lanes);
    }
    kernels->panel_load(p->in_type, &t->panel[SD_IN], p->backward ? 0 : -INFINITY, t->max);
    if (p->backward) {
        kernels->panel_load(p->in_type, &t->panel[SD_GRAD], 0, t->max);
        kernels->panel_sum(&t->math, &t->panel[SD_IN], &t->panel[SD_GRAD], t->sum);
        return;
    }
    for (int64_t c = t->panel[SD_IN].width - 1; c >= t->lines; c--)
        t->max[c - t->lines] = t->max[c] > t->max[c - t->lines] ? t->max[c] : t->max[c - t->lines];
    spread(t, t->max);
    kernels->panel_hold(&t->math, &t->panel[SD_IN], t->max, t->sum);
}

/* A line's statistics within the loaded panel. */
static sd_partial partial_of(const tile *t, int64_t line) {
    sd_partial part = {t->max[line], 0};
    for (int64_t c = line; c < t->panel[SD_IN].width; c += t->lines)
        part.sum += t->sum[c];
    return part;
}

/* Writes the loaded panel. `whole` holds each line's statistics, or is NULL if this panel is all
 * there is. */
static void finish_panel(tile *t, const sd_partial *whole) {
    const sd_softmax_problem *p = t->p;
    for (int64_t line = 0; line < t->lines; line++) {
        const sd_partial total = whole ? whole[line] : partial_of(t, line);
        const sd_finish finish = p->backward ? (sd_finish){t->math.factors.scale, 0}
                                             : sd_finish_of(p, t->max[line], total);
        t->factor[line] = finish.factor;
        t->offset[line] = finish.offset;
        t->sum[line] = (float)total.sum;
    }
    spread(t, t->factor);
    spread(t, t->offset);
    if (p->backward) {
        spread(t, t->sum);
        t->job->kernels->panel_gradient(&t->math, &t->panel[SD_IN], &t->panel[SD_GRAD], t->sum);
    }
    t->job->kernels->panel_write(&t->math, &t->panel[SD_OUT], t->factor, t->offset);
}

/* ---- A tile is one panel ---- */

static void whole_task(const void *job, int thread, int64_t begin, int64_t end) {
    tile t;
    start_thread(&t, job, thread);
    for (int64_t index = begin; index < end; index++) {
        start_tile(&t, index);
        load_panel(&t, 0);
        finish_panel(&t, NULL);
    }
    t.job->kernels->fence();
}

static void run_whole(const sd_cpu_job *job) {
    sd_parallel(job->plan.threads, tile_count(&job->problem->softmax, &job->plan), whole_task, job);
}

/* ---- A tile is many panels: one phase for the segments' statistics, and one for the output ----
 */

typedef struct wave {
    const sd_cpu_job *job;
    int64_t first_tile;
    sd_partial *partials; /* [tile][segment][tile_columns] */
    bool finishing;
} wave;

static void merge_segments(const tile *t, const sd_partial *partials, sd_partial *whole) {
    const sd_cpu_plan *plan = &t->job->plan;
    for (int64_t line = 0; line < t->lines; line++) {
        whole[line] = SD_NO_PARTIAL;
        for (int64_t s = 0; s < plan->segments; s++)
            whole[line] = sd_merge(t->p, whole[line], partials[s * plan->tile_columns + line]);
    }
}

static void segments_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const wave *w = argument;
    const sd_cpu_plan *plan = &w->job->plan;
    tile t;
    start_thread(&t, w->job, thread);
    const int64_t panels = panel_count(t.p, plan);
    sd_partial whole[SD_PANEL_WIDTH] = {{0, 0}};
    for (int64_t item = begin; item < end; item++) {
        const int64_t s = item % plan->segments;
        sd_partial *own = w->partials + item * plan->tile_columns;
        start_tile(&t, w->first_tile + item / plan->segments);
        if (w->finishing && (item == begin || s == 0))
            merge_segments(&t, own - s * plan->tile_columns, whole);
        const int64_t first = panels * s / plan->segments;
        for (int64_t index = first; index < panels * (s + 1) / plan->segments; index++) {
            load_panel(&t, index);
            if (w->finishing) {
                finish_panel(&t, whole);
                continue;
            }
            for (int64_t line = 0; line < t.lines; line++)
                own[line] =
                    sd_merge(t.p, index > first ? own[line] : SD_NO_PARTIAL, partial_of(&t, line));
        }
    }
    w->job->kernels->fence();
}

static void run_split(const sd_cpu_job *job) {
    const int64_t tiles = tile_count(&job->problem->softmax, &job->plan);
    wave w = {job, 0, (void *)job->workspace, false};
    for (; w.first_tile < tiles; w.first_tile += job->plan.wave) {
        const int64_t items = sd_min(job->plan.wave, tiles - w.first_tile) * job->plan.segments;
        w.finishing = false;
        sd_parallel(job->plan.threads, items, segments_task, &w);
        w.finishing = true;
        sd_parallel(job->plan.threads, items, segments_task, &w);
    }
}

/* ---- Planning ---- */

static int64_t fold_of(const sd_softmax_problem *p) {
    const int64_t lines = last_extent(p), *stride = p->lines.stride[p->lines.rank - 1];
    for (int v = 0; v < SD_SOFTMAX_VIEWS && lines > 1; v++)
        if (p->step[v] != lines * stride[v])
            return 1;
    /* Each line's columns are merged one by one, which short lines would not repay. */
    return lines < NARROWEST ? sd_min(FOLDED_WIDTH / lines, sd_ceil_div(p->length, 8)) : 1;
}

void sd_cpu_plan_columns(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan) {
    const int64_t panels = 1 + p->backward, lines = last_extent(p);
    const int64_t budget = sd_min(cpu->topology->share_bytes / 2, 2 << 20) / (int64_t)sizeof(float);
    plan->fold = fold_of(p);
    const int64_t rows = sd_ceil_div(p->length, plan->fold);
    const bool fits = plan->fold > 1 ? rows <= 4 * SPLIT_ROWS : rows * NARROWEST * panels <= budget;

    if (fits) {
        /* As wide as L2 holds, but no wider than leaves every thread a tile. */
        const int64_t in_l2 = cpu->topology->l2_bytes / 2 / (int64_t)sizeof(float) / rows / panels;
        const int64_t width = sd_min(in_l2, p->lines.count / plan->threads) / NARROWEST * NARROWEST;
        plan->kernel = "softmax_columns";
        plan->run = run_whole;
        plan->tile_rows = rows;
        plan->tile_columns = sd_min(sd_min(sd_max(width, NARROWEST), SD_PANEL_WIDTH), lines);
        plan->threads = (int)sd_min(plan->threads, tile_count(p, plan));
    } else {
        plan->kernel = "softmax_columns_split";
        plan->run = run_split;
        plan->tile_rows = SPLIT_ROWS;
        plan->tile_columns = sd_min(SD_PANEL_WIDTH, lines);
        plan->segments = sd_min(panel_count(p, plan), SEGMENTS);
        plan->wave =
            sd_min(tile_count(p, plan), sd_ceil_div(INT64_C(8) * plan->threads, plan->segments));
        plan->shared_bytes =
            plan->wave * plan->segments * plan->tile_columns * (int64_t)sizeof(sd_partial);
    }
    plan->thread_bytes = panels * panel_floats(plan) * (int64_t)sizeof(float);
}
