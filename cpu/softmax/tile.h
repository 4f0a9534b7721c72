/* The loop nest for lines that are strided or too short to fill vectors, and for all extras.
 *
 * A tile is a set of neighbouring lines. It is cut along them into panels, each copied to floats
 * and held against its own maxima. If the caches can keep the whole tile it is read once, and
 * otherwise once in each phase. A contiguous line lies along a row of the panel, and any other runs
 * down a column. Where the view is then dense and narrow, several of its rows lie side by side in
 * one row of the panel (the fold), so that vectors are full.
 *
 * A line's panels and the order in which they are merged depend on the shape alone. */
#ifndef SOFTDOT_CPU_SOFTMAX_TILE_H
#define SOFTDOT_CPU_SOFTMAX_TILE_H

#include "cpu/softmax/softmax.h"

/* ---- Geometry. A plan's tile_columns counts lines, and its tile_rows folds of their elements.
 * ---- */

/* The loop that leads from one line of a tile to the next. */
static inline int sd_across_axis(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return p->lines.rank - 1 - (plan->inner > 1);
}

static inline int64_t sd_extent_across(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return p->lines.extent[sd_across_axis(p, plan)];
}

static inline int64_t sd_tile_count(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    const int64_t extent = sd_extent_across(p, plan);
    return p->lines.count / extent * sd_ceil_div(extent, plan->tile_columns);
}

static inline int64_t sd_panel_count(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return sd_ceil_div(p->length, plan->tile_rows * plan->fold);
}

/* ---- Scratch ---- */

/* Kernels may touch whole squares of vectors, and a vector past the last row. */
static inline int64_t sd_panel_floats(const sd_cpu_plan *plan) {
    const int64_t columns = plan->tile_columns * plan->fold;
    return sd_round_up(plan->tile_rows, SD_WIDEST_VECTOR) *
               (plan->along ? columns : sd_round_up(columns, SD_WIDEST_VECTOR)) +
           SD_WIDEST_VECTOR;
}

/* For one panel of each input. */
static inline int64_t sd_panel_bytes(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return (1 + p->backward) * sd_panel_floats(plan) * (int64_t)sizeof(float);
}

static inline int64_t sd_partials_bytes(const sd_cpu_plan *plan) {
    return sd_round_up(plan->tile_columns, SD_WIDEST_VECTOR) *
           (int64_t)(plan->limbs * sizeof(double) + sizeof(float));
}

static inline sd_partials sd_partials_at(const sd_cpu_plan *plan, char *memory) {
    const int64_t pitch = sd_round_up(plan->tile_columns, SD_WIDEST_VECTOR);
    double *sum = (void *)memory;
    return (sd_partials){(void *)(sum + plan->limbs * pitch), sum, pitch};
}

/* What a segment leaves for later phases: its partials, and its panel if that is kept. */
static inline int64_t sd_segment_bytes(const sd_softmax_problem *p, const sd_cpu_plan *plan) {
    return sd_partials_bytes(plan) + (plan->keep ? sd_panel_bytes(p, plan) : 0);
}

/* ---- A thread's place in a tile ---- */

typedef struct sd_tile {
    const sd_problem *problem;
    const sd_softmax_problem *p;
    const sd_softmax_extras *e;
    const sd_cpu_plan *plan;
    const sd_cpu_kernels *kernels;
    sd_softmax_math math;
    char *at[SD_SOFTMAX_VIEWS], *next[SD_SOFTMAX_VIEWS]; /* this tile's start, and the next one's */
    int64_t extra[SD_EXTRA_VIEWS];                       /* the offsets of its first line */
    int64_t lines;  /* down the columns, column c belongs to line c % lines */
    char *segments; /* what they leave */
    float *spare;   /* for a panel that is not kept */
    sd_panel panel[SD_SOFTMAX_VIEWS];
    bool overlaid;
    sd_overlay overlay;
    _Alignas(SD_CACHE_LINE) double sum[SD_LIMBS * SD_PANEL_WIDTH];
    float max[SD_PANEL_WIDTH];
    float factor[SD_PANEL_WIDTH + SD_WIDEST_VECTOR], offset[SD_PANEL_WIDTH + SD_WIDEST_VECTOR];
    int32_t kept[SD_PANEL_WIDTH];
} sd_tile;

/* tile.c */
void sd_tile_open(sd_tile *t, const sd_cpu_job *job, float *spare);
void sd_tile_start(sd_tile *t, int64_t index, char *segments);
/* All phases of a tile that is one panel, or of any other. */
void sd_tile_run_panel(sd_tile *t);
void sd_tile_run(sd_tile *t, sd_partials whole);
/* What a phase needs to know of whole lines, from what the one before left in all segments. */
void sd_tile_gather(const sd_tile *t, sd_phase phase, sd_partials whole);
void sd_tile_segment(sd_tile *t, sd_phase phase, int64_t segment, sd_partials whole);

/* A tile that finishes a slice has only the last phase. */
static inline sd_phase sd_first_phase(const sd_softmax_extras *e) {
    return e->stage == SD_FINISH ? SD_FINISHING : e->reproducible ? SD_PEAKING : SD_SUMMING;
}

/* panel.c: the steps on the panel that the tile has located. Each array has room for a value in
 * each column. */
void sd_panel_load(sd_tile *t, float *max);
/* Sums against part.max. */
void sd_panel_sum(sd_tile *t, sd_partials part);
/* Writes values that are held against `max`. */
void sd_panel_finish(sd_tile *t, const float *max, sd_partials whole);

/* tile_tasks.c: a thread takes whole tiles, or threads share them. */
void sd_run_whole_tiles(const sd_cpu_job *job);
void sd_run_split_tiles(const sd_cpu_job *job);
/* A thread's scratch for either, once the rest of the plan is known. */
int64_t sd_tile_thread_bytes(const sd_softmax_problem *p, const sd_cpu_plan *plan);

#endif
