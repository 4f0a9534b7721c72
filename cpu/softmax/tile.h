/* The loop nest of softmax in f32.
 *
 * A tile is a set of neighbouring lines. It is cut along them into panels, each held as floats
 * against its own maxima. If the caches can keep the whole tile it is read once, and otherwise once
 * in each phase. A line whose elements are close lies along a row of the panel, and rows/ has the
 * steps for that. Any other line runs down a column, and columns/ has those.
 *
 * A line's panels and the order in which they are merged depend on the shape alone. */
#ifndef SOFTDOT_CPU_SOFTMAX_TILE_H
#define SOFTDOT_CPU_SOFTMAX_TILE_H

#include "cpu/device.h"

/* ---- Geometry ---- */

/* The loop that leads from one line of a tile to the next. */
static inline int sd_across_axis(const sd_softmax_problem *p, const sd_tile_plan *plan) {
    return p->lines.rank - 1 - (plan->apart > 1);
}

static inline int64_t sd_extent_across(const sd_softmax_problem *p, const sd_tile_plan *plan) {
    return p->lines.extent[sd_across_axis(p, plan)];
}

static inline int64_t sd_tile_count(const sd_softmax_problem *p, const sd_tile_plan *plan) {
    const int64_t extent = sd_extent_across(p, plan);
    return p->lines.count / extent * sd_ceil_div(extent, plan->lines);
}

/* The lines from `begin` on that are neighbours in the last loop, up to `end`. */
static inline int64_t sd_neighbours(const sd_loops *lines, int64_t begin, int64_t end) {
    const int64_t extent = lines->extent[lines->rank - 1];
    return sd_min(end - begin, extent - (begin < extent ? begin : begin % extent));
}

/* ---- Scratch ---- */

/* Kernels may touch whole squares of vectors, and a vector past the last row. */
static inline int64_t sd_panel_floats(const sd_tile_plan *plan) {
    const int64_t columns = plan->lines * plan->fold;
    return sd_round_up(plan->depth, SD_WIDEST_VECTOR) *
               (plan->along ? columns : sd_round_up(columns, SD_WIDEST_VECTOR)) +
           SD_WIDEST_VECTOR;
}

/* For one panel of each input. */
static inline int64_t sd_panel_bytes(const sd_softmax_problem *p, const sd_tile_plan *plan) {
    return (1 + sd_is_backward(p)) * sd_panel_floats(plan) * (int64_t)sizeof(float);
}

/* What follows the limbs of a sum, if the plan has moments. */
enum { SD_WEIGHTED, SD_DISTANCES, SD_COUNT, SD_MOMENT_SUMS };

static inline int sd_sum_count(const sd_tile_plan *plan) {
    return plan->limbs + (plan->moments ? SD_MOMENT_SUMS : 0);
}

static inline int64_t sd_partials_bytes(const sd_tile_plan *plan) {
    return sd_round_up(plan->lines, SD_WIDEST_VECTOR) *
           (int64_t)(sd_sum_count(plan) * sizeof(double) + sizeof(float));
}

static inline sd_partials sd_partials_at(const sd_tile_plan *plan, char *memory) {
    const int64_t pitch = sd_round_up(plan->lines, SD_WIDEST_VECTOR);
    double *sum = (void *)memory;
    return (sd_partials){(void *)(sum + sd_sum_count(plan) * pitch), sum, pitch};
}

/* What a segment leaves for later phases: its partials, and its panel if that is kept. */
static inline int64_t sd_segment_bytes(const sd_softmax_problem *p, const sd_tile_plan *plan) {
    return sd_partials_bytes(plan) + (plan->keep ? sd_panel_bytes(p, plan) : 0);
}

/* ---- A thread's place in a tile ---- */

typedef struct sd_tile {
    const sd_softmax_problem *p;
    const sd_softmax_options *o;
    const sd_tile_plan *plan;
    const sd_cpu_kernels *kernels;
    sd_softmax_math math;
    bool has_options, lines_differ;
    int64_t first_line, lines; /* down the columns, column c belongs to line c % lines */
    char *at[SD_SOFTMAX_VIEWS];
    int64_t to_next[SD_SOFTMAX_VIEWS]; /* from this tile's start to the next one's */
    char *segments;                    /* what they leave */
    int64_t segment_bytes;
    float *spare; /* for a panel that is not kept */
    sd_panel panel[SD_SOFTMAX_VIEWS];
    sd_block scanned; /* a block of a row whose maximum is already known */
    sd_overlay overlay;
    _Alignas(SD_CACHE_LINE) double sum[(SD_LIMBS + SD_MOMENT_SUMS) * SD_PANEL_WIDTH];
    float max[SD_PANEL_WIDTH];
    float factor[SD_PANEL_WIDTH + SD_WIDEST_VECTOR], offset[SD_PANEL_WIDTH + SD_WIDEST_VECTOR];
    sd_kept kept[SD_PANEL_WIDTH];
    sd_softmax_factors factors[SD_PANEL_WIDTH]; /* only the first, unless each line has a scale */
    sd_norm norm[SD_PANEL_WIDTH];               /* only if lines_differ */
    _Alignas(SD_CACHE_LINE) char gathered[2][SD_PANEL_FLOATS * sizeof(float)]; /* strided rows */
} sd_tile;

