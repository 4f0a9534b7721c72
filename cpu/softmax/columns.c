/* Loop nests for lines that are strided, or too short to fill vectors.
 *
 * A tile is a set of neighbouring lines. It is cut along them into panels, each copied to floats
 * with one line down each column and held against its own maxima. If the caches can keep the whole
 * tile it is read once, and otherwise twice. Where the view is dense and narrow, several of its
 * rows lie side by side in one row of the panel (the fold), so that vectors are full.
 *
 * A line's panels and the order in which they are merged depend on the shape alone. */
#include "cpu/softmax/softmax.h"

#define NARROWEST INT64_C(32) /* columns: two cache lines of f32 */
#define FOLDED_WIDTH INT64_C(128)
#define SEGMENTS 256 /* the most partial results that are kept for a line */
#define PADDED_WIDTH (SD_PANEL_WIDTH + SD_WIDEST_VECTOR)

static int across_axis(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return p->lines.rank - 1 - (plan->inner > 1);
}

static int64_t extent_across(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return p->lines.extent[across_axis(p, plan)];
}

static int64_t tile_count(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    const int64_t extent = extent_across(p, plan);
    return p->lines.count / extent * sd_ceil_div(extent, plan->tile_columns);
}

static int64_t panel_count(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return sd_ceil_div(p->length, plan->tile_rows * plan->fold);
}

/* ---- Scratch ---- */

/* Kernels may touch whole squares of vectors, and a vector past the last row. */
static int64_t panel_floats(const sd_cpu_plan *plan) {
    return sd_round_up(plan->tile_rows, SD_WIDEST_VECTOR) *
               sd_round_up(plan->tile_columns * plan->fold, SD_WIDEST_VECTOR) +
           SD_WIDEST_VECTOR;
}

/* For one panel of each input. */
static int64_t panel_bytes(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return (1 + p->backward) * panel_floats(plan) * (int64_t)sizeof(float);
}

static int64_t partials_bytes(const sd_cpu_plan *plan) {
    return sd_round_up(plan->tile_columns, SD_WIDEST_VECTOR) *
           (int64_t)(sizeof(double) + sizeof(float));
}

static sd_partials partials_at(const sd_cpu_plan *plan, char *memory) {
    double *sum = (void *)memory;
    return (sd_partials){(void *)(sum + sd_round_up(plan->tile_columns, SD_WIDEST_VECTOR)), sum};
}

/* What a segment leaves for the second phase: its partials, and its panel if that is kept. */
static int64_t segment_bytes(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return partials_bytes(plan) + (plan->keep ? panel_bytes(p, plan) : 0);
}

/* ---- One tile ---- */

typedef struct tile {
    const sd_softmax_problem *p;
    const sd_cpu_plan *plan;
    const sd_cpu_kernels *kernels;
    sd_softmax_math math;
    char *at[SD_SOFTMAX_VIEWS], *next[SD_SOFTMAX_VIEWS]; /* this tile's start, and the next one's */
    int64_t lines;  /* panel column c belongs to line c % lines */
    char *segments; /* what they leave */
    float *spare;   /* for a panel that is not kept */
    sd_panel panel[SD_SOFTMAX_VIEWS];
    _Alignas(SD_CACHE_LINE) double sum[SD_PANEL_WIDTH];
    float max[SD_PANEL_WIDTH], factor[PADDED_WIDTH], offset[PADDED_WIDTH];
} tile;

static void start_thread(tile *t, const sd_cpu_job *job, float *spare) {
    t->p = &job->problem->softmax;
    t->plan = &job->plan;
    t->kernels = job->kernels;
    t->math = sd_math_of(job);
    t->spare = spare;
    const int64_t width = job->plan.tile_columns * job->plan.fold + SD_WIDEST_VECTOR;
    memset(t->factor, 0, (size_t)width * sizeof(float));
    memset(t->offset, 0, (size_t)width * sizeof(float));
}

