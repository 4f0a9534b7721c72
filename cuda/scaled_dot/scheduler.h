/* The one mapping from a block's index to its tile of C and its part of K. It is plain C, so that
 * every build can test it.
 *
 * From the fastest to the slowest, the index counts the splits of K, the row tiles of a band, the
 * column tiles, the bands, and the matrices of the batch. Blocks that run together thus share a few
 * row tiles of A, which stay in L2 while B goes by. */
#ifndef SOFTDOT_CUDA_SCALED_DOT_SCHEDULER_H
#define SOFTDOT_CUDA_SCALED_DOT_SCHEDULER_H

#include "backends/scaled_dot/problem.h"
#include "cuda/divisor.h"

#ifdef __CUDA_ARCH__
#include "cuda/warp.cuh"
#endif

typedef struct sd_schedule {
    sd_divisor splits, tiles; /* the second is of a matrix */
    int tile_rows, tile_columns, steps;
    int groups;
    int64_t rows, columns;
    int whole_bands;            /* 0 if there is one row tile */
    sd_divisor band_tiles;      /* of a whole band */
    sd_divisor band, last_band; /* row tiles */
    /* With groups there is one A and one C. Rows bounds[g] to bounds[g + 1] meet matrix g of B,
     * where the first row here has the number `first_row`. Only the device knows the bounds, so
     * there are row tiles enough for any. */
    int first_row;
    int first_short; /* from this one on, column tiles are 64 narrower; see sd_work_of */
    const int32_t *bounds;
} sd_schedule;

typedef struct sd_work {
    int matrix; /* of the batch, or the group */
    int row_tile, column_tile;
    int64_t row, column;
    int rows, columns; /* a block whose row tile no group needs has no rows */
    int rank;          /* among the splits of K */
    int first_step, steps;
} sd_work;

/* Each group starts a new row tile, and none is empty. */
static inline int64_t sd_row_tiles(int64_t rows, int tile_rows, int groups) {
    return sd_min(sd_ceil_div(rows, tile_rows) + (groups ? groups - 1 : 0), rows);
}

/* `band` is at most the row tiles that are wanted in a band. `steps` may be 0 if K is not split. */
static inline sd_schedule sd_schedule_of(const sd_dot_problem *p, int tile_rows, int tile_columns,
                                         int64_t band, int splits, int steps) {
    const int groups = sd_groups_of_rows(p);
    const int64_t down = sd_row_tiles(p->m, tile_rows, groups);
    const int64_t across = sd_ceil_div(p->n, tile_columns);
    band = sd_min(band, down);
    const sd_schedule s = {sd_divisor_of(splits),
                           sd_divisor_of(down * across),
                           tile_rows,
                           tile_columns,
                           steps,
                           groups,
                           p->m,
                           p->n,
                           down > 1 ? (int)(down / band) : 0,
                           sd_divisor_of(band * across),
                           sd_divisor_of(band),
                           sd_divisor_of(sd_max(down % band, 1)),
                           p->groups.first_row,
                           INT32_MAX,
                           p->groups.bounds};
    return s;
}

/* One band with all of K, whose last `short_tiles` column tiles are 64 narrower. */
static inline sd_schedule sd_short_schedule_of(const sd_dot_problem *p, int tile_rows,
                                               int tile_columns, int short_tiles, int steps) {
    sd_dot_problem widened = *p;
    widened.n += INT64_C(64) * short_tiles;
    sd_schedule s = sd_schedule_of(&widened, tile_rows, tile_columns, p->m, 1, steps);
    s.columns = p->n;
    s.first_short = (int)(sd_ceil_div(widened.n, tile_columns) - short_tiles);
    return s;
}

static inline int64_t sd_schedule_blocks(const sd_schedule *s, int64_t matrices) {
    return (int64_t)s->splits.divisor * s->tiles.divisor * matrices;
}

/* Where group g starts among the rows here. */
SD_INLINE int sd_bound_of(const sd_schedule *s, int g) {
    return (int)sd_max(sd_min((int64_t)s->bounds[g] - s->first_row, s->rows), 0);
}

SD_INLINE int sd_tiles_of_group(const sd_schedule *s, int rows) {
    return (int)(((uint32_t)rows + (uint32_t)s->tile_rows - 1) / (uint32_t)s->tile_rows);
}