static inline sd_line sd_line_of(const sd_tile *t, int64_t line) {
    return (sd_line){t->p, t->o, t->first_line + line * t->plan->apart};
}

/* Whether the logits step has anything to do to single elements. */
static inline bool sd_is_overlaid(const sd_softmax_problem *p, const sd_softmax_options *o) {
    return sd_has(o, SD_BIAS) || sd_has(o, SD_MASK) || o->causal || o->cap != 0 ||
           (sd_has(o, SD_LINE_SCALE) && !sd_is_backward(p));
}

/* The steps on the panel that a tile has located. Each array has room for a value in each column.
 */
typedef struct sd_steps {
    /* Finds the largest value of each line, after the logits step. */
    void (*load)(sd_tile *t, float *max);
    /* Sums against part.max, and leaves held values. */
    void (*sum)(sd_tile *t, sd_partials part);
    /* Going backward: leaves the gradient in the output's values, and in `factor` what it lacks of
     * its scale. False if it has written the output instead. */
    bool (*gradient)(sd_tile *t, sd_partials whole);
    /* Takes such values, times `factor`, back through the logits step. */
    void (*unwind)(sd_tile *t);
    /* Writes values * factor + offset. */
    void (*write)(sd_tile *t);
} sd_steps;

extern const sd_steps sd_row_steps, sd_column_steps;

/* An empty line of a log-softmax is a constant. `y` and `dx` have `count` floats, `step` apart. */
static inline void sd_clear_if_empty(const sd_tile *t, float max, softdot_dtype type, const void *y,
                                     float *dx, int64_t count, int64_t step) {
    for (int64_t i = 0; i < count && t->o->zero_empty && max == -INFINITY; i++)
        dx[i * step] = sd_load(type, y, i * step) == -INFINITY ? 0 : dx[i * step];
}

static inline double *sd_moment_at(const sd_tile *t, sd_partials part, int64_t line, int which) {
    return &part.sum[(t->plan->limbs + which) * part.limb_pitch + line];
}

static inline sd_moments sd_moments_in(const sd_tile *t, sd_partials part, int64_t line) {
    return (sd_moments){*sd_moment_at(t, part, line, SD_WEIGHTED),
                        *sd_moment_at(t, part, line, SD_DISTANCES)};
}

/* moments.c. The first measures the located panel's held values. The second must come before the
 * parts' sums are merged. The third leaves what the `gradient` step would. */
void sd_tile_moments(sd_tile *t, sd_partials part);
void sd_add_moments(const sd_tile *t, bool first, sd_partials whole, sd_partials part);
void sd_tile_loss_gradient(sd_tile *t, const float *max, sd_partials whole);

/* tile.c */
void sd_tile_open(sd_tile *t, const sd_cpu_job *job, float *spare);
void sd_tile_move(sd_tile *t, int64_t first_line, int64_t lines);
void sd_tile_start(sd_tile *t, int64_t index, char *segments);
/* All phases of a tile that is one panel. */
void sd_tile_run_panel(sd_tile *t);
/* What a phase needs to know of whole lines, from what the one before left in all segments. Of the
 * threads that gather for a tile, one `leads`. */
void sd_tile_gather(sd_tile *t, sd_phase phase, sd_partials whole, bool leads);
void sd_tile_segment(sd_tile *t, sd_phase phase, int64_t segment, sd_partials whole);

/* finish.c. Turns the lines' sums, or the slices' statistics, into what their elements need. */
void sd_tile_close(sd_tile *t, sd_partials whole, bool leads);
/* Writes the located panel, whose values are held against `max`. */
void sd_tile_finish(sd_tile *t, const float *max, sd_partials whole);

/* plain.c. Whether a call can do without tiles. */
bool sd_has_plain_rows(const sd_problem *problem);
bool sd_has_plain_columns(const sd_problem *problem);

/* Each of these completes a plan that has its threads. */
void sd_cpu_plan_plain(const sd_softmax_problem *p, bool along, sd_cpu_plan *plan);
void sd_cpu_plan_f64(const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_rows(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
void sd_cpu_plan_columns(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);
/* split.c. Shares out the tiles of a plan whose lines are cut into panels. */
void sd_share_tiles(const sd_cpu *cpu, const sd_problem *problem, sd_cpu_plan *plan);

#define SD_SEGMENTS 256          /* the most partial results that are kept for a line */
#define SD_NARROWEST INT64_C(32) /* columns: two cache lines of f32 */

/* Whether threads that each take whole items would stand idle for long. */
static inline bool sd_shares_unevenly(int64_t items, int threads) {
    return 4 * sd_round_up(items, threads) > 5 * items;
}

#endif