/* Returns the number of its lines. */
static int64_t locate_tile(const tile *t, int64_t index, char **at) {
    const int64_t extent = extent_across(t->p, t->plan), width = t->plan->tile_columns;
    const int64_t inner = t->plan->inner, across = sd_ceil_div(extent, width);
    const int64_t first = index / inner % across * width;
    sd_line_at(t->p, (index / inner / across * extent + first) * inner + index % inner, at);
    return sd_min(width, extent - first);
}

static void start_tile(tile *t, int64_t index, char *segments) {
    t->lines = locate_tile(t, index, t->at);
    locate_tile(t, sd_min(index + 1, tile_count(t->p, t->plan) - 1), t->next);
    t->segments = segments;
}

static char *segment_at(const tile *t, int64_t s) {
    return t->segments + s * segment_bytes(t->p, t->plan);
}

static int64_t first_panel(const tile *t, int64_t s) {
    return panel_count(t->p, t->plan) * s / t->plan->segments;
}

static void locate_panel(tile *t, int64_t index) {
    const sd_softmax_problem *p = t->p;
    const int64_t fold = t->plan->fold, most = t->plan->tile_rows * fold, first = index * most;
    const int64_t length = sd_min(most, p->length - first), rows = sd_ceil_div(length, fold);
    float *values =
        t->plan->keep ? (void *)(segment_at(t, index) + partials_bytes(t->plan)) : t->spare;
    for (int v = 0; v < SD_SOFTMAX_VIEWS; v++) {
        char *data = t->at[v] + first * p->step[v];
        t->panel[v] =
            (sd_panel){.data = data,
                       .row_stride = p->step[v] * fold,
                       .column_stride = extent_across(p, t->plan) == 1
                                            ? p->step[v]
                                            : p->lines.stride[across_axis(p, t->plan)][v],
                       .rows = rows,
                       .width = t->lines * fold,
                       .last_width = t->lines * (length - (rows - 1) * fold),
                       .ahead = first + length < p->length ? most * p->step[v] : t->next[v] - data,
                       .values = values + (p->backward && v != SD_IN ? panel_floats(t->plan) : 0),
                       .pitch = sd_round_up(t->lines * fold, t->kernels->lanes)};
    }
}

/* Repeats each line's value in all of its columns. */
static void spread(const tile *t, float *values) {
    for (int64_t c = t->lines; c < t->panel[SD_IN].width; c++)
        values[c] = values[c - t->lines];
}

/* Loads the located panel, and leaves each line's partial in `part`. */
static void measure_panel(tile *t, sd_partials part) {
    const sd_softmax_problem *p = t->p;
    const int64_t last = t->panel[SD_IN].width - 1, lines = t->lines;
    t->kernels->panel_load(p->in_type, &t->panel[SD_IN], p->backward ? 0 : -INFINITY, part.max);
    if (p->backward)
        t->kernels->panel_load(p->in_type, &t->panel[SD_GRAD], 0, part.max);
    for (int64_t c = last; c >= lines; c--)
        part.max[c - lines] = part.max[c] > part.max[c - lines] ? part.max[c] : part.max[c - lines];
    spread(t, part.max);
    t->kernels->panel_sum(&t->math, t->panel, part);
    for (int64_t c = last; c >= lines; c--)
        part.sum[c - lines] += part.sum[c];
}

/* Writes the located panel, whose values are held against `max`. */
static void finish_panel(tile *t, const float *max, sd_partials whole) {
    if (t->p->backward) {
        for (int64_t line = 0; line < t->lines; line++)
            t->factor[line] = (float)whole.sum[line];
        spread(t, t->factor);
        t->kernels->panel_gradient(&t->math, t->panel, t->factor);
        for (int64_t c = 0; c < t->panel[SD_IN].width; c++)
            t->factor[c] = t->math.factors.scale;
    } else {
        t->kernels->finish(&t->math, t->lines, whole, max, t->factor, t->offset);
        spread(t, t->factor);
        spread(t, t->offset);
    }
    t->kernels->panel_write(&t->math, &t->panel[SD_OUT], t->factor, t->offset);
}