/* Searches from group g on, which has `before` row tiles before it. The bounds never fall. */
SD_INLINE void sd_find_group(const sd_schedule *s, int g, int before, sd_work *w) {
    int start = sd_bound_of(s, g);
    w->row = w->rows = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; g < s->groups; g++) {
        const int end = sd_bound_of(s, g + 1);
        const int64_t row = start + (int64_t)(w->row_tile - before) * s->tile_rows;
        if (row < end) {
            w->matrix = g;
            w->row = row;
            w->rows = (int)sd_min(end - row, s->tile_rows);
            return;
        }
        before += sd_tiles_of_group(s, end - start);
        start = end;
    }
}

#ifdef __CUDA_ARCH__
/* Each lane of a warp counts the tiles of a run of groups, so that only one run is left to search.
 */
__device__ __forceinline__ void sd_find_group_together(const sd_schedule *s, sd_work *w) {
    const int lane = (int)threadIdx.x % 32, run = (s->groups + 31) / 32;
    int own = 0;
#pragma unroll 4
    for (int g = lane * run; g < min(lane * run + run, s->groups); g++)
        own += sd_tiles_of_group(s, sd_bound_of(s, g + 1) - sd_bound_of(s, g));
    const bool passed = sd::sum_through_lane(own) <= w->row_tile;
    sd_find_group(s, min(__popc(__ballot_sync(~0U, passed)) * run, s->groups),
                  __reduce_add_sync(~0U, passed ? own : 0), w);
}
#endif

/* For a kernel that takes no groups, and no short tiles. */
SD_INLINE sd_work sd_dense_work_of(const sd_schedule *s, uint32_t block) {
    sd_work w;
    w.rank = sd_take_digit(&block, &s->splits);
    uint32_t column_tile = (uint32_t)sd_take_digit(&block, &s->tiles);
    w.matrix = (int)block;
    w.row_tile = 0;
    if (s->whole_bands > 0) {
        uint32_t band = column_tile;
        column_tile = (uint32_t)sd_take_digit(&band, &s->band_tiles);
        const sd_divisor height = (int)band < s->whole_bands ? s->band : s->last_band;
        w.row_tile = (int)(band * s->band.divisor) + sd_take_digit(&column_tile, &height);
    }
    w.row = (int64_t)w.row_tile * s->tile_rows;
    w.column_tile = (int)column_tile;
    w.column = (int64_t)column_tile * s->tile_columns;
    w.rows = (int)sd_min(s->rows - w.row, s->tile_rows);
    w.columns = (int)sd_min(s->columns - w.column, s->tile_columns);
    w.first_step = (int)sd_divide(&s->splits, (uint32_t)(w.rank * s->steps));
    w.steps = (int)sd_divide(&s->splits, (uint32_t)((w.rank + 1) * s->steps)) - w.first_step;
    return w;
}

/* For square tiles, bands of one and all of K. It maps blocks as before, but the compiler can leave
 * out most of the steps. */
SD_INLINE sd_schedule sd_as_simple(sd_schedule s, int side) {
    const sd_divisor one = {1, 0, 0};
    s.splits = s.band = s.last_band = one;
    s.tile_rows = s.tile_columns = side, s.whole_bands = INT32_MAX;
    return s;
}

/* On a GPU the whole warp calls this. */
SD_INLINE sd_work sd_work_of(const sd_schedule *s, uint32_t block) {
    sd_work w = sd_dense_work_of(s, block);
    if (w.column_tile >= s->first_short) {
        w.column -= INT64_C(64) * (w.column_tile - s->first_short);
        w.columns = (int)sd_min(s->columns - w.column, s->tile_columns - 64);
    }
    if (__builtin_expect(s->groups > 0, 0))
#ifdef __CUDA_ARCH__
        sd_find_group_together(s, &w);
#else
        sd_find_group(s, 0, 0, &w);
#endif
    return w;
}

/* Whether A's are, from this one on. */
SD_INLINE bool sd_rows_are_zeros(const sd_zeros *zeros, int64_t row) {
    return zeros->from && !zeros->along_k && row >= *zeros->from - zeros->first;
}

/* Leaves out the steps that only multiply zeros, but for one. Each is `depth` deep. */
SD_INLINE void sd_skip_zeros(const sd_zeros *zeros, int depth, sd_work *w) {
    if (__builtin_expect(!zeros->from, 1))
        return;
    const int live = *zeros->from - zeros->first;
    if (zeros->along_k)
        w->steps = (int)sd_max(sd_min(w->steps, (live + depth - 1) / depth - w->first_step), 1);
    else if (sd_rows_are_zeros(zeros, w->row))
        w->steps = 1;
}

#endif