static void add_part(const tile *t, bool first, sd_partials whole, sd_partials part) {
    if (!first) {
        t->kernels->merge(&t->math, t->lines, whole, part);
        return;
    }
    memcpy(whole.max, part.max, (size_t)t->lines * sizeof(float));
    memcpy(whole.sum, part.sum, (size_t)t->lines * sizeof(double));
}

static void measure_segment(tile *t, int64_t s) {
    const sd_partials part = {t->max, t->sum};
    const int64_t first = first_panel(t, s), end = first_panel(t, s + 1);
    for (int64_t index = first; index < end; index++) {
        locate_panel(t, index);
        measure_panel(t, part);
        add_part(t, index == first, partials_at(t->plan, segment_at(t, s)), part);
    }
}

static void merge_segments(const tile *t, sd_partials whole) {
    for (int64_t s = 0; s < t->plan->segments; s++)
        add_part(t, s == 0, whole, partials_at(t->plan, segment_at(t, s)));
}

static void finish_segment(tile *t, int64_t s, sd_partials whole) {
    for (int64_t index = first_panel(t, s), end = first_panel(t, s + 1); index < end; index++) {
        locate_panel(t, index);
        if (!t->plan->keep)
            measure_panel(t, (sd_partials){t->max, t->sum});
        finish_panel(t, t->plan->keep ? partials_at(t->plan, segment_at(t, s)).max : t->max, whole);
    }
}

/* ---- A thread takes whole tiles. Its scratch holds their totals, then their segments. ---- */

static void whole_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_cpu_job *job = argument;
    char *scratch = sd_thread_scratch(job, thread);
    const sd_partials whole = partials_at(&job->plan, scratch);
    tile t;
    start_thread(&t, job, NULL);
    for (int64_t index = begin; index < end; index++) {
        start_tile(&t, index, scratch + partials_bytes(&job->plan));
        if (job->plan.segments == 1) {
            const sd_partials only = {t.max, t.sum};
            locate_panel(&t, 0);
            measure_panel(&t, only);
            finish_panel(&t, only.max, only);
            continue;
        }
        for (int64_t s = 0; s < job->plan.segments; s++)
            measure_segment(&t, s);
        merge_segments(&t, whole);
        for (int64_t s = 0; s < job->plan.segments; s++)
            finish_segment(&t, s, whole);
    }
    job->kernels->fence();
}

static void run_whole(const sd_cpu_job *job) {
    sd_parallel(job->plan.threads, tile_count(&job->problem->softmax, &job->plan), whole_task, job);
}

/* ---- Threads share tiles, in two phases. The shared scratch holds the segments of a wave. ---- */

/* The start of a thread's scratch. Its tile's totals follow, and then a spare panel. */
typedef struct merged {
    _Alignas(SD_CACHE_LINE) int64_t tile;
} merged;

static void segments_task(const void *argument, int thread, int64_t begin, int64_t end) {
    const sd_wave *w = argument;
    const sd_cpu_plan *plan = &w->job->plan;
    merged *known = sd_thread_scratch(w->job, thread);
    const sd_partials whole = partials_at(plan, (char *)(known + 1));
    tile t;
    start_thread(&t, w->job, (void *)((char *)(known + 1) + partials_bytes(plan)));
    for (int64_t item = begin; item < end; item++) {
        const int64_t s = item % plan->segments, index = w->first + item / plan->segments;
        if (item == begin || s == 0)
            start_tile(&t, index, w->job->workspace + (item - s) * segment_bytes(t.p, plan));
        if (!w->finishing) {
            measure_segment(&t, s);
            continue;
        }
        if (known->tile != index)
            merge_segments(&t, whole);
        known->tile = index;
        finish_segment(&t, s, whole);
    }
    w->job->kernels->fence();
}

static void run_split(const sd_cpu_job *job) {
    for (int thread = 0; thread < job->plan.threads; thread++)
        ((merged *)sd_thread_scratch(job, thread))->tile = -1;
    sd_run_waves(job, tile_count(&job->problem->softmax, &job->plan), segments_task);
}

/* ---- Planning ---- */

static int64_t fold_of(const sd_softmax_problem *p, int64_t lines) {
    const int64_t *stride = p->lines.stride[p->lines.rank - 1];
    for (int v = 0; v < SD_SOFTMAX_VIEWS && lines > 1; v++)
        if (p->step[v] != lines * stride[v])
            return 1;
    if (lines >= NARROWEST)
        return 1;
    /* Each line's columns are merged one by one, which short lines would not repay. */
    const int64_t most = sd_min(FOLDED_WIDTH / lines, sd_ceil_div(p->length, 16));
    for (int64_t fold = most; 2 * fold > most; fold--)
        if (fold * lines % SD_WIDEST_VECTOR == 0)
            return fold;
    return most;
}

/* Decides how lines are cut, which is all that the bits of the result depend on. */
static void cut_lines(const sd_softmax_problem *p, sd_cpu_plan *plan) {
    const int last = p->lines.rank - 1;
    const int64_t lines = p->lines.extent[last];
    /* A few short lines make too small a tile. It is faster to gather along the axis before. */
    const bool tiny =
        last > 0 && lines < 8 && lines * p->length < 256 && p->lines.extent[last - 1] > lines;
    plan->inner = tiny ? lines : 1;
    plan->fold = tiny ? 1 : fold_of(p, lines);
    const int64_t rows = sd_ceil_div(p->length, plan->fold), usual = plan->fold > 1 ? 64 : 128;
    const int64_t panels = sd_ceil_div(rows, usual);
    plan->tile_rows =
        sd_min(sd_round_up(sd_ceil_div(rows, sd_min(panels, SEGMENTS)), 8), sd_min(rows, 512));
    plan->segments = sd_min(panel_count(p, plan), SEGMENTS);
}

/* The widest tile, up to `most` lines, that cuts the extent evenly. */
static int64_t tile_width(int64_t extent, int64_t most) {
    most = sd_max(sd_min(most, SD_PANEL_WIDTH) / NARROWEST * NARROWEST, NARROWEST);
    return sd_min(sd_round_up(sd_ceil_div(extent, sd_ceil_div(extent, most)), NARROWEST), extent);
}

void sd_cpu_plan_columns(const sd_cpu *cpu, const sd_softmax_problem *p, sd_cpu_plan *plan) {
    cut_lines(p, plan);
    const int64_t extent = extent_across(p, plan);
    const int64_t line_bytes = p->length * (1 + p->backward) * (int64_t)sizeof(float);
    const int64_t in_l2 = cpu->topology->l2_bytes / 2 / line_bytes;
    const bool can_keep = plan->segments == panel_count(p, plan);

    plan->keep = true;
    plan->tile_columns = tile_width(extent, sd_min(in_l2, p->lines.count / plan->threads));
    if (plan->segments == 1 || (can_keep && in_l2 >= sd_min(extent, 2 * NARROWEST) &&
                                !sd_shares_unevenly(tile_count(p, plan), plan->threads))) {
        plan->kernel = "softmax_columns";
        plan->run = run_whole;
        plan->threads = (int)sd_min(plan->threads, tile_count(p, plan));
        plan->thread_bytes = partials_bytes(plan) + plan->segments * segment_bytes(p, plan);
        return;
    }
    const int64_t budget = sd_keep_budget(cpu, plan->threads), fitting = budget / line_bytes;
    plan->keep = can_keep && fitting >= sd_min(extent, NARROWEST);
    plan->tile_columns = tile_width(extent, plan->keep ? fitting : SD_PANEL_WIDTH);
    plan->kernel = plan->keep ? "softmax_columns_split" : "softmax_columns_twice";
    plan->run = run_split;
    const int64_t tile_bytes = plan->segments * segment_bytes(p, plan);
    plan->wave =
        sd_min(tile_count(p, plan), sd_min(sd_ceil_div(INT64_C(32) * plan->threads, plan->segments),
                                           sd_max(budget / tile_bytes, 1)));
    plan->shared_bytes = plan->wave * tile_bytes;
    plan->thread_bytes =
        (int64_t)sizeof(merged) + partials_bytes(plan) + (plan->keep ? 0 : panel_bytes(p, plan));
}
